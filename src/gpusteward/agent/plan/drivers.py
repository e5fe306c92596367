"""Plans the software around the GPUs: drivers, other operands, and the host's services. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from gpusteward.agent.plan.inputs import PlanInput, Targets, addresses_of
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import PASSTHROUGH, Mode
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.driver_registry import DRIVERS


def operands_for(inputs: PlanInput, modes: Mapping[str, Mode | None]) -> list[OperandUse]:
    """Return the operands that GPUs in these modes need, apart from those that run MPS daemons."""
    return [
        operand
        for operand in inputs.operands
        if not operand.runs_daemons
        if any(
            operand.fits(gpu.vendor, mode)
            and not (operand.role == "Driver" and inputs.has_other_driver(gpu.vendor))
            for gpu in inputs.gpus
            if (mode := modes.get(gpu.address))
        )
    ]


def driver_steps(
    inputs: PlanInput, vendor: str, targets: Targets, wanted: Sequence[OperandUse]
) -> Iterator[Step]:
    """Yield the steps that stop one vendor's old driver, unload it, and start the wanted one.

    Raises RefusalError.
    """
    driver, gpus = inputs.driver(vendor), inputs.gpus_of(vendor)
    # A driver serves all of its GPUs, whatever a profile says. A pod may still hold a lost GPU.
    served = [g for g in gpus if not (is_vfio(g.driver) or (g.pci.lost and g.mode == PASSTHROUGH))]
    needing_driver = [
        gpu
        for gpu in gpus
        if targets[gpu.address].mode and not (targets[gpu.address].on_vfio or gpu.pci.lost)
    ]
    any_left_alone = any(targets[gpu.address].mode is None for gpu in served)

    operands = inputs.driver_operands(vendor)
    needed = tuple(op.name for op in operands if op in wanted)
    # A GPU that is left alone keeps the driver that it has, unless the others need another.
    allowed = needed or [op.name for op in operands if any_left_alone and not op.retired]
    running = {op.name for op in operands if op.name in allowed and inputs.is_running(op)}
    replaced = {
        name: why for name in needed if name in running and (why := inputs.why_replaced(name))
    }
    staying = running - replaced.keys()
    leaving = tuple(op.name for op in operands if op.name in set(inputs.deployed) - staying)
    starting = set(needed) - staying
    for operand in operands:
        if operand.fault and operand.name in starting:
            message = f"operand {operand.name} cannot run: {operand.fault}"
            raise RefusalError("BrokenOperand", message)

    if leaving:
        labels = (op.opt_out for op in operands if op.retired and op.name in leaving)
        causes = (*replaced.values(), *(f"as the label {label} asks" for label in labels if label))
        text = ", ".join((f"stop operand {', '.join(leaving)}", *causes))
        yield Step("StopDriver", text, vendor, addresses_of(served), True, operands=leaving)

    # Never clear under a driver container that runs: what it has loaded so far looks the same.
    unfit = DRIVERS[vendor].unfit_drivers
    is_unused = not (needed or needing_driver or any_left_alone) and (leaving or not driver.ready)
    has_unused_modules = is_unused and any(module not in unfit for module in driver.in_the_way)
    has_unfit_driver = needed and any(gpu.driver in unfit for gpu in needing_driver)
    adopts_modules = not leaving and all(inputs.may_adopt(name, vendor) for name in needed)
    from_scratch = starting and not (staying or adopts_modules)
    if operands and driver.in_the_way and (from_scratch or has_unused_modules or has_unfit_driver):
        text = f"remove what is left of the old driver ({', '.join(driver.in_the_way)})"
        yield Step("ClearDriver", text, vendor, addresses_of(served), disruptive=True)

    if needed and (starting or leaving or (needing_driver and not driver.ready)):
        text = f"let operand {', '.join(needed)} load its driver"
        yield Step("StartDriver", text, vendor, addresses_of(needing_driver), operands=needed)


def operand_steps(
    inputs: PlanInput, wanted: Sequence[OperandUse], changing_vendors: Collection[str]
) -> Iterator[Step]:
    """Yield the steps that stop and start the operands that are not drivers.

    A driver's clients are stopped while the GPUs of their vendor change, and started afterwards.
    """
    stop, start = [], []
    for operand in inputs.operands:
        if operand.role == "Driver" or operand.pinned:
            continue
        must_pause = operand.role == "DriverClient" and any(map(operand.concerns, changing_vendors))
        if operand in wanted and inputs.is_running(operand) and not must_pause:
            continue
        if operand.name in inputs.deployed:
            stop.append(operand.name)
        if operand in wanted:
            start.append(operand.name)
    if stop:
        yield Step("StopOperands", f"stop operand {', '.join(stop)}", operands=tuple(stop))
    if start:
        yield Step("StartOperands", f"start operand {', '.join(start)}", operands=tuple(start))


def service_steps(inputs: PlanInput, to_stop: Sequence[str]) -> Iterator[Step]:
    """Yield the steps that stop these services of the host, and later start all stopped ones."""
    down = set(inputs.stopped_services) - set(inputs.unsure_services)
    if running := tuple(service for service in to_stop if service not in down):
        yield Step("StopServices", f"stop host service {', '.join(running)}", services=running)
    if stopped := tuple(dict.fromkeys((*inputs.stopped_services, *running))):
        yield Step("StartServices", f"restore host service {', '.join(stopped)}", services=stopped)
