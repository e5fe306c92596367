"""Plans the steps from the partition modes that AMD's GPUs have to the desired ones. No I/O.

Modes are requested by a GPUProfile's rule, or by a config in the format of AMD's device config
manager. A plan is at most one ReloadDriver step, for the memory modes, and then a Partition step
for each GPU whose compute mode has to be set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpusteward.api.desired_config import DesiredConfig, PartitionRequest
from gpusteward.api.layouts import ComputeMode, MemoryMode, Partition, PartitionStatus
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.api.steps import Step
from gpusteward.host import services
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.amd import partition_modes
from gpusteward.vendors.amd.reload_state import MODULE
from gpusteward.vendors.common.reloads import reload_obstacles

_BAD_CONFIG = "BadPartitionConfig"

_Hive = list[tuple[GPUStatus, PartitionStatus]]


class _DesiredLayout(NamedTuple):
    """The modes that are requested of one GPU. Either may be left open."""

    modes: Partition
    source: str  # the profile or the config that requests them, for messages

    def describe(self, gpu: GPUStatus) -> str:
        modes = "/".join(filter(None, (self.modes.compute, self.modes.memory)))
        return f"{self.source} asks for {modes} on {gpu.title}"


_NOTHING_DESIRED = _DesiredLayout(Partition(), "")


@dataclass(frozen=True)
class _Target:
    """The modes that one GPU ends up with."""

    gpu: GPUStatus
    current: PartitionStatus
    compute: ComputeMode
    new_memory: MemoryMode | None  # None if the memory mode stays
    compute_is_requested: bool  # and not only kept, or chosen to fit the memory mode

    @property
    def memory(self) -> str:
        return self.new_memory or self.current.memory

    @property
    def former_compute(self) -> str:
        return self.current.earlier or self.current.compute


def plan_layouts(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> LayoutPlan:
    """Plan as `Partitioner.plan_layouts` describes. Raises RefusalError."""
    layouts, warnings = _desired_layouts(gpus, rules, desired)
    present = [gpu for gpu in gpus if gpu.address in rules and not gpu.pci.lost]
    described = (gpu for gpu in present if gpu.driver == MODULE and gpu.memory_mib)
    indivisible = [gpu for gpu in described if gpu.partition is None]
    for gpu in indivisible:
        _check_stays_whole(gpu, layouts[gpu.address])

    targets = []
    for hive in _hives(present):
        memory = _hive_memory_mode(hive, layouts)
        for gpu, current in hive:
            if target := _target(gpu, current, memory, layouts[gpu.address]):
                targets.append(target)
    targets.sort(key=lambda target: target.gpu.index)

    reload = _reload_step(gpus, rules, targets)
    steps = [reload] if reload else []
    names = {gpu.address: {""} for gpu in indivisible}
    for target in targets:
        layout = partition_modes.layout_name(target.compute, target.memory)
        names[target.gpu.address] = {partition_modes.resource_name(layout)}
        if not target.compute_is_requested and target.compute != target.former_compute:
            lost = f"{target.gpu.title} cannot keep {target.former_compute} with {target.memory}"
            warnings.append(f"{lost}, so it gets {target.compute}")
        if _needs_partition_step(target, after_reload=reload is not None):
            steps.append(_partition_step(target))
    return LayoutPlan(tuple(steps), names, desired.partitions.services, tuple(warnings))


def _desired_layouts(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> tuple[dict[str, _DesiredLayout], list[str]]:
    """Choose between the profile and the config for each GPU with a rule. Also return warnings."""
    request = desired.partitions
    from_config = _assign_groups(gpus, request) if rules else {}
    profile, config = f"profile {desired.profile}", f"partition config {request.config}"
    layouts, warnings = {}, []
    for gpu in gpus:
        if gpu.address not in rules:
            if from_config.get(gpu.address, Partition()) != Partition():
                warnings.append(f"{config} is not applied to {gpu.title}, which is not for pods")
            continue
        sources = [(rules[gpu.address].partition, profile), (from_config.get(gpu.address), config)]
        ranked = [_DesiredLayout(modes, source) for modes, source in sources if modes is not None]
        if desired.profile_yields_to(request):
            ranked.reverse()
        layouts[gpu.address] = ranked[0] if ranked else _NOTHING_DESIRED
        if len({layout.modes for layout in ranked}) > 1:
            warnings.append(f"{ranked[0].source} overrides {ranked[1].source}")
    return layouts, list(dict.fromkeys(warnings))


def _assign_groups(gpus: Sequence[GPUStatus], request: PartitionRequest) -> dict[str, Partition]:
    """Fill a config's groups with GPUs in order, and return the modes by address.

    Every physical GPU counts, lost or not, so that one GPU's failure does not shift the groups.
    """
    if request.problem:
        raise RefusalError(_BAD_CONFIG, request.problem)
    config = f"partition config {request.config}"
    for name in request.services:
        if why := services.why_unstoppable(name):
            raise RefusalError(_BAD_CONFIG, f"{config}: gpuClientSystemdServices: {why}")
    if not request.groups:
        return {}

    physical = sorted((gpu for gpu in gpus if not gpu.pci.parent), key=lambda gpu: gpu.index)
    if absent := set(request.skipped) - {gpu.index for gpu in physical}:
        message = f"{config}: skippedGPUs names GPU {min(absent)}, which this node lacks"
        raise RefusalError(_BAD_CONFIG, f"{message}; valid ids: 0 to {len(physical) - 1}")
    addresses = [gpu.address for gpu in physical if gpu.index not in request.skipped]
    counted = sum(group.count or 0 for group in request.groups)
    open_ended = sum(group.count is None for group in request.groups)
    if open_ended > 1:
        raise RefusalError(_BAD_CONFIG, f"{config}: only one group can omit numGPUsAssigned")
    if counted > len(addresses) or (counted < len(addresses) and not open_ended):
        skipped = len(physical) - len(addresses)
        message = (
            f"{config} assigns {counted} GPUs and skips {skipped}, but the node has "
            f"{len(physical)}; numGPUsAssigned must add up to {len(addresses)}"
        )
        raise RefusalError(_BAD_CONFIG, message)

    modes = [
        group.partition
        for group in request.groups
        for _ in range(len(addresses) - counted if group.count is None else group.count)
    ]
    return {gpu.address: Partition() for gpu in physical} | dict(zip(addresses, modes, strict=True))


def _check_stays_whole(gpu: GPUStatus, layout: _DesiredLayout) -> None:
    """Refuse a request that would divide a GPU which has no partition modes."""
    if layout.modes.compute not in (None, "SPX") or layout.modes.memory not in (None, "NPS1"):
        message = f"{layout.describe(gpu)}, but {gpu.model or 'that model'} cannot be partitioned"
        raise RefusalError("CannotPartition", f"{message}; valid: SPX with NPS1, or no partition")


def _hives(gpus: Sequence[GPUStatus]) -> list[_Hive]:
    """Group the GPUs whose modes are known by xGMI hive. A GPU in no hive is a group of its own."""
    hives: dict[str, _Hive] = {}
    for gpu in gpus:
        if gpu.partition and gpu.partition.compute:
            hives.setdefault(gpu.partition.hive or gpu.address, []).append((gpu, gpu.partition))
    return list(hives.values())


def _hive_memory_mode(hive: _Hive, layouts: Mapping[str, _DesiredLayout]) -> MemoryMode | None:
    """Return the one memory mode that is requested within a hive, if any. Refuse a conflict."""
    requests: dict[MemoryMode, str] = {}
    for gpu, current in hive:
        layout = layouts[gpu.address]
        if (memory := layout.modes.memory) is None:
            continue
        if memory not in current.modes:
            message = f"{layout.describe(gpu)}, but it cannot have {memory}"
            raise RefusalError("BadPartition", f"{message}; valid: {_valid_modes_text(current)}")
        requests.setdefault(memory, layout.describe(gpu))
    if len(requests) > 1:
        message = f"{' and '.join(requests.values())}, but they are in one xGMI hive"
        hint = f"give them all one of {', '.join(hive[0][1].modes)}"
        raise RefusalError("MemoryModesConflict", f"{message}, which has one memory mode; {hint}")
    return next(iter(requests), None)


def _target(
    gpu: GPUStatus, current: PartitionStatus, hive_memory: MemoryMode | None, layout: _DesiredLayout
) -> _Target | None:
    """Choose a GPU's compute mode: the requested one, else its own, else the driver's default."""
    memory, requested = hive_memory or current.memory, layout.modes.compute
    valid = current.modes.get(memory, ())
    if requested and requested not in valid:
        message = f"{layout.describe(gpu)}, but it cannot have {requested} with {memory}"
        raise RefusalError("BadPartition", f"{message}; valid: {_valid_modes_text(current)}")
    default = partition_modes.default_compute_mode(memory)
    choices = (requested, current.earlier, current.compute, default)
    compute = next((mode for choice in choices for mode in valid if mode == choice), None)
    if compute is None:  # the kernel has a mode that this version does not know
        return None
    new_memory = None if memory == current.memory else hive_memory
    return _Target(gpu, current, compute, new_memory, requested is not None)


def _needs_partition_step(target: _Target, *, after_reload: bool) -> bool:
    """Whether a GPU's modes change, or a reload takes away a compute mode that is requested.

    The ReloadDriver step itself restores only the compute modes that are not requested.
    """
    is_default = target.compute == partition_modes.default_compute_mode(target.memory)
    is_lost = after_reload and target.compute_is_requested and not is_default
    return is_lost or bool(target.new_memory) or target.compute != target.current.compute


def _partition_step(target: _Target) -> Step:
    gpu = target.gpu
    return Step(
        "Partition",
        f"partition {gpu.title} as {target.compute}/{target.memory}",
        gpu.vendor,
        (gpu.address,),
        disruptive=True,
        partition=Partition(target.compute),
        slices=partition_modes.slices(target.compute, target.memory, gpu.width),
    )


def _reload_step(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], targets: Sequence[_Target]
) -> Step | None:
    """Return the step that sets new memory modes or finishes an interrupted reload, if needed."""
    interrupted = [gpu for gpu in gpus if gpu.partition and gpu.partition.reloading]
    stopped = [gpu for gpu in gpus if gpu.driver == MODULE or gpu in interrupted]
    changing = [target for target in targets if target.new_memory]
    if changing and any(gpu.driver == MODULE for gpu in stopped):
        _check_reload(gpus, stopped, rules, changing)
        memory = " and ".join(sorted({target.memory for target in changing}))
        text = f"reload {MODULE} to set memory mode {memory}, which stops every GPU on {MODULE}"
    elif interrupted:
        text = f"finish the reload of {MODULE}, which stops every GPU on {MODULE}"
    else:
        return None
    return Step(
        "ReloadDriver",
        text,
        stopped[0].vendor,
        tuple(gpu.address for gpu in stopped),
        disruptive=True,
        partitions={
            target.gpu.address: Partition(
                None if target.compute_is_requested else target.compute, target.new_memory
            )
            for target in targets
        },
    )


def _check_reload(
    gpus: Sequence[GPUStatus],
    stopped: Sequence[GPUStatus],
    rules: Mapping[str, Rule],
    changing: Sequence[_Target],
) -> None:
    """Refuse a new memory mode if amdgpu may not be reloaded, or a hive would not start again."""
    first = changing[0]

    def refusal(reason: str, cause: str, hint: str) -> RefusalError:
        message = f"memory mode {first.memory} needs a reload of {MODULE}, but {cause}"
        return RefusalError(reason, f"{message}; {hint}, or stay with {first.current.memory}")

    if obstacles := list(reload_obstacles(stopped, rules, first.current.cannot_reload)):
        raise refusal(*obstacles[0])
    # The new mode comes with a reset of the hive, which waits until the driver has all its GPUs.
    hive_models = {target.gpu.device_id for target in changing if target.current.hive}
    for gpu in gpus:
        is_missing = gpu.pci.lost or (gpu.driver != MODULE and gpu.address not in rules)
        if is_missing and gpu.device_id in hive_models:
            where = "is off the bus" if gpu.pci.lost else f"is not on {MODULE}"
            cause = f"{gpu.title} {where}, and its xGMI hive would not start without it"
            raise refusal("HiveIncomplete", cause, "bring it back")


def _valid_modes_text(status: PartitionStatus) -> str:
    return "; ".join(f"{', '.join(modes)} with {memory}" for memory, modes in status.modes.items())
