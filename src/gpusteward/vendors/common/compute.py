"""A compute runtime that the host happens to have, and the work that a probe gives it.

Pods bring their own runtime, so the host's is only a means to a deeper proof. Whatever is wrong
with it costs a GPU that depth, and nothing more.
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
from gpusteward.host.native import Task, TaskError, TaskTimeoutError, View
from gpusteward.vendors.check_result import CheckResult, busy, fault, proven
from gpusteward.vendors.types import TASK_TIMEOUT

LIBRARY_FOLDERS = (
    f"/usr/lib/{platform.machine()}-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
    "/usr/local/lib",
)
STRIPES, STRIPE_BYTES = 16, 16 << 10
BUFFER_SIZE = STRIPES * STRIPE_BYTES

# These belong to the loader that starts the probe, and cannot be mixed with another's.
_GLIBC = re.compile(r"(ld-linux.*|lib(anl|c|dl|m|pthread|resolv|rt|util))\.so\.\d+")
_LDD_DEADLINE = 20.0


class ComputeRequest(msgspec.Struct):
    soname: str
    address: str  # so that a probe that is stuck on one GPU does not hold up those of the others
    only_start: bool = False


class Buffer(Protocol):
    """`BUFFER_SIZE` bytes of a device's memory."""

    def upload(self, content: bytes) -> None: ...

    def fill(self, offset: int, size: int, word: bytes) -> None:
        """Repeat four bytes, which both runtimes do with a kernel of their own."""

    def download(self) -> bytes: ...


def libraries(host: Host, folders: Sequence[str], *stems: str) -> dict[str, str]:
    """Return the files of those of these libraries that are installed, by SONAME."""
    pattern = re.compile(rf"lib({'|'.join(stems)})\.so\.\d+")
    found: dict[str, str] = {}
    for folder in filter(None, map(host.locate, folders)):
        for name in filter(pattern.fullmatch, host.names(folder)):
            if source := host.locate(f"{folder}/{name}"):
                found.setdefault(name, source)
    return found


async def probe_compute(
    host: Host,
    task: Task[ComputeRequest, CheckResult],
    job: ComputeRequest,
    view: View,
    depth: Depth,
    so_far: CheckResult,
) -> CheckResult:
    """Add a runtime's verdict to a pass at driver depth. May raise TaskError."""
    if depth != "compute":
        return busy(f"{so_far.message}; a pod holds it, so no kernel was run")
    needed = await _needed_by(host, view.libraries)
    view = msgspec.structs.replace(view, libraries=needed | view.libraries)
    try:
        verdict = await host.run(task, job, view, TASK_TIMEOUT)
    except TaskTimeoutError:
        raise
    except TaskError as crash:
        # A runtime may crash as it starts on a GPU that it does not know, and aborts when a GPU
        # that it does know faults.
        if await _starts(host, task, job, view):
            raise
        verdict = unusable(f"{job.soname} cannot start: {crash}")
    if verdict.deferred:
        return msgspec.structs.replace(verdict, message=f"{so_far.message}; {verdict.message}")
    return verdict


def unusable(why: str) -> CheckResult:
    """Deferring keeps a fault open that an earlier kernel has found."""
    return CheckResult(
        "Pass", "driver", "RuntimeUnusable", f"no kernel was run: {why}", ("compute",)
    )


def run_fill_test(runtime: str, buffers: Sequence[Buffer]) -> CheckResult:
    """Fill every other stripe of random memory with a new word, so that no old result can pass."""
    wrong = 0
    for buffer in buffers:
        expected = bytearray(random.randbytes(BUFFER_SIZE))
        buffer.upload(bytes(expected))
        for offset in range(0, BUFFER_SIZE, 2 * STRIPE_BYTES):
            word = random.randbytes(4)
            buffer.fill(offset, STRIPE_BYTES, word)
            expected[offset : offset + STRIPE_BYTES] = word * (STRIPE_BYTES // 4)
        pairs = zip(
            *(memoryview(each).cast("I") for each in (buffer.download(), expected)), strict=True
        )
        wrong += sum(got != wanted for got, wanted in pairs)
    total = len(buffers) * BUFFER_SIZE // 4
    if wrong:
        message = f"{runtime}'s fill kernel got {wrong} of {total} values wrong"
        return fault("compute", "WrongResult", message)
    return proven("compute", f"{runtime}'s fill kernel got all {total} values right")


async def _starts(
    host: Host, task: Task[ComputeRequest, CheckResult], job: ComputeRequest, view: View
) -> bool:
    try:
        await host.run(task, msgspec.structs.replace(job, only_start=True), view, TASK_TIMEOUT)
    except TaskError:
        return False
    return True


async def _needed_by(host: Host, files: dict[str, str]) -> dict[str, str]:
    """Ask the host's own loader, since each distribution links a runtime to other libraries."""
    listing = ""
    with contextlib.suppress(HostError):  # then the probe says which library it misses
        listing = await host.execute(["ldd", *files.values()], deadline=_LDD_DEADLINE)
    paths = dict(re.findall(r"^\s+([^\s/]+) => (/\S+) ", listing, re.MULTILINE))
    return await asyncio.to_thread(
        lambda: {
            name: source
            for name, path in paths.items()
            if not _GLIBC.fullmatch(name) and (source := host.locate(path))
        }
    )
