"""The messages that the drivers write to the kernel's log for each fault."""

from gpusteward_lab.hardware.faults import OFF_BUS_XID
from gpusteward_lab.hardware.kmsg import ERROR, INFO
from gpusteward_lab.hardware.state import BootState, Gpu

_XID_DETAILS = {
    13: "Graphics Exception: ESR 0x404600=0x80000002",
    31: "Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS GPCCLIENT_T1_0 faulted @ 0x0_0",
    48: "An uncorrectable double bit error (DBE) has been detected on GPU in the framebuffer at "
    "partition 0, subpartition 0.",
    OFF_BUS_XID: "GPU has fallen off the bus.",
    94: "Contained: SM (0x1). RST: No, D-RST: No",
    95: "Uncontained: FBHUB. RST: Yes, D-RST: No",
    119: "Timeout after 6s of waiting for RPC response from GPU0 GSP!",
}


def xid(boot: BootState, gpu: Gpu, code: int) -> None:
    slot = f"PCI:{gpu.address.rpartition('.')[0]}"
    detail = _XID_DETAILS.get(code, "Ch 00000008")
    boot.log.print(f"NVRM: GPU at {slot}: {gpu.uuid}")
    boot.log.print(f"NVRM: Xid ({slot}): {code}, pid='<unknown>', name=<unknown>, {detail}")
    if code == OFF_BUS_XID:
        boot.log.print(f"NVRM: GPU {gpu.address}: {detail}")


def ecc(boot: BootState, gpu: Gpu) -> None:
    if gpu.model.driver == "nvidia":
        xid(boot, gpu, 48)
    else:
        _dev_printk(
            boot, gpu, INFO, "amdgpu: 1 uncorrectable hardware errors detected in umc block"
        )


def bad_page(boot: BootState, gpu: Gpu) -> None:
    message = "socket: 0, die: 1, 1 new deferred hardware errors detected in umc block"
    _dev_printk(boot, gpu, INFO, f"amdgpu: {{1}}{message}")


def bad_page_limit(boot: BootState, gpu: Gpu, *, at_start: bool) -> None:
    """Log that a GPU has too many bad pages.

    By default, Linux 7.2 carries on, and at its next start only warns of 90 percent.
    """
    if at_start:
        _dev_printk(boot, gpu, ERROR, "amdgpu: RAS records:144 exceeds 90% of threshold:128")
    else:
        _dev_printk(boot, gpu, ERROR, "amdgpu: Saved bad pages 144 reaches threshold value 128")


def firmware_missing(boot: BootState, gpu: Gpu) -> None:
    for message in (
        "GuC firmware i915/dg2_guc_70.bin: fetch failed -ENOENT",
        "GuC initialization failed -ENOENT",
        "Failed to initialize GPU, declaring it wedged!",
    ):
        _dev_printk(boot, gpu, ERROR, f"[drm] *ERROR* GT0: {message}")


def wedged(boot: BootState, gpu: Gpu) -> None:
    if gpu.model.driver == "i915":
        _dev_printk(boot, gpu, ERROR, "[drm] *ERROR* GT0: Failed to reset chip")
        return
    message = (
        f"[drm] *ERROR* CRITICAL: Xe has declared device {gpu.address} as wedged.\n"
        "IOCTLs and executions are blocked. Only a rebind may clear the failure"
    )
    _dev_printk(boot, gpu, ERROR, message)


def recovered(boot: BootState, gpu: Gpu) -> None:
    """Log that the driver has reset a GPU that hung, and that the GPU works again."""
    count = boot.recoveries[gpu.index] = boot.recoveries.get(gpu.index, 0) + 1
    lines = {
        "amdgpu": ("amdgpu: GPU reset begin!", f"amdgpu: GPU reset({count}) succeeded!"),
        "i915": (
            "[drm] GPU HANG: ecode 12:0:00000000",
            "[drm] GT0: Resetting chip for stopped heartbeat on rcs0",
        ),
        "xe": ("[drm] GT0: reset queued", "[drm] GT0: reset started", "[drm] GT0: reset done"),
    }
    for line in lines[gpu.model.driver]:
        _dev_printk(boot, gpu, INFO, line)


def amdgpu_reset(boot: BootState, gpu: Gpu, *, ended: bool) -> None:
    """Log the beginning or the end of one of amdgpu's resets."""
    count = boot.recoveries[gpu.index] = boot.recoveries.get(gpu.index, 0) + (not ended)
    message = f"GPU reset({count}) succeeded!" if ended else "GPU reset begin!"
    _dev_printk(boot, gpu, INFO, f"amdgpu: {message}")


def _dev_printk(boot: BootState, gpu: Gpu, priority: int, message: str) -> None:
    boot.log.print(f"{gpu.model.driver} {gpu.address}: {message}", priority, gpu.address)
