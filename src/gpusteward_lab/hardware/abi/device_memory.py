"""A CUDA context's memory on the GPU."""

import itertools
import mmap
import struct

# Each allocation gets its own stretch of addresses, so an overrun never lands in a neighbour.
_STRETCH_BITS = 40
_OFFSET_MASK = (1 << _STRETCH_BITS) - 1
_WORDS = {4: struct.Struct("<I"), 8: struct.Struct("<Q")}
_FLIPPED_BIT = 1 << 22  # changes an integer and a float alike


class IllegalAddressError(Exception):
    pass


class DeviceMemory:
    def __init__(self, capacity: int) -> None:
        self.corrupting = False  # whether what kernels store is damaged
        self._capacity = capacity
        self._blocks: dict[int, memoryview] = {}
        self._stretches = itertools.count(0x70)

    def allocate(self, size: int) -> int | None:
        if size + sum(map(len, self._blocks.values())) > self._capacity:
            return None
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)  # costs nothing until it is used
        except OSError:
            return None
        stretch = next(self._stretches)
        self._blocks[stretch] = memoryview(block)
        return stretch << _STRETCH_BITS

    def free(self, address: int) -> bool:
        stretch, offset = divmod(address, 1 << _STRETCH_BITS)
        return not offset and self._blocks.pop(stretch, None) is not None

    def span(self, address: int, size: int) -> memoryview:
        stretch, offset = divmod(address, 1 << _STRETCH_BITS)
        block = self._blocks.get(stretch)
        if block is None or offset + size > len(block):
            raise IllegalAddressError
        return block[offset : offset + size]

    def load(self, address: int, size: int) -> int:
        """Return the aligned word of 4 or 8 bytes at an address."""
        if address % size:
            raise IllegalAddressError
        try:
            block = self._blocks[address >> _STRETCH_BITS]
            word: int = _WORDS[size].unpack_from(block, address & _OFFSET_MASK)[0]
        except (KeyError, struct.error):
            raise IllegalAddressError from None
        return word

    def store(self, address: int, size: int, word: int) -> None:
        if address % size:
            raise IllegalAddressError
        if self.corrupting:
            word ^= _FLIPPED_BIT
        try:
            block = self._blocks[address >> _STRETCH_BITS]
            _WORDS[size].pack_into(block, address & _OFFSET_MASK, word)
        except (KeyError, struct.error):
            raise IllegalAddressError from None
