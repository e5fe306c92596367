"""amdgpu's error counters and bad pages.

The counters run from the driver's start and outlast a reset. So a count that is there at the
first look, or at the end of a reset, is settled, and only one that has risen since is a fault.
"""

import contextlib
import re

import msgspec

from gpusteward.host import pci, records
from gpusteward.host.base import Host, HostError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault

Counts = dict[str, int]  # of errors, by block

_PAGE_SIZE = 4096
_RISEN = (
    "-risen"  # names the record of the counts that were above the settled ones at the last look
)


def problem(host: Host, address: str) -> CheckResult | None:
    risen_before = _load(host, address, _RISEN)
    # A block that gives no number now, as in a GPU that sleeps, keeps the one that it last gave.
    uncorrectable = risen_before | counts(host, address)["ue"]
    settled = _load(host, address)
    # A count that has fallen was started afresh by a new load of the driver.
    lowest = settled | {block: min(n, settled.get(block, n)) for block, n in uncorrectable.items()}
    risen = {block: n for block, n in uncorrectable.items() if n > lowest[block]}
    with contextlib.suppress(HostError):  # the kernel's log tells of new errors too
        if lowest != settled:
            _store(host, address, lowest)
        if risen != risen_before:
            _store(host, address, risen, _RISEN)

    flags = bad_pages(host, address) or []
    # Kernels of before mid-2024 look pages up wrongly, and show every one of them as F.
    if "F" in flags and set(flags) != {"F"}:
        message = f"bad pages of its memory could not be retired: {flags.count('F')}"
        return fault("driver", reasons.REMAP_FAILED, message)
    if risen:
        new = ", ".join(f"{n - lowest[block]} in {block}" for block, n in risen.items())
        message = f"its RAS counters show new uncorrectable errors: {new}"
        return fault("driver", reasons.UNCORRECTABLE_ECC, message)
    if "P" in flags:
        message = (
            f"bad pages of its memory are still in use: {flags.count('P')}; "
            "the driver retires them when the processes that have them end"
        )
        return fault("driver", reasons.BAD_PAGE_IN_USE, message)
    return None


def settle(host: Host, address: str) -> None:
    """Note that our reset has dealt with the errors so far. Raises HostError."""
    _store(host, address, counts(host, address)["ue"])
    _store(host, address, {}, _RISEN)


def forget(host: Host, address: str) -> None:
    """Make the next look the first one, without asking the hardware. Raises HostError."""
    _store(host, address, {}, _RISEN)
    _store(host, address, {})


def counts(host: Host, address: str) -> dict[str, Counts]:
    """Return the counts of each kind: ue is uncorrectable, ce corrected and de deferred.

    A read of a counter queries the hardware, and does not wake it. The driver takes what a GPU
    without power returns for an error, so a GPU that sleeps is not asked.
    """
    device = f"{pci.DEVICES}/{address}"
    by_kind: dict[str, Counts] = {"ue": {}, "ce": {}, "de": {}}
    for name in host.names(f"{device}/ras"):
        block = re.fullmatch(r"(\w+)_err_count|aca_(\w+)", name)
        if block and not pci.is_asleep(host, device):
            text = host.text(f"{device}/ras/{name}") or ""  # during a reset it has no number
            for kind, count in re.findall(r"(?m)^([ucd]e): (\d{1,20})", text):
                by_kind[kind][block[1] or block[2]] = int(count)
    return by_kind


def bad_pages(host: Host, address: str) -> list[str] | None:
    """Return each bad page's flag: R is retired, P pending and F failed. None: there is no list."""
    device = f"{pci.DEVICES}/{address}"
    if (text := host.text(f"{device}/ras/gpu_vram_bad_pages")) is None:
        return None
    size = host.number(f"{device}/mem_info_vram_total")
    pages = re.findall(r"(?m)^0x([0-9a-f]+) : \w+ : ([RPF])$", text)
    # The driver ignores a record that lies outside the memory, and then shows it as F.
    return [flag for page, flag in pages if not size or int(page, 16) * _PAGE_SIZE < size]


def _record(address: str, suffix: str) -> str:
    return f"/run/gpusteward/amdgpu-ras-{address}{suffix}.json"  # a reboot clears counters and /run


def _load(host: Host, address: str, suffix: str = "") -> Counts:
    return records.read(host, _record(address, suffix), Counts) or {}


def _store(host: Host, address: str, by_block: Counts, suffix: str = "") -> None:
    records.write(
        host, _record(address, suffix), msgspec.json.encode(by_block) if by_block else b""
    )
