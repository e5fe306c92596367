"""Injects and clears a machine's faults. Callers hold the machine's lock."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import msgspec

from gpusteward_lab.hardware.faults import (
    APPLICATION_XIDS,
    NEXT,
    OFF_BUS_XID,
    ONE_SHOT_FAULTS,
    TRANSIENT_FAILURES,
    Fault,
    FaultError,
    FaultSpec,
    affected_gpus,
    split_argument,
)
from gpusteward_lab.hardware.file_tree import CharDevice
from gpusteward_lab.hardware.kernel import amdgpu, dev, fault_messages, gpu_nodes, kfd, modules, ras
from gpusteward_lab.hardware.state import BootState, Gpu, digest
from gpusteward_lab.hardware.userspace import network_driver, nvidia_nodes

_GpuFault = tuple[Fault, int]  # with the index of the GPU


class Processes(Protocol):
    """Starts and ends the processes that stand for the faults `held` and `leftover`."""

    def start_process(self, name: str, *held: int | str, cgroup: str = "") -> int: ...

    def end_process(self, pid: int) -> None: ...


class PersistentFaults:
    """The faults that outlast a reboot: worn-out memory, and a race at the driver's next start."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        saved = file.read_bytes() if file and file.exists() else b"[]"
        self.entries = msgspec.json.decode(saved, type=frozenset[_GpuFault])

    def update(self, key: _GpuFault, *, present: bool) -> None:
        """Add or remove an entry, and save the entries if there is a file for them."""
        if (key in self.entries) == present:
            return
        self.entries ^= {key}
        if self._file:
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(sorted(self.entries)))
            draft.replace(self._file)


class FaultInjector:
    """Injects faults into one boot."""

    def __init__(self, boot: BootState, processes: Processes, persistent: PersistentFaults) -> None:
        self._boot = boot
        self._processes = processes
        self._persistent = persistent
        self._pids: dict[_GpuFault, int] = {}  # of the faults that are processes
        self._failed_calls: dict[_GpuFault, int] = {}
        self._deferred: set[_GpuFault] = set()  # until NVIDIA's driver starts
        self._driver_starts = 0  # how many of the driver's starts have been seen

    def inject_at_boot(self, faults: Iterable[FaultSpec]) -> None:
        """Inject the faults that outlasted the reboot, and then those given for every boot."""
        for fault, index in self._persistent.entries:
            if fault in (Fault.REMAP_FAILED, Fault.BAD_PAGE_LIMIT):
                self._boot.faults[fault] |= {index}
            if fault is Fault.BAD_PAGE_LIMIT:
                fault_messages.bad_page_limit(self._boot, self._boot.gpus[index], at_start=True)
        self.inject_deferred()
        for name, gpu in faults:
            self.set(name, gpu, clear=False)

    def set(self, name: str, gpu: int | None, *, clear: bool) -> None:
        """Inject or clear a fault on one GPU or, with None, on all. Raises FaultError."""
        fault, argument = split_argument(name)
        if fault is Fault.XID and not argument and not clear:
            raise FaultError("xid needs a number, such as xid:79")
        spec = self._boot.spec
        if fault is Fault.DRIVER_STALLED and not spec.driver_container:
            raise FaultError(f"{fault} needs a node with driver=container")
        if fault is Fault.NETWORK_DRIVER_LATE and not spec.rdma:
            raise FaultError(f"{fault} needs a node with rdma=host or rdma=container")
        for index in affected_gpus(fault, gpu, [other.model for other in self._boot.gpus]):
            target = self._boot.gpus[index]
            if fault in ONE_SHOT_FAULTS:
                self._set_one_shot(fault, target, at_next_start=argument == NEXT, clear=clear)
            elif fault is Fault.XID and argument:
                self._set_xid(int(argument), target, clear=clear)
            elif fault is not Fault.GPU_RESET:
                self._set_active(fault, target, on=not clear)
            elif not clear:
                ras.auto_recover(self._boot, target)
                fault_messages.recovered(self._boot, target)

    def consume_transient(self, fault: Fault, gpu: Gpu) -> bool:
        """Return whether a transient fault fails this call, and clear it after its last failure."""
        if not self._boot.has(fault, gpu):
            return False
        self._failed_calls[fault, gpu.index] += 1
        if self._failed_calls[fault, gpu.index] == TRANSIENT_FAILURES[fault]:
            self._set_active(fault, gpu, on=False)
        return True

    def inject_deferred(self) -> None:
        """If NVIDIA's driver has started since the last call, inject the faults that awaited it."""
        if self._driver_starts == self._boot.driver_starts:
            return
        self._driver_starts = self._boot.driver_starts
        armed = {key for key in self._persistent.entries if key[0] in ONE_SHOT_FAULTS}
        for fault, index in sorted(self._deferred | armed):
            self._deferred.discard((fault, index))
            self._persistent.update((fault, index), present=False)
            with suppress(FaultError):  # A module that was adopted may be in use.
                _inject_one_shot(self._boot, fault, self._boot.gpus[index])

    def _set_one_shot(self, fault: Fault, gpu: Gpu, *, at_next_start: bool, clear: bool) -> None:
        key = fault, gpu.index
        if at_next_start or clear:
            self._persistent.update(key, present=not clear)
        if at_next_start and not clear:
            return
        if _awaits_nvidia_driver(self._boot, gpu):
            (self._deferred.discard if clear else self._deferred.add)(key)
        else:
            (_undo_one_shot if clear else _inject_one_shot)(self._boot, fault, gpu)

    def _set_xid(self, code: int, gpu: Gpu, *, clear: bool) -> None:
        if not clear:
            fault_messages.xid(self._boot, gpu, code)
        if code not in APPLICATION_XIDS:
            self._set_active(Fault.OFF_BUS if code == OFF_BUS_XID else Fault.XID, gpu, on=not clear)

    def _set_active(self, fault: Fault, gpu: Gpu, *, on: bool) -> None:
        """Mark a GPU as having a fault or not, with the fault's side effects."""
        boot, key = self._boot, (fault, gpu.index)
        self._failed_calls[key] = 0
        match fault, on:
            case Fault.HELD | Fault.LEFTOVER, True if key not in self._pids:
                self._pids[key] = self._start_holder(fault, gpu)
            case Fault.HELD | Fault.LEFTOVER, False if key in self._pids:
                self._processes.end_process(self._pids.pop(key))
            case Fault.ECC, True:
                fault_messages.ecc(boot, gpu)
            case Fault.BAD_PAGE, True:
                boot.bad_page_users[gpu.address] = amdgpu.render_node_users(boot, gpu)
                fault_messages.bad_page(boot, gpu)
            case Fault.BAD_PAGE_LIMIT, _:
                self._persistent.update(key, present=on)
                if on:
                    fault_messages.bad_page_limit(boot, gpu, at_start=False)
            case Fault.FIRMWARE_MISSING, True:
                fault_messages.firmware_missing(boot, gpu)
            case Fault.RESETTING, _ if on != boot.has(fault, gpu):
                kfd.stop_processes(boot)
                fault_messages.amdgpu_reset(boot, gpu, ended=not on)
            case Fault.WEDGED, True:
                fault_messages.wedged(boot, gpu)
            case Fault.REMAP_FAILED, _:
                self._persistent.update(key, present=on)
            case Fault.DRIVER_STALLED, _:
                boot.stalled_pod = None
            case Fault.NETWORK_DRIVER_LATE, _:
                (network_driver.stop if on else network_driver.start)(boot)
        before = boot.faults[fault]
        boot.faults[fault] = before | {gpu.index} if on else before - {gpu.index}

    def _start_holder(self, fault: Fault, gpu: Gpu) -> int:
        """Start a process that keeps the GPU open, and return its pid."""
        name, cgroup = "qemu-kvm" if gpu_nodes.vm_nodes(self._boot, gpu) else "gpu-burn", ""
        if fault is Fault.LEFTOVER:
            serial = digest(self._boot.id, gpu.index)
            name = "python3"
            cgroup = f"/kubepods/besteffort/pod{uuid.UUID(bytes=serial)}/{serial.hex() * 2}"
        try:
            return self._processes.start_process(name, gpu.index, cgroup=cgroup)
        except OSError as error:
            raise FaultError(f"{name} cannot open GPU {gpu.index}: {error.strerror}") from None


def _awaits_nvidia_driver(boot: BootState, gpu: Gpu) -> bool:
    """Return whether a one-shot fault has nothing to damage until NVIDIA's driver starts."""
    started = boot.flavour == "compute" and boot.installed(boot.nvidia_root)
    return gpu.model.driver == "nvidia" and not started


def _inject_one_shot(boot: BootState, fault: Fault, gpu: Gpu) -> None:
    """Damage the state once, so that whatever would repair real hardware repairs it."""
    if fault is Fault.MODULE_UNLOADED:
        if modules.refcount(boot, name := _compute_module(gpu)):
            raise FaultError(f"{name} is in use, so it cannot be unloaded")
        if name in boot.modules:
            modules.unload(boot, name)
    elif fault is Fault.NODE_CLOSED:
        for path, node in _exclusive_nodes(boot, gpu).items():
            dev.put(boot, path, replace(node, permissions=0o600))
    else:
        for minor, name in enumerate(nvidia_nodes.UVM):
            stale = CharDevice(boot.majors.stale_uvm, minor) if fault is Fault.UVM_STALE else None
            dev.put(boot, f"{boot.nvidia_root}/dev/{name}", stale)


def _undo_one_shot(boot: BootState, fault: Fault, gpu: Gpu) -> None:
    if fault is Fault.MODULE_UNLOADED:
        modules.load(boot, _compute_module(gpu), boot.nvidia_root)
    elif fault is Fault.NODE_CLOSED:
        for path, node in _exclusive_nodes(boot, gpu).items():
            dev.put(boot, path, node)
    else:
        nvidia_nodes.make(boot, boot.nvidia_root, *nvidia_nodes.UVM)


def _compute_module(gpu: Gpu) -> str:
    return "nvidia_uvm" if gpu.model.driver == "nvidia" else gpu.model.driver


def _exclusive_nodes(boot: BootState, gpu: Gpu) -> dict[str, CharDevice]:
    """Return the device nodes that belong to this GPU alone, as they should be."""
    root = boot.nvidia_root if gpu.model.driver == "nvidia" else ""
    return {
        root + path: CharDevice(*number)
        for path, number in gpu_nodes.compute_nodes(boot, gpu).items()
        if path.startswith("/dev/dri/") or path == f"/dev/nvidia{gpu.minor}"
    }
