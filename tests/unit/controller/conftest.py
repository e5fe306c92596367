"""A fleet of scripted agents under the controller's real rollouts, on a clock that tests move."""

import time
from dataclasses import dataclass, field

import msgspec
import pytest
from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.layouts import Mig
from gpusteward.api.meta import AnnotatedMetadata
from gpusteward.api.policy import PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import Rule
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, Role, requested_spec, role
from gpusteward.controller.rollout.coordinator import RolloutCoordinator
from gpusteward.controller.rollout.halts import halted_condition

PROFILES = {
    "two": (Rule(replicas=2),),
    "four": (Rule(replicas=4),),
    "empty": (Rule(mig=Mig(enabled=True)),),
}


@dataclass
class ScriptedNode:
    """Its GPUs offer nothing under a MIG rule, and fail the check `bad`, or one of their name."""

    pods: int = 0
    hardware: str = "h100"
    labels: dict = field(default_factory=dict)
    live: bool = True
    lacks: str = "bad"  # the program of this check
    says: dict = field(default_factory=dict)  # laid over its report
    offering: dict = field(default_factory=dict)  # likewise
    repairs: dict | None = None
    stored: GPUNodeRecord | None = None
    history: list = field(default_factory=list)  # each profile and checks that it has been given

    def report(self):
        spec, gpus = self.stored.spec, ["0", "1"]
        checks = {check.name for check in spec.checks}
        failing = (
            gpus
            if checks & {"bad", self.hardware, self.lacks}
            else ["1"]
            if "half" in checks
            else []
        )
        empty = any(rule.mig for rule in spec.purpose.rules)
        serving = [] if empty else [gpu for gpu in gpus if gpu not in failing]
        offering = {"hardware": self.hardware, "gpus": serving, "pods": self.pods}
        offering |= {"failing": dict.fromkeys(failing, "a check fails"), **self.offering}
        status = {
            "observedGeneration": self.stored.metadata.generation,
            "state": "failed" if failing == gpus else "success",
            "claimable": len(serving),
            "offering": offering,
            "gpus": [{"repairs": self.repairs}],
            "conditions": [{"type": "Settled", "status": "False", "message": "a check fails"}],
        }
        return msgspec.convert(status | self.says, AgentReport)


class ScriptedFleet:
    def __init__(self):
        self.now = 1_000_000_000.0
        self.nodes, self.profiles = {}, dict(PROFILES)
        self.policy = GPUPolicy(AnnotatedMetadata("default"))
        self.rollouts = RolloutCoordinator(PolicyStatus())
        self.left = set()

    def join(self, **nodes):
        self.nodes |= {name: ScriptedNode(**traits) for name, traits in nodes.items()}
        self.run()

    def edit(self, **spec):
        whole = msgspec.to_builtins(self.policy.spec) | spec
        self.policy = replace(self.policy, spec=msgspec.convert(whole, PolicySpec))
        self.run()

    def check(self, *checks):
        self.edit(validation={"checks": [{"name": name, "command": ["x"]} for name in checks]})

    def label(self, nodes, key, value):
        for name in nodes:
            self.nodes[name].labels[key] = value
        self.run()

    def resume(self, annotation):
        ids = ",".join(halt.id for halt in self.policy.status.halts)
        self.policy = replace(
            self.policy, metadata=AnnotatedMetadata("default", annotations={annotation: ids})
        )
        self.run()

    def change_leader(self):
        self.rollouts = RolloutCoordinator(self.policy.status)
        self.run()

    def delete(self, name):
        del self.nodes[name]
        self.rollouts.set_node(
            name, None, None, Catalog(self.policy.spec), {}, self.now, agent_ready=False
        )
        self.run()

    def wait(self, seconds):
        self.now += seconds
        self.run()

    def spec(self, name):
        return self.nodes[name].stored.spec

    def having(self, word):
        """Return the nodes that have this profile or check now."""
        return "".join(name for name, node in self.nodes.items() if word in node.history[-1])

    def ever_had(self, word):
        had = (name for name, node in self.nodes.items() if any(word in h for h in node.history))
        return "".join(had)

    def held(self):
        return "".join(name for name in self.nodes if self.spec(name).held_remedies)

    @property
    def halted(self):
        shown = halted_condition(self.policy.status.halts)
        return shown.message if shown.holds else ""

    def run(self):
        """Let the controller and the agents answer each other, for up to a second."""
        for _ in range(100):
            if self._round():
                continue
            if not (due := self.rollouts.next_due) or due > self.now + 1:
                return
            self.now = max(due, self.now)
        pytest.fail("the fleet does not come to rest")

    def _round(self):
        catalog, rollouts, records = Catalog(self.policy.spec, self.profiles), self.rollouts, {}
        before = [node.stored for node in self.nodes.values()], self.policy
        rollouts.set_policy(self.policy)
        for name, node in self.nodes.items():
            pairs = tuple(map("=".join, node.labels.items()))
            record = NodeRecord(name, labels=dict(node.labels), pairs=pairs)
            records[name] = record
            selected = rollouts.guard_selector(name, record, node.stored, self.now)
            rollouts.set_node(
                name, selected, node.stored, catalog, {}, self.now, agent_ready=node.live
            )
        rollouts.advance(self.now)
        for name, node in self.nodes.items():
            record = rollouts.guard_selector(name, records[name], node.stored, self.now)
            if role(record, node.stored, catalog.policy) is Role.UNSELECTED:
                node.stored = None
                self.left.add(name)
            else:
                spec = rollouts.directive(name).applied_to(
                    requested_spec(record, node.stored, catalog)
                )
                self._request(node, spec)
        summary = rollouts.summary()
        status = PolicyStatus(
            trials=summary.trials, halts=summary.halts, proven_revisions=summary.proven
        )
        self.policy = replace(self.policy, status=status)
        return before != ([node.stored for node in self.nodes.values()], self.policy)

    def _request(self, node, spec):
        stored = node.stored or GPUNodeRecord()
        if node.stored is None or spec != stored.spec:
            metadata = replace(stored.metadata, generation=stored.metadata.generation + 1)
            node.stored = replace(stored, metadata=metadata, spec=spec)
            node.history.append({spec.purpose.profile, *(check.name for check in spec.checks)})
        elif node.live:
            node.stored = replace(stored, status=node.report())


@pytest.fixture
def fleet(monkeypatch):
    scripted = ScriptedFleet()
    # The controller is given the time. The commands that preview a rollout read it themselves.
    monkeypatch.setattr(time, "time", lambda: scripted.now)
    return scripted
