"""The task that runs one load test of a burn-in through the CUDA driver API, in a child process."""

import ctypes
import os
from collections import Counter
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import msgspec

from gpusteward.host.tasks import Native
from gpusteward.vendors.common.load_tests import LoadResult, LoadTest
from gpusteward.vendors.nvidia import load_kernels
from gpusteward.vendors.nvidia.cuda import (
    DEVICE_UNAVAILABLE,
    HOST_ERRORS,
    OUT_OF_MEMORY,
    Cuda,
    CudaError,
)
from gpusteward.vendors.nvidia.load_kernels import THREADS, WORD_BYTES

_MIB = 1 << 20
_HOST_COPY_BYTES = 64 * _MIB  # pinned, and so kept small
_DEVICE_COPY_BYTES = 512 * _MIB  # several times any GPU's cache
_LARGEST_CHUNK, _SMALLEST_CHUNK = 4096 * _MIB, 2 * _MIB
_COPIES, _TIMINGS = 10, 3  # a rate is the best of some timings, each of some copies
_BLOCKS_PER_SM = 16  # more than fit at once, so that every SM gets some
_ROUNDS = 4096  # of one launch, which then lasts some milliseconds on a large GPU
_COMPUTE_PERIOD = 5.0
_ALL_ONES = (1 << 64) - 1
_ATTRIBUTE_SMS, _ATTRIBUTE_MAJOR, _ATTRIBUTE_MINOR = 16, 75, 76


class LoadRequest(msgspec.Struct):
    """The input of `run`. The view has just the devices to test, in order."""

    test: LoadTest
    seed: int  # 32 bits
    ids: str  # so that a test that is stuck on one GPU does not hold up those of the others
    cpus: tuple[int, ...] = ()  # those next to the GPU, if known


class _Pattern(NamedTuple):
    """What the pattern kernels put in each word: (hash(seed + index) & keep) ^ flip."""

    seed: int
    keep: int = _ALL_ONES
    flip: int = 0


class _Buffer(NamedTuple):
    address: c_uint64
    size: int


class _Context:
    """A CUDA context on one device. The end of the process frees it, and its memory."""

    def __init__(self, cuda: Cuda, ordinal: int) -> None:
        self.device, self.handle, self._cuda = c_int(), c_void_p(), cuda
        cuda("cuDeviceGet", byref(self.device), ordinal)
        cuda("cuCtxCreate_v2", byref(self.handle), 0, self.device)
        self._fill, self._count_wrong = self.load(load_kernels.PATTERNS, "fill", "count_wrong")
        self._counter = self.allocate(WORD_BYTES)

    def __call__(self, function: str, *arguments: object) -> None:
        """Call one of CUDA's functions in this context."""
        self._cuda("cuCtxSetCurrent", self.handle)
        self._cuda(function, *arguments)

    def attribute(self, attribute: int) -> int:
        value = c_int()
        self("cuDeviceGetAttribute", byref(value), attribute, self.device)
        return value.value

    def load(self, ptx: bytes, *names: str) -> list[c_void_p]:
        module, kernels = c_void_p(), [c_void_p() for _ in names]
        self("cuModuleLoadData", byref(module), ptx)
        for kernel, name in zip(kernels, names, strict=True):
            self("cuModuleGetFunction", byref(kernel), module, name.encode())
        return kernels

    def launch(self, kernel: c_void_p, blocks: int, *arguments: c_uint32 | c_uint64) -> None:
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        self("cuLaunchKernel", kernel, blocks, 1, 1, THREADS, 1, 1, 0, None, pointers, None)

    def allocate(self, size: int) -> _Buffer:
        buffer = _Buffer(c_uint64(), size)
        self("cuMemAlloc_v2", byref(buffer.address), c_size_t(size))
        return buffer

    def clear(self, buffer: _Buffer) -> None:
        self("cuMemsetD32_v2", buffer.address, 0, c_size_t(buffer.size // 4))

    def read(self, buffer: _Buffer) -> bytes:
        content = ctypes.create_string_buffer(buffer.size)
        self("cuMemcpyDtoH_v2", content, buffer.address, c_size_t(buffer.size))
        return content.raw

    def fill(self, buffers: Sequence[_Buffer], pattern: _Pattern) -> None:
        self._launch_on_words(self._fill, buffers, pattern)
        self("cuCtxSynchronize")

    def count_wrong(self, buffers: Sequence[_Buffer], pattern: _Pattern) -> int:
        """Return how many words differ from what `fill` puts in buffers of these sizes."""
        self.clear(self._counter)
        self._launch_on_words(self._count_wrong, buffers, pattern, self._counter.address)
        return int.from_bytes(self.read(self._counter), "little")

    def seconds(self, work: Callable[[], None]) -> float:
        """Return the time that the GPU takes for what `work` queues, by the GPU's own clock."""
        start, end, milliseconds = c_void_p(), c_void_p(), c_float()
        for event in (start, end):
            self("cuEventCreate", byref(event), 0)
        self("cuEventRecord", start, None)
        work()
        self("cuEventRecord", end, None)
        self("cuEventSynchronize", end)
        self("cuEventElapsedTime", byref(milliseconds), start, end)
        for event in (start, end):
            self("cuEventDestroy_v2", event)
        return milliseconds.value / 1000

    def copy_rate(self, function: str, *ends: object, size: int) -> float:
        """Return the GB/s of one of CUDA's asynchronous copies."""

        def copy() -> None:
            for _ in range(_COPIES):
                self(function, *ends, c_size_t(size), None)

        return _COPIES * size / min(self.seconds(copy) for _ in range(_TIMINGS)) / 1e9

    def _launch_on_words(
        self, kernel: c_void_p, buffers: Sequence[_Buffer], pattern: _Pattern, *more: c_uint64
    ) -> None:
        seed = pattern.seed  # It runs on, so that two addresses which share a cell disagree.
        for buffer in buffers:
            words, values = buffer.size // WORD_BYTES, (seed, pattern.keep, pattern.flip)
            self.launch(kernel, words // THREADS, buffer.address, *map(c_uint64, values), *more)
            seed += words


def run(native: Native, request: LoadRequest) -> LoadResult:
    """Run one load test."""
    # Host memory comes from the NUMA node of the CPU that asks, and a copy from another is slower.
    if cpus := os.sched_getaffinity(0).intersection(request.cpus):
        os.sched_setaffinity(0, cpus)
    try:
        cuda = Cuda(native.load("libcuda.so.1"))
        cuda("cuInit", 0)
    except (OSError, CudaError) as error:
        return LoadResult("NotRun", f"CUDA cannot start: {error}")
    try:
        return _TESTS[request.test](cuda, request.seed)
    except CudaError as error:
        is_fault = error.code not in (*HOST_ERRORS, OUT_OF_MEMORY, DEVICE_UNAVAILABLE)
        return LoadResult("Fault" if is_fault else "NotRun", str(error))


def _host_copy(cuda: Cuda, seed: int) -> LoadResult:
    """Copy a pattern to the host's pinned memory, and back into another buffer."""
    gpu, host, size = _Context(cuda, 0), c_void_p(), _HOST_COPY_BYTES
    source, target = gpu.allocate(size), gpu.allocate(size)
    gpu("cuMemHostAlloc", byref(host), c_size_t(size), 0)
    gpu.fill([source], _Pattern(seed))
    from_gpu = gpu.copy_rate("cuMemcpyDtoHAsync_v2", host, source.address, size=size)
    to_gpu = gpu.copy_rate("cuMemcpyHtoDAsync_v2", target.address, host, size=size)
    return _copy_result(gpu.count_wrong([target], _Pattern(seed)), to_gpu, from_gpu)


def _peer_copy(cuda: Cuda, seed: int) -> LoadResult:
    """Copy a pattern to another GPU, and back into another buffer."""
    gpu, peer, size = _Context(cuda, 0), _Context(cuda, 1), _DEVICE_COPY_BYTES
    for near, far in ((gpu, peer), (peer, gpu)):
        is_direct = c_int()
        near("cuDeviceCanAccessPeer", byref(is_direct), near.device, far.device)
        if is_direct.value:  # or CUDA copies through the host's memory, as it would for a pod
            near("cuCtxEnablePeerAccess", far.handle, 0)
    source, remote, target = gpu.allocate(size), peer.allocate(size), gpu.allocate(size)
    gpu.fill([source], _Pattern(seed))
    copy = "cuMemcpyPeerAsync"
    out = gpu.copy_rate(copy, remote.address, peer.handle, source.address, gpu.handle, size=size)
    back = peer.copy_rate(copy, target.address, gpu.handle, remote.address, peer.handle, size=size)
    return _copy_result(gpu.count_wrong([target], _Pattern(seed)), out, back)


def _memory_bandwidth(cuda: Cuda, seed: int) -> LoadResult:
    """Copy within the GPU's memory. The rate counts the bytes read and the bytes written."""
    gpu, size = _Context(cuda, 0), _DEVICE_COPY_BYTES
    source, target = gpu.allocate(size), gpu.allocate(size)
    gpu.fill([source], _Pattern(seed))
    rate = gpu.copy_rate("cuMemcpyDtoDAsync_v2", target.address, source.address, size=size)
    return _copy_result(gpu.count_wrong([target], _Pattern(seed)), 2 * rate)


def _copy_result(wrong: int, *rates: float) -> LoadResult:
    rounded = tuple(round(rate, 1) for rate in rates)
    if wrong:
        return LoadResult("Fault", f"the copies changed {wrong:,} words", rounded)
    return LoadResult("Pass", rates=rounded)


def _memory_patterns(cuda: Cuda, seed: int) -> LoadResult:
    """Fill all free memory with each pattern, and only then read it back, so no cache has it."""
    gpu, chunks, size = _Context(cuda, 0), list[_Buffer](), _LARGEST_CHUNK
    while size >= _SMALLEST_CHUNK:
        try:
            chunks.append(gpu.allocate(size))
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            size //= 2
    if not chunks:
        return LoadResult("NotRun", "it has no free memory")
    alternating = _ALL_ONES // 3
    patterns = (  # with its inverse, each sets every bit to 0 and to 1
        *(_Pattern(seed, flip=flip) for flip in (0, _ALL_ONES)),
        *(_Pattern(seed, 0, flip) for flip in (0, _ALL_ONES, alternating, alternating << 1)),
    )
    wrong = 0
    for pattern in patterns:
        gpu.fill(chunks, pattern)
        wrong += gpu.count_wrong(chunks, pattern)
    tested = f"{len(patterns)} patterns over {sum(chunk.size for chunk in chunks) // _MIB:,} MiB"
    if wrong:
        return LoadResult("Fault", f"{wrong:,} words came back wrong from {tested}")
    return LoadResult("Pass", tested)


def _compute(cuda: Cuda, seed: int) -> LoadResult:
    """Repeat one computation on every SM, and compare the checksums with each other."""
    gpu = _Context(cuda, 0)
    capability = gpu.attribute(_ATTRIBUTE_MAJOR), gpu.attribute(_ATTRIBUTE_MINOR)
    [kernel] = gpu.load(load_kernels.computation(capability), "compute")
    sm_count = gpu.attribute(_ATTRIBUTE_SMS)
    blocks = sm_count * _BLOCKS_PER_SM
    results, seen, elapsed = gpu.allocate(8 * blocks), Counter[tuple[int, int]](), 0.0
    arguments = results.address, c_uint32(seed), c_uint32(_ROUNDS)
    while elapsed < _COMPUTE_PERIOD:
        gpu.clear(results)
        elapsed += gpu.seconds(lambda: gpu.launch(kernel, blocks, *arguments))
        values = memoryview(gpu.read(results)).cast("I")
        seen.update(zip(values[::2], values[1::2], strict=True))
    return compare_sms(seen, sm_count)


def compare_sms(seen: Counter[tuple[int, int]], sm_count: int) -> LoadResult:
    """Judge how often each SM gave each checksum. The commonest checksum counts as right."""
    checksums = Counter[int]()
    for (_, checksum), count in seen.items():
        checksums[checksum] += count
    [(usual, agreeing)] = checksums.most_common(1)
    if wrong := sorted({sm for sm, checksum in seen if checksum != usual}):
        where = f"SM {wrong[0]}" + (f" and {len(wrong) - 1} more" if wrong[1:] else "")
        counts = f"{seen.total() - agreeing:,} of {seen.total():,}"
        return LoadResult("Fault", f"{counts} results differ from the rest, on {where}")
    return LoadResult("Pass", f"{len(seen)} of {sm_count} SMs agree", checksum=usual)


_TESTS: dict[LoadTest, Callable[[Cuda, int], LoadResult]] = {
    "HostCopy": _host_copy,
    "PeerCopy": _peer_copy,
    "MemoryBandwidth": _memory_bandwidth,
    "MemoryPatterns": _memory_patterns,
    "Compute": _compute,
}
