"""Whether amdgpu can be reloaded, whether it has to be, and what is known of the last reload.

Removing a GPU from amdgpu suspends KFD for the whole module: the queues of every process stop, and
up to Linux 6.18 at least /dev/kfd refuses to open from then on. Only a new load undoes that.
"""

import msgspec

from gpusteward.api.meta import Model
from gpusteward.api.partition import PartitionStatus
from gpusteward.host import records
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load

MODULE = "amdgpu"
FOLDER = f"/sys/module/{MODULE}"

_RECORD = "/run/gpusteward/amdgpu-reload.json"  # a reboot loads the driver, and clears /run
_DEADLINE = 30.0


class Before(Model, frozen=True):
    """A GPU as it was when the driver was unloaded."""

    status: PartitionStatus
    dies: int = 0


class Record(Model, frozen=True):
    """It outlasts the reload, since it knows the compute modes of the memory modes before."""

    under_way: bool = False
    gpus: dict[str, Before] = msgspec.field(default_factory=dict)  # by PCI address
    stale_load: int | None = None  # the load of the module that has to be replaced
    left_request: bool = False  # an unload failed after a memory mode had been requested


def read(host: Host) -> Record:
    return records.read(host, _RECORD, Record) or Record()


def write(host: Host, record: Record) -> None:
    records.write(host, _RECORD, msgspec.json.encode(record))


def mark_stale(host: Host) -> None:
    """Note that this load of the module has to be replaced. Raises HostError."""
    write(host, msgspec.structs.replace(read(host), stale_load=module_load(host, MODULE)))


def is_stale(host: Host, record: Record) -> bool:
    """A reload by anyone ends this, since the module's folder in sysfs is then a new one."""
    return record.stale_load is not None and record.stale_load == module_load(host, MODULE)


async def obstacle(host: Host) -> str:
    """Say why the loaded module would not come back as it is. Empty if it would."""
    if host.find(f"{FOLDER}/refcnt") is None:
        return f"{MODULE} is built into the kernel, or the kernel cannot unload modules"
    try:
        actions = await host.execute(["modprobe", "--show-depends", MODULE], deadline=_DEADLINE)
        on_disk = await host.execute(["modinfo", "-F", "srcversion", MODULE], deadline=_DEADLINE)
    except HostError as error:
        return f"the host could not load {MODULE} again: {error}"
    commands = [line.split() for line in actions.splitlines() if line.startswith("install ")]
    if any(words[1].rpartition("/")[2] in ("true", "false") for words in commands if words[1:]):
        return f"an install line in the host's modprobe.d keeps {MODULE} from loading"
    if (loaded := host.text(f"{FOLDER}/srcversion") or "") != on_disk.strip():
        return (
            f"the loaded {MODULE} (srcversion {loaded or 'none'}) is not the one on the host's "
            f"disk ({on_disk.strip() or 'none'}), which would take its place"
        )
    return ""
