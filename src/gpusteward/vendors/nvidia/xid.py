"""Turns the XID errors that the driver writes to the kernel's log into HealthEvents. No I/O.

The classes follow the immediate action in NVIDIA's XID catalogue.
"""

import re

from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import HealthEvent, Severity
from gpusteward.vendors.nvidia import health

# Neither reason takes a GPU out of service, so no repair is chosen by them.
APPLICATION_XID, PASSING_XID = "ApplicationXID", "PassingXID"


_APPLICATION = {
    8: "the GPU stopped processing a channel",
    **dict.fromkeys((11, 25, 32), "invalid push buffer"),
    13: "graphics engine exception",
    31: "GPU memory page fault",
    43: "a channel was stopped after its own error",
    45: "a channel was cleaned up by force",
    68: "video decoder exception",
    69: "graphics engine class error",
    78: "a vGPU could not start",
    109: "context switch timeout",  # the catalogue resets for it; NVIDIA's device plugin does not
    174: "a process was ended when its channel was reset",
}
_PASSING = {
    **dict.fromkeys((37, 38), "firmware error"),
    **dict.fromkeys((39, 40, 41, 70, 71, 72, 75, 76, 77, 85), "copy engine exception"),
    **dict.fromkeys(range(126, 136), "copy engine exception"),
    44: "graphics engine fault during a context switch",
    **dict.fromkeys((60, 83, 84, 88, 89, 96, 97, 98, 142), "video engine error"),
    63: "memory was marked for remapping",
    80: "corrupted data was sent to the GPU",
    **dict.fromkeys((82, *range(99, 106)), "JPEG engine error"),
    **dict.fromkeys((86, 139), "optical flow engine error"),
    92: "high rate of corrected ECC errors",
    94: "contained memory error",
    **dict.fromkeys((157, 161), "a faulty unit could not be retired"),
    159: "error on the link to the CPU",
    160: "a memory channel was marked for retirement",
    **dict.fromkeys((166, 170), "error on an encrypted NVLink"),
    168: "its memory has shrunk after errors in a protected region",
    176: "too many corrected PCIe errors",
}
_NVLINK5 = range(144, 151)
_RECOVERABLE = {
    46: "the GPU stopped processing",
    48: "double-bit ECC error",
    **dict.fromkeys((62, 169), "an internal microcontroller halted"),
    64: "memory could not be remapped",
    **dict.fromkeys((74, *_NVLINK5, 155), "NVLink error"),
    95: "uncontained memory error",
    110: "security fault",
    119: "the GPU's system processor timed out",
    120: "error in the GPU's system processor",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "the GPU failed to initialise",
    156: "a faulty unit was marked for retirement",
    158: "fatal timeout",
    167: "fatal PCIe timeout",
    173: "the link to the CPU has failed",
    175: "a memory error made the GPU's system processor time out",  # in place of 119
}
_FATAL = {
    54: "auxiliary power is not connected",
    79: "the GPU has fallen off the bus",
    151: "key rotation failed",
}
# They ask for nothing, or only add detail to another code.
_INFORMATIONAL = {66, 67, 93, 106, 107, 121, 137, 141, 152, 153, *range(162, 166), 171, 172}
_CONTAINED, _LINK_EVENT, _ACTION_CHANGED = 94, 149, 154
# The causes of a link going down that are logged as Fatal, but that the catalogue ignores.
_HARMLESS_LINK_DOWN = (0b100110, 0b101000)

_CLASSES: tuple[tuple[dict[int, str], Severity, str], ...] = (
    (_APPLICATION, "application", APPLICATION_XID),
    (_PASSING, "passing", PASSING_XID),
    (_RECOVERABLE, "recoverable", reasons.RECOVERABLE_XID),
    (_FATAL, "fatal", reasons.FATAL_XID),
)
_SPECIFIC_REASONS = {79: reasons.OFF_BUS, **dict.fromkeys((48, 95, 140), reasons.UNCORRECTABLE_ECC)}

_SLOT = r"(?P<slot>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})(?:\.(?P<function>[0-7]))?"
# A process chooses its own name, so patterns are anchored where a name cannot reach.
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?{_SLOT}(?: GPU-I:(?P<instance>\d+))?[^)]*\): (?P<code>\d{{1,4}})\b,? ?"
    r"(?:pid=(?P<pid>[^,]*), (?:name=(?P<name>.{0,16}?), )?)?(?P<detail>.*)",
    re.DOTALL,
)
_OFF_BUS = re.compile(rf"NVRM: (?:The NVIDIA )?GPU (?:at )?{_SLOT}.*fallen off the bus", re.DOTALL)
_ASKS_FOR_RESET = re.compile(r"RST: (Yes, D-RST: \w+|No, D-RST: Yes)\W*$")
_INTERRUPT_INFO = re.compile(r"Link \d+ \(0x([0-9a-f]{8})")
_NEW_ACTION = re.compile(r" to 0x([0-9a-f]+) \([^)]*\)\W*$")


def parse_log_line(line: str) -> HealthEvent | None:
    """Return the GPU error that a line reports; None if it reports none that matters."""
    if match := _XID.match(line):
        code = int(match["code"])
        if not (classified := _classify(code, match["detail"])):
            return None
        severity, reason, meaning = classified
        message = f"XID {code} ({meaning}){_origin(match)}"
        return HealthEvent(_address(match), severity, reason, message, code)
    if match := _OFF_BUS.match(line):
        message = "the GPU has fallen off the bus"
        return HealthEvent(_address(match), "fatal", reasons.OFF_BUS, message)
    return None


def _classify(code: int, detail: str) -> tuple[Severity, str, str] | None:
    """Return an XID's severity, reason and meaning; None if it is only information."""
    if code in _INFORMATIONAL or (code in _NVLINK5 and re.search(r"\bNon-?fatal\b", detail)):
        return None
    if code == _CONTAINED and _ASKS_FOR_RESET.search(detail):
        return "recoverable", reasons.UNCORRECTABLE_ECC, "contained memory error that needs a reset"
    if code == _LINK_EVENT and _link_down_cause(detail) in _HARMLESS_LINK_DOWN:
        return "passing", PASSING_XID, "an NVLink went down for a reason that needs no reset"
    if code == _ACTION_CHANGED:
        return _classify_recovery_action(detail)
    for meanings, severity, reason in _CLASSES:
        if code in meanings:
            return severity, _SPECIFIC_REASONS.get(code, reason), meanings[code]
    # No pod is evicted on a guess. A new probe, and NVML's recovery action, show if it matters.
    return "passing", PASSING_XID, "a code that gpusteward does not know"


def _link_down_cause(detail: str) -> int | None:
    """Return bits 20 to 25 of the interrupt information, if its low bits say "link down"."""
    match = _INTERRUPT_INFO.search(detail)
    info = int(match[1], 16) if match else 0
    is_link_down = info & 0x3FF == 0x1C6 or info & 0x7F == 0x11  # the older and newer encodings
    return info >> 20 & 0x3F if is_link_down else None


def _classify_recovery_action(detail: str) -> tuple[Severity, str, str]:
    """Classify XID 154 by the recovery action that the driver now asks for."""
    match = _NEW_ACTION.search(detail)
    action = int(match[1], 16) if match else None
    if action in health.RESET_ACTIONS:
        return "recoverable", reasons.RECOVERABLE_XID, "the driver asks for a reset"
    if action in health.REBOOT_ACTIONS:
        return "fatal", reasons.FATAL_XID, "the driver asks for a reboot"
    return "passing", PASSING_XID, "the driver's recovery action changed"


def _address(match: re.Match[str]) -> str:
    domain, _, rest = match["slot"].lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}.{match['function'] or 0}"


def _origin(match: re.Match[str]) -> str:
    """Name the MIG instance and the process of an XID, as far as its line does."""
    text = f" on MIG GPU instance {int(match['instance'])}" if match["instance"] else ""
    if (match["pid"] or "").isdecimal():
        name = match["name"] if match["name"] not in (None, "", "<unknown>") else ""
        text += f" in process {match['pid']}" + (name and f" ({name})")
    return text
