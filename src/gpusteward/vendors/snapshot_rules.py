"""What a vendor tells `gpusteward snapshot`: what to read, what may be kept, and what to mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FunctionCall = tuple[str, Sequence[Any]]  # a C function's name, and its ctypes arguments


class IoctlPointer(NamedTuple):
    """Where an ioctl's argument points to more memory, which is saved with it."""

    pointer_offset: int
    size_offset: int  # of the memory's size, in 32 bits
    # Not 0 if the argument only has, at offset 8, a pointer to a list of items of this size.
    # The first item then stands in the argument's place.
    item_size: int = 0


@dataclass(frozen=True, kw_only=True)
class RecordedLibrary:
    """A library that discovery calls, whose answers are saved and replayed."""

    soname: str
    binding: str = ""  # its Python module, which a task imports only when it runs
    on_load: Callable[[], None] = lambda: None
    not_supported: int = -1  # the status that answers a call that was never recorded
    insufficient_size: int | None = None  # the status after which a caller allocates more
    # `query_more` makes further calls to be saved, just before the task calls `shutdown`. It is
    # given the task's calls that returned 0, whose handles are still valid.
    shutdown: str = ""
    query_more: Callable[[Sequence[FunctionCall]], None] = lambda calls: None
    # The functions that write a UUID as 16 bytes: the argument, and the offset in it.
    raw_uuids: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    serial_functions: str = "(?!)"  # matches those that write a serial number to argument 1


@dataclass(frozen=True, kw_only=True)
class SnapshotRules:
    """One vendor's part in every snapshot, whichever GPUs the host has."""

    # Globs, between spaces, of what is read besides what discovery reads. Name each file: reading
    # sysfs blindly can touch the hardware or hang.
    host_files: str = ""
    device_nodes: str = ""  # under /dev
    modules: str = ""  # under /sys/module
    gpu_files: str = ""  # in a GPU's sysfs folder
    waking_gpu_files: str = ""  # likewise, but skipped while the GPU sleeps, which they would wake
    pci_classes: tuple[int, ...] = ()  # of other devices that are read as GPUs are
    libraries: tuple[RecordedLibrary, ...] = ()
    ioctl_pointers: Mapping[int, IoctlPointer] = field(default_factory=dict)  # by request

    # Regular expressions for what may leave the machine.
    kept_files: tuple[str, ...] = ()  # whole paths, outside /sys and /proc/driver
    module_aliases: tuple[str, ...] = ()  # lines of modules.alias
    log_prefixes: tuple[str, ...] = ()  # the first word of a line in the kernel's log
    daemons: tuple[str, ...] = ()  # how the names of the driver's processes begin

    # Where 64-bit ids are, to be masked. UUIDs and serial numbers are masked for all vendors.
    decimal_ids: tuple[str, ...] = ()  # regular expressions that match just the digits
    hex_id_prefixes: tuple[str, ...] = ()  # regular expressions for what precedes the digits
    hex_id_files: tuple[str, ...] = ()  # the names of files that hold nothing else
