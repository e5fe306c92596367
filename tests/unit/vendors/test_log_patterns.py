"""Lines in the formats of amdgpu, i915 and xe, of old kernels and new."""

import pytest

from gpusteward.vendors.amd.driver import Amd
from gpusteward.vendors.intel.driver import Intel

ADDRESS = "0000:1a:00.0"
APPLICATION = ("application", "ApplicationFault")
RESET = ("passing", "DriverResetGPU")
ECC = ("recoverable", "UncorrectableECC")
WEDGED = ("recoverable", "GPUWedged")
ERRORS = "uncorrectable hardware errors detected in"

AMDGPU = {
    "GPU reset(2) succeeded!": RESET,
    "GPU reset begin!": None,
    "GPU reset succeeded, trying to resume": None,
    "[drm] device wedged, but recovered through reset": None,
    "GPU reset(2) failed": WEDGED,
    "GPU reset end with ret = -110": WEDGED,
    "GPU Recovery Failed: -62": WEDGED,
    "device lost from bus!": ("fatal", "OffBus"),
    "GPU jobs stop begin!": ("fatal", "UncorrectableECC"),
    f"2 {ERRORS} umc block": ECC,
    f"socket: 1, die: 0 10 {ERRORS} gfx block": ECC,
    f"{{3}}socket: 1, die: 0, 1 new {ERRORS} umc block": ECC,
    f"{{3}}socket: 1, die: 0, 1 {ERRORS} total in umc block": None,
    f"socket: 1, die: 1, 0 new {ERRORS} umc block": None,
    "5 correctable hardware errors detected in umc block": None,
    "{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!": ECC,
    "ring comp_1.0.0 timeout, signaled seq=7, emitted seq=9": APPLICATION,
    "ring gfx timeout, but soft recovered": APPLICATION,
    "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:8 pasid:32769)": APPLICATION,
    "GPU fault detected: 146 0x0fa0880c": APPLICATION,
    "ring gfx uses VM inv eng 0 on hub 0": None,
}
INTEL = {
    ("i915", "[drm] *ERROR* Failed to reset chip"): WEDGED,
    ("i915", "[drm] *ERROR* GT0: Failed to initialise HW following reset (-5)"): WEDGED,
    ("i915", "[drm] *ERROR* Failed to initialize GPU, declaring it wedged!"): (
        "passing",
        "DriverStartFailed",
    ),
    ("i915", "[drm] device wedged, needs recovery"): WEDGED,
    ("i915", "[drm] GT0: Resetting chip for stopped heartbeat on rcs0"): RESET,
    ("i915", "Resetting chip for hang on rcs0"): RESET,
    ("i915", "[drm] Resetting rcs0 for preemption time out"): APPLICATION,
    ("i915", "[drm] GPU HANG: ecode 12:1:85dffffb, in ffmpeg [812]"): APPLICATION,
    ("i915", "[drm] GT0: GUC: submission enabled"): None,
    ("xe", f"[drm] *ERROR* CRITICAL: Xe has declared device {ADDRESS} as wedged.\nIOCTLs"): WEDGED,
    ("xe", "[drm] *ERROR* GT0: reset failed (-ETIMEDOUT)"): WEDGED,
    ("xe", "[drm] *ERROR* GT0: GuC PC reset failed: -EIO"): None,
    ("xe", "[drm] GT0: reset started"): None,
    ("xe", "[drm] Tile0: GT0: reset done"): RESET,
    ("xe", "[drm] GT0: Engine reset: engine_class=ccs, logical_mask: 0x1, guc_id=2"): APPLICATION,
    ("xe", "[drm] GT0: Timedout job: seqno=4, guc_id=2, flags=0x0 in python3 [77]"): APPLICATION,
}


def outline(event):
    assert event is None or event.address == ADDRESS
    return event and (event.severity, event.reason)


@pytest.mark.parametrize("prefix", ["", "amdgpu: "])
def test_amdgpus_lines_are_told_apart(prefix):
    parsed = {
        text: outline(Amd().parse_log_line(f"amdgpu {ADDRESS}: {prefix}{text}")) for text in AMDGPU
    }
    assert parsed == AMDGPU


def test_the_lines_of_i915_and_xe_are_told_apart():
    parsed = {
        (d, text): outline(Intel().parse_log_line(f"{d} {ADDRESS}: {text}")) for d, text in INTEL
    }
    assert parsed == INTEL


def test_a_line_counts_only_from_the_vendors_driver_and_with_an_address():
    assert Intel().parse_log_line(f"amdgpu {ADDRESS}: [drm] device wedged, needs recovery") is None
    assert (
        Amd().parse_log_line("[drm:amdgpu_job_timedout] *ERROR* ring gfx timeout, signaled") is None
    )
    assert Amd().parse_log_line(f"sh: amdgpu {ADDRESS}: GPU reset(1) failed") is None


def test_the_process_is_named_where_the_line_has_it():
    fault = "[gfxhub] page fault (src_id:0 ring:0 vmid:8 pasid:3, for process train pid 41 thread"
    assert (
        Amd().parse_log_line(f"amdgpu {ADDRESS}: {fault}").message.endswith("process train pid 41")
    )
    hang = "GPU HANG: ecode 12:1:85dffffb, in ffmpeg [812]"
    assert Intel().parse_log_line(f"i915 {ADDRESS}: {hang}").message == "a job hung in ffmpeg [812]"
