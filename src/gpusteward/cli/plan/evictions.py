"""Finds the pods that a change would evict or wait for, and the PodDisruptionBudgets in the way."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpusteward.api.meta import Metadata, Model
from gpusteward.api.node import DeviceStatus, GPUStatus
from gpusteward.api.policy import Disruption
from gpusteward.cli.cluster import list_objects
from gpusteward.cli.plan.preview import AffectedPod, NodePreview
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.metadata import ObjectMeta
from gpusteward.controller.gpu_pods import GpuPod, gpu_pod, protection
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import POD, Kind

_BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")


class _MatchExpression(Model, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        has_values = self.operator in ("In", "NotIn")
        is_present = labels.get(self.key) in self.values if has_values else self.key in labels
        return is_present == (self.operator in ("In", "Exists"))


class _LabelSelector(Model, frozen=True):
    match_labels: dict[str, str] = msgspec.field(default_factory=dict)
    match_expressions: tuple[_MatchExpression, ...] = ()


class _BudgetSpec(Model, frozen=True):
    selector: _LabelSelector | None = None


class _BudgetStatus(Model, frozen=True):
    disruptions_allowed: int = 0


class PodDisruptionBudget(Model, frozen=True):
    """The fields of a PodDisruptionBudget that decide an eviction."""

    metadata: Metadata
    spec: _BudgetSpec = _BudgetSpec()
    status: _BudgetStatus = _BudgetStatus()

    def covers(self, pod: ObjectMeta) -> bool:
        selector = self.spec.selector
        return (
            selector is not None
            and pod.namespace == self.metadata.namespace
            and selector.match_labels.items() <= pod.labels.items()
            and all(expression.matches(pod.labels) for expression in selector.match_expressions)
        )


class _PodMetadata(Model, frozen=True):
    metadata: ObjectMeta


class Pod(NamedTuple):
    """The controller's record of a pod, if it keeps one, and the labels that budgets select by."""

    record: GpuPod | None
    metadata: ObjectMeta


def decode_pod(raw: bytes | msgspec.Raw) -> Pod:
    return Pod(gpu_pod(raw, time.time()), msgspec.json.decode(raw, type=_PodMetadata).metadata)


async def with_pods(
    api: Api, view: ClusterView, previews: Sequence[NodePreview]
) -> list[NodePreview]:
    """Read the pods of each disrupted node, and return the previews with `pods` filled in."""
    rules = view.catalog.policy.disruption if view.catalog.policy else Disruption()
    budgets: list[PodDisruptionBudget] = []
    warnings: tuple[str, ...] = ()
    try:
        if any(preview.disrupted for preview in previews):
            decode = msgspec.json.Decoder(PodDisruptionBudget).decode
            budgets = await list_objects(api, _BUDGET, decode)
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:
            raise
        warnings = (f"PodDisruptionBudgets are not taken into account: {error}",)

    async def fill_in(node: NodePreview) -> NodePreview:
        status = view.gpu_nodes[node.name].status
        if not (status and node.disrupted):
            return node
        pods = await list_objects(api, POD, decode_pod, fieldSelector=f"spec.nodeName={node.name}")
        gpus = [gpu for gpu in status.gpus if gpu.address in node.disrupted]
        dead = {pod.pod for pod in status.stranded if pod.dead and rules.dead_gpus == "Evict"}
        affected = tuple(affected_pods(gpus, pods, rules, budgets, node.keeps, node.written, dead))
        return replace(node, pods=affected, warnings=node.warnings + (warnings if affected else ()))

    return [await fill_in(preview) for preview in previews]


def affected_pods(
    gpus: Sequence[GPUStatus],
    pods: Sequence[Pod],
    rules: Disruption,
    budgets: Sequence[PodDisruptionBudget],
    keeps: Mapping[str, int] | None = None,
    written: Collection[str] = (),
    dead: Collection[str] = (),
) -> Iterator[AffectedPod]:
    """Yield the pods that must leave these GPUs, and whether each is evicted or awaited.

    `keeps` and `written` are as in a `NodePreview`. `dead` has the pods whose GPU is known to be
    dead, and whose work is therefore not awaited.
    """
    keeps = keeps or {}
    devices = (device for gpu in gpus for device in gpu.devices)
    resources = {d.resource for d in devices if keeps.get(d.id, 0) < d.share.replicas}
    leaving = {gpu.title: _leaving_pods(gpu, keeps) for gpu in gpus}
    for pod, metadata in pods:
        if pod is None:
            continue
        held = [title for title, holders in leaving.items() if pod.key in holders]
        watched = [gpu.title for gpu in gpus if gpu.address in written and pod.key in gpu.monitors]
        if held or watched:
            why = protection(pod, rules, can_work=pod.key not in dead)
            why = why or _budget_obstacle([budget for budget in budgets if budget.covers(metadata)])
            use = f"it holds {', '.join(held)}" if held else f"it monitors {watched[0]}"
            yield AffectedPod(pod.key, "await" if why else "evict", f"{use}; {why}" if why else use)
        elif pod.admitted and pod.initialising_on & resources:
            yield AffectedPod(pod.key, "await", "its init containers may have the GPUs")


def _leaving_pods(gpu: GPUStatus, keeps: Mapping[str, int]) -> set[str]:
    """Return a GPU's holders, but for those that have only replicas which are kept."""

    def stays(pod: str, device: DeviceStatus) -> bool:
        return max(device.held_replicas.get(pod) or (0,)) < keeps.get(device.id, 0)

    on_devices = [(pod, device) for device in gpu.devices for pod in device.holders]
    on_no_device = set(gpu.holders) - {pod for pod, _ in on_devices}
    return on_no_device | {pod for pod, device in on_devices if not stays(pod, device)}


def _budget_obstacle(budgets: Sequence[PodDisruptionBudget]) -> str:
    """Say why a pod that these budgets cover cannot be evicted now. Empty if it can."""
    names = " and ".join(budget.metadata.name for budget in budgets)
    if len(budgets) > 1:
        return f"Kubernetes evicts no pod that several PodDisruptionBudgets cover ({names})"
    if budgets and budgets[0].status.disruptions_allowed < 1:
        return f"PodDisruptionBudget {names} allows no disruption now"
    return ""
