"""Ends pods, and says why in an event on each pod and on its Node."""

import time
from datetime import datetime

from prometheus_client import Counter

from gpusteward.controller import gpu_pods
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.events import Event, tell, tell_pod
from gpusteward.controller.gpu_pods import GpuPod
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import POD
from gpusteward.kube.pods import delete_pod, evict

TERMINATING = "it is terminating"
# How long after its grace period a pod may take to go.
_KILL_TIMEOUT = 10.0

EVICTIONS = Counter(
    "gpusteward_evictions",
    "Attempts to have a pod make way for a change or a repair, or leave a GPU that has failed.",
    ("result",),
    registry=None,
)
# Made at zero, or else `increase` would miss the first of each.
_EVICTED, _REFUSED, _DELETED = map(EVICTIONS.labels, ("evicted", "refused", "deleted"))


async def gpu_pods_on(api: Api, node: str) -> list[GpuPod]:
    pages = api.pages(POD.path(), {"fieldSelector": f"spec.nodeName={node}"})
    return [pod async for page in pages for raw in page.items if (pod := gpu_pods.gpu_pod(raw))]


async def evict_pod(api: Api, node: NodeRecord, pod: GpuPod, why: str) -> str:
    """Evict a pod, and return why it is still there."""
    try:
        await evict(api, pod.key, pod.uid)
    except ApiError as error:
        if not error.raced:
            _REFUSED.inc()
            return f"its eviction is refused: {error}"
    else:
        _EVICTED.inc()
        await _tell(api, node, pod, Event(False, "GPUPodEvicted", f"evicted pod {pod.key} {why}"))
    return TERMINATING


async def force_pod(api: Api, node: NodeRecord, pod: GpuPod, why: str) -> str:
    """Delete a pod whatever protects it, and return why it is still there.

    Its grace period is kept. A process that is stuck in a dead driver outlasts that.
    """
    if pod.ending and time.time() - datetime.fromisoformat(pod.ending).timestamp() < _KILL_TIMEOUT:
        return TERMINATING
    try:
        await delete_pod(api, pod.key, pod.uid, at_once=bool(pod.ending))
    except ApiError as error:
        if not error.raced:
            _REFUSED.inc()
            return f"its deletion is refused: {error}"
    else:
        _DELETED.inc()
        message = f"deleted pod {pod.key}, as healing.forceAfter allows, {why}"
        await _tell(api, node, pod, Event(True, "GPUPodDeleted", message))
    return TERMINATING


async def _tell(api: Api, node: NodeRecord, pod: GpuPod, event: Event) -> None:
    await tell_pod(api, pod.key, pod.uid, event)
    await tell(api, node, [event])
