"""Probes a GPU with a compute runtime that the host happens to have, such as HIP or Level Zero.

Pods bring their own runtime, so the host's is only a means to a deeper probe. Whatever is wrong
with the runtime costs a GPU that depth, and nothing more.
"""

import asyncio
import contextlib
import platform
import random
import re
from collections.abc import Sequence
from typing import Protocol

import msgspec

from gpusteward.api.node import Depth
from gpusteward.host.base import Host, HostError
from gpusteward.host.tasks import Task, TaskError, TaskTimeoutError, View
from gpusteward.vendors.check_result import CheckResult, busy, fault, proven
from gpusteward.vendors.types import TASK_TIMEOUT

LIBRARY_FOLDERS = (
    f"/usr/lib/{platform.machine()}-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/lib",
)
_STRIPES, _STRIPE_BYTES = 16, 16 << 10
BUFFER_SIZE = _STRIPES * _STRIPE_BYTES

# These belong to the loader that starts the probe, and cannot be mixed with another's.
_GLIBC = re.compile(r"(ld-linux.*|lib(anl|c|dl|m|pthread|resolv|rt|util))\.so\.\d+")
_LDD_TIMEOUT = 20.0


class ComputeRequest(msgspec.Struct):
    """The request of a runtime's probe task. Snapshots store the fields' names."""

    soname: str  # of the runtime
    address: str  # so that a probe that is stuck on one GPU does not hold up those of the others
    only_start: bool = False  # start the runtime, and run no kernel


class Buffer(Protocol):
    """`BUFFER_SIZE` bytes of a device's memory."""

    def upload(self, content: bytes) -> None: ...

    def fill(self, offset: int, size: int, word: bytes) -> None:
        """Repeat four bytes over a range. Each runtime does that with a kernel of its own."""

    def download(self) -> bytes: ...


def find_libraries(host: Host, folders: Sequence[str], *stems: str) -> dict[str, str]:
    """Return the files of those of these libraries that are installed, by SONAME."""
    pattern = re.compile(rf"lib({'|'.join(stems)})\.so\.\d+")
    sources: dict[str, str] = {}
    for folder in filter(None, map(host.locate, folders)):
        for name in filter(pattern.fullmatch, host.names(folder)):
            if source := host.locate(f"{folder}/{name}"):
                sources.setdefault(name, source)
    return sources


async def probe_compute(
    host: Host,
    task: Task[ComputeRequest, CheckResult],
    request: ComputeRequest,
    view: View,
    depth: Depth,
    driver_result: CheckResult,
) -> CheckResult:
    """Run a runtime's probe task on a device that passed at driver depth. May raise TaskError."""
    if depth != "compute":
        return busy(f"{driver_result.message}; a pod holds it, so no kernel was run")
    needed = await _dependencies(host, view.libraries)
    view = msgspec.structs.replace(view, libraries=needed | view.libraries)
    try:
        result = await host.run(task, request, view, TASK_TIMEOUT)
    except TaskTimeoutError:
        raise
    except TaskError as crash:
        # A runtime may crash as it starts on a GPU that it does not know, and aborts when a GPU
        # that it does know faults.
        if await _runtime_starts(host, task, request, view):
            raise
        result = unusable(f"{request.soname} cannot start: {crash}")
    if result.deferred:
        return msgspec.structs.replace(result, message=f"{driver_result.message}; {result.message}")
    return result


def unusable(why: str) -> CheckResult:
    """Return a pass at driver depth, for a runtime that cannot be used.

    It defers the compute check, which keeps a fault open that an earlier kernel has found.
    """
    return CheckResult(
        "Pass", "driver", "RuntimeUnusable", f"no kernel was run: {why}", ("compute",)
    )


def run_fill_test(runtime: str, buffers: Sequence[Buffer]) -> CheckResult:
    """Have the GPU fill every other stripe of each buffer, and check every value.

    The contents and the words are random, so that no old result can pass.
    """
    wrong = 0
    for buffer in buffers:
        expected = bytearray(random.randbytes(BUFFER_SIZE))
        buffer.upload(bytes(expected))
        for offset in range(0, BUFFER_SIZE, 2 * _STRIPE_BYTES):
            word = random.randbytes(4)
            buffer.fill(offset, _STRIPE_BYTES, word)
            expected[offset : offset + _STRIPE_BYTES] = word * (_STRIPE_BYTES // 4)
        actual = memoryview(buffer.download()).cast("I")
        pairs = zip(actual, memoryview(expected).cast("I"), strict=True)
        wrong += sum(got != wanted for got, wanted in pairs)
    total = len(buffers) * BUFFER_SIZE // 4
    if wrong:
        message = f"{runtime}'s fill kernel got {wrong} of {total} values wrong"
        return fault("compute", "WrongResult", message)
    return proven("compute", f"{runtime}'s fill kernel got all {total} values right")


async def _runtime_starts(
    host: Host, task: Task[ComputeRequest, CheckResult], request: ComputeRequest, view: View
) -> bool:
    try:
        await host.run(task, msgspec.structs.replace(request, only_start=True), view, TASK_TIMEOUT)
    except TaskError:
        return False
    return True


async def _dependencies(host: Host, files: dict[str, str]) -> dict[str, str]:
    """Return the libraries that these files link to, by SONAME, apart from the C library.

    The host's own loader is asked, since each distribution links a runtime to other libraries.
    """
    listing = ""
    with contextlib.suppress(HostError):  # then the probe says which library it misses
        listing = await host.execute(["ldd", *files.values()], deadline=_LDD_TIMEOUT)
    paths = dict(re.findall(r"^\s+([^\s/]+) => (/\S+) ", listing, re.MULTILINE))
    return await asyncio.to_thread(
        lambda: {
            name: source
            for name, path in paths.items()
            if not _GLIBC.fullmatch(name) and (source := host.locate(path))
        }
    )
