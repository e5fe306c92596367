"""Plans the reload of a driver that stops compute on all its GPUs when one is unbound. No I/O.

The reload is in the plan from the start, so every GPU on the driver is drained, under one grant,
before the first unbind. After that unbind the vendor reports `needs_reload` until the module has
been loaded anew, so an agent that was killed in between plans the same reload again.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.agent.plan.inputs import PlanInput, Targets, addresses_of
from gpusteward.api.actions import Trait
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Partition
from gpusteward.api.node import GPUStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER, Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.common.reloads import Obstacle, reload_obstacles
from gpusteward.vendors.driver_registry import DRIVERS


@dataclass(frozen=True)
class Reload:
    """How a driver is reloaded: the host's module by a step, and an operand's by a new pod."""

    steps: tuple[Step, ...] = ()
    restarts: Mapping[str, str] = field(default_factory=dict)  # why, by operand
    warnings: tuple[str, ...] = ()


def plan_reload(
    inputs: PlanInput,
    vendor: str,
    targets: Targets,
    desired: DesiredConfig,
    operands: Sequence[OperandUse],
    steps: Sequence[Step],
) -> Reload:
    """Return the reload that `steps`, or an earlier unbind, call for. Raises RefusalError."""
    reloader, driver = DRIVERS[vendor].reloader, inputs.driver(vendor)
    if reloader is None:
        return Reload()
    module, gpus = reloader.module, inputs.gpus_of(vendor)
    unbound = {address for step in steps if step.has(Trait.UNBINDS) for address in step.gpus}
    leaving = [gpu for gpu in gpus if gpu.driver == module and gpu.address in unbound]
    if not (leaving or driver.needs_reload):
        return Reload()

    rules = {
        address: target.rule for address, target in targets.items() if target.mode == CONTAINER
    }
    serving = [gpu for gpu in gpus if gpu.address in rules and not gpu.pci.lost]
    staying = [gpu for gpu in gpus if gpu.driver == module and gpu not in leaving]
    if not serving:
        return _without_reload(leaving, staying, module) if leaving else Reload()

    stopped = [gpu for gpu in gpus if gpu in serving or gpu in staying]
    driver_operands = [op.name for op in inputs.driver_operands(vendor) if op in operands]
    obstacles = list(
        reload_obstacles(stopped, rules, "" if driver_operands else driver.cannot_reload)
    )
    if driver_operands:
        obstacles += _partitions_not_asked_for(staying, rules, desired)
    returning = [gpu for gpu in serving if is_vfio(gpu.driver)]
    if obstacles and leaving:
        raise _refusal(leaving[0], module, obstacles[0])
    if obstacles and returning:
        need = f"{returning[0].title} can compute again only after a reload of {module}"
        reason, cause, hint = obstacles[0]
        raise RefusalError(reason, f"{need}, but {cause}; {hint}, or reboot the node")
    if obstacles:  # nothing is left to refuse, and the probes show whether the GPUs compute
        return Reload()

    why = "to restore compute after an unbind"
    if driver_operands:
        return Reload(restarts=dict.fromkeys(driver_operands, why))
    if any(step.action == "ReloadDriver" for step in steps):
        return Reload()
    text = f"reload {module} {why}, which stops every GPU on {module}"
    return Reload((Step("ReloadDriver", text, vendor, addresses_of(stopped), disruptive=True),))


def _without_reload(
    leaving: Sequence[GPUStatus], staying: Sequence[GPUStatus], module: str
) -> Reload:
    """Allow an unbind with no reload if only consoles stay on the driver. Raises RefusalError.

    A console keeps its display. Any other GPU is there to compute.
    """
    warnings = []
    for gpu in (gpu for gpu in staying if not gpu.pci.lost):
        if not gpu.pci.console:
            raise _refusal(leaving[0], module, next(reload_obstacles([gpu], {}, "")))
        warnings.append(f"{gpu.title} keeps its display, but cannot compute until a reboot")
    return Reload(warnings=tuple(warnings))


def _partitions_not_asked_for(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> Iterator[Obstacle]:
    """Yield an obstacle for each GPU whose partitions a new driver pod would lose.

    A driver pod starts its GPUs undivided, and only a config brings their partitions back.
    """
    for gpu in gpus:
        asked = (rules.get(gpu.address, Rule()).partition or Partition()).compute
        if len(gpu.slices) > 1 and not (asked or desired.partitions.groups):
            cause = f"the driver's new pod would not restore the partitions of {gpu.title}"
            yield Obstacle("ReloadTooWide", cause, "name its compute mode in a GPUProfile rule")


def _refusal(gpu: GPUStatus, module: str, obstacle: Obstacle) -> RefusalError:
    need = f"unbinding {gpu.title} stops compute on every GPU of {module} until that is reloaded"
    other_way = f"have the host bind {gpu.address} to VFIO at boot"
    return RefusalError(
        obstacle.reason, f"{need}, but {obstacle.cause}; {obstacle.hint}, or {other_way}"
    )
