"""What `drain`, `release` and `revalidate` write on a Node, and how far it is with that. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.api import names
from gpusteward.api.gpu_ids import named_gpu, spells
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.meta import Model, find_condition
from gpusteward.api.names import NO_REPORT
from gpusteward.api.node import GPUStatus, NodeSpec, NodeStatus
from gpusteward.cli.identify import entry_for, listing, typed
from gpusteward.cli.view import NO_CONTROLLER, ClusterView, Progress, is_queued_behind_halt

Annotations = Mapping[str, str]

_EVERY_GPU = "all GPUs"
_GONE = Progress("failed", "Gone", "the agent no longer reports it")


class MaintenanceError(Exception):
    pass


class GpuResult(Model, frozen=True, omit_defaults=False):
    name: str
    id: str  # as an annotation names it
    state: str  # as the state label, or else: annotated
    reason: str
    message: str


@dataclass(frozen=True)
class Operation(ABC):
    """One command, for one node."""

    gpus: Sequence[GPUStatus]  # all that the node had when the command began
    chosen: Mapping[str, GPUStatus] = field(default_factory=dict)  # by their entries
    token: str = ""
    strays: Sequence[str] = ()  # drain entries that are for none of them

    @abstractmethod
    def annotations(self, before: Annotations) -> dict[str, str]:
        """Return the values to set. An empty one is to be removed. Raises OrderError."""

    @abstractmethod
    def stands(self, orders: MaintenanceRequest) -> bool:
        """Whether these orders include this one."""

    def pause_means(self) -> str:
        return "it checks its GPUs, but changes nothing"

    def judge(self, gpu: GPUStatus, spec: NodeSpec, status: NodeStatus) -> Progress:
        """Say how far a GPU is, by a status that answers the order."""
        if (verdict := gpu.verdict) is None:
            if _is_left_alone(gpu, status):
                return Progress("success", "LeftAlone", "it is left alone, so it is not checked")
            if is_queued_behind_halt(spec):
                return Progress("failed", names.ROLLOUT_HALTED, spec.rollout.awaits)
            return Progress("pending", "Proving", f"waiting for its checks{_meanwhile(status)}")
        if gpu.usable:
            put_off = "".join(
                f"; it is busy, so the {d} check is deferred" for d in verdict.deferred
            )
            return Progress("success", verdict.reason, f"pass ({verdict.depth}){put_off}")
        outlook = f"; {gpu.repairs.outlook}" if gpu.repairs and gpu.repairs.outlook else ""
        return Progress("failed", verdict.reason, f"{verdict.reason}: {verdict.message}{outlook}")

    def everywhere(self, state: str, reason: str, message: str) -> list[GpuResult]:
        subjects = [(gpu.title, entry) for entry, gpu in self.chosen.items()]
        subjects += [(entry, entry) for entry in self.strays]
        return [GpuResult(*each, state, reason, message) for each in subjects or [(_EVERY_GPU, "")]]

    def outcomes(self, spec: NodeSpec, status: NodeStatus) -> Iterator[GpuResult]:
        for entry, gpu in self.chosen.items():
            # Without its driver, a GPU may be known by its address alone.
            nameless = (g for g in status.gpus if g.address == gpu.address and not g.uuid)
            if now := named_gpu(entry, status.gpus) or next(nameless, None):
                standing = self.judge(now, spec, status)
            else:
                standing = _undiscovered(status) or _GONE
            yield GpuResult(gpu.title, entry, *standing[:3])
        for entry in self.strays:
            message = "the entry is removed; it was for none of the node's GPUs"
            yield GpuResult(entry, entry, "success", "Removed", message)


class Drain(Operation):
    def annotations(self, before: Annotations) -> dict[str, str]:
        drains = _entries(before, names.DRAIN)
        there = {each.lower() for each in drains}
        missing = [each for each in self.chosen if each.lower() not in there]
        return _checked(self, before, {names.DRAIN: [*drains, *missing]})

    def stands(self, orders: MaintenanceRequest) -> bool:
        return all(_is_drained(gpu, orders, self.gpus) for gpu in self.chosen.values())

    def pause_means(self) -> str:
        return "it withdraws the GPU, but evicts nobody"

    def judge(self, gpu: GPUStatus, spec: NodeSpec, status: NodeStatus) -> Progress:
        if not ((gpu.repairs and gpu.repairs.drained) or _is_left_alone(gpu, status)):
            return Progress("pending", "Withdrawing", "waiting for the agent to withdraw it")
        if not gpu.holders:
            return Progress("success", "Drained", "it is out of service, and no pod holds it")
        held = f"withdrawn, and held by {', '.join(gpu.holders)}"
        if spec.paused:
            return Progress("pending", "Paused", f"{held}; the node is paused, so none is evicted")
        if is_queued_behind_halt(spec):
            return Progress("failed", names.ROLLOUT_HALTED, f"{held}; {spec.rollout.awaits}")
        waits = spec.grant.waiting_for if spec.grant else ()
        why = f"; waiting for {'; and for '.join(waits)}" if waits else ""
        return Progress("pending", "Emptying", held + why)


class Release(Operation):
    """Gives GPUs a fresh start, and leaves every drain as it is."""

    def annotations(self, before: Annotations) -> dict[str, str]:
        return _checked(self, before, self._lists(before))

    def stands(self, orders: MaintenanceRequest) -> bool:
        return set(self._fresh()) <= set(orders.release)

    def _lists(self, before: Annotations) -> dict[str, list[str]]:
        entries = _entries(before, names.RELEASE)
        others = [entry for entry in entries if not self._concerns(entry.partition("@")[0])]
        return {names.RELEASE: [*others, *self._fresh()]}

    def _fresh(self) -> list[str]:
        return [f"{entry}@{self.token}" for entry in self.chosen]

    def _concerns(self, entry: str) -> bool:
        """That includes a device's id, which only a command understands."""
        meant = typed(entry, self.gpus)
        return entry in self.strays or (len(meant) == 1 and meant[0] in self.chosen.values())


class ReleaseAndUndrain(Release):
    def stands(self, orders: MaintenanceRequest) -> bool:
        return super().stands(orders) and not any(map(self._concerns, orders.drain))

    def _lists(self, before: Annotations) -> dict[str, list[str]]:
        drains = [entry for entry in _entries(before, names.DRAIN) if not self._concerns(entry)]
        return {names.DRAIN: drains, **super()._lists(before)}


class Revalidate(Operation):
    def annotations(self, before: Annotations) -> dict[str, str]:
        return {names.REVALIDATE: self.token}

    def stands(self, orders: MaintenanceRequest) -> bool:
        return orders.revalidate == self.token

    def outcomes(self, spec: NodeSpec, status: NodeStatus) -> Iterator[GpuResult]:
        """It is about whichever GPUs the node has by now."""
        for gpu in status.gpus:
            entry = entry_for(gpu, status.gpus)
            yield GpuResult(gpu.title, entry, *self.judge(gpu, spec, status)[:3])
        if not status.gpus:
            none = Progress("failed", names.NO_GPU, "the agent reports no GPU")
            yield GpuResult(_EVERY_GPU, "", *(_undiscovered(status) or none)[:3])


def drain(view: ClusterView, node: str, words: Sequence[str]) -> Operation:
    """Raises OrderError."""
    gpus = _gpus(view, node)
    return Drain(gpus, _choose(node, gpus, words))


def release(view: ClusterView, node: str, words: Sequence[str], token: str) -> Operation:
    """Raises OrderError."""
    gpus = _gpus(view, node)
    idle = [each for each in view.nodes[node].orders.drain if not named_gpu(each, gpus)]
    unknown = [word.strip() for word in words if len(typed(word, gpus)) != 1]
    found = {word: [each for each in idle if spells(word, each)] for word in unknown}
    strays = tuple(dict.fromkeys(each for entries in found.values() for each in entries))
    hint = f"; also drained, but not there: {', '.join(idle)}" if idle else ""
    chosen = _choose(node, gpus, [word for word in words if not found.get(word.strip())], hint)
    return ReleaseAndUndrain(gpus, chosen, token, strays)


def release_all(view: ClusterView, node: str, token: str) -> Operation | None:
    """Release the GPUs that are quarantined or in trouble. None if the node has no such GPU.

    A drain is somebody's decision, so a drained GPU keeps both its drain and its record.
    """
    gpus, drained = _gpus(view, node), drained_gpus(view, node)
    chosen = {entry_for(gpu, gpus): gpu for gpu in gpus if _is_troubled(gpu) and gpu not in drained}
    return Release(gpus, chosen, token) if chosen else None


def drained_gpus(view: ClusterView, node: str) -> list[GPUStatus]:
    gpus, orders = _gpus(view, node), view.nodes[node].orders
    return [gpu for gpu in gpus if _is_drained(gpu, orders, gpus)]


def revalidate(view: ClusterView, node: str, token: str) -> Operation:
    gpus = _gpus(view, node)
    return Revalidate(gpus, {entry_for(gpu, gpus): gpu for gpu in gpus}, token)


def next_results(
    before: Sequence[GpuResult], view: ClusterView, node: str, order: Operation
) -> list[GpuResult]:
    """Annotation, spec and status each lag the one before, and an old verdict must not count."""
    if node not in view.nodes:
        return order.everywhere("failed", "Deleted", "the node has been deleted")
    orders = view.nodes[node].orders
    if not order.stands(orders):
        message = "someone else has changed the node's annotation since"
        return order.everywhere("failed", "Overruled", message)
    gpu_node = view.gpu_nodes.get(node)
    if gpu_node is None or gpu_node.spec.orders != orders:
        return order.everywhere(
            "pending", NO_CONTROLLER, "waiting for the controller to take it up"
        )
    if silence := view.silence(node):
        # Each word from the controller leaves the agent a moment behind, which is no news.
        heard = any(each.reason in ("Emptying", "Proving") for each in before)
        quiet = heard and silence.reason == NO_REPORT
        return list(before) if quiet else order.everywhere(*silence[:3])
    return list(order.outcomes(gpu_node.spec, gpu_node.status or NodeStatus()))


def _gpus(view: ClusterView, node: str) -> Sequence[GPUStatus]:
    return (view.gpu_nodes[node].status or NodeStatus()).gpus


def _choose(
    node: str, gpus: Sequence[GPUStatus], words: Iterable[str], hint: str = ""
) -> dict[str, GPUStatus]:
    """A card's virtual functions go with it, since it is they that pods hold."""
    addresses = set()
    for word in words:
        if not gpus:
            raise MaintenanceError(
                f"{node} has reported no GPU{hint}; see `gpusteward explain {node}`"
            )
        if len(found := typed(word, gpus)) != 1:
            flaw = f"several GPUs that {word!r} could mean" if found else f"no GPU {word!r}"
            raise MaintenanceError(f"{node} has {flaw}; valid: {listing(gpus)}{hint}")
        addresses.add(found[0].address)
    return {entry_for(gpu, gpus): gpu for gpu in gpus if addresses & {gpu.address, gpu.pci.parent}}


def _entries(annotations: Annotations, key: str) -> list[str]:
    """Unlike the controller's reading, this cuts nothing off."""
    return annotations.get(key, "").replace(",", " ").split()


def _checked(
    order: Operation, before: Annotations, lists: Mapping[str, list[str]]
) -> dict[str, str]:
    """Return the lists that change, as values."""
    values = {key: ",".join(each) for key, each in lists.items() if each != _entries(before, key)}
    after = {**before, **values}
    if not order.stands(
        MaintenanceRequest.parse(after.get(names.DRAIN, ""), after.get(names.RELEASE, ""), "")
    ):
        raise MaintenanceError(
            f"the annotation {list(lists)[-1]} has more entries than are read; "
            "remove some with `kubectl edit node`"
        )
    return values


def _is_drained(gpu: GPUStatus, orders: MaintenanceRequest, gpus: Sequence[GPUStatus]) -> bool:
    return any(named_gpu(entry, gpus) == gpu for entry in orders.drain)


def _is_troubled(gpu: GPUStatus) -> bool:
    if gpu.repairs is None or gpu.repairs.drained:
        return False
    return gpu.repairs.quarantined or not (gpu.repairs.recovered or gpu.usable)


def _is_left_alone(gpu: GPUStatus, status: NodeStatus) -> bool:
    return gpu.mode is None and not gpu.in_service and not _undiscovered(status)


def _undiscovered(status: NodeStatus) -> Progress | None:
    message = "waiting for the drivers to describe the GPUs"
    return Progress("pending", "Discovering", message) if status.labels is None else None


def _meanwhile(status: NodeStatus) -> str:
    settled = find_condition(status.conditions, names.SETTLED)
    telling = settled and status.state != "success" and settled.reason != "Proving"
    return f" ({settled.message})" if settled and telling else ""
