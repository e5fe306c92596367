"""The agent's side of MPS: it orders a control daemon for a GPU, and reads how that is doing.

Each GPU has a daemon of its own, since limits are set for a whole daemon and stopping one ends all
its clients. The agent and the operand meet only in two files for each GPU. They are under /run, so
a reboot forgets them along with the compute mode. The operand's pod outlives upgrades of the agent,
so fields may be added to both files, but none may change.
"""

import asyncio
import posixpath
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from gpusteward.api import names
from gpusteward.api.node import DaemonStatus, Depth, GPUStatus
from gpusteward.host import records
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.host.native import View
from gpusteward.vendors.check_result import unchecked
from gpusteward.vendors.nvidia import smi
from gpusteward.vendors.types import ContainerEdits, DiscoveredGpu, Discovery, HostContext, Mount

CONTROL, SERVER = "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"
PROCESS = "nvidia-cuda-mps"  # both of those, cut to 15 bytes
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
PIPES = "/tmp/nvidia-mps"  # CUDA's default, so a program that loses the variable still finds it
ORDER, REPORT = ".order.json", ".report.json"
SILENCE = 15.0  # after this long, a report is from an operand that has died

SET_MEMORY = "set_default_device_pinned_mem_limit"
SET_THREADS = "set_default_active_thread_percentage"
# A daemon sees one GPU. Given that GPU's UUID, it says nothing and sets no limit.
ORDINAL = 0

_FIRST_VOLTA = 0x1D80  # PCI device ids rise with the generations
_STOP_DEADLINE, _STOP_POLL = 60.0, 0.05


class Order(msgspec.Struct, frozen=True):
    load: int | None  # of the kernel module; another load has forgotten the compute mode
    mode_before: str
    replicas: int
    settings: tuple[str, ...]  # commands for the daemon
    programs: dict[str, str]
    view: View
    withdrawn: bool = False


class Report(msgspec.Struct, frozen=True):
    """It exists for as long as a daemon may run."""

    run: str  # new with each start of the daemon
    problem: str
    at: float  # on the monotonic clock, which containers share


def folder(address: str) -> str:
    return f"{names.SHARING_FOLDER}/{address.replace(':', '-')}"  # Docker splits mounts at colons


def standing_order(host: Host, stem: str) -> Order | None:
    order = records.read(host, stem + ORDER, Order)
    return order if order and order.load == module_load(host, "nvidia") else None


def most_clients(gpu: GPUStatus) -> int:
    return 48 if _has_limits(gpu.device_id) else 16


def _has_limits(device_id: str) -> bool:
    return not device_id or int(device_id, 16) >= _FIRST_VOLTA


def stamped(host: Host, addresses: list[str], layouts: Mapping[str, str]) -> dict[str, str]:
    """Add to a glance's layouts, so that a GPU is proven anew through each daemon."""
    states = ((address, _state(host, address)) for address in addresses)
    return {**layouts, **{at: f"{layouts.get(at, '')} {state}" for at, state in states if state}}


def applied(host: Host, discovery: Discovery) -> Discovery:
    """Give the GPUs that have a daemon what its clients need, and its troubles."""
    missing = [name for name in (CONTROL, SERVER) if name not in _programs(discovery.common_edits)]
    obstacle = (
        f"the driver has no {missing[0]}" if missing and discovery.common_edits.mounts else ""
    )
    return replace(discovery, gpus=tuple(_applied(host, gpu, obstacle) for gpu in discovery.gpus))


def _applied(host: Host, gpu: DiscoveredGpu, obstacle: str) -> DiscoveredGpu:
    address = gpu.function.address
    if not (state := _state(host, address)):
        return replace(gpu, daemon=DaemonStatus(problem=obstacle)) if obstacle else gpu
    status, access = state[0], _client_access(address)
    problem = unchecked("driver", "MPSUnavailable", status.problem) if status.problem else None
    devices = tuple(replace(each, edits=each.edits + access) for each in gpu.devices)
    return replace(gpu, daemon=status, devices=devices, problem=gpu.problem or problem)


def _state(host: Host, address: str) -> tuple[DaemonStatus, str] | None:
    if not (order := standing_order(host, folder(address))):
        return None
    if order.withdrawn:
        return DaemonStatus(order.replicas, "its MPS control daemon is being stopped", True), ""
    if not (report := _fresh_report(host, address)):
        return DaemonStatus(order.replicas, "no pod runs its MPS control daemon"), ""
    return DaemonStatus(order.replicas, report.problem), report.run


def _fresh_report(host: Host, address: str) -> Report | None:
    report = records.read(host, folder(address) + REPORT, Report)
    return report if report and host.clock() - report.at < SILENCE else None


def _client_access(address: str) -> ContainerEdits:
    folders = (
        Mount("pipe", PIPES, f"{folder(address)}/pipe", read_only=False),
        Mount("shm", "/dev/shm", f"{folder(address)}/shm", read_only=False),
    )
    return ContainerEdits(folders=folders, env=((PIPE_VARIABLE, PIPES),))


def for_probe(view: View, depth: Depth) -> View:
    """A daemon serves one user at a time, so behind a pod's clients ours could wait for ever."""
    return view if depth == "compute" else msgspec.structs.replace(view, folders={})


def _programs(access: ContainerEdits) -> dict[str, str]:
    found = {posixpath.basename(each.path): each.source for each in access.mounts}
    return {name: found[name] for name in (CONTROL, SERVER) if name in found}


def settings(gpu: DiscoveredGpu, replicas: int) -> tuple[str, ...]:
    """Return the commands that give each client an equal part of the memory and the threads."""
    if not _has_limits(gpu.function.device_hex):
        return ()
    if not gpu.usable_memory_mib:
        raise HostError("its memory size is not known, so no client could be held to a share")
    memory = f"{SET_MEMORY} {ORDINAL} {gpu.usable_memory_mib // replicas}M"
    return memory, f"{SET_THREADS} {100 // replicas}"


async def start(
    context: HostContext, gpu: DiscoveredGpu, shared: ContainerEdits, replicas: int
) -> None:
    host, address = context.host, gpu.function.address
    if gpu.problem or len(gpu.devices) != 1:
        raise HostError(gpu.problem.message if gpu.problem else "it is not one whole GPU")
    access = shared + gpu.devices[0].edits + _client_access(address)
    earlier = standing_order(host, folder(address))
    order = Order(
        load=module_load(host, "nvidia"),
        mode_before=earlier.mode_before if earlier else await _compute_mode(context, address),
        replicas=replicas,
        settings=settings(gpu, replicas),
        programs=_programs(shared),
        view=access.view(CUDA_VISIBLE_DEVICES=gpu.uuid),
    )
    # The old mode is on record first, so that an agent that is killed here still restores it.
    _place(host, address, msgspec.structs.replace(order, withdrawn=True))
    try:
        # In another mode, clients could avoid the limits.
        await smi.set_compute_mode(context, address, "EXCLUSIVE_PROCESS")
    except HostError:
        _place(host, address, earlier)
        raise
    _place(host, address, order)


async def stop(context: HostContext, address: str) -> None:
    host = context.host
    if not (order := standing_order(host, folder(address))):
        return
    _place(host, address, msgspec.structs.replace(order, withdrawn=True))
    try:
        async with asyncio.timeout(_STOP_DEADLINE):
            while _fresh_report(host, address):
                await asyncio.sleep(_STOP_POLL)
    except TimeoutError:
        raise HostError("its pod has not stopped the daemon; see that pod's log") from None
    if await _compute_mode(context, address) != order.mode_before:
        await smi.set_compute_mode(context, address, order.mode_before)
    _place(host, address, None)


def _place(host: Host, address: str, order: Order | None) -> None:
    records.write(host, folder(address) + ORDER, msgspec.json.encode(order) if order else b"")


async def _compute_mode(context: HostContext, address: str) -> str:
    mode = await smi.compute_mode(context, address)
    return mode if mode in ("EXCLUSIVE_PROCESS", "PROHIBITED") else "DEFAULT"
