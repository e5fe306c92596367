"""What the controller tells Prometheus."""

import asyncio
import dataclasses
import json
import time

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import GPU_READY, SETTLED, condition
from gpusteward.api.labels import READY_LABEL, STATE_LABEL
from gpusteward.api.meta import timestamp
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Disruption, PolicySpec
from gpusteward.api.steps import DisruptionGrant, DisruptionRequest
from gpusteward.clock import Clock
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.metrics import MAX_NAMED_NODES, LeaderState, Metrics
from gpusteward.controller.node_spec import Catalog, requested_spec
from gpusteward.controller.policy_status import FleetCounts
from gpusteward.kube.api import ApiError, Page
from gpusteward.kube.queue import KeyedQueue
from tests.support import until
from tests.unit.controller.test_disruption import coordinator
from tests.unit.controller.test_repair_rollout import report

CATALOG = Catalog(PolicySpec())


class Leader:
    def __init__(self, api=None):
        self.leading, self.informed = True, True
        self.disruptions = coordinator(api)
        self.state = LeaderState(FleetCounts(), self.disruptions.budget, {}, {}, [])
        self.metrics = Metrics(
            lambda: self.leading, lambda: self.state if self.informed else None, Clock()
        )

    def add(self, name, state="success", reason="Offered", ready="Proven"):
        labels = {STATE_LABEL: state, READY_LABEL: str(ready == "Proven").lower()}
        shown = (condition(GPU_READY, ready == "Proven", ready, ""),) if ready else ()
        node = NodeRecord(name, labels=labels, conditions=shown)
        settled = condition(SETTLED, state == "success", reason, "")
        gpu_node = GPUNodeRecord(status=AgentReport(state=state, conditions=(settled,)))
        gpu_node = replace(gpu_node, spec=requested_spec(node, gpu_node, CATALOG))
        self.state.nodes[name], self.state.gpu_nodes[name] = node, gpu_node
        self.state.fleet.update(name, node, gpu_node, CATALOG, time.time())

    def restore(self, **grants):
        for name, (stage, age) in grants.items():
            spec = NodeSpec(grant=DisruptionGrant("x", stage, timestamp(later_by=-age)))
            self.state.gpu_nodes[name] = GPUNodeRecord(spec=spec)
        self.disruptions.restore(self.state.gpu_nodes)

    def read(self, name):
        """Return a metric's values, by its labels' values in the order of their names."""
        return {
            " ".join(sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.metrics.render().decode())
            for sample in family.samples
            if sample.name == f"gpusteward_{name}"
        }

    def gain(self, name, before):
        return {key: n - before[key] for key, n in self.read(name).items() if n != before[key]}


def test_nodes_are_counted_and_those_in_trouble_are_named():
    leader = Leader()
    leader.add("fine")
    leader.add("left-alone", ready="NoManagedGPU")
    leader.add("drained", ready="Drained")
    leader.add("dead", ready="OffBus")
    leader.add("refused", "failed", "NoIOMMU")
    leader.add("silent", "pending", ready="AgentNotReady")
    leader.add("new", "pending", "Discovering", ready="")
    assert {key: count for key, count in leader.read("nodes").items() if count} == {
        "true success": 1,
        "false success": 3,
        "true failed": 1,
        "false pending": 2,
    }
    assert set(leader.read("node_unready")) == {"dead OffBus", "silent AgentNotReady"}
    assert set(leader.read("node_unsettled")) == {
        "refused NoIOMMU failed",
        "silent AgentNotReady pending",
        "new Discovering pending",
    }


@pytest.mark.parametrize(("leading", "informed"), [(False, True), (True, False)])
def test_only_an_informed_leader_speaks_for_the_fleet(leading, informed):
    leader = Leader()
    leader.add("a", "failed")
    leader.leading, leader.informed = leading, informed
    assert leader.read("leader") == {"": leading}
    assert not any(map(leader.read, ("nodes", "node_unsettled", "budget_places")))


def test_a_scrape_stays_small_and_quick_when_five_thousand_nodes_are_in_trouble():
    leader = Leader()
    for number in range(5000):
        leader.add(f"node-{number}", ("pending", "failed")[number % 2], "Why", ready="OffBus")
    started = time.process_time()
    page = leader.metrics.render()
    assert time.process_time() - started < 0.25
    assert len(page) < 50_000
    assert sum(leader.read("nodes").values()) == 5000
    assert len(leader.read("node_unready")) == MAX_NAMED_NODES


BUDGETS = {
    "nobody waits": (1, {"a": ("Cleared", 900)}, 0),
    "since the slot was given": (1, {"a": ("Cleared", 600), "b": ("Queued", 900)}, 600),
    "since the first came": (1, {"a": ("Granted", 900), "b": ("Queued", 300)}, 300),
    "one slot turns over": (
        2,
        {"a": ("Cleared", 900), "b": ("Granted", 60), "c": ("Queued", 900)},
        60,
    ),
    "a slot is about to be given": (2, {"a": ("Cleared", 900), "c": ("Queued", 900)}, 0),
}


@pytest.mark.parametrize(("size", "grants", "blocked"), BUDGETS.values(), ids=BUDGETS)
def test_a_new_leader_knows_how_long_the_budget_has_been_blocked(size, grants, blocked):
    leader = Leader()
    leader.state.budget.resize(size)
    leader.restore(**grants)
    queued = sum(stage == "Queued" for stage, _ in grants.values())
    counts = [leader.read(f"budget_{name}") for name in ("places", "used_places", "queued_nodes")]
    assert [count[""] for count in counts] == [size, len(grants) - queued, queued]
    assert leader.read("budget_blocked_seconds")[""] == pytest.approx(blocked, abs=20)


def test_a_node_that_waits_for_work_is_neither_unready_nor_blocks_the_budget():
    leader = Leader()
    leader.add("a", "pending", "Emptying", ready="Emptying")
    leader.restore(a=("Granted", 7200), b=("Queued", 7200))
    assert (set(leader.read("node_unready")), leader.read("node_awaiting_work_seconds")) == (
        {"a Emptying"},
        {},
    )
    grant = replace(leader.state.gpu_nodes["a"].spec.grant, blocked_by="Work")
    leader.state.gpu_nodes["a"] = GPUNodeRecord(spec=NodeSpec(grant=grant))
    assert (leader.read("node_unready"), leader.read("budget_blocked_seconds")) == ({}, {"": 0})
    assert leader.read("node_awaiting_work_seconds") == {"a": pytest.approx(7200, abs=20)}


def test_a_halt_is_named_with_its_cause_and_a_remedys_with_the_reason_of_its_verdicts(fleet):
    fleet.join(a={"pods": 1}, b={"pods": 2}, c={"pods": 3})
    fleet.check("bad")
    fleet.wait(120)
    report(fleet, "abc", "Pending")
    report(fleet, "a", "Failed")
    leader = Leader()
    leader.state = dataclasses.replace(leader.state, halts=fleet.policy.status.halts)
    assert leader.read("rollout_halted") == {
        "a check fails Revision a  validation.checks": 2,
        "after 2 x ResetGPU Remedy a WrongResult the remedy for WrongResult": 2,
    }


def test_a_change_is_counted_once_and_not_again_by_the_next_leader():
    leader = Leader()
    before = leader.read("changes_total")
    leader.restore(old=("Cleared", 0))
    for name, stages in {
        "old": (None,),
        "done": ("Queued", "Granted", "Granted", "Cleared", None, None),
        "blocked": ("Granted", "Queued", "Queued"),
    }.items():
        for stage in stages:
            leader.disruptions.grant_written(
                name, stage and DisruptionGrant("x", stage, timestamp())
            )
    assert leader.gain("changes_total", before) == {"granted": 2, "ended": 2, "given_up": 1}


@pytest.mark.parametrize(("code", "gain"), [(0, {"evicted": 1}), (429, {"refused": 1}), (404, {})])
async def test_evictions_are_counted_by_their_result(code, gain):
    class OnePod:
        async def pages(self, *_):
            spec = {"containers": [{"resources": {"limits": {"amd.com/gpu": "1"}}}]}
            pod = {"metadata": {"name": "x", "namespace": "default"}, "spec": spec}
            yield Page(None, [json.dumps(pod).encode()])

        async def send(self, *_, **__):
            if code:
                raise ApiError(code, "no")

    leader = Leader(OnePod())
    before = leader.read("evictions_total")
    gpu_node = GPUNodeRecord(
        spec=NodeSpec(grant=DisruptionGrant("x", "Granted", timestamp())),
        status=AgentReport(
            ask=DisruptionRequest("x", "", ("gpu",), pods=("default/x",), withdrawn=True)
        ),
    )
    rules = Disruption(force=True)
    await leader.disruptions.reconcile(
        NodeRecord("n"), gpu_node, rules, Clock().now(), agent_ready=True
    )
    assert leader.gain("evictions_total", before) == gain


async def test_a_queue_shows_its_depth_its_runs_and_the_keys_that_keep_failing():
    errors = {"raced": [ApiError(409, "")], "broken": [ApiError(403, "")] * 5}

    async def reconcile(key):
        if errors[key]:
            raise errors[key].pop()
        await mended.wait()

    leader, mended = Leader(), asyncio.Event()
    leader.state.queues.append(queue := KeyedQueue(reconcile, "counted", first_retry=0.001))
    before = leader.read("reconciles_total")
    for key in errors:
        queue.add(key)
    assert leader.read("queue_depth") == {"counted": 2}
    task = asyncio.create_task(queue.run(workers=2))
    await until(lambda: leader.read("queue_failing") == {"counted": 1})
    mended.set()
    runs = {"counted success": 2, "counted raced": 1, "counted error": 5}
    await until(lambda: leader.gain("reconciles_total", before) == runs)
    task.cancel()
    assert leader.read("queue_failing") == leader.read("queue_depth") == {"counted": 0}
    assert leader.read("reconcile_duration_seconds_count")["counted"] == 8
