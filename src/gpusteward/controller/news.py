"""Makes events of an agent's news, on its Node and on the pods that had the GPU."""

from collections.abc import Collection, Sequence

from gpusteward.api.health import GpuEvent
from gpusteward.api.meta import timestamp
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.events import Event, tell, tell_pod
from gpusteward.controller.eviction import gpu_pods_on
from gpusteward.kube.api import Api

_GOOD = ("GPURepair", "GPURepaired", "GPUDrained", "GPUReleased")
# A new leader tells this much of the past again. The server refuses what it has already.
_RETOLD = 600


def settled(news: Sequence[GpuEvent]) -> set[str]:
    """Return the ids that an earlier leader is taken to have told."""
    horizon = timestamp(later_by=-_RETOLD)
    return {each.id for each in news if each.time < horizon}


async def pass_on(
    api: Api, node: NodeRecord, news: Sequence[GpuEvent], told: Collection[str]
) -> None:
    fresh = [each for each in news if each.id not in told]
    # An agent is believed only about its own node's pods.
    here = await gpu_pods_on(api, node.name) if any(each.pods for each in fresh) else []
    for each in fresh:
        event = Event(each.reason not in _GOOD, each.reason, each.message, id=each.id)
        await tell(api, node, [event])
        for pod in here:
            if pod.key in each.pods:
                await tell_pod(api, pod.key, pod.uid, event)
