"""The GPU memory of one CUDA, HIP or Level Zero context."""

import itertools
import mmap
import struct

# Each allocation gets its own region of addresses, so an overrun never lands in a neighbour.
_REGION_BITS = 40
_OFFSET_MASK = (1 << _REGION_BITS) - 1
_WORDS = {4: struct.Struct("<I"), 8: struct.Struct("<Q")}
_FLIPPED_BIT = 1 << 22  # changes an integer and a float alike
_PAGE = 4096
_BAD_CELL = 1 << 30  # the offset of a cell that no small allocation reaches
_MAP_NORESERVE = 0x4000


class IllegalAddressError(Exception):
    """An access is misaligned, or outside every allocation."""


class DeviceMemory:
    """Allocations of up to `capacity` bytes in all."""

    def __init__(self, capacity: int) -> None:
        self.corrupts_stores = False
        self.has_bad_cell = False  # one bit of it is stuck at 1
        self._capacity = capacity
        self._blocks: dict[int, memoryview] = {}
        self._used_pages: set[int] = set()
        self._regions = itertools.count(0x70)

    def allocate(self, size: int) -> int | None:
        """Return the address of a new allocation, or None if there is no room."""
        if size + sum(map(len, self._blocks.values())) > self._capacity:
            return None
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)  # free until it is used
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
        view = self._view(address, size)
        self._used_pages.update(range(address // _PAGE, (address + size - 1) // _PAGE + 1))
        return view

    def copy_from(self, target: int, memory: "DeviceMemory", source: int, size: int) -> None:
        """Copy those pages of a range that have been used. Raises IllegalAddressError."""
        self._view(target, size)
        content = memory._view(source, size)
        for page in list(memory._used_pages):
            start, end = max(page * _PAGE - source, 0), min((page + 1) * _PAGE - source, size)
            if start < end:
                self.span(target + start, end - start)[:] = content[start:end]

    def _view(self, address: int, size: int) -> memoryview:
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
        if self.has_bad_cell and address & _OFFSET_MASK == _BAD_CELL:
            word |= _FLIPPED_BIT
        self._used_pages.add(address // _PAGE)
        try:
            block = self._blocks[address >> _REGION_BITS]
            _WORDS[size].pack_into(block, address & _OFFSET_MASK, word)
        except (KeyError, struct.error):
            raise IllegalAddressError from None
