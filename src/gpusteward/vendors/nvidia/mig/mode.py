"""Turns MIG mode on or off.

Hopper and later switch at once. On Ampere the new mode is pending until the GPU is reset, which the
driver does by itself if nothing has the GPU open. In a VM even a reset that succeeds may not do it.
Only root may set the mode, and tasks have no privileges, so nvidia-smi does it.
"""

import asyncio
import contextlib

from gpusteward.host import records
from gpusteward.host.base import HostError, RebootNeededError
from gpusteward.host.devices import boot_id
from gpusteward.host.holders import some_are_hidden
from gpusteward.vendors.nvidia import gpu_reset, smi
from gpusteward.vendors.nvidia.mig.handle import Handle

_NEEDS_REBOOT = "/run/gpusteward/mig-needs-reboot"  # a file for each GPU: the boot, and why
# A program that only looks at the GPU is gone before it can be found, and is no cause for a reboot.
_PAUSES = (1.0, 3.0)


async def set_mode(gpu: Handle, *, on: bool) -> None:
    """The GPU must have no instances, unless it is in that mode already."""
    now = await gpu.mode()
    if now.enabled == on and not now.pending:
        return None
    if now.enabled != on and now.pending and (reason := _recall(gpu)):
        raise RebootNeededError(_reboot_needed(on, reason))
    _note(gpu, "")
    if await _request(gpu, on):
        return None
    async with gpu_reset.persistence_suspended(gpu.context, [gpu.function]):
        for pause in _PAUSES:
            with contextlib.suppress(gpu_reset.InUseError):
                return await _activate(gpu, on)
            await asyncio.sleep(pause)
        try:
            await _activate(gpu, on)
        except gpu_reset.InUseError as error:
            who = await asyncio.to_thread(gpu.other_users)
            # Where processes are hidden from us, one of them may be the user.
            if some_are_hidden(gpu.context.host) or not await gpu.keeps_mode():
                raise HostError(_in_use(on, who)) from error
            # With no note, so that the next try finds out if the GPU has been let go.
            raise RebootNeededError(_reboot_needed(on, f"the GPU stays in use by {who}")) from error


async def _request(gpu: Handle, on: bool) -> bool:
    """Return whether the mode is in effect; if not, it is pending. Raises HostError if refused."""
    try:
        said = await gpu.change("-mig", str(int(on)))
    except smi.RefusedError as error:
        said = str(error)
    now = await gpu.mode()
    coming = now.enabled != now.pending
    # A GPU that is in use may not even take the request, until persistence has been ended.
    if coming != on and (now.pending or not gpu_reset.IN_USE.search(said)):
        raise HostError(f"the GPU refuses to turn MIG mode {_word(on)}: {said}")
    return now.enabled == on


async def _activate(gpu: Handle, on: bool) -> None:
    """Raises InUseError if the GPU is in use, and no process is to be found."""
    if await _request(gpu, on):
        return
    if users := await asyncio.to_thread(gpu.users):
        raise HostError(_in_use(on, users))
    if not (await gpu.mode()).pending:  # so a reset would change nothing
        who = await asyncio.to_thread(gpu.other_users)
        raise HostError(f"MIG mode cannot be turned {_word(on)} while the GPU is in use by {who}")
    reason = "a reset of the GPU had no effect"
    try:
        await gpu_reset.trigger(gpu.context, [gpu.function])
    except gpu_reset.InUseError as error:
        if users := await asyncio.to_thread(gpu.users):
            raise HostError(_in_use(on, users)) from error
        raise
    except gpu_reset.NeedsPeersError as error:
        raise HostError(f"{_pending(on)} and needs a reset, but {error}") from error
    except HostError as error:
        reason = str(error)
    if (await gpu.mode()).enabled != on:
        _note(gpu, reason)
        raise RebootNeededError(_reboot_needed(on, reason))


def _word(on: bool) -> str:
    return "on" if on else "off"


def _pending(on: bool) -> str:
    return f"MIG mode is pending ({_word(on)})"


def _in_use(on: bool, users: str) -> str:
    return f"{_pending(on)} and needs a reset, but the GPU is in use by {users}"


def _reboot_needed(on: bool, reason: str) -> str:
    return f"{_pending(on)} and a reboot is needed: {reason}"


def _recall(gpu: Handle) -> str:
    host = gpu.context.host
    boot, _, reason = (host.text(f"{_NEEDS_REBOOT}/{gpu.address}") or "").partition(" ")
    return reason if boot == boot_id(host) else ""


def _note(gpu: Handle, reason: str) -> None:
    host, path = gpu.context.host, f"{_NEEDS_REBOOT}/{gpu.address}"
    if reason or host.find(path):
        records.write(host, path, f"{boot_id(host)} {reason}".encode() if reason else b"")
