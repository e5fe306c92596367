"""The steps from the partitions that AMD's GPUs have to those that are asked of them. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.node import GPUStatus
from gpusteward.api.partition import Compute, Memory, Partition, PartitionStatus
from gpusteward.api.profile import Rule
from gpusteward.api.refusal import RefusalError
from gpusteward.vendors.abilities import LayoutPlan
from gpusteward.vendors.amd import partition_modes
from gpusteward.vendors.amd.reload_state import MODULE
from gpusteward.vendors.amd.wanted import Wish, wishes
from gpusteward.vendors.common.reloads import reload_obstacles

_NO_WISH = Wish(Partition(), "")


@dataclass(frozen=True)
class _Goal:
    """What one GPU ends up with."""

    gpu: GPUStatus
    now: PartitionStatus
    compute: Compute
    new_memory: Memory | None  # None if it stays
    named: bool  # somebody asks for the compute mode

    @property
    def memory(self) -> str:
        return self.new_memory or self.now.memory

    @property
    def former_compute(self) -> str:
        return self.now.earlier or self.now.compute


def plan_layouts(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], desired: DesiredConfig
) -> LayoutPlan:
    """Raises RefusalError."""
    asked, warnings = wishes(gpus, rules, desired)
    present = [gpu for gpu in gpus if gpu.address in rules and not gpu.pci.lost]
    described = (gpu for gpu in present if gpu.driver == MODULE and gpu.memory_mib)
    whole = [gpu for gpu in described if gpu.partition is None]
    for gpu in whole:
        _check_stays_whole(gpu, asked.get(gpu.address, _NO_WISH))
    goals = [
        goal
        for hive in _hives(present)
        for memory in [_memory_of(hive, asked)]
        for gpu, now in hive
        if (goal := _goal(gpu, now, memory, asked.get(gpu.address, _NO_WISH)))
    ]
    goals.sort(key=lambda goal: goal.gpu.index)

    reload = list(_reload_steps(gpus, rules, goals))
    names = {gpu.address: {""} for gpu in whole}
    for goal in goals:
        names[goal.gpu.address] = {
            partition_modes.resource(partition_modes.layout(goal.compute, goal.memory))
        }
        if not goal.named and goal.compute != goal.former_compute:
            lost = f"{goal.gpu.title} cannot keep {goal.former_compute} with {goal.memory}"
            warnings.append(f"{lost}, so it gets {goal.compute}")
    steps = (*reload, *(_partition_step(goal) for goal in goals if _changes(goal, bool(reload))))
    return LayoutPlan(steps, names, desired.partitions.services, tuple(warnings))


def _check_stays_whole(gpu: GPUStatus, wish: Wish) -> None:
    if wish.partition.compute not in (None, "SPX") or wish.partition.memory not in (None, "NPS1"):
        message = f"{_asks(wish, gpu)}, but {gpu.model or 'that model'} cannot be partitioned"
        raise RefusalError("CannotPartition", f"{message}; valid: SPX with NPS1, or no partition")


def _hives(gpus: Sequence[GPUStatus]) -> Iterator[list[tuple[GPUStatus, PartitionStatus]]]:
    """Group the GPUs whose modes are known. One in no hive is a group of its own."""
    groups: dict[str, list[tuple[GPUStatus, PartitionStatus]]] = {}
    for gpu in gpus:
        if gpu.partition and gpu.partition.compute:
            groups.setdefault(gpu.partition.hive or gpu.address, []).append((gpu, gpu.partition))
    yield from groups.values()


def _memory_of(
    hive: Sequence[tuple[GPUStatus, PartitionStatus]], asked: Mapping[str, Wish]
) -> Memory | None:
    named: dict[Memory, str] = {}
    for gpu, now in hive:
        wish = asked.get(gpu.address, _NO_WISH)
        if (memory := wish.partition.memory) is None:
            continue
        if memory not in now.modes:
            message = f"{_asks(wish, gpu)}, but it cannot have {memory}"
            raise RefusalError("BadPartition", f"{message}; valid: {_pairs(now)}")
        named.setdefault(memory, _asks(wish, gpu))
    if len(named) > 1:
        message = f"{' and '.join(named.values())}, but they are in one xGMI hive"
        hint = f"give them all one of {', '.join(hive[0][1].modes)}"
        raise RefusalError("MemoryModesConflict", f"{message}, which has one memory mode; {hint}")
    return next(iter(named), None)


def _goal(gpu: GPUStatus, now: PartitionStatus, memory: Memory | None, wish: Wish) -> _Goal | None:
    final, named = memory or now.memory, wish.partition.compute
    valid = now.modes.get(final, ())
    if named and named not in valid:
        message = f"{_asks(wish, gpu)}, but it cannot have {named} with {final}"
        raise RefusalError("BadPartition", f"{message}; valid: {_pairs(now)}")
    choices = (named, now.earlier, now.compute, partition_modes.after_load(final))
    compute = next((mode for choice in choices for mode in valid if mode == choice), None)
    if compute is None:  # the kernel has a mode that this version does not know
        return None
    return _Goal(gpu, now, compute, None if final == now.memory else memory, named is not None)


def _changes(goal: _Goal, reloading: bool) -> bool:
    """A reload gives back only the compute modes that nobody names."""
    reset = reloading and goal.named and goal.compute != partition_modes.after_load(goal.memory)
    return reset or bool(goal.new_memory) or goal.compute != goal.now.compute


def _partition_step(goal: _Goal) -> Step:
    gpu = goal.gpu
    return Step(
        "Partition",
        f"partition {gpu.title} as {goal.compute}/{goal.memory}",
        gpu.vendor,
        (gpu.address,),
        disruptive=True,
        partition=Partition(goal.compute),
        slices=partition_modes.slices(goal.compute, goal.memory, gpu.width),
    )


def _reload_steps(
    gpus: Sequence[GPUStatus], rules: Mapping[str, Rule], goals: Sequence[_Goal]
) -> Iterator[Step]:
    interrupted = [gpu for gpu in gpus if gpu.partition and gpu.partition.reloading]
    hit = [gpu for gpu in gpus if gpu.driver == MODULE or gpu in interrupted]
    changing = [goal for goal in goals if goal.new_memory]
    if changing and any(gpu.driver == MODULE for gpu in hit):
        _check_reload(gpus, hit, rules, changing)
        memory = " and ".join(sorted({goal.memory for goal in changing}))
        text = f"reload {MODULE} to set memory mode {memory}, which stops every GPU on {MODULE}"
    elif interrupted:
        text = f"finish the reload of {MODULE}, which stops every GPU on {MODULE}"
    else:
        return
    yield Step(
        "ReloadDriver",
        text,
        hit[0].vendor,
        tuple(gpu.address for gpu in hit),
        disruptive=True,
        partitions={
            goal.gpu.address: Partition(None if goal.named else goal.compute, goal.new_memory)
            for goal in goals
        },
    )


def _check_reload(
    gpus: Sequence[GPUStatus],
    hit: Sequence[GPUStatus],
    rules: Mapping[str, Rule],
    changing: Sequence[_Goal],
) -> None:
    first = changing[0]

    def refusal(reason: str, obstacle: str, hint: str) -> RefusalError:
        message = f"memory mode {first.memory} needs a reload of {MODULE}, but {obstacle}"
        return RefusalError(reason, f"{message}; {hint}, or stay with {first.now.memory}")

    if obstacles := list(reload_obstacles(hit, rules, first.now.cannot_reload)):
        raise refusal(*obstacles[0])
    # The new mode comes with a reset of the hive, which waits until the driver has all its GPUs.
    models = {goal.gpu.device_id for goal in changing if goal.now.hive}
    for gpu in gpus:
        away = gpu.pci.lost or (gpu.driver != MODULE and gpu.address not in rules)
        if away and gpu.device_id in models:
            where = "is off the bus" if gpu.pci.lost else f"is not on {MODULE}"
            obstacle = f"{gpu.title} {where}, and its xGMI hive would not start without it"
            raise refusal("HiveIncomplete", obstacle, "bring it back")


def _asks(wish: Wish, gpu: GPUStatus) -> str:
    what = "/".join(filter(None, (wish.partition.compute, wish.partition.memory)))
    return f"{wish.source} asks for {what} on {gpu.title}"


def _pairs(status: PartitionStatus) -> str:
    return "; ".join(f"{', '.join(each)} with {memory}" for memory, each in status.modes.items())
