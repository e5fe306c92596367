"""The load tests of a burn-in, and their results. Tasks import this module, so it stays light."""

from typing import Literal

import msgspec

# HostCopy and PeerCopy test the links, and so come first: they find the most.
LoadTest = Literal["HostCopy", "PeerCopy", "MemoryBandwidth", "MemoryPatterns", "Compute"]


class LoadResult(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """What one load test found, before it is compared with other GPUs."""

    outcome: Literal["Pass", "Fault", "NotRun"]
    message: str = ""
    # In GB/s. A copy has two: to the GPU and from it, or to the peer and back.
    rates: tuple[float, ...] = ()
    checksum: int | None = None  # of the computation; equal on GPUs of one model
