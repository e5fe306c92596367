"""Sets and clears a machine's faults. The machine's lock is held."""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import msgspec

from gpusteward_lab.hardware import breakages
from gpusteward_lab.hardware.faults import (
    HARMLESS_XIDS,
    NEXT,
    OFF_BUS_XID,
    ONE_SHOT_FAULTS,
    TRANSIENT_FAILURES,
    Fault,
    FaultError,
    FaultSpec,
    affected,
    split_name,
)
from gpusteward_lab.hardware.kernel import fault_messages, gpu_nodes, kfd, ras
from gpusteward_lab.hardware.state import BootState, Gpu, digest
from gpusteward_lab.hardware.userspace import network_driver

_Case = tuple[Fault, int]  # with the index of the GPU


class Processes(Protocol):
    def start_process(self, name: str, *held: int | str, cgroup: str = "") -> int: ...

    def end_process(self, pid: int) -> None: ...


class PersistentFaults:
    """The faults that outlast a reboot: worn-out memory, and a race that has yet to strike."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        saved = file.read_bytes() if file and file.exists() else b"[]"
        self.cases = msgspec.json.decode(saved, type=frozenset[_Case])

    def keep(self, case: _Case, *, kept: bool) -> None:
        if (case in self.cases) == kept:
            return
        self.cases ^= {case}
        if self._file:
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(sorted(self.cases)))
            draft.replace(self._file)


class FaultInjector:
    """Serves one boot."""

    def __init__(self, boot: BootState, processes: Processes, lasting: PersistentFaults) -> None:
        self._boot = boot
        self._processes = processes
        self._lasting = lasting
        self._pids: dict[_Case, int] = {}  # of the faults that are processes
        self._strikes: dict[_Case, int] = {}  # calls failed so far
        self._waiting: set[_Case] = set()  # for NVIDIA's driver to start
        self._starts = 0  # how many of the driver's starts have been seen

    def begin(self, faults: Iterable[FaultSpec]) -> None:
        for fault, index in self._lasting.cases:
            if fault in (Fault.REMAP_FAILED, Fault.BAD_PAGE_LIMIT):
                self._boot.faults[fault] |= {index}
            if fault is Fault.BAD_PAGE_LIMIT:
                fault_messages.bad_page_limit(self._boot, self._boot.gpus[index], at_start=True)
        self.follow_driver()
        for name, gpu in faults:
            self.set(name, gpu, clear=False)

    def set(self, name: str, gpu: int | None, *, clear: bool) -> None:
        fault, argument = split_name(name)
        if fault is Fault.XID and not argument and not clear:
            raise FaultError("xid needs a number, such as xid:79")
        spec = self._boot.spec
        if fault is Fault.DRIVER_STALLED and not spec.driver_container:
            raise FaultError(f"{fault} needs a node with driver=container")
        if fault is Fault.NETWORK_DRIVER_LATE and not spec.rdma:
            raise FaultError(f"{fault} needs a node with rdma=host or rdma=container")
        for index in affected(fault, gpu, [each.model for each in self._boot.gpus]):
            chosen = self._boot.gpus[index]
            if fault in ONE_SHOT_FAULTS:
                self._break(fault, chosen, later=argument == NEXT, clear=clear)
            elif fault is Fault.XID and argument:
                self._xid(int(argument), chosen, clear=clear)
            elif fault is not Fault.GPU_RESET:
                self._switch(fault, chosen, on=not clear)
            elif not clear:
                ras.recover_unasked(self._boot, chosen)
                fault_messages.recovered(self._boot, chosen)

    def strikes(self, fault: Fault, gpu: Gpu) -> bool:
        if not self._boot.has(fault, gpu):
            return False
        self._strikes[fault, gpu.index] += 1
        if self._strikes[fault, gpu.index] == TRANSIENT_FAILURES[fault]:
            self._switch(fault, gpu, on=False)
        return True

    def follow_driver(self) -> None:
        """If NVIDIA's driver has started since the last call, break what waited for it."""
        if self._starts == self._boot.driver_starts:
            return
        self._starts = self._boot.driver_starts
        armed = {case for case in self._lasting.cases if case[0] in ONE_SHOT_FAULTS}
        for fault, index in sorted(self._waiting | armed):
            self._waiting.discard((fault, index))
            self._lasting.keep((fault, index), kept=False)
            with suppress(FaultError):  # A module that was adopted may be in use.
                breakages.strike(self._boot, fault, self._boot.gpus[index])

    def _break(self, fault: Fault, gpu: Gpu, *, later: bool, clear: bool) -> None:
        case = fault, gpu.index
        if later or clear:
            self._lasting.keep(case, kept=not clear)
        if later and not clear:
            return
        if breakages.must_wait(self._boot, gpu):
            (self._waiting.discard if clear else self._waiting.add)(case)
        else:
            (breakages.mend if clear else breakages.strike)(self._boot, fault, gpu)

    def _xid(self, code: int, gpu: Gpu, *, clear: bool) -> None:
        if not clear:
            fault_messages.xid(self._boot, gpu, code)
        if code not in HARMLESS_XIDS:
            self._switch(Fault.OFF_BUS if code == OFF_BUS_XID else Fault.XID, gpu, on=not clear)

    def _switch(self, fault: Fault, gpu: Gpu, *, on: bool) -> None:
        boot, case = self._boot, (fault, gpu.index)
        self._strikes[case] = 0
        match fault, on:
            case Fault.HELD | Fault.LEFTOVER, True if case not in self._pids:
                self._pids[case] = self._hold(fault, gpu)
            case Fault.HELD | Fault.LEFTOVER, False if case in self._pids:
                self._processes.end_process(self._pids.pop(case))
            case Fault.ECC, True:
                fault_messages.ecc(boot, gpu)
            case Fault.BAD_PAGE, True:
                boot.bad_page_users[gpu.address] = ras.users(boot, gpu)
                fault_messages.bad_page(boot, gpu)
            case Fault.BAD_PAGE_LIMIT, _:
                self._lasting.keep(case, kept=on)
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
                self._lasting.keep(case, kept=on)
            case Fault.DRIVER_STALLED, _:
                boot.stalled_pod = None
            case Fault.NETWORK_DRIVER_LATE, _:
                (network_driver.stop if on else network_driver.start)(boot)
        before = boot.faults[fault]
        boot.faults[fault] = before | {gpu.index} if on else before - {gpu.index}

    def _hold(self, fault: Fault, gpu: Gpu) -> int:
        name, cgroup = "qemu-kvm" if gpu_nodes.vm_nodes(self._boot, gpu) else "gpu-burn", ""
        if fault is Fault.LEFTOVER:
            serial = digest(self._boot.id, gpu.index)
            name = "python3"
            cgroup = f"/kubepods/besteffort/pod{uuid.UUID(bytes=serial)}/{serial.hex() * 2}"
        try:
            return self._processes.start_process(name, gpu.index, cgroup=cgroup)
        except OSError as error:
            raise FaultError(f"{name} cannot open GPU {gpu.index}: {error.strerror}") from None
