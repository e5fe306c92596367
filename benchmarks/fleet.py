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
from gpusteward.api.conditions import SETTLED
from gpusteward.api.labels import MODE_LABEL, PRESENT_LABEL, PRESENT_UNKNOWN, STATE_LABEL
from gpusteward.kube.api import MERGE, Api
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, NODE
from gpusteward_lab.cluster import audit, readiness

SMALL, LARGE = 500, 5000
_CHANGES = 12
_QUIET_RENEWALS = 15  # of the Lease
_NEW_LABEL = {"metadata": {"labels": {MODE_LABEL: "container"}}}
_STATUS_DELAY = 0.7  # The policy's status follows after half a second.
_TIMEOUT = 120


class Costs(NamedTuple):
    """What the controller needs for a fleet of one size."""

    first_sync: float  # seconds
    spec: Object  # that the controller gave each node
    peak: float  # MiB
    cpu_for_a_change: float  # ms
    requests_for_a_change: float
    settled_writes: int


def fleet() -> list[Figure]:
    """Measure the controller on both sizes of fleet, and a bare client as the baseline."""
    small, large = map(measure, (SMALL, LARGE))
    with fake_fleet(LARGE) as nodes:
        progress("Making the first sync's writes with a bare client")
        bare = asyncio.run(_bare_sync(nodes, large.spec))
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
            f"Writes but the Lease, during {_QUIET_RENEWALS} of its renewals",
            large.settled_writes,
            "",
            0,
        ),
    ]


def measure(size: int, changes: int = _CHANGES, quiet: int = _QUIET_RENEWALS) -> Costs:
    """Measure a first sync, so many label changes, and `quiet` renewals of the Lease."""
    with fake_fleet(size) as nodes:
        return asyncio.run(_measure_controller(nodes, changes, quiet))


async def _measure_controller(nodes: FakeFleet, changes: int, quiet: int) -> Costs:
    log, size = audit.AuditLog(nodes.lab.audit_log), len(nodes.names)
    async with Api.connect(nodes.lab.kubeconfig) as api:
        progress(f"Registering {size} nodes")
        await for_each(nodes.names, partial(nodes.register, api))
        log.read_new()
        with local_controller(nodes.lab) as pid:
            first_sync = await _first_sync(log, size)
            spec = msgspec.json.decode(await api.get(GPU_NODE.path(nodes.names[0])))["spec"]
            progress(f"Synced in {first_sync:.0f} s. Starting their agents")
            await for_each(nodes.names, partial(nodes.start_agent, api))
            await _await_settled(api, size)
            peak = mebibytes(pid, "status", "VmHWM")
        progress(f"It took {peak:.0f} MiB. Restarting the controller")
        with local_controller(nodes.lab) as pid:
            await _await_idle(pid)
            await _prove_on_canary(api, nodes, nodes.names[-1])
            log.read_new()
            costs = [await _change(api, nodes, name, pid) for name in nodes.names[:changes]]
            requests = len(_without_leases(log.read_new())) / changes
            writes = await _writes_during(log, quiet)
            peak = max(peak, mebibytes(pid, "status", "VmHWM"))
    return Costs(first_sync, spec, peak, 1000 * statistics.median(costs), requests, writes)


async def _first_sync(log: audit.AuditLog, size: int) -> float:
    """Return the time from taking the Lease until the controller has written to every Node."""
    writes: list[audit.ApiWrite] = []

    def done() -> bool:
        writes.extend(log.read_new())
        return (
            len({write.name for write in writes if write.resource == "nodes" and write.accepted})
            >= size
        )

    await _poll(done)
    last = next(write for write in reversed(writes) if write.resource == "nodes")
    return (
        datetime.fromisoformat(last.time) - datetime.fromisoformat(writes[0].time)
    ).total_seconds()


async def _writes_during(log: audit.AuditLog, renewals: int) -> int:
    """Count the other writes during so many renewals of the Lease."""
    writes: list[audit.ApiWrite] = []

    def done() -> bool:
        writes.extend(log.read_new())
        return len(writes) - len(_without_leases(writes)) >= renewals

    await _poll(done)
    return len(_without_leases(writes))


async def _bare_sync(nodes: FakeFleet, spec: Object) -> float:
    """Return how long a client with no logic takes for the writes of the first sync."""

    async def write(name: str) -> None:
        owner = {**NODE.header, "name": name, "uid": "0"}
        metadata = {"name": name, "ownerReferences": [owner]}
        await api.apply(
            GPU_NODE.path(name), {**GPU_NODE.header, "metadata": metadata, "spec": spec}
        )
        labelled = {"name": name, "labels": {PRESENT_LABEL: PRESENT_UNKNOWN}}
        await api.apply(NODE.path(name), {**NODE.header, "metadata": labelled})

    async with Api.connect(nodes.lab.kubeconfig) as api:
        await for_each(nodes.names, partial(nodes.register, api))
        started = time.monotonic()
        await for_each(nodes.names, write)
        return time.monotonic() - started


async def _prove_on_canary(api: Api, nodes: FakeFleet, name: str) -> None:
    """Make the change once, so that the nodes which are measured need no trial of their own.

    A canary's request is rewritten when its trial ends, and its agent must answer that too.
    """
    await api.send("PATCH", NODE.path(name), _NEW_LABEL, MERGE)
    async with asyncio.timeout(_TIMEOUT):
        while True:
            gpu_node = msgspec.json.decode(await api.get(GPU_NODE.path(name)))
            spec = gpu_node["spec"]
            if gpu_node["status"]["observedGeneration"] != gpu_node["metadata"]["generation"]:
                await nodes.report_status(api, name)
            elif "mode" in spec.get("purpose", {}) and "trial" not in spec.get("rollout", {}):
                break
            await asyncio.sleep(0.1)
    await asyncio.sleep(2 * _STATUS_DELAY)
    await _await_settled(api, len(nodes.names))


async def _change(api: Api, nodes: FakeFleet, name: str, pid: int) -> float:
    """Return the CPU time from a new label, through pending, to success in the policy's status."""

    async def state_becomes(state: str) -> None:
        while state != msgspec.json.decode(await api.get(path))["metadata"]["labels"][STATE_LABEL]:
            await asyncio.sleep(0.01)

    before, path = cpu_seconds(pid), NODE.path(name)
    async with asyncio.timeout(_TIMEOUT):
        await api.send("PATCH", path, _NEW_LABEL, MERGE)
        await state_becomes("pending")
        await nodes.report_status(api, name)
        await state_becomes("success")
    await asyncio.sleep(_STATUS_DELAY)
    return cpu_seconds(pid) - before


async def _await_settled(api: Api, size: int) -> None:
    async with asyncio.timeout(900):
        while True:
            policy = msgspec.json.decode(await api.get(GPU_POLICY.path("default")))
            settled = readiness.condition(policy, SETTLED).get("status") == "True"
            if settled and policy["status"]["readyNodes"] == size:
                return
            await asyncio.sleep(1)


async def _await_idle(pid: int) -> None:
    """Wait until the controller has read and reconciled the fleet, and uses no more CPU."""
    used = [0.0]

    def is_idle() -> bool:
        used.append(cpu_seconds(pid))
        return len(used) > 5 and used[-1] - used[-4] < 0.05

    await _poll(is_idle)


async def _poll(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(900):
        while not condition():
            await asyncio.sleep(1)


def _without_leases(writes: Sequence[audit.ApiWrite]) -> list[audit.ApiWrite]:
    return [write for write in writes if write.resource != "leases"]
