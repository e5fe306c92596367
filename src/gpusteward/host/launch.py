"""Runs a driver's own daemon from our container, with a view of just one GPU.

As a program, this module enters such a view and then becomes the daemon.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from gpusteward.host import sandbox, selinux
from gpusteward.host.base import HostError
from gpusteward.host.tasks import View


class Command(NamedTuple):
    """One of the host's programs, and the part of the host that it is to see."""

    argv: tuple[str, ...]
    programs: Mapping[str, str]  # all that is on its PATH: paths on the host, by name
    view: View
    unlogged: re.Pattern[str] | None = None  # the lines of a daemon's output to leave out


class Launcher(Protocol):
    """Runs a driver's programs for an operand. Paths are the host's. Methods raise HostError."""

    async def serve(self, command: Command) -> None:
        """Run a program in its view until it ends. What it started ends with it."""

    async def ask(self, command: Command, text: str) -> str:
        """Give a short-lived program its input, and return its output. It gets no devices."""

    def provide(self, path: str, folders: Mapping[str, int]) -> None:
        """Mount a tmpfs at a path unless one is there, and make folders of these modes in it."""

    def discard(self, path: str) -> None:
        """Undo `provide`."""


class LocalLauncher:
    """The real `Launcher`. `root` is the host's root, and must pass new mounts on to the host."""

    def __init__(self, root: Path) -> None:
        self._root = str(root.absolute()).rstrip("/")

    async def serve(self, command: Command) -> None:
        view = command.view
        view_json = json.dumps([self._under_root(view.nodes), self._under_root(view.folders)])
        with self._environment(command) as env, _to_our_log(command.unlogged) as output:
            argv = (sys.executable, "-P", "-m", __name__, view_json, *command.argv)
            await _run(command, argv, env, None, output)

    async def ask(self, command: Command, text: str) -> str:
        # A view would cost a Python process each time, so its variables name the folders outright.
        folders = self._under_root(command.view.folders)
        with self._environment(command) as env:
            env = {name: folders.get(value, value) for name, value in env.items()}
            return await _run(command, command.argv, env, text.encode(), asyncio.subprocess.PIPE)

    def provide(self, path: str, folders: Mapping[str, int]) -> None:
        top = Path(self._root + path)
        try:
            if not top.is_mount():
                top.mkdir(exist_ok=True)
                selinux.mount_shared_memory(top)
            for name, mode in folders.items():
                (top / name).mkdir(exist_ok=True)
                (top / name).chmod(mode)
        except OSError as error:
            raise HostError(f"cannot mount a tmpfs at {path}: {error.strerror}") from error

    def discard(self, path: str) -> None:
        top = Path(self._root + path)
        try:
            if top.is_mount():
                sandbox.unmount(str(top))
            shutil.rmtree(top)
        except OSError as error:
            raise HostError(f"cannot remove {path}: {error.strerror}") from error

    def _under_root(self, paths: Mapping[str, str]) -> dict[str, str]:
        return {name: self._root + path for name, path in paths.items()}

    @contextlib.contextmanager
    def _environment(self, command: Command) -> Iterator[dict[str, str]]:
        """Yield an environment whose PATH and LD_LIBRARY_PATH hold only the command's files.

        The host's files are reached through links, so that the program keeps our C library.
        """
        with tempfile.TemporaryDirectory(prefix="gpusteward-") as links:
            os.chmod(links, 0o755)  # a daemon may start others under another user
            for name, source in self._under_root(
                {**command.view.libraries, **command.programs}
            ).items():
                os.symlink(source, os.path.join(links, name))
            yield os.environ | command.view.env | {"PATH": links, "LD_LIBRARY_PATH": links}


@contextlib.contextmanager
def _to_our_log(unlogged: re.Pattern[str] | None) -> Iterator[int]:
    """Yield a descriptor whose lines go to the container's log, but for those that match.

    The pipe is not asyncio's, which would miss a daemon's end while a child of it has the pipe.
    """
    reading, writing = os.pipe()

    def copy() -> None:
        with open(reading, errors="replace") as lines:
            for line in lines:
                if not (unlogged and unlogged.search(line)):
                    print(line, end="", flush=True)

    threading.Thread(target=copy, daemon=True).start()
    try:
        yield writing
    finally:
        os.close(writing)


async def _run(
    command: Command, argv: tuple[str, ...], env: dict[str, str], text: bytes | None, stdout: int
) -> str:
    """Run a program with `text` as its input, kill its process group, and return its output."""
    name, pipe = command.argv[0], asyncio.subprocess.PIPE
    try:
        child = await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.DEVNULL if text is None else pipe,
            stdout=stdout,
            stderr=asyncio.subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )
    except OSError as error:
        raise HostError(f"cannot start {name}: {error.strerror}") from error
    try:
        output = ((await child.communicate(text))[0] or b"").decode(errors="replace").strip()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    if child.returncode:
        last_line = output.rpartition("\n")[2]
        raise HostError(f"{name} failed: {last_line or f'exit status {child.returncode}'}")
    return output


if __name__ == "__main__":
    sandbox.isolate(*json.loads(sys.argv[1]))
    sandbox.limit_open_files()
    os.execvp(sys.argv[2], sys.argv[2:])
