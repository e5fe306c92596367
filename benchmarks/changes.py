"""How fast a full node follows a label or a fault, and what a change costs arriving pods."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Mapping

from benchmarks.figures import Figure
from benchmarks.harness import (
    ClusterView,
    Object,
    cluster_view,
    local_controller,
    progress,
    put_profiles,
    stop_controller,
    temporary_lab,
)
from gpusteward.api.conditions import GPU_READY, SETTLED
from gpusteward.api.labels import (
    APPLIED_PROFILE_LABEL,
    PROFILE_LABEL,
    RELEASE_ANNOTATION,
    STATE_LABEL,
)
from gpusteward.kube.kinds import POD
from gpusteward_lab import workloads
from gpusteward_lab.cluster.readiness import condition
from gpusteward_lab.lab import Lab

_KUBELET_STATUS_PERIOD = 10
_ROUNDS, _BASELINE_ROUNDS = 12, 4
_REPARTITIONS, _BASELINE_REPARTITIONS = 50, 10
_ALL_AT_ONCE = "policy.disruption.maxUnavailable=3"
_CONCURRENT_PODS = 3

_RULES: Mapping[str, Object] = {
    "dpx": {"partition": {"compute": "DPX"}},
    "qpx": {"partition": {"compute": "QPX"}},
    "spx": {"partition": {"compute": "SPX"}},
    "halves": {"mig": {"devices": {"3g.40gb": 2}}},
    "thirds": {"mig": {"devices": {"2g.20gb": 3}}},
    "vm": {"mode": "vm-passthrough"},
    "shared": {"mode": "container", "replicas": 2},
}
_DEVICES = {"dpx": 2, "qpx": 4, "spx": 1, "halves": 2, "thirds": 3, "vm": 1, "shared": 2}
_CHANGES = {"AMD": ("dpx", "qpx"), "MIG": ("halves", "thirds"), "passthrough": ("vm", "shared")}


def relabels() -> list[Figure]:
    """Measure the time from a new label to success, with and without the early counts."""
    with temporary_lab("amd=mi300x", "mig=h100", "passthrough=t4", values=[_ALL_AT_ONCE]) as lab:
        put_profiles(lab, _RULES)
        progress("Relabelling")
        measured = asyncio.run(_relabel_nodes(lab, _ROUNDS, at_once=False))
        progress("Relabelling, with the counts left to the kubelet")
        stop_controller(lab)
        with local_controller(lab, "early-counts"):
            baselines = asyncio.run(_relabel_nodes(lab, _BASELINE_ROUNDS, at_once=True))
    return [
        Figure(
            f"Label to success, {kind}, median", measured[kind], "s", min(1, baseline / 4), baseline
        )
        for kind, baseline in baselines.items()
    ]


async def _relabel_nodes(lab: Lab, rounds: int, *, at_once: bool) -> dict[str, float]:
    """Return the median time of each kind of change.

    Changes that mostly wait for the kubelet can run at once, each at a random phase.
    """

    async def median(view: ClusterView, kind: str) -> float:
        node, profiles, took = kind.lower(), itertools.cycle(_CHANGES[kind]), []
        for _ in range(rounds + 2):
            await asyncio.sleep(random.uniform(0, _KUBELET_STATUS_PERIOD if at_once else 1))
            took.append(await _relabel(view, node, next(profiles)))
        return statistics.median(took[2:])  # The first use of each profile is a canary's trial.

    async with cluster_view(lab) as view:
        medians = (median(view, kind) for kind in _CHANGES)
        results = (
            await asyncio.gather(*medians) if at_once else [await pending for pending in medians]
        )
        return dict(zip(_CHANGES, results, strict=True))


async def _relabel(view: ClusterView, node: str, profile: str) -> float:
    """Return the time from setting a profile until the Node shows success and its devices."""

    def applied() -> bool:
        labels = view.nodes.items[node]["metadata"]["labels"]
        shown = labels.get(STATE_LABEL), labels.get(APPLIED_PROFILE_LABEL), view.offered(node)
        return shown == ("success", profile, _DEVICES[profile])

    started = time.monotonic()
    await view.patch_metadata(node, labels={PROFILE_LABEL: profile})
    await view.until(applied)
    return time.monotonic() - started


def faults() -> list[Figure]:
    """Measure how fast a GPU is withdrawn after an XID, and a device node is repaired."""
    # With no reset, a GPU stays out for as long as it is broken.
    with temporary_lab("node=h100", values=["policy.healing.reset=false"]) as lab:
        progress("Breaking a GPU")
        withdrawn, repaired = asyncio.run(_break_and_repair(lab, "node"))
    return [
        Figure("XID to capacity withdrawn, median", withdrawn, "s", 1),
        Figure("Missing device node to offered again, median", repaired, "s", 3),
    ]


async def _break_and_repair(lab: Lab, node: str) -> tuple[float, float]:
    """Return the median times of a withdrawal and of a repair."""
    hardware, withdrawn, repaired = lab.hardware(node), [], []

    def repairs() -> set[str]:
        events = view.gpu_nodes.items[node]["status"].get("news", ())
        return {event["id"] for event in events if event["reason"] == "GPURepaired"}

    def is_healthy() -> bool:
        settled = condition(view.gpu_nodes.items[node], SETTLED)
        ready = condition(view.nodes.items[node], GPU_READY)
        return (settled["status"], ready["status"], view.offered(node)) == ("True", "True", 1)

    async with cluster_view(lab) as view:
        for number in range(_ROUNDS):
            await asyncio.sleep(random.uniform(1, 3))
            started, before = time.monotonic(), repairs()
            hardware.fault("uvm-missing")
            await view.until(lambda: repairs() - before and is_healthy())  # noqa: B023
            repaired.append(time.monotonic() - started)

            await asyncio.sleep(random.uniform(1, 3))
            started = time.monotonic()
            hardware.fault("xid:48")
            await view.until(lambda: not view.offered(node))
            withdrawn.append(time.monotonic() - started)

            hardware.fault("xid:48", clear=True)
            release = f"{hardware.gpus()[0].address}@{number}"
            await view.patch_metadata(node, annotations={RELEASE_ANNOTATION: release})
            await view.until(is_healthy)
    return statistics.median(withdrawn), statistics.median(repaired)


def admissions() -> list[Figure]:
    """Count the pods that fail at admission during repartitions, with and without the guards."""
    # The pods have no controller and run to completion, so by default they would be awaited.
    evicting = ["policy.disruption.force=true", "policy.disruption.jobs=Evict"]
    with temporary_lab("amd=mi300x", values=evicting) as lab:
        put_profiles(lab, _RULES)
        progress("Repartitioning under a stream of pods")
        ran, failed = asyncio.run(_repartition_under_pods(lab, _REPARTITIONS))
        progress("The same without the brief taint and the early counts")
        stop_controller(lab)
        with local_controller(lab, "early-counts", "brief-taint"):
            _, failed_without = asyncio.run(_repartition_under_pods(lab, _BASELINE_REPARTITIONS))
    return [
        Figure(f"Pods failed at admission in {_REPARTITIONS} repartitions", failed, "", 0),
        Figure("Pods admitted meanwhile", ran, ""),
        Figure(
            f"Pods failed in {_BASELINE_REPARTITIONS} without the taint and early counts",
            failed_without,
            "",
        ),
    ]


async def _repartition_under_pods(lab: Lab, repartitions: int) -> tuple[int, int]:
    """Return how many pods were admitted, and how many were refused."""
    path, outcomes = POD.path(namespace="default"), list[bool]()

    async def create_pods(view: ClusterView) -> None:
        pods = view.informers[-1]
        while True:
            name = f"pod-{random.getrandbits(48):x}"
            key, manifest = (
                f"default/{name}",
                workloads.pod(name, workloads.SHELL, {"amd.com/gpu": 1}),
            )
            await view.api.send("POST", path, manifest)
            await view.until(lambda: key in pods.items)  # noqa: B023
            await view.until(lambda: _has_ended(pods.items.get(key)))  # noqa: B023
            reason = pods.items.get(key, {}).get("status", {}).get("reason", "")
            outcomes.append(not reason.startswith(("UnexpectedAdmission", "OutOf")))
            await view.api.send("DELETE", path, params={"fieldSelector": f"metadata.name={name}"})

    async with cluster_view(lab, path) as view, asyncio.TaskGroup() as group:
        streams = [group.create_task(create_pods(view)) for _ in range(_CONCURRENT_PODS)]
        for profile in itertools.islice(itertools.cycle(("qpx", "spx")), repartitions):
            await asyncio.sleep(random.uniform(0, 2))
            await _relabel(view, "amd", profile)
        for task in streams:
            task.cancel()
    lab.kubectl("delete", "pods", "--all")
    return outcomes.count(True), outcomes.count(False)


def _has_ended(pod: Object | None) -> bool:
    return pod is None or pod["status"]["phase"] in ("Succeeded", "Failed")
