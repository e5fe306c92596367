"""Plays the gate and the vendors' containers in process, as images/programs does on full nodes."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpusteward.api.paths import DRIVER_READY_FOLDER
from gpusteward.cli.commands import supervise as supervisor
from gpusteward.host import pci
from gpusteward.kube.api import Api
from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.launcher import SimulatedLauncher
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import Flavour
from gpusteward_lab.hardware.userspace import network_driver
from gpusteward_lab.images.programs import vgpu_device_manager
from gpusteward_lab.light.program import Exit, SetReady, idle

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.2
_MELLANOX = 0x15B3


async def gate(machine: Machine, vendors: Sequence[str], set_ready: SetReady) -> Exit:
    """Wait until a driver of one of these vendors, or of any, is ready."""
    host = SimulatedHost(machine)
    while not any(not vendors or name in vendors for name in host.names(DRIVER_READY_FOLDER)):
        await asyncio.sleep(_POLL_INTERVAL)
    return 0, ""


async def network_gate(machine: Machine, driver_location: str, set_ready: SetReady) -> Exit:
    """Wait until the network driver is ready, if the node has a Mellanox card."""
    host = SimulatedHost(machine)
    vendors = [
        host.number(f"{pci.DEVICES}/{address}/vendor", 16) for address in host.names(pci.DEVICES)
    ]
    while _MELLANOX in vendors and not _network_is_ready(host, on_host=driver_location == "host"):
        await asyncio.sleep(_POLL_INTERVAL)
    return 0, ""


def _network_is_ready(host: SimulatedHost, *, on_host: bool) -> bool:
    return bool(host.find("/sys/module/mlx5_core" if on_host else network_driver.READY_FILE))


async def driver(
    machine: Machine,
    flavour: Flavour,
    set_ready: SetReady,
    *,
    version: str = "",
    digest: str = "",
    pod: str = "",
    rdma: bool = False,
) -> Exit:
    """Keep NVIDIA's driver loaded for as long as the container runs."""
    try:
        machine.start_driver(flavour, version=version, digest=digest, pod=pod, rdma=rdma)
    except OSError as error:
        return 1, f"cannot start {flavour}: {error.strerror}"
    try:
        while flavour == "compute" and not _a_gpu_answers(machine):  # its startup probe
            await asyncio.sleep(_POLL_INTERVAL)
        return await idle(set_ready)
    finally:
        try:
            await asyncio.to_thread(machine.stop_driver)  # Removing VFs waits for the GPU's users.
        except OSError as error:
            log.warning("the driver container leaves its driver behind: %s", error.strerror)


def _a_gpu_answers(machine: Machine) -> bool:
    driven = (gpu for gpu in machine.gpus if gpu.driver == "nvidia")
    return any(not machine.has(Fault.OFF_BUS, gpu) for gpu in driven)


async def peermem(machine: Machine, set_ready: SetReady, *, host_mofed: bool) -> Exit:
    """Load nvidia-peermem as the driver's sidecar does, and end if the module goes."""
    host = SimulatedHost(machine)
    while True:
        try:
            machine.reload_peermem(host_mofed=host_mofed)
            break
        except BlockingIOError:
            await asyncio.sleep(_POLL_INTERVAL)
        except OSError as error:
            return 1, str(error.strerror)
    await set_ready(True)
    while host.find("/sys/module/nvidia_peermem") or not _network_is_ready(
        host, on_host=host_mofed
    ):
        await asyncio.sleep(_POLL_INTERVAL)
    return 1, "nvidia-peermem is not loaded"


async def supervise(machine: Machine, args: Sequence[str], set_ready: SetReady) -> Exit:
    """Run the product's own operand over the simulated daemon."""
    try:
        options = supervisor.parse(args)
        await set_ready(True)
        await supervisor.serve(options, SimulatedHost(machine), SimulatedLauncher(machine))
    except (Exception, SystemExit) as error:  # Its crash is the container's, not the node's.
        log.exception("the supervisor crashed")
        return 1, repr(error)
    return 0, ""


async def manage_vgpus(
    machine: Machine,
    kubeconfig: Path,
    env: Mapping[str, str],
    config: str,
    set_ready: SetReady,
) -> Exit:
    """Run the stand-in for NVIDIA's vGPU device manager."""
    try:
        vgpu_device_manager.check(env)
        await set_ready(True)
        async with Api.connect(kubeconfig) as api:
            await vgpu_device_manager.serve(SimulatedHost(machine), api, env, config)
    except Exception as error:  # Its crash is the container's, not the node's.
        log.exception("the vGPU device manager crashed")
        return 1, repr(error)
    finally:
        kubeconfig.unlink(missing_ok=True)
