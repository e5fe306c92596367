"""Moves pods off devices that have failed or are gone. That takes no place in the budget.

A pod leaves a dead GPU, running or not. It leaves a GPU that has only failed a probe if the agent
refuses to let its container start there. And a claim keeps its devices for as long as any of its
pods exists, even if the devices do not.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusteward.api import names
from gpusteward.api.health import StrandedPod
from gpusteward.api.policy import Disruption, seconds
from gpusteward.controller import gpu_pods
from gpusteward.controller.cache.nodes import NodeRecord, Report
from gpusteward.controller.disruption import ADMISSION_POLL, POD_POLL, Answer
from gpusteward.controller.eviction import evict_pod, gpu_pods_on
from gpusteward.controller.gpu_pods import GpuPod
from gpusteward.controller.node_status import counts_differ
from gpusteward.kube.api import Api

_SLOW_POLL = 30.0  # for a pod that runs on, or is protected; the controller watches no tenant's pod


class _Leaver(NamedTuple):
    pod: GpuPod
    why: str
    protection: str


@dataclass
class _Known:
    # The agent names pods without their UIDs, and a successor can have the same name.
    uids: dict[str, str] = field(default_factory=dict)
    # Those that share a claim and are on their way out. The agent forgets them first.
    leaving: set[str] = field(default_factory=set)
    refused_at: dict[str, float] = field(default_factory=dict)  # by UID, when first seen so


class StrandedPods:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[str, _Known] = {}  # by node

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def unanswered(self, name: str) -> Answer:
        """Return the answer for a node whose report is out of date: its taint stays as it was."""
        return Answer(taint=bool(self._known.get(name, _Known()).leaving))

    async def evict(self, node: NodeRecord, report: Report, rules: Disruption) -> Answer:
        """Evict the pods that the report names. The answer says whether to taint the node."""
        known = self._known.pop(node.name, _Known())
        if not (report.stranded or report.orphans or known.leaving):
            return Answer()
        self._known[node.name] = known
        here = await gpu_pods_on(self._api, node.name)
        named = {pod.pod: pod for pod in report.stranded}
        known.uids = {
            pod.key: known.uids.get(pod.key, pod.uid) for pod in here if pod.key in named
        } | {key: uid for key, uid in known.uids.items() if key in named}
        refused = (pod.uid for pod in here if pod.refused and pod.key in named)
        known.refused_at = {uid: known.refused_at.get(uid, time.monotonic()) for uid in refused}
        leavers = list(_leavers(node, report, here, known, rules))

        free = [leaver for leaver in leavers if not leaver.protection]
        going = [leaver.pod for leaver in leavers if leaver.pod.ending or not leaver.protection]
        # A shared claim draws new pods to its devices, listed or not, until its last pod is gone.
        known.leaving = {pod.uid for pod in going if pod.shares_claims}
        if known.leaving and not node.has_taint(names.CHANGING_TAINT):
            return Answer(taint=True, look_again_in=ADMISSION_POLL)
        for leaver in free:
            await evict_pod(self._api, node, leaver.pod, leaver.why)
        starting = any(pod.key in named and not pod.running for pod in here)
        pause = POD_POLL if going or (starting and not leavers) else _SLOW_POLL
        return Answer(taint=bool(known.leaving), look_again_in=pause)


def _leavers(
    node: NodeRecord, report: Report, here: list[GpuPod], known: _Known, rules: Disruption
) -> Iterator[_Leaver]:
    named = {pod.pod: pod for pod in report.stranded if _is_withdrawn(pod, node, report)}
    for pod in here:
        stranded = named.get(pod.key) if known.uids.get(pod.key) == pod.uid else None
        lenient = gpu_pods.protection(pod, rules, can_work=False)
        if pod.ending and pod.uid in known.leaving:
            yield _Leaver(pod, "", lenient)
        elif pod.uid in report.orphans and pod.awaits_claims:
            yield _Leaver(pod, "as its claim's device is gone or broken", lenient)
        elif stranded and stranded.dead and rules.dead_gpus == "Evict":
            yield _Leaver(pod, f"as {stranded.cause}", lenient)
        elif stranded and pod.refused and not (pod.has_run and rules.dead_gpus == "Wait"):
            # A false alarm may end soon, so what a pod has done already is kept for a while.
            waited = time.monotonic() - known.refused_at[pod.uid]
            can_work = pod.has_run and waited < seconds(rules.timeout)
            protection = gpu_pods.protection(pod, rules, can_work=can_work)
            yield _Leaver(pod, f"as it cannot start: {stranded.cause}", protection)


def _is_withdrawn(pod: StrandedPod, node: NodeRecord, report: Report) -> bool:
    """An evicted pod's successor must find the smaller count on the Node."""
    own = (resource for resource in report.resources if resource.name == pod.resource)
    return all(resource.confirmed and not counts_differ(node, resource) for resource in own)
