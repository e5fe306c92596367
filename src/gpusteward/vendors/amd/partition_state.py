"""Reads from sysfs which partition modes a GPU has, and which pairs of modes it can have."""

import contextlib
import errno
import re

import msgspec
from msgspec.structs import replace

from gpusteward.api.layouts import ComputeMode, PartitionStatus
from gpusteward.api.meta import Model
from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.host.pci import DEVICES, is_asleep
from gpusteward.vendors.amd import partition_modes
from gpusteward.vendors.amd.kfd import KfdNode
from gpusteward.vendors.amd.reload_state import MODULE, ReloadRecord

ValidModes = dict[str, tuple[ComputeMode, ...]]  # the compute modes that go with each memory mode

_MODE = r"\b(?:[A-Z]PX|NPS\d+)\b"  # the driver may also say "Not supported"
_VALID_MODES_PATH = "/run/gpusteward/amdgpu-pairs-{}.json"


class _ValidModesRecord(Model, frozen=True):
    """What one load of the driver has answered. The fields' names are the stored keys."""

    module_load: int | None
    pairs: ValidModes


def mode_file(address: str, kind: str) -> str:
    """Return the attribute that shows and sets a GPU's `compute` or `memory` mode."""
    return f"{DEVICES}/{address}/current_{kind}_partition"


def is_resetting(host: Host, address: str) -> bool:
    """Whether amdgpu is resetting a GPU that has partition modes, or another of its hive.

    Linux 6.12 reads the compute mode from a register even then, and gets nonsense. But every
    kernel refuses its power settings during a reset, so those are asked first.
    """
    folder, compute_file = f"{DEVICES}/{address}", mode_file(address, "compute")
    if not host.find(compute_file) or is_asleep(host, folder):
        return False
    for file in (f"{folder}/power_dpm_force_performance_level", compute_file):
        try:
            host.read_bytes(file)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.EBUSY):
                return True
    return False


def current_modes(host: Host, address: str) -> tuple[str, str]:
    """Return the compute mode and the memory mode. A mode that cannot be read is empty."""
    if is_resetting(host, address):
        return "", ""
    compute, memory = (host.text(mode_file(address, kind)) or "" for kind in ("compute", "memory"))
    return compute, memory


def current_layout(host: Host, address: str) -> str:
    """Return the current modes as one name, such as cpx_nps4."""
    return partition_modes.layout_name(*current_modes(host, address))


def available_modes(host: Host, address: str, kind: str) -> list[str]:
    """Return the `compute` or `memory` modes that the driver lists for a GPU."""
    return re.findall(_MODE, host.text(f"{DEVICES}/{address}/available_{kind}_partition") or "")


def read_status(
    host: Host, address: str, dies: int, node: KfdNode, record: ReloadRecord
) -> PartitionStatus:
    """Return a GPU's current modes, its valid modes and its hive."""
    compute, memory = current_modes(host, address)
    saved = record.gpus[address].status if address in record.gpus else PartitionStatus()
    # What the driver has reported since the boot counts for more than what is expected of it.
    reported = saved.modes | _stored_valid_modes(host, address)
    valid = {
        mode: reported.get(mode) or partition_modes.expected_compute_modes(mode, dies, node.target)
        for mode in available_modes(host, address, "memory")
    }
    listed = set(available_modes(host, address, "compute"))
    if "SPX" in listed and memory in partition_modes.MEMORY[1:]:
        # SPX needs NPS1. So this driver, like that of Linux 6.12, lists modes that it refuses.
        listed &= set(partition_modes.expected_compute_modes(memory, dies, node.target))
    valid[memory] = tuple(mode for mode in partition_modes.COMPUTE if mode in {*listed, compute})
    hive = f"{node.hive_id:016x}" if node.hive_id else ""
    status = PartitionStatus(compute, memory, valid, hive)
    if record.under_way and address in record.gpus:
        return replace(status, reloading=True, earlier=saved.compute)
    return status


def query_valid_modes(host: Host, address: str) -> None:
    """Ask amdgpu which memory modes go with each compute mode, and store the answer under /run.

    The driver answers in `compute_partition_config`, for the one compute mode that has been
    written to `xcp_config`. That write switches nothing. Still, only the agent makes it, once for
    each load of the driver, and commands that only read use the stored answer. A later call
    retries a failure.
    """
    folder, load = f"{DEVICES}/{address}/compute_partition_config", module_load(host, MODULE)
    if not host.find(f"{folder}/supported_nps_configs") or _stored_valid_modes(host, address):
        return
    with contextlib.suppress(OSError, HostError):
        if valid := _select_each_compute_mode(host, folder):
            content = msgspec.json.encode(_ValidModesRecord(load, valid))
            state_files.write(host, _VALID_MODES_PATH.format(address), content)


def _stored_valid_modes(host: Host, address: str) -> ValidModes:
    """Return what the loaded driver has answered; nothing if it has not been asked."""
    record = state_files.read(host, _VALID_MODES_PATH.format(address), _ValidModesRecord)
    return record.pairs if record and record.module_load == module_load(host, MODULE) else {}


def _select_each_compute_mode(host: Host, folder: str) -> ValidModes:
    """Collect the driver's answer for each compute mode, and leave `xcp_config` as it was."""
    selector, valid = f"{folder}/xcp_config", ValidModes()
    original, supported = host.text(selector), host.text(f"{folder}/supported_xcp_configs") or ""
    try:
        for compute in (mode for mode in partition_modes.COMPUTE if mode in supported):
            host.write(selector, compute)
            answer = host.text(f"{folder}/supported_nps_configs")
            if answer is None or host.text(selector) != compute:
                return {}  # another program, such as amd-smi, is asking too
            for memory in re.findall(r"NPS\d", answer):
                valid[memory] = (*valid.get(memory, ()), compute)
    finally:
        if original:
            host.write(selector, original)
    return valid
