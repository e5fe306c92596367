"""Asks the kubelet which devices it can hand out, and which pods have them."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from grpclib.client import Channel, UnaryUnaryMethod

from gpusteward.api.resources import DRA_DRIVER
from gpusteward.kubelet import rpc
from gpusteward.kubelet.checkpoint import CheckpointEntry
from gpusteward.kubelet.proto import podresources_pb2 as wire
from gpusteward.kubelet.proto.podresources_grpc import PodResourcesListerStub
from gpusteward.kubelet.types import ClaimUse, Holder, KubeletView
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.names import is_gpu_resource

Request = TypeVar("Request")
Response = TypeVar("Response")

_RATE_LIMIT_RETRIES = 8  # over about a second and a half


class PodResources:
    """A client of the kubelet's pod resources API."""

    def __init__(
        self,
        folder: Path,
        checkpoint: Callable[[], Iterable[CheckpointEntry]] = list,
        pod_names: Callable[[], Mapping[str, str]] = dict,
    ) -> None:
        """`pod_names` returns the pods that have not completed, as namespace/name by UID.

        Kubelets without KubeletPodResourcesListUseActivePods go on listing the others.
        """
        self._checkpoint = checkpoint
        self._pod_names = pod_names
        self._socket = folder / "kubelet.sock"
        self._channel = Channel(path=str(self._socket))
        self._holders: dict[str, Holder] = {}
        self._uses: tuple[ClaimUse, ...] = ()
        self._other_drivers: frozenset[str] = frozenset()

    async def read(self) -> KubeletView:
        """Return what the kubelet shows. If it does not answer, return the last holders too."""
        stub = PodResourcesListerStub(self._channel)
        try:
            pods = await _call(stub.List, wire.ListPodResourcesRequest())
            offered = await _call(stub.GetAllocatableResources, wire.AllocatableResourcesRequest())
        except rpc.RpcError as error:
            self._channel.close()  # the next call connects afresh
            message = f"{self._socket} does not answer: {error}"
            return KubeletView(
                holders=self._holders,
                error=message,
                uses=self._uses,
                other_drivers=self._other_drivers,
            )
        self._holders = {
            device_id: Holder(devices.resource_name, f"{pod.namespace}/{pod.name}", container.name)
            for pod in pods.pod_resources
            for container in pod.containers
            for devices in container.devices
            if is_gpu_resource(devices.resource_name)
            for device_id in devices.device_ids
        }
        self._holders |= self._init_holders(pods)
        self._uses = tuple(sorted(_uses(pods), key=lambda use: use[:3]))
        self._other_drivers = _drivers(pods) - {DRA_DRIVER}
        healthy: dict[str, set[str]] = {}
        for devices in offered.devices:  # each device comes in an entry of its own
            healthy.setdefault(devices.resource_name, set()).update(devices.device_ids)
        allocatable = {resource: frozenset(ids) for resource, ids in healthy.items()}
        live_pods = frozenset(f"{pod.namespace}/{pod.name}" for pod in pods.pod_resources)
        return KubeletView(
            allocatable,
            self._holders,
            uses=self._uses,
            other_drivers=self._other_drivers,
            live_pods=live_pods,
        )

    def _init_holders(self, pods: wire.ListPodResourcesResponse) -> dict[str, Holder]:
        """Return the devices that only an init container has, which the kubelet does not list.

        They stay with the pod until it ends, since a new sandbox runs the init containers again.
        """
        unlisted = [
            (device_id, entry)
            for entry in self._checkpoint()
            if is_gpu_resource(entry.resource)
            for device_id in entry.device_ids - self._holders.keys()
        ]
        if not unlisted:
            return {}
        names = self._pod_names()
        containers = {
            f"{pod.namespace}/{pod.name}": {container.name for container in pod.containers}
            for pod in pods.pod_resources
        }
        return {
            device_id: Holder(entry.resource, pod, entry.container)
            for device_id, entry in unlisted
            if (pod := names.get(entry.pod_uid, "")) in containers
            if entry.container not in containers[pod]
        }

    def close(self) -> None:
        self._channel.close()


async def _call(method: UnaryUnaryMethod[Request, Response], request: Request) -> Response:
    """Retry a call that is rate limited. The kubelet allows all its clients 100 a second in all."""
    for failures in range(1, _RATE_LIMIT_RETRIES + 1):
        try:
            return await rpc.call(method(request))
        except rpc.RateLimitedError:
            await asyncio.sleep(RetryPolicy(0.01, 0.5).delay(failures))
    return await rpc.call(method(request))


def _drivers(response: wire.ListPodResourcesResponse) -> frozenset[str]:
    """Return the names of the DRA drivers whose devices any pod has."""
    return frozenset(
        device.driver_name
        for pod in response.pod_resources
        for container in pod.containers
        for claim in container.dynamic_resources
        for device in claim.claim_resources
    )


def _uses(response: wire.ListPodResourcesResponse) -> Iterator[ClaimUse]:
    """Yield each container's claims, with the devices that they have of this driver."""
    for pod in response.pod_resources:
        for container in pod.containers:
            for claim in container.dynamic_resources:
                devices = (
                    device for device in claim.claim_resources if device.driver_name == DRA_DRIVER
                )
                yield ClaimUse(
                    f"{claim.claim_namespace}/{claim.claim_name}",
                    f"{pod.namespace}/{pod.name}",
                    container.name,
                    frozenset((device.pool_name, device.device_name) for device in devices),
                )
