"""The child process of one task: reads a job, confines itself, runs it and prints the result."""

import contextlib
import ctypes
import errno
import fcntl
import importlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_type_hints

import msgspec

from gpusteward.host import sandbox


class Job(msgspec.Struct):
    """What the child reads on standard input: a task, its request and its view."""

    task: str  # module:function
    request: msgspec.Raw
    nodes: dict[str, str]
    libraries: dict[str, str]
    folders: dict[str, str] = {}


@dataclass(frozen=True)
class _OpenDevice:
    descriptor: int

    def ioctl(self, request: int, argument: ctypes.Structure) -> int:
        return int(fcntl.ioctl(self.descriptor, request, memoryview(argument).cast("B")))


@dataclass(frozen=True)
class _Native:
    """The `Native` of a real process."""

    job: Job
    isolated: bool

    def load(self, soname: str) -> ctypes.CDLL:
        return ctypes.CDLL(_source_of(self.job.libraries, soname))

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[_OpenDevice]:
        descriptor = os.open(path if self.isolated else _source_of(self.job.nodes, path), os.O_RDWR)
        try:
            yield _OpenDevice(descriptor)
        finally:
            os.close(descriptor)


def _source_of(sources: dict[str, str], name: str) -> str:
    """Return the host's path for a node or a library, as long as the view has it."""
    if name not in sources:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return sources[name]


def _raise_oom_score() -> None:
    """Be killed before the agent when memory runs out, however small this process looks."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def main() -> None:
    """Run the one job on standard input, and exit."""
    _raise_oom_score()
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    # Vendor libraries print to standard output, where they would spoil the result.
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    module_name, _, name = job.task.partition(":")
    module = importlib.import_module(module_name)
    # Once confined, even root may be unable to read an installation in somebody's home folder.
    for late_import in getattr(module, "CHILD_IMPORTS", ()):
        importlib.import_module(late_import)
    task = getattr(module, name)
    request = msgspec.json.decode(job.request, type=get_type_hints(task)["request"])
    isolated = sandbox.confine(job.nodes, job.folders)
    results.write(msgspec.json.encode(task(_Native(job, isolated), request)))
    results.flush()
    os._exit(0)  # a library's exit handlers can hang or crash, and the answer is already out


if __name__ == "__main__":
    main()
