"""Draining, releasing and revalidating GPUs: the annotations to write, and the results. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.api.conditions import (
    AWAITING_REPORT,
    NO_GPU,
    ROLLOUT_HALTED,
    SETTLED,
    find_condition,
)
from gpusteward.api.gpu_ids import (
    annotation_id,
    is_spelling_of,
    matching_with_devices,
    named_gpu,
    short_id,
)
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.labels import DRAIN_ANNOTATION, RELEASE_ANNOTATION, REVALIDATE_ANNOTATION
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUStatus, NodeSpec, NodeStatus
from gpusteward.api.policy import Healing
from gpusteward.cli.view import AWAITING_CONTROLLER, ClusterView, Progress, is_queued_behind_halt

Annotations = Mapping[str, str]

_EVERY_GPU = "all GPUs"
_GONE = Progress("failed", "Gone", "the agent no longer reports it")


class MaintenanceError(Exception):
    """The operation cannot be asked of this node. The message is for the user."""


class GpuResult(Model, frozen=True, omit_defaults=False):
    """How far an operation is on one GPU."""

    name: str
    id: str  # as an annotation names the GPU
    state: str  # as the state label, or else: annotated
    reason: str
    message: str


@dataclass(frozen=True)
class Operation(ABC):
    """One drain, release or revalidation, on one node."""

    gpus: Sequence[GPUStatus]  # all that the node had when the command began
    chosen: Mapping[str, GPUStatus] = field(default_factory=dict)  # by annotation entry
    token: str = ""  # tells this request from an earlier one for the same GPUs
    unmatched: Sequence[str] = ()  # entries to remove from the drain annotation, which name no GPU

    effect_while_paused = "it checks its GPUs, but changes nothing"

    @abstractmethod
    def annotations(self, before: Annotations) -> dict[str, str]:
        """Return the annotations to set. An empty one is to be removed. Raises MaintenanceError."""

    @abstractmethod
    def is_requested(self, request: MaintenanceRequest) -> bool:
        """Whether a node's annotations, read as `request`, ask for this operation."""

    def results(self, spec: NodeSpec, status: NodeStatus) -> Iterator[GpuResult]:
        """Yield each chosen GPU's result, from a status that follows the request."""
        for entry, gpu in self.chosen.items():
            # Without its driver, a GPU may be known by its address alone.
            by_address = (g for g in status.gpus if g.address == gpu.address and not g.uuid)
            if current := named_gpu(entry, status.gpus) or next(by_address, None):
                progress = self._gpu_progress(current, spec, status)
            else:
                progress = _awaiting_discovery(status) or _GONE
            yield GpuResult(gpu.title, entry, *progress[:3])
        for entry in self.unmatched:
            message = "the entry is removed; it was for none of the node's GPUs"
            yield GpuResult(entry, entry, "success", "Removed", message)

    def uniform_results(self, state: str, reason: str, message: str) -> list[GpuResult]:
        """Return the same result for every chosen GPU."""
        ids = [(gpu.title, entry) for entry, gpu in self.chosen.items()]
        ids += [(entry, entry) for entry in self.unmatched]
        return [
            GpuResult(name, id, state, reason, message) for name, id in ids or [(_EVERY_GPU, "")]
        ]

    def _gpu_progress(self, gpu: GPUStatus, spec: NodeSpec, status: NodeStatus) -> Progress:
        """Return how far one GPU is. By default, it is done once it has a verdict."""
        if (verdict := gpu.verdict) is None:
            if _is_left_alone(gpu, status):
                return Progress("success", "LeftAlone", "it is left alone, so it is not checked")
            if is_queued_behind_halt(spec):
                return Progress("failed", ROLLOUT_HALTED, spec.rollout.awaits)
            return Progress("pending", "Proving", f"waiting for its checks{_other_work(status)}")
        if gpu.usable:
            deferred = "".join(
                f"; it is busy, so the {depth} check is deferred" for depth in verdict.deferred
            )
            return Progress("success", verdict.reason, f"pass ({verdict.depth}){deferred}")
        outlook = f"; {gpu.repairs.outlook}" if gpu.repairs and gpu.repairs.outlook else ""
        return Progress("failed", verdict.reason, f"{verdict.reason}: {verdict.message}{outlook}")


class Drain(Operation):
    """Takes GPUs out of service. It is done once no pod holds them."""

    effect_while_paused = "it withdraws the GPU, but evicts nobody"

    def annotations(self, before: Annotations) -> dict[str, str]:
        entries = annotation_entries(before, DRAIN_ANNOTATION)
        present = {entry.lower() for entry in entries}
        missing = [entry for entry in self.chosen if entry.lower() not in present]
        return _changed_annotations(self, before, {DRAIN_ANNOTATION: [*entries, *missing]})

    def is_requested(self, request: MaintenanceRequest) -> bool:
        return all(_is_drained(gpu, request, self.gpus) for gpu in self.chosen.values())

    def _gpu_progress(self, gpu: GPUStatus, spec: NodeSpec, status: NodeStatus) -> Progress:
        if not ((gpu.repairs and gpu.repairs.drained) or _is_left_alone(gpu, status)):
            return Progress("pending", "Withdrawing", "waiting for the agent to withdraw it")
        if not gpu.holders:
            return Progress("success", "Drained", "it is out of service, and no pod holds it")
        held = f"withdrawn, and held by {', '.join(gpu.holders)}"
        if spec.paused:
            return Progress("pending", "Paused", f"{held}; the node is paused, so none is evicted")
        if is_queued_behind_halt(spec):
            return Progress("failed", ROLLOUT_HALTED, f"{held}; {spec.rollout.awaits}")
        waits = spec.grant.waiting_for if spec.grant else ()
        why = f"; waiting for {'; and for '.join(waits)}" if waits else ""
        return Progress("pending", "Emptying", held + why)


class Release(Operation):
    """Ends the quarantine of GPUs and forgets their repairs. It leaves every drain as it is."""

    def annotations(self, before: Annotations) -> dict[str, str]:
        return _changed_annotations(self, before, self._entry_lists(before))

    def is_requested(self, request: MaintenanceRequest) -> bool:
        return set(self._new_entries()) <= set(request.release)

    def _entry_lists(self, before: Annotations) -> dict[str, list[str]]:
        entries = annotation_entries(before, RELEASE_ANNOTATION)
        others = [entry for entry in entries if not self._covers(entry.partition("@")[0])]
        return {RELEASE_ANNOTATION: [*others, *self._new_entries()]}

    def _new_entries(self) -> list[str]:
        return [f"{entry}@{self.token}" for entry in self.chosen]

    def _covers(self, entry: str) -> bool:
        """Whether an annotation's entry is for a chosen GPU, even if by a device's id."""
        matches = matching_with_devices(entry, self.gpus)
        return entry in self.unmatched or (len(matches) == 1 and matches[0] in self.chosen.values())


class ReleaseAndUndrain(Release):
    """Releases GPUs, and also ends their drain."""

    def is_requested(self, request: MaintenanceRequest) -> bool:
        return super().is_requested(request) and not any(map(self._covers, request.drain))

    def _entry_lists(self, before: Annotations) -> dict[str, list[str]]:
        entries = annotation_entries(before, DRAIN_ANNOTATION)
        drains = [entry for entry in entries if not self._covers(entry)]
        return {DRAIN_ANNOTATION: drains, **super()._entry_lists(before)}


class Revalidate(Operation):
    """Has every GPU of a node checked again, including those that appear meanwhile."""

    def annotations(self, before: Annotations) -> dict[str, str]:
        return {REVALIDATE_ANNOTATION: self.token}

    def is_requested(self, request: MaintenanceRequest) -> bool:
        return request.revalidate == self.token

    def results(self, spec: NodeSpec, status: NodeStatus) -> Iterator[GpuResult]:
        for gpu in status.gpus:
            entry = annotation_id(gpu, status.gpus)
            yield GpuResult(gpu.title, entry, *self._gpu_progress(gpu, spec, status)[:3])
        if not status.gpus:
            no_gpu = Progress("failed", NO_GPU, "the agent reports no GPU")
            yield GpuResult(_EVERY_GPU, "", *(_awaiting_discovery(status) or no_gpu)[:3])


def drain(view: ClusterView, node: str, ids: Sequence[str]) -> Operation:
    """Return the operation that drains these GPUs. Raises MaintenanceError."""
    gpus = _gpus(view, node)
    return Drain(gpus, _choose(node, gpus, ids))


def release(view: ClusterView, node: str, ids: Sequence[str], token: str) -> Operation:
    """Return the operation that releases and undrains these GPUs. Raises MaintenanceError.

    An id may also be an entry of the drain annotation that names no GPU, which is then removed.
    """
    gpus = _gpus(view, node)
    stale = [entry for entry in view.nodes[node].orders.drain if not named_gpu(entry, gpus)]
    unknown = [id.strip() for id in ids if len(matching_with_devices(id, gpus)) != 1]
    stale_by_id = {id: [entry for entry in stale if is_spelling_of(id, entry)] for id in unknown}
    unmatched = tuple(dict.fromkeys(entry for entries in stale_by_id.values() for entry in entries))
    hint = f"; also drained, but not there: {', '.join(stale)}" if stale else ""
    chosen = _choose(node, gpus, [id for id in ids if not stale_by_id.get(id.strip())], hint)
    return ReleaseAndUndrain(gpus, chosen, token, unmatched)


def release_all(view: ClusterView, node: str, token: str) -> Operation | None:
    """Return the operation that releases a node's quarantined and failing GPUs, if it has any.

    A drain is somebody's decision, so a drained GPU keeps both its drain and its record.
    """
    gpus, drained = _gpus(view, node), drained_gpus(view, node)
    failing = [gpu for gpu in gpus if _is_failing(gpu) and gpu not in drained]
    chosen = {annotation_id(gpu, gpus): gpu for gpu in failing}
    return Release(gpus, chosen, token) if chosen else None


def revalidate(view: ClusterView, node: str, token: str) -> Operation:
    gpus = _gpus(view, node)
    return Revalidate(gpus, {annotation_id(gpu, gpus): gpu for gpu in gpus}, token)


def next_results(
    before: Sequence[GpuResult], view: ClusterView, node: str, operation: Operation
) -> list[GpuResult]:
    """Return an operation's results after a change in the cluster.

    The annotation, the spec and the status each lag the one before. An old verdict must not count.
    """
    if node not in view.nodes:
        return operation.uniform_results("failed", "Deleted", "the node has been deleted")
    request = view.nodes[node].orders
    if not operation.is_requested(request):
        message = "someone else has changed the node's annotation since"
        return operation.uniform_results("failed", "Overruled", message)
    gpu_node = view.gpu_nodes.get(node)
    if gpu_node is None or gpu_node.spec.orders != request:
        return operation.uniform_results(*AWAITING_CONTROLLER[:3])
    if lag := view.status_lag(node):
        # Each write by the controller leaves the agent a moment behind, which is not worth showing.
        has_reported = any(result.reason in ("Emptying", "Proving") for result in before)
        if has_reported and lag.reason == AWAITING_REPORT:
            return list(before)
        return operation.uniform_results(*lag[:3])
    return list(operation.results(gpu_node.spec, gpu_node.status or NodeStatus()))


def drained_gpus(view: ClusterView, node: str) -> list[GPUStatus]:
    """Return the GPUs that a node's drain annotation names."""
    gpus, request = _gpus(view, node), view.nodes[node].orders
    return [gpu for gpu in gpus if _is_drained(gpu, request, gpus)]


def out_of_service(gpu: GPUStatus) -> str:
    """Say why a GPU is out of service: drained, quarantined or both. Empty if it is neither."""
    if gpu.repairs is None:
        return ""
    causes = ["drained"] * gpu.repairs.drained + ["quarantined"] * gpu.repairs.quarantined
    return " and ".join(causes)


def is_on_probation(gpu: GPUStatus, healing: Healing | None) -> bool:
    """Whether a GPU is quarantined for failed probes alone, and so returns without a release."""
    repairs = gpu.repairs
    if not (repairs and repairs.quarantined and repairs.reason):
        return False
    return (healing or Healing()).probation and not (repairs.reported or repairs.drained)


def annotation_entries(annotations: Annotations, key: str) -> list[str]:
    """Split an annotation that holds a list. Unlike the controller, this cuts no entry off."""
    return annotations.get(key, "").replace(",", " ").split()


def _changed_annotations(
    operation: Operation, before: Annotations, lists: Mapping[str, list[str]]
) -> dict[str, str]:
    """Join the lists that differ from `before`. Raises MaintenanceError if one is too long."""
    values = {
        key: ",".join(entries)
        for key, entries in lists.items()
        if entries != annotation_entries(before, key)
    }
    after = {**before, **values}
    request = MaintenanceRequest.parse(
        after.get(DRAIN_ANNOTATION, ""), after.get(RELEASE_ANNOTATION, ""), ""
    )
    if not operation.is_requested(request):
        raise MaintenanceError(
            f"the annotation {list(lists)[-1]} has more entries than are read; "
            "remove some with `kubectl edit node`"
        )
    return values


def _gpus(view: ClusterView, node: str) -> Sequence[GPUStatus]:
    return (view.gpu_nodes[node].status or NodeStatus()).gpus


def _choose(
    node: str, gpus: Sequence[GPUStatus], ids: Iterable[str], hint: str = ""
) -> dict[str, GPUStatus]:
    """Return the GPUs that these ids mean, by annotation entry. Raises MaintenanceError.

    A card's virtual functions go with it, since it is they that pods hold.
    """
    addresses = set()
    for id in ids:
        if not gpus:
            raise MaintenanceError(
                f"{node} has reported no GPU{hint}; see `gpusteward explain {node}`"
            )
        matches = matching_with_devices(id, gpus)
        if len(matches) != 1:
            problem = f"several GPUs that {id!r} could mean" if matches else f"no GPU {id!r}"
            raise MaintenanceError(f"{node} has {problem}; valid: {_valid_ids(gpus)}{hint}")
        addresses.add(matches[0].address)
    chosen = (gpu for gpu in gpus if addresses & {gpu.address, gpu.pci.parent})
    return {annotation_id(gpu, gpus): gpu for gpu in chosen}


def _valid_ids(gpus: Sequence[GPUStatus]) -> str:
    return ", ".join(
        f"{short_id(gpu, gpus)} ({', '.join(filter(None, (gpu.address, gpu.uuid)))})"
        for gpu in gpus
    )


def _is_drained(gpu: GPUStatus, request: MaintenanceRequest, gpus: Sequence[GPUStatus]) -> bool:
    return any(named_gpu(entry, gpus) == gpu for entry in request.drain)


def _is_failing(gpu: GPUStatus) -> bool:
    if gpu.repairs is None or gpu.repairs.drained:
        return False
    return gpu.repairs.quarantined or not (gpu.repairs.recovered or gpu.usable)


def _is_left_alone(gpu: GPUStatus, status: NodeStatus) -> bool:
    return gpu.mode is None and not gpu.in_service and not _awaiting_discovery(status)


def _awaiting_discovery(status: NodeStatus) -> Progress | None:
    message = "waiting for the drivers to describe the GPUs"
    return Progress("pending", "Discovering", message) if status.labels is None else None


def _other_work(status: NodeStatus) -> str:
    """Say, in brackets, what the node is busy with other than checks. Empty if nothing."""
    settled = find_condition(status.conditions, SETTLED)
    if settled and status.state != "success" and settled.reason != "Proving":
        return f" ({settled.message})"
    return ""
