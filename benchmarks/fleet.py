"""The controller with 500 and 5,000 nodes, against the real API server."""

import asyncio
import statistics
import time
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import msgspec

from benchmarks.fake_fleet import FakeFleet, fake_fleet, for_each
from benchmarks.figures import Figure
from benchmarks.harness import Object, cpu_seconds, local_controller, mebibytes, progress
from gpusteward.api import names
from gpusteward.kube.api import MERGE, Api
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE
from gpusteward_lab.cluster import audit, readiness

SMALL, LARGE = 500, 5000
_CHANGES = 12
_QUIET = 15  # renewals of the Lease
_NEW_LABEL = {"metadata": {"labels": {names.MODE: "container"}}}
_STATUS_DELAY = 0.7  # The policy's status follows after half a second.
_PATIENCE = 120


class Costs(NamedTuple):
    first_sync: float
    spec: Object  # that it gave each node
    peak: float
    cpu_for_a_change: float
    requests_for_a_change: float
    settled_writes: int


def fleet() -> list[Figure]:
    small, large = map(measure, (SMALL, LARGE))
    with fake_fleet(LARGE) as crowd:
        progress("Making the first sync's writes with a bare client")
        bare = asyncio.run(_bare_sync(crowd, large.spec))
    cpu = small.cpu_for_a_change
    return [
        Figure(f"Controller's peak memory, {SMALL} nodes", small.peak, "MiB"),
        Figure(f"Controller's peak memory, {LARGE} nodes", large.peak, "MiB", 160),
        Figure(f"Its CPU for a label change, {SMALL} nodes", cpu, "ms"),
        Figure(
            f"Its CPU for a label change, {LARGE} nodes",
            large.cpu_for_a_change,
            "ms",
            min(20, 1.5 * cpu),
        ),
        Figure(f"Its writes for that change, {SMALL} nodes", small.requests_for_a_change, ""),
        Figure(f"Its writes for that change, {LARGE} nodes", large.requests_for_a_change, ""),
        Figure(f"First sync, {LARGE} nodes", large.first_sync, "s", 1.5 * bare, bare),
        Figure(
            f"Writes but the Lease, during {_QUIET} of its renewals", large.settled_writes, "", 0
        ),
    ]


def measure(size: int, changes: int = _CHANGES, quiet: int = _QUIET) -> Costs:
    with fake_fleet(size) as crowd:
        return asyncio.run(_follow(crowd, changes, quiet))


async def _follow(crowd: FakeFleet, changes: int, quiet: int) -> Costs:
    log, size = audit.AuditLog(crowd.lab.audit_log), len(crowd.names)
    async with Api.connect(crowd.lab.kubeconfig) as api:
        progress(f"Registering {size} nodes")
        await for_each(crowd.names, partial(crowd.register, api))
        log.read_new()
        with local_controller(crowd.lab) as pid:
            first_sync = await _first_sync(log, size)
            spec = msgspec.json.decode(await api.get(GPU_NODE.path(crowd.names[0])))["spec"]
            progress(f"Synced in {first_sync:.0f} s. Starting their agents")
            await for_each(crowd.names, partial(crowd.start_agent, api))
            await _settled(api, size)
            peak = mebibytes(pid, "status", "VmHWM")
        progress(f"It took {peak:.0f} MiB. Restarting the controller")
        with local_controller(crowd.lab) as pid:
            await _idle(pid)
            await _prove_on_canary(api, crowd, crowd.names[-1])
            log.read_new()
            costs = [await _change(api, crowd, name, pid) for name in crowd.names[:changes]]
            requests = len(_but_the_lease(log.read_new())) / changes
            writes = await _writes_during(log, quiet)
            peak = max(peak, mebibytes(pid, "status", "VmHWM"))
    return Costs(first_sync, spec, peak, 1000 * statistics.median(costs), requests, writes)


async def _first_sync(log: audit.AuditLog, size: int) -> float:
    """From taking the Lease until each Node has its GPUNode, and the label that brings an agent."""
    writes: list[audit.ApiWrite] = []

    def done() -> bool:
        writes.extend(log.read_new())
        return (
            len({each.name for each in writes if each.resource == "nodes" and each.accepted})
            >= size
        )

    await _poll(done)
    last = next(each for each in reversed(writes) if each.resource == "nodes")
    return (
        datetime.fromisoformat(last.time) - datetime.fromisoformat(writes[0].time)
    ).total_seconds()


async def _writes_during(log: audit.AuditLog, renewals: int) -> int:
    writes: list[audit.ApiWrite] = []

    def done() -> bool:
        writes.extend(log.read_new())
        return len(writes) - len(_but_the_lease(writes)) >= renewals

    await _poll(done)
    return len(_but_the_lease(writes))


async def _bare_sync(crowd: FakeFleet, spec: Object) -> float:
    async def write(name: str) -> None:
        owner = {**NODE.header, "name": name, "uid": "0"}
        metadata = {"name": name, "ownerReferences": [owner]}
        await api.apply(
            GPU_NODE.path(name), {**GPU_NODE.header, "metadata": metadata, "spec": spec}
        )
        labelled = {"name": name, "labels": {names.PRESENT: names.UNSEEN}}
        await api.apply(NODE.path(name), {**NODE.header, "metadata": labelled})

    async with Api.connect(crowd.lab.kubeconfig) as api:
        await for_each(crowd.names, partial(crowd.register, api))
        started = time.monotonic()
        await for_each(crowd.names, write)
        return time.monotonic() - started


async def _prove_on_canary(api: Api, crowd: FakeFleet, name: str) -> None:
    """Make the change once, so that the nodes which are measured need no trial of their own.

    A canary's request is rewritten when its trial ends, and its agent must answer that too.
    """
    await api.send("PATCH", NODE.path(name), _NEW_LABEL, MERGE)
    async with asyncio.timeout(_PATIENCE):
        while True:
            found = msgspec.json.decode(await api.get(GPU_NODE.path(name)))
            spec = found["spec"]
            if found["status"]["observedGeneration"] != found["metadata"]["generation"]:
                await crowd.answer(api, name)
            elif "mode" in spec.get("purpose", {}) and "trial" not in spec.get("rollout", {}):
                break
            await asyncio.sleep(0.1)
    await asyncio.sleep(2 * _STATUS_DELAY)
    await _settled(api, len(crowd.names))


async def _change(api: Api, crowd: FakeFleet, name: str, pid: int) -> float:
    """Return the CPU time from a new label, through pending, to success in the policy's status."""

    async def state_becomes(state: str) -> None:
        while state != msgspec.json.decode(await api.get(path))["metadata"]["labels"][names.STATE]:
            await asyncio.sleep(0.01)

    before, path = cpu_seconds(pid), NODE.path(name)
    async with asyncio.timeout(_PATIENCE):
        await api.send("PATCH", path, _NEW_LABEL, MERGE)
        await state_becomes("pending")
        await crowd.answer(api, name)
        await state_becomes("success")
    await asyncio.sleep(_STATUS_DELAY)
    return cpu_seconds(pid) - before


async def _settled(api: Api, size: int) -> None:
    async with asyncio.timeout(900):
        while True:
            policy = msgspec.json.decode(await api.get(GPU_POLICY.path("default")))
            settled = readiness.condition(policy, names.SETTLED).get("status") == "True"
            if settled and policy["status"]["readyNodes"] == size:
                return
            await asyncio.sleep(1)


async def _idle(pid: int) -> None:
    """Wait until it has read the fleet, and has gone through it."""
    used = [0.0]

    def rests() -> bool:
        used.append(cpu_seconds(pid))
        return len(used) > 5 and used[-1] - used[-4] < 0.05

    await _poll(rests)


async def _poll(holds: Callable[[], bool]) -> None:
    async with asyncio.timeout(900):
        while not holds():
            await asyncio.sleep(1)


def _but_the_lease(writes: Sequence[audit.ApiWrite]) -> list[audit.ApiWrite]:
    return [each for each in writes if each.resource != "leases"]
