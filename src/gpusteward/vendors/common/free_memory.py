"""Whether a device has memory to spare for a probe's compute kernel.

A context takes a few hundred MiB for a second or two. No driver tells what a tenant is about to
allocate, so the margin is wide: every tenant must be able to double its memory meanwhile.

Probe tasks import this module, so it must not import `Host`, which brings asyncio.
"""

from typing import NamedTuple

PROBE_BYTES = 1 << 30  # set aside for a context, its stacks and the kernel
_DRIVERS_OWN_BYTES = 64 << 20  # less than any process that computes


class MemoryUse(NamedTuple):
    """A device's memory, in bytes."""

    used: int
    free: int


def shortage(memory: MemoryUse | None) -> str:
    """Say why no kernel may run beside this use. Empty if a kernel may, or the use is unknown."""
    if memory is None or memory.used <= _DRIVERS_OWN_BYTES:
        return ""
    if memory.free - PROBE_BYTES >= memory.used:
        return ""
    return (
        f"it is too busy for a kernel: {memory.used >> 20} MiB are in use, and their users may "
        f"need the {max(memory.free, 0) >> 20} MiB that are free"
    )
