"""Whether amdgpu can be reloaded, whether it has to be, and the record of the last reload.

Removing a GPU from amdgpu suspends KFD for the whole module: the queues of every process stop, and
up to Linux 6.18 at least /dev/kfd refuses to open from then on. Only a new load undoes that.
`partition.py` does the reloading.
"""

import msgspec
from msgspec.structs import replace

from gpusteward.api.layouts import PartitionStatus
from gpusteward.api.meta import Model
from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load

MODULE = "amdgpu"
MODULE_FOLDER = f"/sys/module/{MODULE}"

_RECORD_PATH = "/run/gpusteward/amdgpu-reload.json"  # a reboot loads the driver, and clears /run
_QUERY_TIMEOUT = 30.0


class SavedGpu(Model, frozen=True):
    """A GPU's partitions as they were when the driver was unloaded."""

    status: PartitionStatus
    dies: int = 0


class ReloadRecord(Model, frozen=True):
    """What a restarted agent needs to finish a reload. The fields' names are the stored keys.

    The record is kept afterwards, since it has the valid compute modes of earlier memory modes.
    """

    under_way: bool = False
    gpus: dict[str, SavedGpu] = msgspec.field(default_factory=dict)  # by PCI address
    stale_load: int | None = None  # the load of the module that has to be replaced
    left_request: bool = False  # an unload failed after a memory mode had been requested

    def status_during_reload(self, address: str) -> PartitionStatus | None:
        """Return a GPU's last known partitions if its driver is being reloaded, or else None."""
        if not (self.under_way and address in self.gpus):
            return None
        saved = self.gpus[address].status
        return replace(saved, reloading=True, earlier=saved.compute)


def read(host: Host) -> ReloadRecord:
    """Return the record; an empty one if there has been no reload in this boot."""
    return state_files.read(host, _RECORD_PATH, ReloadRecord) or ReloadRecord()


def write(host: Host, record: ReloadRecord) -> None:
    """Store the record. Raises HostError."""
    state_files.write(host, _RECORD_PATH, msgspec.json.encode(record))


def require_reload(host: Host) -> None:
    """Record that this load of the module has to be replaced. Raises HostError."""
    write(host, replace(read(host), stale_load=module_load(host, MODULE)))


def needs_reload(host: Host, record: ReloadRecord) -> bool:
    """Whether the load that has to be replaced is still there. A reload by anyone ends that."""
    return record.stale_load is not None and record.stale_load == module_load(host, MODULE)


async def why_cannot_reload(host: Host) -> str:
    """Say why the loaded module would not come back as it is. Empty if it would."""
    if host.find(f"{MODULE_FOLDER}/refcnt") is None:
        return f"{MODULE} is built into the kernel, or the kernel cannot unload modules"
    try:
        plan = await host.execute(["modprobe", "--show-depends", MODULE], deadline=_QUERY_TIMEOUT)
        on_disk = await host.execute(
            ["modinfo", "-F", "srcversion", MODULE], deadline=_QUERY_TIMEOUT
        )
    except HostError as error:
        return f"the host could not load {MODULE} again: {error}"
    commands = [line.split() for line in plan.splitlines() if line.startswith("install ")]
    if any(words[1].rpartition("/")[2] in ("true", "false") for words in commands if words[1:]):
        return f"an install line in the host's modprobe.d keeps {MODULE} from loading"
    if (loaded := host.text(f"{MODULE_FOLDER}/srcversion") or "") != on_disk.strip():
        return (
            f"the loaded {MODULE} (srcversion {loaded or 'none'}) is not the one on the host's "
            f"disk ({on_disk.strip() or 'none'}), which would take its place"
        )
    return ""
