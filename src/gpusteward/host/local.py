"""The `Host` for the machine that this process runs on."""

import asyncio
import contextlib
import json
import os
import signal
import stat
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast, get_type_hints

import msgspec

from gpusteward.host import kmsg
from gpusteward.host.base import NO_ENV, Env, Host, HostError, ProgramFailedError, Stat
from gpusteward.host.child import Job
from gpusteward.host.program import run_program
from gpusteward.host.sandbox import OPEN_FILES
from gpusteward.host.tasks import (
    ProgramResult,
    Request,
    Result,
    Task,
    TaskError,
    TaskTimeoutError,
    View,
)

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A program of its own, because code between fork and exec is unsafe in a process with threads.
_CHROOT = f"""
import json, os, resource, sys
_, root, env, program, *argv = sys.argv
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft, {OPEN_FILES}), hard))
if root != "/":
    os.chroot(root)
os.chdir("/")
os.execve(program, argv, json.loads(env))
"""


class LocalHost(Host):
    """A real machine, whose root is mounted at `root`."""

    def __init__(self, root: Path) -> None:
        self._root = str(root.absolute()).rstrip("/")
        # By task and request, the children that were killed and may not have ended yet.
        self._killed: dict[tuple[str, bytes], asyncio.subprocess.Process] = {}
        self._log = kmsg.Reader(f"{self._root}/dev/kmsg")

    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        # Unbuffered, or asking for a few bytes of PCI configuration would read all of it.
        with open(self._root + path, "rb", buffering=0) as file:
            if limit >= 0:
                return file.read(limit)
            # Not readall(), whose last read may be tiny. amdgpu's list of bad pages answers a
            # read that has no room for a whole line as if it had ended.
            return b"".join(iter(lambda: file.read(1 << 16), b""))

    def list_dir(self, path: str) -> list[str]:
        return os.listdir(self._root + path)

    def read_link(self, path: str) -> str:
        return os.readlink(self._root + path)

    def lstat(self, path: str) -> Stat:
        entry = os.lstat(self._root + path)
        return Stat(entry.st_mode, entry.st_ino, entry.st_rdev, entry.st_gid)

    def write(self, path: str, text: str) -> None:
        descriptor = os.open(self._root + path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)

    def put_file(self, path: str, content: bytes) -> None:
        file = Path(self._root + path)
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_name(f".{file.name}.tmp")
        temporary.write_bytes(content)
        temporary.replace(file)

    def remove_file(self, path: str) -> None:
        Path(self._root + path).unlink(missing_ok=True)

    def make_node(self, path: str, numbers: tuple[int, int], mode: int) -> None:
        with self._replacing(path) as temporary:
            os.mknod(temporary, stat.S_IFCHR, os.makedev(*numbers))
            temporary.chmod(mode)  # mknod would have applied the umask

    def make_link(self, path: str, target: str) -> None:
        with self._replacing(path) as temporary:
            temporary.symlink_to(target)

    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        return self._log.read(after)

    @contextlib.contextmanager
    def _replacing(self, path: str) -> Iterator[Path]:
        """Yield a free name beside `path`, and then move what was made there into place."""
        file = Path(self._root + path)
        file.parent.mkdir(parents=True, exist_ok=True)
        temporary = file.with_name(f".{file.name}.tmp")
        temporary.unlink(missing_ok=True)
        try:
            yield temporary
            # A runtime that is told to mount a missing node leaves a folder in its place.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                file.rmdir()
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)

    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        command = " ".join(argv)
        env = {"PATH": _PATH, "LC_ALL": "C", **env}
        program = self._find_program(argv[0], root, env["PATH"])
        launcher = (sys.executable, "-IS", "-c", _CHROOT, self._root + root, json.dumps(env))
        try:
            child = await asyncio.create_subprocess_exec(
                *(*launcher, program, *argv),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                env={"LC_ALL": "C"},  # the program's LD_LIBRARY_PATH is not for Python
                start_new_session=True,  # so that a script's own children can be ended with it
            )
        except OSError as error:
            raise HostError(f"cannot start `{command}`: {error.strerror}") from error
        try:
            async with asyncio.timeout(deadline):
                output, _ = await child.communicate()
        except (TimeoutError, asyncio.CancelledError) as error:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            if isinstance(error, TimeoutError):
                raise HostError(f"`{command}` did not finish within {deadline:g}s") from None
            raise
        if child.returncode:
            message = f"`{command}` {_describe_exit(child.returncode, output)}"
            if child.returncode == -signal.SIGKILL:  # from outside, so it is no verdict of its own
                raise HostError(message)
            raise ProgramFailedError(message, output.decode(errors="replace"))
        return output.decode(errors="replace")

    async def execute_in(self, view: View, argv: Sequence[str], deadline: float) -> ProgramResult:
        return await self.run(run_program, [self._root + argv[0], *argv[1:]], view, deadline)

    def _find_program(self, name: str, root: str, path: str) -> str:
        candidates = [name] if "/" in name else [f"{folder}/{name}" for folder in path.split(":")]
        for candidate in candidates:
            if self.locate(candidate, root):
                return candidate
        raise HostError(f"{name} is not installed {'on the host' if root == '/' else f'in {root}'}")

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        job = Job(
            task=f"{task.__module__}:{task.__qualname__}",
            request=msgspec.Raw(msgspec.json.encode(request)),
            nodes={path: self._root + source for path, source in view.nodes.items()},
            libraries={name: self._root + source for name, source in view.libraries.items()},
            folders={path: self._root + source for path, source in view.folders.items()},
        )
        try:
            answer = await self._run_child(job, view.env, deadline)
            return cast(Result, msgspec.json.decode(answer, type=get_type_hints(task)["return"]))
        except TimeoutError:
            raise TaskTimeoutError(f"no answer within {deadline:g}s") from None
        except (OSError, msgspec.DecodeError) as error:
            raise TaskError(f"cannot run a child process: {error}") from error

    async def _run_child(self, job: Job, env: dict[str, str], deadline: float) -> bytes:
        key = (job.task, bytes(job.request))
        async with asyncio.timeout(deadline):
            # A process stuck in a driver outlives SIGKILL, and another would only join it.
            if earlier := self._killed.get(key):
                await earlier.wait()
                self._killed.pop(key, None)
            with tempfile.TemporaryDirectory(prefix="gpusteward-") as libraries:
                # Driver libraries load each other by SONAME, so the loader needs them on its path.
                for name, source in job.libraries.items():
                    os.symlink(source, os.path.join(libraries, name))
                pipe = asyncio.subprocess.PIPE
                child = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-m", "gpusteward.host.child"),
                    stdin=pipe,
                    stdout=pipe,
                    stderr=pipe,
                    env=os.environ | env | {"LD_LIBRARY_PATH": libraries},
                )
                try:
                    answer, stderr = await child.communicate(msgspec.json.encode(job))
                except asyncio.CancelledError:
                    self._killed[key] = child
                    with contextlib.suppress(ProcessLookupError):
                        child.kill()
                    raise
        if child.returncode:
            raise TaskError(f"the child process {_describe_exit(child.returncode, stderr)}")
        return answer


def _describe_exit(code: int, stderr: bytes) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for passing the memory limit"
    if code < 0:
        return f"died: {signal.strsignal(-code)}"
    last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"failed: {last_line or f'exit status {code}'}"
