"""Lists a node's GPU pods and ends them, with an event on each pod and on its Node."""

from collections.abc import Iterable

from prometheus_client import Counter

from gpusteward.controller.events import Event, EventRecorder
from gpusteward.controller.gpu_pods import Eviction, GpuPod, gpu_pod
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import POD
from gpusteward.kube.pods import delete_pod, evict

EVICTIONS = Counter(
    "gpusteward_evictions",
    "Attempts to have a pod make way for a change or a repair, or leave a GPU that has failed.",
    ("result",),
    registry=None,
)
# Made at zero, or else `increase` would miss the first of each.
_EVICTED, _REFUSED, _DELETED = map(EVICTIONS.labels, ("evicted", "refused", "deleted"))


class Evictor:
    """Carries out the evictions that `disruption` and `stranded_pods` decide on."""

    def __init__(self, api: Api, recorder: EventRecorder) -> None:
        self._api = api
        self._recorder = recorder

    async def gpu_pods_on(self, node: str, now: float) -> list[GpuPod]:
        pages = self._api.pages(POD.path(), {"fieldSelector": f"spec.nodeName={node}"})
        return [pod async for page in pages for raw in page.items if (pod := gpu_pod(raw, now))]

    async def evict(self, node: str, evictions: Iterable[Eviction]) -> dict[str, str]:
        """End pods. Return why the API server has refused any of them, by namespace/name."""
        refusals = {}
        for pod, why, force in evictions:
            try:
                if force:  # A process that is stuck in a dead driver outlasts its grace period.
                    await delete_pod(self._api, pod.key, pod.uid, at_once=bool(pod.ending))
                else:
                    await evict(self._api, pod.key, pod.uid)
            except ApiError as error:
                if not error.raced:
                    _REFUSED.inc()
                    refusals[pod.key] = (
                        f"its {'deletion' if force else 'eviction'} is refused: {error}"
                    )
                continue
            if force:
                _DELETED.inc()
                message = f"deleted pod {pod.key}, as healing.forceAfter allows, {why}"
                event = Event(True, "GPUPodDeleted", message)
            else:
                _EVICTED.inc()
                event = Event(False, "GPUPodEvicted", f"evicted pod {pod.key} {why}")
            await self._recorder.emit_for_pod(pod.key, pod.uid, event)
            await self._recorder.emit(node, event)
        return refusals
