"""Carries out scenarios. Each is undone by reverting what it did, with no order to any node."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from gpusteward.api import names
from gpusteward.api.policy import POLICY_NAME
from gpusteward.kube.api import MERGE
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_POLICY, GPU_PROFILE
from gpusteward_lab import operands
from gpusteward_lab.chaos import fleet, scenarios
from gpusteward_lab.chaos.fleet import Object
from gpusteward_lab.chaos.mishaps import Striker
from gpusteward_lab.chaos.promises import EVIDENCE, ONE_NODE, WORK, Judge
from gpusteward_lab.chaos.steps import Step
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.lab import Lab

_POLICY = GPU_POLICY.path(POLICY_NAME)
_JOBS = "/apis/batch/v1/namespaces/default/jobs"
_RENEWALS = 2  # of the Lease, with no other write

# How long a canary may fail before it is given up.
_IMPATIENT = {"healing": {"stallAfter": "3s"}}
# As by default, every GPU is probed again before the first one's probation can end.
_PROBING = {
    "validation": {"interval": "2s"},
    "healing": {"attempts": 1, "backoff": "3s", "stableAfter": "5s"},
}
# There is one place, and the repair needs it, since no pod leaves the dead GPU before then.
_ONE_PLACE = {"disruption": {"maxUnavailable": 1, "deadGPUs": "Wait"}}
_NO_REMEDY = {"healing": {"reset": False, "driverRestart": False}}


def _check(*command: str) -> Object:
    return {"validation": {"checks": [{"name": "mistaken", "command": command}]}}


def _driver(version: str) -> Object:
    return {"operands": {operands.DRIVER: {"version": version}}}


_POLICY_EDITS: Mapping[str, Object] = {
    "failing-check": _check("modinfo", "-F", "version", "no_such_module"),
    "missing-check": _check("dcgmi", "diag"),
    "empty-selector": {"nodeSelector": {"example.com/pool": "none"}},
    "bad-driver": _driver(operands.BAD_VERSION),
    "missing-driver": _driver("590.1.1"),
}


@dataclass(frozen=True)
class Script:
    """One scenario. `until` waits until nothing is missing, and has all that happens judged."""

    step: Step
    lab: Lab
    judge: Judge
    striker: Striker
    policies: Informer[Object]
    gpu_nodes: Informer[Object]
    until: Callable[[Callable[[], str]], Awaitable[None]]

    async def run(self) -> None:
        name, judge = self.step.action, self.judge
        nodes = scenarios.targets(name, judge.nodes)
        with_tenants = [node for node in nodes if judge.nodes[node].layouts]
        await self.until(lambda: _list("no tenant has started on", with_tenants, self._is_empty))
        judge.expect(self.step)
        match name:
            case "false-alarm":
                await self._false_alarm(nodes)
            case "empty-profile":
                await self._empty_profile(judge.nodes[nodes[0]].profile(fleet.SLOTS[0]))
            case "harmful-label":
                await self._harmful_label(nodes)
            case "waiting-job":
                await self._waiting_job(nodes[0], nodes[-1])
            case "dead-gpus":
                await self._dead_gpus(nodes)
            case _:
                async with self._policy_with(_POLICY_EDITS[name] | _IMPATIENT):
                    await self._halts(restores=True)

    async def _false_alarm(self, nodes: list[str]) -> None:
        await self._fault(nodes, "compute-broken")
        async with self._policy_with(_PROBING):
            await self._halts(restores=False)
            self.judge.check_evictions_had_remedies()
            await self._fault(nodes, "compute-broken", clear=True)
            await self.until(self._not_restored)

    async def _empty_profile(self, profile: str) -> None:
        rules = [{"mig": {"enabled": True}}]  # with no `devices`
        path = GPU_PROFILE.path(profile)
        await self.striker.send("PATCH", path, {"spec": {"gpus": rules}}, MERGE)
        await self._halts(restores=True)
        await self.striker.put_profile(profile)

    async def _harmful_label(self, nodes: list[str]) -> None:
        label, kinds = self.striker.label, self.judge.nodes
        await asyncio.gather(*(label(node, {names.PROFILE: fleet.NOTHING}) for node in nodes))
        await self._halts(restores=False)  # On one node, its own label is obeyed.
        await asyncio.gather(*(label(node, fleet.first_labels(kinds[node])) for node in nodes))

    async def _waiting_job(self, busy: str, broken: str) -> None:
        judge, job = self.judge, fleet.job(busy)
        name, kind = job["metadata"]["name"], judge.nodes[busy]

        def not_started() -> str:
            started = any(pod.startswith(f"{name}-") for pod in judge.ran)
            return "" if started else f"{name} has not started"

        def is_offered(node: str) -> bool:
            return node not in judge.samples or bool(judge.samples[node].offered(0))

        def is_broken(node: str) -> bool:
            return node not in judge.samples or not judge.samples[node].census.gpus[0].usable

        def is_pending(node: str) -> bool:
            return bool(self.gpu_nodes.items[node]["status"]["state"] != "success")

        async with self._policy_with(_ONE_PLACE):
            judge.budget = 1
            await self.striker.send("POST", _JOBS, job)
            await self.until(not_started)
            await self._strike(Step("relabel", busy, kind.profile(fleet.SLOTS[1])))
            await self._keeps(WORK, "new pods could get the GPU of", [busy], is_offered)
            await self._midway()
            await self._strike(Step("fault", broken, scenarios.DEAD))
            await self._keeps(WORK, "the repair queues behind a job, on", [broken], is_broken)
            await self.striker.send("DELETE", f"{_JOBS}/{name}", propagationPolicy="Background")
            await self._keeps(WORK, "the change has not ended with its job, on", [busy], is_pending)
            judge.budget = fleet.BUDGET
        await self._strike(Step("relabel", busy, kind.profile(fleet.SLOTS[0])))

    async def _dead_gpus(self, nodes: list[str]) -> None:
        def may_reset(node: str) -> bool:
            found = self.gpu_nodes.items[node]
            current = found["status"]["observedGeneration"] == found["metadata"]["generation"]
            return not current or found["spec"]["healing"].get("reset", True)

        def has_pod(node: str) -> bool:
            return not self._is_empty(node)

        async with self._policy_with(_NO_REMEDY):
            await self.until(lambda: _list("the policy has not reached", nodes, may_reset))
            for node in nodes:
                await self._strike(Step("fault", node, scenarios.DEAD))
            await self._midway()
            await self._keeps(EVIDENCE, "a pod stays on the dead GPU of", nodes, has_pod)

    async def _halts(self, *, restores: bool) -> None:
        """Wait until the mistake has stopped, and says so. With `restores`, no node lacks a GPU."""
        judge = self.judge

        def halted() -> bool:
            policy = self.policies.items[POLICY_NAME]
            return condition(policy, names.HALTED).get("status") == "True"

        def spreading() -> str:
            if not halted():
                return f"promise {ONE_NODE}: the policy does not say {names.HALTED}"
            return (self._not_restored() if restores else "") or self._writing()

        def unnoticed() -> str:
            assert judge.blast_radius
            return "" if judge.blast_radius.nodes or halted() else spreading()

        await self.until(unnoticed)
        await self._midway()
        await self.until(spreading)

    async def _midway(self) -> None:
        """Kill the leader if the step says so, and wait for the next."""
        if self.step.detail == "kill-leader":
            await self.striker.depose(kill=True)
            await self.until(lambda: "")  # its last renewals are heard
            self.judge.renewals_since_write = 0
            await self.until(self._writing)

    def _writing(self) -> str:
        quiet = self.judge.renewals_since_write >= _RENEWALS
        return "" if quiet else f"promise {ONE_NODE}: the writes go on, or nobody leads"

    def _not_restored(self) -> str:
        assert self.judge.blast_radius
        nodes = self.judge.blast_radius.not_restored(self.judge.samples)
        return _list(f"promise {ONE_NODE}: devices have not come back on", nodes, bool)

    def _is_empty(self, node: str) -> bool:
        sample = self.judge.samples.get(node)
        return sample is not None and not (sample.pods(0) or sample.claimants(0))

    async def _keeps(
        self, promise: str, complaint: str, nodes: list[str], fails: Callable[[str], bool]
    ) -> None:
        await self.until(lambda: _list(f"promise {promise}: {complaint}", nodes, fails))

    async def _strike(self, step: Step) -> None:
        self.judge.expect(step)
        await self.striker.strike(step)

    async def _fault(self, nodes: list[str], fault: str, *, clear: bool = False) -> None:
        calls = (self.lab.hardware(node).fault for node in nodes)
        await asyncio.gather(*(asyncio.to_thread(call, fault, 0, clear) for call in calls))

    @contextlib.asynccontextmanager
    async def _policy_with(self, edit: Object) -> AsyncIterator[None]:
        """After a breach the edit stays, so that the objects show what went wrong."""
        spec = self.policies.items[POLICY_NAME]["spec"]
        await self.striker.send("PATCH", _POLICY, {"spec": edit}, MERGE)
        yield
        revert = [{"op": "replace", "path": "/spec", "value": spec}]
        await self.striker.send("PATCH", _POLICY, revert, "application/json-patch+json")


def _list(complaint: str, nodes: Iterable[str], fails: Callable[[str], bool]) -> str:
    failing = ", ".join(filter(fails, nodes))
    return failing and f"{complaint} {failing}"
