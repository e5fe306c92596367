"""Keeps the agent from preempting a pod on a node that shows no sign of having a GPU.

The agent is node-critical, so the scheduler would preempt a user's pod to place it. That is
right on a GPU node, and too much to ask for a look at a node that probably has none.
"""

import re
import string
from collections.abc import Iterable, Sequence
from decimal import Decimal

import msgspec
from msgspec import field

from gpusteward.api.meta import Model
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.kube.api import Api
from gpusteward.kube.kinds import POD
from gpusteward.vendors.names import REQUEST_LABELS, is_hardware_label
from gpusteward.vendors.registry import MANIFESTS

_SUFFIXES = {
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate("num", -3)},
    **{suffix: Decimal(1000) ** power for power, suffix in enumerate(("", *"kMGTPE"))},
    **{f"{prefix}i": Decimal(1024) ** power for power, prefix in enumerate("KMGTPE", 1)},
}
# What the clouds, Karpenter and Node Feature Discovery put on a node with GPUs.
_GPU_LABEL = re.compile(
    "|".join(
        (
            r"cloud\.google\.com/gke-accelerator=",
            r"(k8s\.amazonaws|kubernetes\.azure)\.com/accelerator=",
            r"(karpenter\.k8s\.aws|eks\.amazonaws\.com)/instance-gpu-count=[1-9]",
            *(
                rf"feature\.node\.kubernetes\.io/pci-({vendor.nfd_pci_pattern})[._]"
                for vendor in MANIFESTS
                if vendor.nfd_pci_pattern
            ),
        )
    )
)


class _Resources(Model, frozen=True):
    requests: dict[str, str | float] = field(default_factory=dict)
    limits: dict[str, str | float] = field(default_factory=dict)

    def request(self, resource: str) -> Decimal:
        return quantity(self.requests.get(resource, self.limits.get(resource, 0)))


class _Container(Model, frozen=True):
    resources: _Resources = _Resources()
    restart_policy: str = ""


class PodRequests(Model, frozen=True):
    """The parts of a pod's spec from which the scheduler adds up its requests."""

    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resources: _Resources = _Resources()
    overhead: dict[str, str | float] = field(default_factory=dict)

    def request(self, resource: str) -> Decimal:
        if resource == "pods":
            return Decimal(1)
        sidecars = peak = Decimal(0)
        for container in self.init_containers:
            peak = max(peak, sidecars + container.resources.request(resource))
            if container.restart_policy == "Always":
                sidecars += container.resources.request(resource)
        running = sum((main.resources.request(resource) for main in self.containers), sidecars)
        whole_pod = quantity(self.resources.requests.get(resource, 0))
        return max(peak, running, whole_pod) + quantity(self.overhead.get(resource, 0))


class _Pod(Model, frozen=True):
    spec: PodRequests


def quantity(value: str | float) -> Decimal:
    """Read a Kubernetes quantity, such as 250m or 96Mi."""
    number = str(value).rstrip(string.ascii_letters)
    return Decimal(number) * _SUFFIXES[str(value).removeprefix(number)]


def is_meant_for_gpus(node: NodeRecord, startup_taint: str) -> bool:
    """Whether somebody has said, by a taint, a label or a resource, that the node has GPUs."""
    return (
        node.has_taint(startup_taint)
        or bool(node.counts)
        or any(key in REQUEST_LABELS or is_hardware_label(key) for key in node.labels)
        or any(map(_GPU_LABEL.match, node.pairs))
    )


def shortages(allocatable: Iterable[tuple[str, str]], pods: Sequence[PodRequests]) -> list[str]:
    """Name the resources of which these pods together request more than the node has."""
    return [
        resource
        for resource, amount in allocatable
        if sum(pod.request(resource) for pod in pods) > quantity(amount)
    ]


async def requests_on(api: Api, node: str) -> list[PodRequests]:
    """Return the requests of the pods that have not ended on a node, from the server's cache."""
    selector = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    pages = api.pages(POD.path(), {"fieldSelector": selector, "resourceVersion": "0"})
    return [msgspec.json.decode(raw, type=_Pod).spec async for page in pages for raw in page.items]
