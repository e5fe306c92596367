"""The faults that can be injected into simulated hardware, and which GPUs each applies to."""

import re
from collections.abc import Mapping, Sequence, Set
from enum import StrEnum
from typing import NamedTuple

from gpusteward_lab.hardware.models import AmdModel, Model, NvidiaModel


class FaultError(ValueError):
    """A fault is unknown, or cannot happen to that hardware."""


class Fault(StrEnum):
    """A fault, by the name that users type. The lab's manual describes each."""

    COMPUTE_BROKEN = "compute-broken"
    OFF_BUS = "off-bus"
    UVM_MISSING = "uvm-missing"
    UVM_STALE = "uvm-stale"
    BUSY = "busy"
    HANG = "hang"
    COMPUTE_STALLED = "compute-stalled"
    SLOW = "slow"  # its copies take twice as long
    BAD_MEMORY = "bad-memory"  # one cell that only a test of all memory reaches
    VERSION_MISMATCH = "version-mismatch"
    PCI_ID_UNREADABLE = "pci-id-unreadable"
    LIBRARY_MISSING = "library-missing"
    PARTITION_MISSING = "partition-missing"
    KFD_LINGERS = "kfd-lingers"
    KFD_LOCKED = "kfd-locked"  # Every AMD GPU has it after an unbind, until amdgpu is reloaded.
    RESETTING = "resetting"
    MODULE_MISSING = "module-missing"
    MIG_RESET_IGNORED = "mig-reset-ignored"
    MODE_REFUSED = "mode-refused"  # nvidia-smi sets no MIG or compute mode, and exits with 0
    KERNEL_CLIENT = "kernel-client"  # a module keeps it in use, where no process shows it
    MIG_CREATE_FAILS = "mig-create-fails"
    MIG_DESTROY_BUSY = "mig-destroy-busy"
    HELD = "held"  # a process of the host has the GPU open: a VM, if the GPU is offered to VMs
    LEFTOVER = "leftover"  # a process of a pod that is gone has it open
    NODE_CLOSED = "node-closed"
    MODULE_UNLOADED = "module-unloaded"
    XID = "xid"  # A GPU has it after an XID that leaves CUDA failing until a reset.
    ECC = "ecc"
    REMAP_FAILED = "remap-failed"
    BAD_PAGE = "bad-page"
    BAD_PAGE_LIMIT = "bad-page-limit"
    ASLEEP = "asleep"
    NO_KFD = "no-kfd"
    FIRMWARE_MISSING = "firmware-missing"
    VIDEO_BUSY = "video-busy"
    WEDGED = "wedged"
    GPU_RESET = "gpu-reset"
    FABRIC_DOWN = "fabric-down"
    RESET_FAILS = "reset-fails"  # and so does a new start of the driver: only a reboot helps
    REBOOT_FAILS = "reboot-fails"
    DRIVER_STALLED = "driver-stalled"  # The next pod to start the driver fails at every try.
    NETWORK_DRIVER_LATE = "network-driver-late"


_STARTUP_RACES = {Fault.UVM_MISSING, Fault.UVM_STALE}
NEXT = "next"  # as in uvm-stale:next, which happens when the driver next starts, in any boot
# These damage the machine's state once. Nothing remembers them, so no GPU "has" one.
ONE_SHOT_FAULTS = _STARTUP_RACES | {Fault.NODE_CLOSED, Fault.MODULE_UNLOADED}
ENDED_BY_RESET = (Fault.XID, Fault.ECC, Fault.WEDGED)
OFF_BUS_XID = 79
# These end one application at most, and the GPU goes on.
APPLICATION_XIDS = {8, 11, 13, 25, 31, 32, 39, 40, 41, 43, 45, 63, 68, 69, 78, 92, 94, 109}

# These break NVIDIA's driver as a whole.
_NVIDIA_WIDE = _STARTUP_RACES | {
    Fault.VERSION_MISMATCH,
    Fault.LIBRARY_MISSING,
    Fault.DRIVER_STALLED,
    Fault.NETWORK_DRIVER_LATE,
}
_NVIDIA_ONLY = _NVIDIA_WIDE | {Fault.COMPUTE_STALLED, Fault.XID, Fault.REMAP_FAILED}
_NVIDIA_ONLY |= {Fault.MODE_REFUSED, Fault.KERNEL_CLIENT, Fault.SLOW, Fault.BAD_MEMORY}
# The drivers whose GPUs can have a fault, and how an error message names those GPUs.
_DRIVER_SPECIFIC = {
    Fault.ECC: (("nvidia", "amdgpu"), "an NVIDIA or AMD GPU"),
    Fault.MODULE_MISSING: (("amdgpu",), "an AMD GPU"),
    Fault.KFD_LOCKED: (("amdgpu",), "an AMD GPU"),
    Fault.RESETTING: (("amdgpu",), "an AMD GPU"),
    Fault.BAD_PAGE: (("amdgpu",), "an AMD GPU"),
    Fault.BAD_PAGE_LIMIT: (("amdgpu",), "an AMD GPU"),
    Fault.ASLEEP: (("amdgpu",), "an AMD GPU"),
    Fault.NO_KFD: (("amdgpu",), "an AMD GPU"),
    Fault.FIRMWARE_MISSING: (("i915",), "an Intel GPU on i915"),
    Fault.VIDEO_BUSY: (("i915", "xe"), "an Intel GPU"),
    Fault.WEDGED: (("i915", "xe"), "an Intel GPU"),
    Fault.GPU_RESET: (("amdgpu", "i915", "xe"), "an AMD or Intel GPU"),
}
_PARTITION_FAULTS = {Fault.PARTITION_MISSING, Fault.KFD_LINGERS}
_DRIVER_WIDE = _NVIDIA_WIDE | {Fault.MODULE_MISSING, Fault.KFD_LOCKED, Fault.REBOOT_FAILS}
_MIG_FAULTS = {Fault.MIG_RESET_IGNORED, Fault.MIG_CREATE_FAILS, Fault.MIG_DESTROY_BUSY}
# These end by themselves, after making so many calls fail.
TRANSIENT_FAILURES = {Fault.MIG_CREATE_FAILS: 1, Fault.MIG_DESTROY_BUSY: 2}


ActiveFaults = Mapping[Fault, Set[int]]  # every fault, with the indices of the GPUs that have it


class FaultSpec(NamedTuple):
    """A fault as it was asked for, and the index of its GPU; None stands for every GPU."""

    name: str  # with its argument, if it has one
    gpu: int | None = None


def parse_fault(text: str) -> FaultSpec:
    """Parse `NAME[@GPU]`. Raises FaultError."""
    name, at, gpu = text.partition("@")
    if at and not re.fullmatch("[0-9]{1,3}", gpu):
        raise FaultError(f"bad GPU index {gpu!r} in {text!r}; write NAME[@GPU], such as hang@0")
    split_argument(name)
    return FaultSpec(name, int(gpu) if at else None)


def split_argument(text: str) -> tuple[Fault, str]:
    """Return the fault and its argument, as in `xid:79` and `uvm-missing:next`."""
    name, colon, argument = text.partition(":")
    fault = _fault_named(name)
    if colon and not (
        re.fullmatch("[1-9][0-9]{0,2}", argument)
        if fault is Fault.XID
        else fault in _STARTUP_RACES and argument == NEXT
    ):
        valid = ", ".join(["xid:NUMBER", *(f"{race}:{NEXT}" for race in sorted(_STARTUP_RACES))])
        raise FaultError(f"bad argument in {text!r}; valid faults with one: {valid}")
    return fault, argument


def _fault_named(name: str) -> Fault:
    try:
        return Fault(name)
    except ValueError:
        raise FaultError(f"unknown fault {name!r}; valid faults: {', '.join(Fault)}") from None


def affected_gpus(fault: Fault, gpu: int | None, models: Sequence[Model]) -> list[int]:
    """Return the indices of the GPUs that get a fault, given their models in PCI order.

    Raises FaultError if `gpu`, or with none given every GPU, cannot have the fault.
    """
    if not models:
        raise FaultError(f"{fault} needs a GPU, and this node has none")
    capable = [index for index, model in enumerate(models) if _can_have(fault, model)]
    if not capable:
        valid = ", ".join(other for other in Fault if any(_can_have(other, m) for m in models))
        needs = "an AMD GPU with partitions" if fault in _PARTITION_FAULTS else "an NVIDIA GPU"
        if fault in _MIG_FAULTS:
            needs = f"an {'Ampere' if fault is Fault.MIG_RESET_IGNORED else 'NVIDIA'} GPU with MIG"
        elif fault is Fault.FABRIC_DOWN:
            needs = "an NVIDIA GPU for NVSwitch boards"
        elif fault in _DRIVER_SPECIFIC:
            needs = _DRIVER_SPECIFIC[fault][1]
        raise FaultError(f"{fault} needs {needs}; valid faults for this node: {valid}")
    if gpu is not None and fault in _DRIVER_WIDE:
        raise FaultError(f"{fault} strikes the whole driver, so it takes no GPU index")
    if gpu is not None and gpu not in capable:
        valid = ", ".join(map(str, capable))
        raise FaultError(f"{fault} cannot apply to GPU {gpu}; valid GPUs: {valid}")
    return capable if gpu is None else [gpu]


def _can_have(fault: Fault, model: Model) -> bool:
    if fault in _DRIVER_SPECIFIC:
        return model.driver in _DRIVER_SPECIFIC[fault][0]
    if fault is Fault.FABRIC_DOWN:
        return isinstance(model, NvidiaModel) and model.nvswitch is not None
    if fault in _PARTITION_FAULTS:
        return isinstance(model, AmdModel) and bool(model.compute_modes)
    if fault in _MIG_FAULTS:
        mig = model.mig if isinstance(model, NvidiaModel) else None
        return mig is not None and (mig.needs_reset or fault is not Fault.MIG_RESET_IGNORED)
    return fault not in _NVIDIA_ONLY or isinstance(model, NvidiaModel)
