"""A host that records all that is read from it, changes nothing, and never waits for ever."""

import asyncio
import errno
import os
import re
import stat
from collections.abc import Sequence
from typing import Any, cast, get_type_hints

import msgspec

from gpusteward.host.base import NO_ENV, Env, Host, HostError, Stat
from gpusteward.host.tasks import Request, Result, Task, TaskError, TaskTimeoutError, View
from gpusteward.host.threads import detached
from gpusteward.snapshot import task_recorder
from gpusteward.snapshot.format import Entry, Process, Program, error_name, named_error
from gpusteward.snapshot.tree_host import TYPES, TreeHost

# Seconds for one file. Once a few have blocked, a hung driver is the likely cause of the next.
_READ_TIMEOUT, _HUNG_READ_TIMEOUT, _BLOCKED_READS_UNTIL_HUNG = 5.0, 0.25, 3
READ_ONLY_COMMANDS = (["modprobe", "--show-depends"], ["modinfo", "-F"])
# Elsewhere a listing tells what else the machine is used for, so only the names asked for are kept.
_FULLY_LISTED = ("/sys/", "/proc/driver/", "/dev/dri")
_PROCESS_PATH = re.compile(r"/proc/(\d+|self)(/(?!mountinfo$)|$)")
_TYPE_NAMES: dict[int, Any] = {bits: name for name, bits in TYPES.items()}


class RecordingHost(TreeHost):
    """Wraps the live host. Each read or task reaches it once, so the recording is consistent.

    Reads of /proc/PID are passed on and not recorded: most processes have nothing to do with GPUs.
    """

    def __init__(self, live: Host) -> None:
        self.live = live
        self.entries: dict[str, Entry | None] = {"/": Entry("folder", "0755")}
        self.contents: dict[str, bytes] = {}
        self.programs: list[Program] = []
        self.processes: list[Process] = []
        self.blocked: list[str] = []  # the paths whose reads timed out
        self._limits: dict[str, int] = {}  # how much of each file was asked for
        self._runs: dict[bytes, asyncio.Task[bytes]] = {}
        self._start_time = live.clock()

    def entry(self, path: str) -> Entry | None:
        if path not in self.entries:
            self.entries.setdefault(path, self._stat_entry(path))
        return self.entries[path]

    def lstat(self, path: str) -> Stat:
        return self.live.lstat(path) if _PROCESS_PATH.match(path) else super().lstat(path)

    def read_link(self, path: str) -> str:
        return self.live.read_link(path) if _PROCESS_PATH.match(path) else super().read_link(path)

    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        if _PROCESS_PATH.match(path):
            return self._read(path, limit)
        real_path, entry = self.walk(path)
        if entry.type != "file":
            raise named_error("EISDIR" if entry.type == "folder" else "EINVAL", path)
        earlier_limit = self._limits.get(real_path, 0)
        if not entry.error and earlier_limit >= 0 and not 0 <= limit <= earlier_limit:
            try:
                self.contents[real_path] = self._read(real_path, limit)
                self._limits[real_path] = limit
            except OSError as error:
                entry.error = error_name(error)
        if real_path not in self.contents:
            raise named_error(entry.error, path)
        return self.contents[real_path][: None if limit < 0 else limit]

    def list_dir(self, path: str) -> list[str]:
        if _PROCESS_PATH.match(path):
            return self.live.list_dir(path)
        real_path, entry = self.walk(path)
        try:
            names = self.live.list_dir(real_path)
        except OSError as error:
            entry.error = error_name(error) if entry.type == "folder" else entry.error
            raise
        for name in names if real_path.startswith(_FULLY_LISTED) else ():
            self.entry(f"{real_path}/{name}")
        return names

    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        return self.live.kernel_log(after)

    def clock(self) -> float:
        return self._start_time

    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        if list(argv[:2]) not in READ_ONLY_COMMANDS:
            raise HostError(f"a snapshot does not run {argv[0]}")
        program = Program(list(argv), root)
        try:
            program.output = await self.live.execute(argv, root=root, env=env, deadline=deadline)
        except HostError as error:
            program.error = str(error)
            raise
        finally:
            self.programs += [] if program in self.programs else [program]
        return program.output

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        recorded_task = task_recorder.RecordedTask(
            f"{task.__module__}:{task.__qualname__}", msgspec.json.encode(request)
        )
        if (key := msgspec.json.encode([recorded_task, view])) not in self._runs:
            self._runs[key] = asyncio.create_task(self._run(recorded_task, view, deadline))
        result = await self._runs[key]
        return cast(Result, msgspec.json.decode(result, type=get_type_hints(task)["return"]))

    async def _run(
        self, recorded_task: task_recorder.RecordedTask, view: View, deadline: float
    ) -> bytes:
        process = Process(sorted(view.nodes), msgspec.json.decode(recorded_task.request))
        self.processes.append(process)
        try:
            recording = await self.live.run(task_recorder.run, recorded_task, view, deadline)
        except TaskError as error:
            process.end = "hung" if isinstance(error, TaskTimeoutError) else "crashed"
            process.message = str(error)
            raise
        process.calls = recording.calls
        return recording.result

    def _stat_entry(self, path: str) -> Entry | None:
        try:
            status = self.live.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            return Entry("unknown", error=error_name(error))
        kind = _TYPE_NAMES.get(stat.S_IFMT(status.mode), "other")
        entry = Entry(kind, f"{stat.S_IMODE(status.mode):04o}")
        if kind == "char":
            entry.device = os.major(status.device), os.minor(status.device)
        elif kind == "link":
            try:
                entry.target = self.live.read_link(path)
            except OSError as error:
                entry.error = error_name(error)
        elif re.fullmatch("/sys/module/[^/]+", path):
            entry.inode = status.inode
        return entry

    def _read(self, path: str, limit: int) -> bytes:
        """Read from the live host in a thread, which is abandoned if it blocks."""
        reading = detached(self.live.read_bytes, path, limit)
        hung = len(self.blocked) >= _BLOCKED_READS_UNTIL_HUNG
        try:
            return reading.result(_HUNG_READ_TIMEOUT if hung else _READ_TIMEOUT)
        except TimeoutError:
            if reading.done():  # the kernel's own ETIMEDOUT, or an answer at the last moment
                return reading.result()
            self.blocked += [] if path in self.blocked else [path]
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT), path) from None
