"""Turns MIG mode on or off.

Hopper and later switch at once. On Ampere the new mode is pending until the GPU is reset, which the
driver does by itself if nothing has the GPU open. In a VM even a reset that succeeds may not do it.
Only root may set the mode, and tasks have no privileges, so nvidia-smi does it.
"""

import asyncio
import contextlib

from gpusteward.host import state_files
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.host.devices import boot_id
from gpusteward.host.holders import some_are_hidden
from gpusteward.vendors.nvidia import gpu_reset, processes, smi
from gpusteward.vendors.nvidia.mig.discovery import MigGpu

_NEEDS_REBOOT = "/run/gpusteward/mig-needs-reboot"  # a file for each GPU: the boot id, and why
# A program that only looks at the GPU is gone before it can be found, and is no cause for a reboot.
_RETRY_DELAYS = (1.0, 3.0)


async def set_mode(gpu: MigGpu, *, on: bool) -> None:
    """Bring MIG mode into effect, with a reset if need be. Raises HostError or RebootNeededError.

    The GPU must have no instances, unless it is in that mode already.
    """
    host, mode = gpu.context.host, await gpu.read_mode()
    if mode.enabled == on and not mode.pending:
        return None
    if mode.enabled != on and mode.pending and (reason := _read_reboot_reason(gpu)):
        raise _reboot_needed(on, reason)
    _write_reboot_reason(gpu, "")
    if await _request_mode(gpu, on):
        return None
    async with gpu_reset.persistence_suspended(gpu.context, [gpu.function]):
        for delay in _RETRY_DELAYS:
            with contextlib.suppress(gpu_reset.InUseError):
                return await _request_and_reset(gpu, on)
            await asyncio.sleep(delay)
        try:
            await _request_and_reset(gpu, on)
        except gpu_reset.InUseError as error:
            users = await asyncio.to_thread(processes.describe_other_users, host, gpu.address)
            # Where processes are hidden from the agent, one of them may be the user.
            if some_are_hidden(host) or not await gpu.mode_survives_reboot():
                raise _in_use(on, users) from error
            # The reason is not recorded, so that the next try finds out if the GPU is free.
            raise _reboot_needed(on, f"the GPU stays in use by {users}") from error


async def _request_mode(gpu: MigGpu, on: bool) -> bool:
    """Ask for the mode. Return whether it is in effect; if not, it is pending or the GPU is in use.

    Raises HostError if the GPU refuses.
    """
    try:
        output = await smi.change(gpu.context, gpu.address, "-mig", str(int(on)))
    except smi.RefusedError as error:
        output = str(error)
    mode = await gpu.read_mode()
    enabled_after_reset = mode.enabled != mode.pending
    # A GPU that is in use may not even take the request, until persistence mode is off.
    if enabled_after_reset != on and (mode.pending or not gpu_reset.IN_USE.search(output)):
        raise HostError(f"the GPU refuses to turn MIG mode {_on_off(on)}: {output}")
    return mode.enabled == on


async def _request_and_reset(gpu: MigGpu, on: bool) -> None:
    """Ask for the mode, and reset the GPU if the mode stays pending.

    Raises InUseError if the GPU is in use, and no process is to be found.
    """
    host = gpu.context.host
    if await _request_mode(gpu, on):
        return
    if users := await asyncio.to_thread(processes.describe_gpu_users, host, gpu.address):
        raise _in_use(on, users)
    if not (await gpu.read_mode()).pending:  # so a reset would change nothing
        users = await asyncio.to_thread(processes.describe_other_users, host, gpu.address)
        message = f"MIG mode cannot be turned {_on_off(on)} while the GPU is in use by {users}"
        raise HostError(message)
    reason = "a reset of the GPU had no effect"
    try:
        await gpu_reset.trigger(gpu.context, [gpu.function])
    except gpu_reset.InUseError as error:
        if users := await asyncio.to_thread(processes.describe_gpu_users, host, gpu.address):
            raise _in_use(on, users) from error
        raise
    except gpu_reset.NeedsPeersError as error:
        raise HostError(f"{_pending(on)} and needs a reset, but {error}") from error
    except HostError as error:
        reason = str(error)
    if (await gpu.read_mode()).enabled != on:
        _write_reboot_reason(gpu, reason)
        raise _reboot_needed(on, reason)


def _on_off(on: bool) -> str:
    return "on" if on else "off"


def _pending(on: bool) -> str:
    return f"MIG mode is pending ({_on_off(on)})"


def _in_use(on: bool, users: str) -> HostError:
    return HostError(f"{_pending(on)} and needs a reset, but the GPU is in use by {users}")


def _reboot_needed(on: bool, reason: str) -> RebootNeededError:
    return RebootNeededError(f"{_pending(on)} and a reboot is needed: {reason}")


def _read_reboot_reason(gpu: MigGpu) -> str:
    """Return why a reset in this boot did not bring the pending mode; empty if none was tried."""
    host = gpu.context.host
    boot, _, reason = (host.text(f"{_NEEDS_REBOOT}/{gpu.address}") or "").partition(" ")
    return reason if boot == boot_id(host) else ""


def _write_reboot_reason(gpu: MigGpu, reason: str) -> None:
    """Record the reason for this boot, or remove the record if the reason is empty."""
    host, path = gpu.context.host, f"{_NEEDS_REBOOT}/{gpu.address}"
    if reason or host.find(path):
        state_files.write(host, path, f"{boot_id(host)} {reason}".encode() if reason else b"")
