"""Plans the control daemons of the GPUs that are shared by MPS. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpusteward.agent.plan.inputs import PlanInput, Target, addresses_of
from gpusteward.agent.state import Reason
from gpusteward.api.layouts import Share
from gpusteward.api.node import DaemonStatus, GPUStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.driver_registry import DRIVERS

_NO_DAEMON = DaemonStatus()
_NO_OPERAND = "NoMPSOperand"


def daemon_fits(daemon: DaemonStatus | None, shares: Collection[Share]) -> bool:
    """Whether a GPU has exactly the daemon that its devices' sharing needs, which may be none."""
    return (daemon or _NO_DAEMON).replicas == _client_count(shares)


def wanted_clients(gpu: GPUStatus, target: Target, layouts: LayoutPlan) -> int:
    """Return how many MPS clients a GPU is to have under its new layout. Raises RefusalError."""
    if target.mode != CONTAINER:
        return 0
    vendor = DRIVERS[gpu.vendor]
    whole = vendor.whole_gpu_resource
    present = {device.names[-1] for device in gpu.devices if device.names}
    sizes = layouts.names.get(gpu.address, present or {whole})
    count = _client_count([target.sharing.share((whole, size or whole)) for size in sizes])
    if not count:
        return 0
    asked = f"{gpu.title} is to be shared by mps"
    instead = "use sharing: time-slicing"
    if vendor.sharing_daemon is None:
        raise RefusalError("NoMPS", f"{asked}, which {gpu.vendor} GPUs do not have; {instead}")
    if set(sizes) - {whole, ""}:
        message = f"{asked}, which needs a whole GPU; turn {vendor.layout_field} off, or {instead}"
        raise RefusalError("MPSOnPartitions", message)
    if count > (limit := vendor.sharing_daemon.most_clients(gpu)):
        raise RefusalError("TooManyReplicas", f"{asked} {count} ways; valid replicas: 2 to {limit}")
    if gpu.daemon and not gpu.daemon.replicas:
        raise RefusalError("NoMPS", f"{asked}, but {gpu.daemon.problem}; install it, or {instead}")
    return count


def target_given_operand(inputs: PlanInput, gpu: GPUStatus, target: Target, opt_out: str) -> Target:
    """Adjust the target of a GPU that needs a daemon to the daemon's operand. Raises RefusalError.

    The node's `opt_out` label takes the GPU out of service. A disabled operand keeps running, since
    the config still asks for MPS. Neither evicts the pods of a GPU that is not shared by MPS yet.
    """
    vendor, asked = DRIVERS[gpu.vendor], f"{gpu.title} is to be shared by mps"
    assert vendor.sharing_daemon is not None  # or `wanted_clients` would have refused
    name, operand = vendor.sharing_daemon.daemon_operand, _daemon_operand(inputs, gpu)
    if opt_out:
        why = f"the label {opt_out} turns operand {name} off"
        message = f"{asked}, but {why}; remove the label, or end MPS"
        if gpu.in_service and not _client_count([device.share for device in gpu.devices]):
            raise RefusalError(_NO_OPERAND, message)
        return Target(why_not=why, excluded=True, warning=why, unmet=Reason(_NO_OPERAND, message))
    if operand is None:
        message = f"{asked}; enable operands.{name} in the GPUPolicy"
        raise RefusalError(_NO_OPERAND, f"{message}, and see that it is valid")
    if operand.retired:
        message = f"operand {name} is disabled, but stays while {asked}; end MPS, or enable it"
        return replace(target, unmet=Reason(_NO_OPERAND, message))
    return target


def daemon_operands(inputs: PlanInput, clients: Mapping[str, int]) -> list[OperandUse]:
    """Return the operands of the GPUs that need a daemon, or that still have one."""
    gpus = (g for g in inputs.gpus if clients[g.address] or (g.daemon or _NO_DAEMON).replicas)
    return list(dict.fromkeys(filter(None, (_daemon_operand(inputs, gpu) for gpu in gpus))))


def daemon_steps(
    inputs: PlanInput, clients: Mapping[str, int], written: Collection[str]
) -> Iterator[Step]:
    """Yield the steps that stop, start and await daemons.

    `clients` is by address. `written` has the GPUs that other steps need closed, so that their
    daemons must restart.
    """
    unreachable: dict[str, list[GPUStatus]] = {}  # by vendor
    for gpu in inputs.gpus:
        daemon, count, addresses = gpu.daemon or _NO_DAEMON, clients[gpu.address], (gpu.address,)
        fits = daemon.replicas == count and not (daemon.stopping or gpu.address in written)
        if daemon.replicas and not fits:
            text = f"stop the MPS control daemon of {gpu.title}"
            yield Step("StopDaemon", text, gpu.vendor, addresses, disruptive=True)
        if count and not fits and _can_run_daemon(inputs, gpu):
            text = f"start an MPS control daemon for {count} replicas of {gpu.title}"
            yield Step("StartDaemon", text, gpu.vendor, addresses, disruptive=True, replicas=count)
        elif count and fits and daemon.problem:
            unreachable.setdefault(gpu.vendor, []).append(gpu)
    yield from (_await_step(inputs, gpus) for gpus in unreachable.values())


def _client_count(shares: Collection[Share]) -> int:
    """Return how many clients the daemon of a GPU with these devices has; 0 if it needs none."""
    return max((share.replicas for share in shares if share.strategy == "mps"), default=0)


def _await_step(inputs: PlanInput, gpus: Sequence[GPUStatus]) -> Step:
    first, operand = gpus[0], _daemon_operand(inputs, gpus[0])
    assert operand is not None  # or `target_given_operand` would have refused
    text = f"reach {first.title} by MPS ({(first.daemon or _NO_DAEMON).problem})"
    return Step("AwaitDaemon", text, first.vendor, addresses_of(gpus), operands=(operand.name,))


def _can_run_daemon(inputs: PlanInput, gpu: GPUStatus) -> bool:
    has_driver = gpu.driver in DRIVERS[gpu.vendor].drivers and inputs.driver(gpu.vendor).ready
    return has_driver and bool(gpu.devices) and not gpu.pci.lost


def _daemon_operand(inputs: PlanInput, gpu: GPUStatus) -> OperandUse | None:
    """Return the operand that runs a GPU's daemon. A disabled operand counts while it runs."""
    operands = (op for op in inputs.operands if op.runs_daemons and gpu.vendor in op.vendors)
    return next((op for op in operands if not op.retired or inputs.is_running(op)), None)
