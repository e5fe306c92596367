"""The GPU memory of one CUDA, HIP or Level Zero context."""

import itertools
import mmap
import struct

# Each allocation gets its own region of addresses, so an overrun never lands in a neighbour.
_REGION_BITS = 40
_OFFSET_MASK = (1 << _REGION_BITS) - 1
_WORDS = {4: struct.Struct("<I"), 8: struct.Struct("<Q")}
_FLIPPED_BIT = 1 << 22  # changes an integer and a float alike


class IllegalAddressError(Exception):
    """An access is misaligned, or outside every allocation."""


class DeviceMemory:
    """Allocations of up to `capacity` bytes in all."""

    def __init__(self, capacity: int) -> None:
        self.corrupts_stores = False
        self._capacity = capacity
        self._blocks: dict[int, memoryview] = {}
        self._regions = itertools.count(0x70)

    def allocate(self, size: int) -> int | None:
        """Return the address of a new allocation, or None if there is no room."""
        if size + sum(map(len, self._blocks.values())) > self._capacity:
            return None
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # costs nothing until it is used
        except OSError:
            return None
        region = next(self._regions)
        self._blocks[region] = memoryview(block)
        return region << _REGION_BITS

    def free(self, address: int) -> bool:
        """Free the allocation that starts at an address, and return whether there was one."""
        region, offset = divmod(address, 1 << _REGION_BITS)
        return not offset and self._blocks.pop(region, None) is not None

    def span(self, address: int, size: int) -> memoryview:
        """Return a writable view of allocated bytes. Raises IllegalAddressError."""
        region, offset = divmod(address, 1 << _REGION_BITS)
        block = self._blocks.get(region)
        if block is None or offset + size > len(block):
            raise IllegalAddressError
        return block[offset : offset + size]

    def load(self, address: int, size: int) -> int:
        """Return the aligned word of 4 or 8 bytes at an address."""
        if address % size:
            raise IllegalAddressError
        try:
            block = self._blocks[address >> _REGION_BITS]
            word: int = _WORDS[size].unpack_from(block, address & _OFFSET_MASK)[0]
        except (KeyError, struct.error):
            raise IllegalAddressError from None
        return word

    def store(self, address: int, size: int, word: int) -> None:
        if address % size:
            raise IllegalAddressError
        if self.corrupts_stores:
            word ^= _FLIPPED_BIT
        try:
            block = self._blocks[address >> _REGION_BITS]
            _WORDS[size].pack_into(block, address & _OFFSET_MASK, word)
        except (KeyError, struct.error):
            raise IllegalAddressError from None
