"""Finds faults of AMD's GPUs, in the kernel's log and in amdgpu's RAS counters and bad pages.

The counters run from the driver's start and outlast a reset. So the counts at the first read, or
at the end of a reset, are stored as a baseline, and only a count above its baseline is a fault.
"""

import contextlib
import re

import msgspec

from gpusteward.host import pci, state_files
from gpusteward.host.base import Host, HostError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault
from gpusteward.vendors.common.log_patterns import APPLICATION_FAULT, LogPattern

Counts = dict[str, int]  # of errors, by hardware block

_PAGE_SIZE = 4096
# A reboot clears both the counters and /run.
_BASELINE = "/run/gpusteward/amdgpu-ras-{}.json"
_RISEN = "/run/gpusteward/amdgpu-ras-{}-risen.json"  # the counts last seen above their baseline

# What amdgpu writes to the kernel's log. The first pattern that matches counts.
LOG_PATTERNS = (
    LogPattern(r"device lost from bus", "fatal", reasons.OFF_BUS, "{0} has lost it from the bus"),
    LogPattern(
        r"GPU jobs stop begin",
        "fatal",
        reasons.UNCORRECTABLE_ECC,
        "{0} has stopped it after an uncorrectable error, and cannot reset it",
    ),
    # By default the driver carries on. At later starts, Linux 7.2 only gives its warning for 90
    # percent, with the true numbers. A limit of 0 means that the chip has none.
    LogPattern(
        r"(?:Saved bad pages |RAS records:)(\d{1,10}) (?:reaches|exceed|exceeds 90% of) "
        r"threshold(?: value |:)(\d{1,10})",
        "fatal",
        reasons.BAD_PAGE_LIMIT,
        "{0} has retired {1} bad pages of its memory, and its limit is {2}",
        applies=lambda match: 0 < int(match[2]) <= int(match[1]),
    ),
    # A running total follows a new error, once for each die, and is not one itself.
    LogPattern(
        r"\b([1-9]\d*) (?:new )?uncorrectable hardware errors detected in (\w+) block",
        "recoverable",
        reasons.UNCORRECTABLE_ECC,
        "{0} reports uncorrectable errors in the {2} block: {1}",
    ),
    LogPattern(
        r"[Uu]ncorrectable hardware error ?\((\w+)\) detected",
        "recoverable",
        reasons.UNCORRECTABLE_ECC,
        "{0} reports an uncorrectable error ({1})",
    ),
    # Nothing has read the bad data yet. The driver retires the page, which discovery shows.
    LogPattern(
        r"\b([1-9]\d*) (?:new )?deferred hardware errors detected in (\w+) block",
        "passing",
        "DeferredError",
        "{0} reports deferred errors in the {2} block: {1}",
    ),
    LogPattern(
        r"GPU reset ?\(\d+\) failed|GPU reset end with ret = -|GPU Recovery Failed",
        "recoverable",
        reasons.WEDGED,
        "{0} has failed to reset it",
    ),
    # The end of a reset and not its beginning, since a probe would fail in between.
    LogPattern(r"GPU reset ?\(\d+\) succe", "passing", reasons.DRIVER_RESET, "{0} has reset it"),
    LogPattern(
        r"\bring (\S+) timeout, ",
        "application",
        APPLICATION_FAULT,
        "a process's job timed out on ring {1}",
    ),
    LogPattern(
        r"(?:\bpage fault \(src_id|GPU fault detected)(?:.*( for process \S+ pid [1-9]\d*))?",
        "application",
        APPLICATION_FAULT,
        "{0} reports a page fault{1}",
    ),
)


def memory_fault(host: Host, address: str) -> CheckResult | None:
    """Return the fault that a GPU's counters or bad pages show, and update its baseline."""
    new_errors = _new_uncorrectable_errors(host, address)
    flags = bad_pages(host, address) or []
    # Kernels of before mid-2024 look pages up wrongly, and show every one of them as F.
    if "F" in flags and set(flags) != {"F"}:
        message = f"bad pages of its memory could not be retired: {flags.count('F')}"
        return fault("driver", reasons.REMAP_FAILED, message)
    if new_errors:
        by_block = ", ".join(f"{count} in {block}" for block, count in new_errors.items())
        message = f"its RAS counters show new uncorrectable errors: {by_block}"
        return fault("driver", reasons.UNCORRECTABLE_ECC, message)
    if "P" in flags:
        message = (
            f"bad pages of its memory are still in use: {flags.count('P')}; "
            "the driver retires them when the processes that have them end"
        )
        return fault("driver", reasons.BAD_PAGE_IN_USE, message)
    return None


def set_baseline(host: Host, address: str) -> None:
    """Make the present counts the baseline, once a reset has dealt with them. Raises HostError."""
    _store(host, _BASELINE.format(address), error_counts(host, address)["ue"])
    _store(host, _RISEN.format(address), {})


def clear_baseline(host: Host, address: str) -> None:
    """Let the next read set a new baseline. This asks no hardware. Raises HostError."""
    _store(host, _RISEN.format(address), {})
    _store(host, _BASELINE.format(address), {})


def error_counts(host: Host, address: str) -> dict[str, Counts]:
    """Return the RAS counts of each kind: ue is uncorrectable, ce corrected and de deferred.

    A read of a counter queries the hardware, and does not wake it. The driver takes what a GPU
    without power returns for an error, so a GPU that sleeps is not asked.
    """
    folder = f"{pci.DEVICES}/{address}"
    by_kind: dict[str, Counts] = {"ue": {}, "ce": {}, "de": {}}
    for name in host.names(f"{folder}/ras"):
        block = re.fullmatch(r"(\w+)_err_count|aca_(\w+)", name)
        if block and not pci.is_asleep(host, folder):
            text = host.text(f"{folder}/ras/{name}") or ""  # during a reset it has no number
            for kind, count in re.findall(r"(?m)^([ucd]e): (\d{1,20})", text):
                by_kind[kind][block[1] or block[2]] = int(count)
    return by_kind


def bad_pages(host: Host, address: str) -> list[str] | None:
    """Return each bad page's flag: R is retired, P pending and F failed. None: there is no list."""
    folder = f"{pci.DEVICES}/{address}"
    if (text := host.text(f"{folder}/ras/gpu_vram_bad_pages")) is None:
        return None
    size = host.number(f"{folder}/mem_info_vram_total")
    pages = re.findall(r"(?m)^0x([0-9a-f]+) : \w+ : ([RPF])$", text)
    # The driver ignores a record that lies outside the memory, and then shows it as F.
    return [flag for page, flag in pages if not size or int(page, 16) * _PAGE_SIZE < size]


def _new_uncorrectable_errors(host: Host, address: str) -> Counts:
    """Return by how much each count is above its baseline, and store what has changed."""
    baseline_path, risen_path = _BASELINE.format(address), _RISEN.format(address)
    old_risen = _load(host, risen_path)
    # A block that gives no number now, as in a GPU that sleeps, keeps the one that it last gave.
    counts = old_risen | error_counts(host, address)["ue"]
    old_baseline = _load(host, baseline_path)
    # A count that has fallen was started afresh by a new load of the driver.
    baseline = old_baseline | {
        block: min(count, old_baseline.get(block, count)) for block, count in counts.items()
    }
    risen = {block: count for block, count in counts.items() if count > baseline[block]}
    with contextlib.suppress(HostError):  # the kernel's log reports new errors too
        if baseline != old_baseline:
            _store(host, baseline_path, baseline)
        if risen != old_risen:
            _store(host, risen_path, risen)
    return {block: count - baseline[block] for block, count in risen.items()}


def _load(host: Host, path: str) -> Counts:
    return state_files.read(host, path, Counts) or {}


def _store(host: Host, path: str, counts: Counts) -> None:
    state_files.write(host, path, msgspec.json.encode(counts) if counts else b"")
