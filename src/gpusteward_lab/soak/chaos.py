"""The chaos schedule: for each seed, scenarios and then random steps, on a fleet of every kind.

Steps do not wait for each other. A scenario runs alone in a settled fleet, and ends by reverting
what it did, with no order to any node.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence

from gpusteward.api.conditions import HALTED
from gpusteward.api.labels import PROFILE_LABEL
from gpusteward.api.policy import POLICY_NAME
from gpusteward.kube.api import MERGE
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, GPU_PROFILE, NODE, POD
from gpusteward_lab import operands
from gpusteward_lab.cluster.audit import AuditLog
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.soak import fleet, invariants
from gpusteward_lab.soak.fleet import NodeKind, Object
from gpusteward_lab.soak.invariants import EVIDENCE, ONE_NODE, WORK_KEPT, FleetChecker
from gpusteward_lab.soak.runner import Runner, Schedule, poll
from gpusteward_lab.soak.steps import FATAL_FAULT, SCENARIOS, Step, scenario_nodes

_SETTLE_TIMEOUT = 150
_POLL_INTERVAL = 1.0
_JOBS = "/apis/batch/v1/namespaces/default/jobs"
_CHART_VALUES = (
    "controller.replicas=2",
    f"policy.disruption.maxUnavailable={fleet.BUDGET}",
    # However often a GPU breaks, it is repaired, and its record soon ends.
    "policy.healing.maxFlaps=0,policy.healing.attempts=100",
    "policy.healing.backoff=1s,policy.healing.stableAfter=2s",
)


def _add_check(*command: str) -> Object:
    return {"validation": {"checks": [{"name": "mistaken", "command": command}]}}


# The scenarios that are one bad edit of the policy.
_BAD_EDITS: Mapping[str, Object] = {
    "failing-check": _add_check("modinfo", "-F", "version", "no_such_module"),
    "missing-check": _add_check("dcgmi", "diag"),
    "empty-selector": {"nodeSelector": {"example.com/pool": "none"}},
    "bad-driver": {"operands": {operands.DRIVER: {"version": operands.BAD_VERSION}}},
    "missing-driver": {"operands": {operands.DRIVER: {"version": "590.1.1"}}},
}


def schedule(nodes: Mapping[str, NodeKind], seeds: Mapping[int, Sequence[Step]]) -> Schedule[None]:
    """Return the schedule that plays each seed's steps in turn, on one fleet."""

    async def play(runner: Runner) -> None:
        player = _Player(runner, nodes)
        for seed, steps in seeds.items():
            started = time.monotonic()
            await player.play_seed(seed, steps)
            runner.report(f"Seed {seed} passed in {time.monotonic() - started:.0f} s")

    return Schedule(nodes, fleet.chaos_manifests(nodes), play, _CHART_VALUES)


class _Player:
    """Injects steps, and passes every change, write and sample to a FleetChecker."""

    def __init__(self, runner: Runner, nodes: Mapping[str, NodeKind]) -> None:
        self._runner, self._injector, self._kinds = runner, runner.injector, nodes
        self._checker = checker = FleetChecker(nodes)
        self._audit_log = AuditLog(runner.lab.audit_log)
        self._kills_leader = False  # in the middle of the present scenario
        self._nodes = runner.watch(NODE, lambda _, old, new: checker.check_node(old, new))
        self._gpu_nodes = runner.watch(GPU_NODE, self._on_gpu_node)
        self._policies = runner.watch(GPU_POLICY)
        runner.watch(POD, lambda _key, _old, new: checker.note_pod(new))

    def _on_gpu_node(self, name: str, *_: object) -> None:
        self._checker.check_gpu_node(name, self._gpu_nodes.items)

    async def play_seed(self, seed: int, steps: Sequence[Step]) -> None:
        """Restore the initial profiles and labels, so that a seed replays alone, and play it."""
        runner = self._runner
        runner.position = f"before seed {seed}"
        self._checker.reset()
        for name, layout in self._checker.layouts.items():
            await self._injector.put_profile(name, layout)
        for name, kind in self._kinds.items():
            await self._injector.label(name, kind.initial_labels)
        await self._settle()
        async with asyncio.TaskGroup() as group:
            remainders = []
            scenarios_first = sorted(steps, key=lambda step: step.action not in SCENARIOS)
            for number, step in enumerate(scenarios_first, 1):
                runner.position = f"seed {seed}, step {number} ({step})"
                runner.report(f"  {runner.position}")
                if step.action in SCENARIOS:
                    await self._play_scenario(step)
                    self._checker.renewals_since_write = 0  # The revert has only just been made.
                    await self._settle()
                    continue
                self._checker.expect(step)
                if remainder := await self._injector.inject(step):
                    remainders.append(group.create_task(remainder))
                await asyncio.sleep(step.pause)
                await self._check()
            runner.position = f"seed {seed}, after its last step"
            while not all(task.done() for task in remainders):
                await asyncio.wait(remainders, timeout=_POLL_INTERVAL)
                await self._check()
        if any(step.action not in SCENARIOS for step in steps):
            await self._settle()

    async def _check(self) -> None:
        """Check new samples and writes. Writes are read first, so the samples show their causes."""
        writes = self._audit_log.read_new()
        samples = await asyncio.gather(*map(self._runner.sample, self._kinds))
        for name, sample in zip(self._kinds, samples, strict=True):
            self._checker.check_sample(name, sample)
        for write in writes:
            self._checker.check_write(write)
        self._injector.leader = self._checker.leader

    async def _until(self, unmet: Callable[[], str]) -> None:
        async def check() -> str:
            await self._check()
            return unmet()

        await poll(check, _SETTLE_TIMEOUT, _POLL_INTERVAL)

    async def _until_none(self, fails: Callable[[str], bool], nodes: list[str], text: str) -> None:
        """Wait until none of the nodes fails. The error is `text` and the nodes that still do."""
        await self._until(lambda: _naming(text, filter(fails, nodes)))

    async def _settle(self) -> None:
        """Wait until every node has reached its request, nothing is halted, and writes stop."""

        def unmet() -> str:
            for name in self._kinds:
                objects = self._nodes.items.get(name), self._gpu_nodes.items.get(name)
                if reason := self._checker.why_unsettled(name, *objects):
                    self._checker.renewals_since_write = 0
                    return f"{invariants.RESUMES}: {name} has not settled, as {reason}"
            if halt := self._halt():
                return f"{ONE_NODE}: a halt outlasts its cause: {halt['message']}"
            quiet = self._checker.renewals_since_write >= 3
            return "" if quiet else f"{invariants.QUIET}: the writes go on"

        await self._until(unmet)
        self._checker.mark_settled()

    async def _play_scenario(self, step: Step) -> None:
        nodes = scenario_nodes(step.action, self._kinds)
        with_tenants = [node for node in nodes if self._kinds[node].layouts]
        await self._until_none(self._has_no_tenant, with_tenants, "no tenant has started on")
        self._checker.expect(step)
        self._kills_leader = step.detail == "kill-leader"
        match step.action:
            case "false-alarm":
                await self._false_alarm(nodes)
            case "empty-profile":
                profile = self._kinds[nodes[0]].initial_labels[PROFILE_LABEL]
                edit = {"spec": {"gpus": [{"mig": {"enabled": True}}]}}  # with no `devices`
                await self._injector.send("PATCH", GPU_PROFILE.path(profile), edit, MERGE)
                await self._await_halt(restored=True)
                await self._injector.put_profile(profile)
            case "harmful-label":
                label, harmful = self._injector.label, {PROFILE_LABEL: fleet.EXCLUDING_PROFILE}
                await asyncio.gather(*(label(node, harmful) for node in nodes))
                await self._await_halt(restored=False)  # One node obeys its own label.
                await asyncio.gather(*(label(n, self._kinds[n].initial_labels) for n in nodes))
            case "waiting-job":
                await self._waiting_job(busy=nodes[0], broken=nodes[-1])
            case "dead-gpus":
                await self._dead_gpus(nodes)
            case _:
                canary_timeout = {"healing": {"stallAfter": "3s"}}
                async with self._policy_edit(_BAD_EDITS[step.action] | canary_timeout):
                    await self._await_halt(restored=True)

    async def _false_alarm(self, nodes: list[str]) -> None:
        """Fail the probe on GPUs that work, and later let it pass again."""
        set_fault = self._injector.set_fault
        await asyncio.gather(*(set_fault(node, "compute-broken", 0) for node in nodes))
        # As by default, every GPU is probed again before the first one's probation can end.
        healing = {"attempts": 1, "backoff": "3s", "stableAfter": "5s"}
        async with self._policy_edit({"validation": {"interval": "2s"}, "healing": healing}):
            await self._await_halt(restored=False)
            self._checker.check_evictions_had_repairs()
            await asyncio.gather(*(set_fault(n, "compute-broken", 0, clear=True) for n in nodes))
            await self._until(self._not_restored)

    async def _waiting_job(self, busy: str, broken: str) -> None:
        """Make a MIG change wait for a Job, in a budget of one, and break another node's GPU."""
        checker, samples, job = self._checker, self._checker.samples, fleet.job(busy)
        name, kind = job["metadata"]["name"], self._kinds[busy]

        def not_started() -> str:
            started = any(pod.startswith(f"{name}-") for pod in checker.started_pods)
            return "" if started else f"{name} has not started"

        # The repair needs the only slot, since no pod leaves the dead GPU before then.
        async with self._policy_edit({"disruption": {"maxUnavailable": 1, "deadGPUs": "Wait"}}):
            checker.budget = 1
            await self._injector.send("POST", _JOBS, job)
            await self._until(not_started)
            await self._inject(Step("relabel", busy, kind.profile(fleet.SLOTS[1])))
            await self._until_none(
                lambda node: node not in samples or bool(samples[node].healthy(0)),
                [busy],
                f"{WORK_KEPT}: new pods could get the GPU of",
            )
            await self._maybe_kill_leader()
            await self._inject(Step("fault", broken, FATAL_FAULT))
            await self._until_none(
                lambda node: node not in samples or not samples[node].hardware.gpus[0].usable,
                [broken],
                f"{WORK_KEPT}: the repair queues behind a job, on",
            )
            await self._injector.send("DELETE", f"{_JOBS}/{name}", propagationPolicy="Background")
            await self._until_none(
                lambda node: self._gpu_nodes.items[node]["status"]["state"] != "success",
                [busy],
                f"{WORK_KEPT}: the change has not ended with its job, on",
            )
            checker.budget = fleet.BUDGET
        await self._inject(Step("relabel", busy, kind.profile(fleet.SLOTS[0])))

    async def _dead_gpus(self, nodes: list[str]) -> None:
        """Kill GPUs under their tenants with every repair disabled, and see the tenants go."""

        def may_reset(name: str) -> bool:
            node = self._gpu_nodes.items[name]
            current = node["status"]["observedGeneration"] == node["metadata"]["generation"]
            return not current or node["spec"]["healing"].get("reset", True)

        async with self._policy_edit({"healing": {"reset": False, "driverRestart": False}}):
            await self._until_none(may_reset, nodes, "the policy has not reached")
            for node in nodes:
                await self._inject(Step("fault", node, FATAL_FAULT))
            await self._maybe_kill_leader()
            text = f"{EVIDENCE}: a pod stays on the dead GPU of"
            await self._until_none(lambda node: not self._has_no_tenant(node), nodes, text)

    async def _await_halt(self, *, restored: bool) -> None:
        """Wait until the policy says Halted and writes stop; with `restored`, for all devices."""
        radius = self._checker.blast_radius
        assert radius

        def spreading() -> str:
            if not self._halt():
                return f"{ONE_NODE}: the policy does not say {HALTED}"
            return (self._not_restored() if restored else "") or self._still_writing()

        await self._until(lambda: "" if radius.nodes or self._halt() else spreading())
        await self._maybe_kill_leader()
        await self._until(spreading)

    async def _maybe_kill_leader(self) -> None:
        """Kill the leader if the scenario's step says so, and wait for the next leader."""
        if self._kills_leader:
            await self._injector.depose_leader(kill=True)
            await self._check()  # This reads the old leader's last renewals.
            self._checker.renewals_since_write = 0
            await self._until(self._still_writing)

    def _halt(self) -> Mapping[str, str] | None:
        """Return the policy's Halted condition, if it is true."""
        halt = condition(self._policies.items.get(POLICY_NAME, {}), HALTED)
        return halt if halt.get("status") == "True" else None

    def _still_writing(self) -> str:
        quiet = self._checker.renewals_since_write >= 2
        return "" if quiet else f"{ONE_NODE}: the writes go on, or nobody leads"

    def _not_restored(self) -> str:
        assert self._checker.blast_radius
        nodes = self._checker.blast_radius.not_restored(self._checker.samples)
        return _naming(f"{ONE_NODE}: devices have not come back on", nodes)

    def _has_no_tenant(self, node: str) -> bool:
        sample = self._checker.samples.get(node)
        return sample is not None and not (sample.pods(0) or sample.claimants(0))

    async def _inject(self, step: Step) -> None:
        self._checker.expect(step)
        await self._injector.inject(step)

    @contextlib.asynccontextmanager
    async def _policy_edit(self, edit: Object) -> AsyncIterator[None]:
        """Edit the policy for a block. After a failure the edit stays, for the saved objects."""
        path, spec = GPU_POLICY.path(POLICY_NAME), self._policies.items[POLICY_NAME]["spec"]
        await self._injector.send("PATCH", path, {"spec": edit}, MERGE)
        yield
        revert = [{"op": "replace", "path": "/spec", "value": spec}]
        await self._injector.send("PATCH", path, revert, "application/json-patch+json")


def _naming(text: str, nodes: Iterable[str]) -> str:
    """Return the text followed by the nodes, or "" if there are none."""
    listed = ", ".join(nodes)
    return listed and f"{text} {listed}"
