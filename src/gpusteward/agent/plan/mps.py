"""Which GPUs are shared through a daemon, and the steps that start and stop those. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpusteward.agent.plan.inputs import PlanInput, Target
from gpusteward.agent.state import Reason
from gpusteward.api.layouts import Share
from gpusteward.api.node import DaemonStatus, GPUStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.drivers import DRIVERS

_NONE = DaemonStatus()
_NO_OPERAND = "NoMPSOperand"


def clients(shares: Collection[Share]) -> int:
    """Return how many clients the daemon of a GPU with these devices has; 0 if it needs none."""
    return max((each.replicas for each in shares if each.strategy == "mps"), default=0)


def daemon_fits(daemon: DaemonStatus | None, shares: Collection[Share]) -> bool:
    return (daemon or _NONE).replicas == clients(shares)


def wanted_clients(gpu: GPUStatus, target: Target, layouts: LayoutPlan) -> int:
    """Judge a GPU as it is to be laid out. Raises RefusalError."""
    if target.mode != CONTAINER:
        return 0
    vendor = DRIVERS[gpu.vendor]
    whole = vendor.whole_gpu_resource
    present = (each.names[-1] for each in gpu.devices if each.names)
    sizes = layouts.names.get(gpu.address, set(present) or {whole})
    count = clients([target.sharing.share((whole, each or whole)) for each in sizes])
    if not count:
        return 0

    asked = f"{gpu.title} is to be shared by mps"
    instead = "use sharing: time-slicing"
    if vendor.sharing_daemon is None:
        raise RefusalError("NoMPS", f"{asked}, which {gpu.vendor} GPUs do not have; {instead}")
    if set(sizes) - {whole, ""}:
        message = f"{asked}, which needs a whole GPU; turn {vendor.layout_field} off, or {instead}"
        raise RefusalError("MPSOnPartitions", message)
    if count > (most := vendor.sharing_daemon.most_clients(gpu)):
        raise RefusalError("TooManyReplicas", f"{asked} {count} ways; valid replicas: 2 to {most}")
    if gpu.daemon and not gpu.daemon.replicas:
        raise RefusalError("NoMPS", f"{asked}, but {gpu.daemon.problem}; install it, or {instead}")
    return count


def with_operand(node: PlanInput, gpu: GPUStatus, target: Target, opt_out: str) -> Target:
    """Return the target of a GPU that needs a daemon, given its operand. Raises RefusalError.

    The node's `opt_out` label takes the GPU out of service. A disabled operand serves on, since
    the request still asks for it. Neither costs the pods of a GPU that is not shared by MPS yet.
    """
    vendor, asked = DRIVERS[gpu.vendor], f"{gpu.title} is to be shared by mps"
    assert vendor.sharing_daemon is not None  # or the request would have been refused
    name, operand = vendor.sharing_daemon.daemon_operand, _operand(node, gpu)
    if opt_out:
        why = f"the label {opt_out} turns operand {name} off"
        message = f"{asked}, but {why}; remove the label, or end MPS"
        if gpu.in_service and not clients([device.share for device in gpu.devices]):
            raise RefusalError(_NO_OPERAND, message)
        return Target(why_not=why, excluded=True, warning=why, unmet=Reason(_NO_OPERAND, message))
    if operand is None:
        message = f"{asked}; enable operands.{name} in the GPUPolicy"
        raise RefusalError(_NO_OPERAND, f"{message}, and see that it is valid")
    if operand.retired:
        message = f"operand {name} is disabled, but stays while {asked}; end MPS, or enable it"
        return replace(target, unmet=Reason(_NO_OPERAND, message))
    return target


def daemon_operands(node: PlanInput, wanted: Mapping[str, int]) -> list[OperandUse]:
    """An operand stays until it has stopped its last daemon."""
    needing = (gpu for gpu in node.gpus if wanted[gpu.address] or (gpu.daemon or _NONE).replicas)
    return list(dict.fromkeys(filter(None, (_operand(node, gpu) for gpu in needing))))


def daemon_steps(
    node: PlanInput, wanted: Mapping[str, int], written: Collection[str]
) -> Iterator[Step]:
    """`written` has the GPUs that other steps need closed."""
    silent: dict[str, list[GPUStatus]] = {}
    for gpu in node.gpus:
        daemon, count, at = gpu.daemon or _NONE, wanted[gpu.address], (gpu.address,)
        fits = daemon.replicas == count and not (daemon.stopping or gpu.address in written)
        if daemon.replicas and not fits:
            text = f"stop the MPS control daemon of {gpu.title}"
            yield Step("StopDaemon", text, gpu.vendor, at, disruptive=True)
        if count and not fits and _may_have_daemon(node, gpu):
            text = f"start an MPS control daemon for {count} replicas of {gpu.title}"
            yield Step("StartDaemon", text, gpu.vendor, at, disruptive=True, replicas=count)
        elif count and fits and daemon.problem:
            silent.setdefault(gpu.vendor, []).append(gpu)
    yield from (_awaiting(node, gpus) for gpus in silent.values())


def _awaiting(node: PlanInput, gpus: Sequence[GPUStatus]) -> Step:
    first, operand = gpus[0], _operand(node, gpus[0])
    assert operand is not None  # or the request would have been refused
    text = f"reach {first.title} by MPS ({(first.daemon or _NONE).problem})"
    addresses = tuple(gpu.address for gpu in gpus)
    return Step("AwaitDaemon", text, first.vendor, addresses, operands=(operand.name,))


def _may_have_daemon(node: PlanInput, gpu: GPUStatus) -> bool:
    driven = gpu.driver in DRIVERS[gpu.vendor].drivers and node.driver(gpu.vendor).ready
    return driven and bool(gpu.devices) and not gpu.pci.lost


def _operand(node: PlanInput, gpu: GPUStatus) -> OperandUse | None:
    running = (each for each in node.operands if each.runs_daemons)
    own = (each for each in running if gpu.vendor in each.vendors)
    return next((each for each in own if not each.retired or node.keeps(each)), None)
