"""Which pods a forecast would evict or await, and the PodDisruptionBudgets in the way."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpusteward.api.meta import Metadata, Model
from gpusteward.api.node import DeviceStatus, GPUStatus
from gpusteward.api.policy import Disruption
from gpusteward.cli.cluster import listed
from gpusteward.cli.plan.preview import AffectedPod, NodePreview
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import ObjectMeta
from gpusteward.controller.gpu_pods import GpuPod, gpu_pod, protection
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import POD, Kind

_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")


class _Expression(Model, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def holds(self, labels: Mapping[str, str]) -> bool:
        listing = self.operator in ("In", "NotIn")
        found = labels.get(self.key) in self.values if listing else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class _Selector(Model, frozen=True):
    match_labels: dict[str, str] = msgspec.field(default_factory=dict)
    match_expressions: tuple[_Expression, ...] = ()


class _BudgetSpec(Model, frozen=True):
    selector: _Selector | None = None


class _BudgetStatus(Model, frozen=True):
    disruptions_allowed: int = 0


class PodDisruptionBudget(Model, frozen=True):
    metadata: Metadata
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()

    def covers(self, pod: ObjectMeta) -> bool:
        selector = self.spec.selector
        return (
            selector is not None
            and pod.namespace == self.metadata.namespace
            and selector.match_labels.items() <= pod.labels.items()
            and all(each.holds(pod.labels) for each in selector.match_expressions)
        )


class _Object(Model, frozen=True):
    metadata: ObjectMeta


class Pod(NamedTuple):
    gpus: GpuPod | None
    metadata: ObjectMeta


def decode_pod(raw: bytes | msgspec.Raw) -> Pod:
    return Pod(gpu_pod(raw), msgspec.json.decode(raw, type=_Object).metadata)


async def with_pods(
    api: Api, view: ClusterView, forecasts: Sequence[NodePreview]
) -> list[NodePreview]:
    rules = view.catalog.policy.disruption if view.catalog.policy else Disruption()
    budgets: list[PodDisruptionBudget] = []
    unread: tuple[str, ...] = ()
    try:
        if any(each.disrupted for each in forecasts):
            budgets = await listed(api, _BUDGET, msgspec.json.Decoder(PodDisruptionBudget).decode)
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        unread = (f"PodDisruptionBudgets are not taken into account: {error}",)

    async def completed(each: NodePreview) -> NodePreview:
        status = view.gpu_nodes[each.name].status
        if not (status and each.disrupted):
            return each
        pods = await listed(api, POD, decode_pod, fieldSelector=f"spec.nodeName={each.name}")
        gpus = [gpu for gpu in status.gpus if gpu.address in each.disrupted]
        dead = {pod.pod for pod in status.stranded if pod.dead and rules.dead_gpus == "Evict"}
        found = tuple(affected_pods(gpus, pods, rules, budgets, each.keeps, each.written, dead))
        return replace(each, pods=found, warnings=each.warnings + (unread if found else ()))

    return [await completed(each) for each in forecasts]


def affected_pods(
    gpus: Sequence[GPUStatus],
    pods: Sequence[Pod],
    rules: Disruption,
    budgets: Sequence[PodDisruptionBudget],
    keeps: Mapping[str, int] | None = None,
    written: Collection[str] = (),
    dead: Collection[str] = (),
) -> Iterator[AffectedPod]:
    """Say what it means for a node's pods to empty these GPUs of all that is not kept.

    `dead` has the pods whose GPU is known to be dead, and whose work is therefore not awaited.
    """
    keeps = keeps or {}
    devices = (device for gpu in gpus for device in gpu.devices)
    resources = {each.resource for each in devices if keeps.get(each.id, 0) < each.share.replicas}
    leaving = {gpu.title: _leaving(gpu, keeps) for gpu in gpus}
    for pod, metadata in pods:
        if pod is None:
            continue
        held = [title for title, holders in leaving.items() if pod.key in holders]
        watched = [gpu.title for gpu in gpus if gpu.address in written and pod.key in gpu.monitors]
        if held or watched:
            why = protection(pod, rules, can_work=pod.key not in dead)
            why = why or _objection([budget for budget in budgets if budget.covers(metadata)])
            holds = f"it holds {', '.join(held)}" if held else f"it monitors {watched[0]}"
            yield AffectedPod(
                pod.key, "await" if why else "evict", f"{holds}; {why}" if why else holds
            )
        elif pod.admitted and pod.initialising_on & resources:
            yield AffectedPod(pod.key, "await", "its init containers may have the GPUs")


def _leaving(gpu: GPUStatus, keeps: Mapping[str, int]) -> set[str]:
    def stays(pod: str, device: DeviceStatus) -> bool:
        return max(device.held_replicas.get(pod) or (0,)) < keeps.get(device.id, 0)

    on_devices = [(pod, device) for device in gpu.devices for pod in device.holders]
    unplaced = set(gpu.holders) - {pod for pod, _ in on_devices}
    return unplaced | {pod for pod, device in on_devices if not stays(pod, device)}


def _objection(budgets: Sequence[PodDisruptionBudget]) -> str:
    names = " and ".join(each.metadata.name for each in budgets)
    if len(budgets) > 1:
        return f"Kubernetes evicts no pod that several PodDisruptionBudgets cover ({names})"
    if budgets and budgets[0].status.disruptions_allowed < 1:
        return f"PodDisruptionBudget {names} allows no disruption now"
    return ""
