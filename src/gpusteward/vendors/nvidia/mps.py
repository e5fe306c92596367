"""NVIDIA's `SharingDaemon`: order an MPS control daemon for a GPU, and read how it is doing.

This is the agent's side. The daemons run in an operand's pod: see `mps_daemon`.
"""

import asyncio
import posixpath
from dataclasses import replace

import msgspec

from gpusteward.api import operand
from gpusteward.api.node import DaemonStatus, Depth, GPUStatus
from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.host.tasks import View
from gpusteward.vendors.check_result import unchecked
from gpusteward.vendors.nvidia import mps_daemon, smi
from gpusteward.vendors.nvidia.mps_daemon import DaemonOrder, DaemonReport, gpu_folder
from gpusteward.vendors.nvidia.mps_daemon import supervise as supervise  # part of the ability
from gpusteward.vendors.types import ContainerEdits, DiscoveredGpu, Discovery, HostContext, Mount

PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
PIPES = "/tmp/nvidia-mps"  # CUDA's default, so a program that loses the variable still finds it
REPORT_TIMEOUT = 15.0  # an older report is from an operand that has died
SET_MEMORY = "set_default_device_pinned_mem_limit"
SET_THREADS = "set_default_active_thread_percentage"

_PROGRAMS = (mps_daemon.CONTROL, "nvidia-cuda-mps-server")
_FIRST_VOLTA = 0x1D80  # PCI device ids rise with the generations
_STOP_TIMEOUT, _STOP_POLL_INTERVAL = 60.0, 0.05

daemon_operand: str = operand.MPS_DAEMON
daemon_processes: tuple[str, ...] = ("nvidia-cuda-mps",)  # both programs, cut to 15 bytes


def most_clients(gpu: GPUStatus) -> int:
    """Return how many clients an MPS server takes on this GPU."""
    return 48 if _is_volta_or_later(gpu.device_id) else 16


def limit_commands(gpu: DiscoveredGpu, replicas: int) -> tuple[str, ...]:
    """Return the commands that give each client an equal part of the memory and the threads."""
    if not _is_volta_or_later(gpu.function.device_hex):  # earlier GPUs have no limits
        return ()
    if not gpu.usable_memory_mib:
        raise HostError("its memory size is not known, so no client could be held to a share")
    memory = f"{SET_MEMORY} {mps_daemon.ORDINAL} {gpu.usable_memory_mib // replicas}M"
    return memory, f"{SET_THREADS} {100 // replicas}"


async def start_daemon(
    context: HostContext, gpu: DiscoveredGpu, shared: ContainerEdits, replicas: int
) -> None:
    """Put an idle GPU in exclusive compute mode, and order its daemon."""
    host, address = context.host, gpu.function.address
    if gpu.problem or len(gpu.devices) != 1:
        raise HostError(gpu.problem.message if gpu.problem else "it is not one whole GPU")
    edits = shared + gpu.devices[0].edits + _client_edits(address)
    earlier = mps_daemon.read_order(host, gpu_folder(address))
    order = DaemonOrder(
        module_load=module_load(host, "nvidia"),
        mode_before=earlier.mode_before if earlier else await _compute_mode(context, address),
        replicas=replicas,
        settings=limit_commands(gpu, replicas),
        programs=_find_programs(shared),
        view=edits.view(CUDA_VISIBLE_DEVICES=gpu.uuid),
    )
    # The old mode is on record first, so that an agent that is killed here still restores it.
    _write_order(host, address, msgspec.structs.replace(order, withdrawn=True))
    try:
        # In another mode, clients could avoid the limits.
        await smi.set_compute_mode(context, address, "EXCLUSIVE_PROCESS")
    except HostError:
        _write_order(host, address, earlier)
        raise
    _write_order(host, address, order)


async def stop_daemon(context: HostContext, gpu: DiscoveredGpu) -> None:
    await stop_daemon_at(context, gpu.function.address)


async def stop_daemon_at(context: HostContext, address: str) -> None:
    """Withdraw a GPU's order, wait for its daemon to stop, and restore its compute mode."""
    host = context.host
    if not (order := mps_daemon.read_order(host, gpu_folder(address))):
        return
    _write_order(host, address, msgspec.structs.replace(order, withdrawn=True))
    try:
        async with asyncio.timeout(_STOP_TIMEOUT):
            while _recent_report(host, address):
                await asyncio.sleep(_STOP_POLL_INTERVAL)
    except TimeoutError:
        raise HostError("its pod has not stopped the daemon; see that pod's log") from None
    if await _compute_mode(context, address) != order.mode_before:
        await smi.set_compute_mode(context, address, order.mode_before)
    _write_order(host, address, None)


def fingerprint(host: Host, address: str) -> str:
    """Return text that changes with a GPU's daemon, so that the GPU is probed through each run.

    It is empty if no daemon is ordered.
    """
    status, run_id = _daemon_status(host, address)
    if status is None:
        return ""
    return f"MPS {status.replicas} {status.stopping:d} {run_id} {status.problem}"


def with_daemons(host: Host, discovery: Discovery) -> Discovery:
    """Return the discovery with each daemon's status, and with what its clients need."""
    programs = _find_programs(discovery.common_edits)
    missing = [name for name in _PROGRAMS if name not in programs]

    def with_daemon(gpu: DiscoveredGpu) -> DiscoveredGpu:
        status, _ = _daemon_status(host, gpu.function.address)
        if status is None:
            if missing and discovery.common_edits.mounts:
                return replace(gpu, daemon=DaemonStatus(problem=f"the driver has no {missing[0]}"))
            return gpu
        problem = unchecked("driver", "MPSUnavailable", status.problem) if status.problem else None
        edits = _client_edits(gpu.function.address)
        devices = tuple(replace(device, edits=device.edits + edits) for device in gpu.devices)
        return replace(gpu, daemon=status, devices=devices, problem=gpu.problem or problem)

    return replace(discovery, gpus=tuple(map(with_daemon, discovery.gpus)))


def probe_view(view: View, depth: Depth) -> View:
    """Hide the daemon from a probe that runs no CUDA kernel.

    A daemon serves one user at a time, so behind a pod's clients the probe could wait for ever.
    """
    return view if depth == "compute" else msgspec.structs.replace(view, folders={})


def _is_volta_or_later(device_id: str) -> bool:
    return not device_id or int(device_id, 16) >= _FIRST_VOLTA


def _daemon_status(host: Host, address: str) -> tuple[DaemonStatus | None, str]:
    """Return the status of a GPU's daemon, None if none is ordered, and the id of its run."""
    if not (order := mps_daemon.read_order(host, gpu_folder(address))):
        return None, ""
    if order.withdrawn:
        return DaemonStatus(order.replicas, "its MPS control daemon is being stopped", True), ""
    if not (report := _recent_report(host, address)):
        return DaemonStatus(order.replicas, "no pod runs its MPS control daemon"), ""
    return DaemonStatus(order.replicas, report.problem), report.run_id


def _recent_report(host: Host, address: str) -> DaemonReport | None:
    report = state_files.read(host, gpu_folder(address) + mps_daemon.REPORT_SUFFIX, DaemonReport)
    return report if report and host.clock() - report.written_at < REPORT_TIMEOUT else None


def _write_order(host: Host, address: str, order: DaemonOrder | None) -> None:
    content = msgspec.json.encode(order) if order else b""
    state_files.write(host, gpu_folder(address) + mps_daemon.ORDER_SUFFIX, content)


def _client_edits(address: str) -> ContainerEdits:
    folders = (
        Mount("pipe", PIPES, f"{gpu_folder(address)}/pipe", read_only=False),
        Mount("shm", "/dev/shm", f"{gpu_folder(address)}/shm", read_only=False),
    )
    return ContainerEdits(folders=folders, env=((PIPE_VARIABLE, PIPES),))


def _find_programs(edits: ContainerEdits) -> dict[str, str]:
    """Return the host paths of the MPS programs among the driver's files, by name."""
    sources = {posixpath.basename(mount.path): mount.source for mount in edits.mounts}
    return {name: sources[name] for name in _PROGRAMS if name in sources}


async def _compute_mode(context: HostContext, address: str) -> str:
    mode = await smi.compute_mode(context, address)
    return mode if mode in ("EXCLUSIVE_PROCESS", "PROHIBITED") else "DEFAULT"
