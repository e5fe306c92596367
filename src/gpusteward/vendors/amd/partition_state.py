"""Reads a GPU's partition modes from its PCI folder."""

import errno
import re

from msgspec.structs import replace

from gpusteward.api.partition import PartitionStatus
from gpusteward.host.base import Host
from gpusteward.host.pci import DEVICES, is_asleep
from gpusteward.vendors.amd import pairs, partition_modes
from gpusteward.vendors.amd.kfd import KfdNode
from gpusteward.vendors.amd.reload_state import Record

_MODE = r"\b(?:[A-Z]PX|NPS\d+)\b"  # the driver may also say "Not supported"


def path(address: str, kind: str) -> str:
    return f"{DEVICES}/{address}/current_{kind}_partition"


def is_resetting(host: Host, address: str) -> bool:
    """Whether amdgpu is resetting a GPU that has partition modes, or another of its hive.

    Linux 6.12 reads the compute mode from a register even then, and gets nonsense. But every
    kernel refuses its power settings during a reset, so those are asked first.
    """
    folder = f"{DEVICES}/{address}"
    if not host.find(path(address, "compute")) or is_asleep(host, folder):
        return False
    for file in (f"{folder}/power_dpm_force_performance_level", path(address, "compute")):
        try:
            host.read_bytes(file)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EBUSY):
                return True
    return False


def current(host: Host, address: str) -> tuple[str, str]:
    """Return the compute mode and the memory mode. One that cannot be read is empty."""
    if is_resetting(host, address):
        return "", ""
    return host.text(path(address, "compute")) or "", host.text(path(address, "memory")) or ""


def available(host: Host, address: str, kind: str) -> list[str]:
    return re.findall(_MODE, host.text(f"{DEVICES}/{address}/available_{kind}_partition") or "")


def status(host: Host, address: str, dies: int, node: KfdNode, record: Record) -> PartitionStatus:
    compute, memory = current(host, address)
    before = record.gpus[address].status if address in record.gpus else PartitionStatus()
    # What the driver has said since the boot counts for more than what is expected of it.
    said = before.modes | pairs.known(host, address)
    valid = {
        mode: said.get(mode) or partition_modes.expected_with(mode, dies, node.target)
        for mode in available(host, address, "memory")
    }
    listed = set(available(host, address, "compute"))
    if "SPX" in listed and memory in partition_modes.MEMORY[1:]:
        # SPX needs NPS1. So this driver, like that of Linux 6.12, lists modes that it refuses.
        listed &= set(partition_modes.expected_with(memory, dies, node.target))
    valid[memory] = tuple(
        mode for mode in partition_modes.COMPUTE if mode in listed or mode == compute
    )
    found = PartitionStatus(compute, memory, valid, f"{node.hive_id:016x}" if node.hive_id else "")
    if record.under_way and address in record.gpus:
        return replace(found, reloading=True, earlier=before.compute)
    return found


def interrupted(address: str, record: Record) -> PartitionStatus | None:
    """Return the last that is known of a GPU whose driver is being reloaded."""
    if not (record.under_way and address in record.gpus):
        return None
    before = record.gpus[address].status
    return replace(before, reloading=True, earlier=before.compute)
