"""Starts and ends a lab's supervisor, from outside it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from gpusteward_lab.cluster import service_manager
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.cluster.polling import DeadlineError, tail, wait
from gpusteward_lab.cluster.supervisor import release
from gpusteward_lab.errors import LabError, UsageError


def claim(home: Home) -> int:
    """Lock the home for a new lab, and clear what a dead lab left. Return the lock."""
    try:
        home.path.mkdir(parents=True, exist_ok=True)
        lock = home.lock()
    except OSError as error:
        raise UsageError(
            f"cannot keep a lab in {home.path}: {error.strerror}. "
            "Set GPUSTEWARD_LAB to another folder."
        ) from error
    if lock is None:
        raise LabError(
            f"a lab is already running in {home.path}: end it with `gpusteward lab down`, "
            "or set GPUSTEWARD_LAB to another folder for a second one"
        )
    try:
        release(home, keep_logs=False)
        home.check_vacant()
    except BaseException:
        os.close(lock)
        raise
    return lock


def start(home: Home, lock: int, listener: socket.socket | None) -> int:
    """Start the supervisor, and return the pipe to its standard input.

    The lab ends if that pipe is closed with nothing written to it.
    """
    listeners = [listener.fileno()] if listener else []
    program = [sys.executable, "-Pm", "gpusteward_lab.cluster.supervisor"]
    read_end, owner_pipe = os.pipe()
    try:
        with _log(home).open("ab") as log:
            subprocess.run(
                [*program, str(home.path), *map(str, listeners)],
                cwd=home.cluster,
                env=service_manager.python_env(),
                stdin=read_end,
                stdout=log,
                stderr=log,
                pass_fds=[lock, *listeners],
                start_new_session=True,  # a Ctrl-C is the caller's to handle
            )
    except BaseException:
        os.close(owner_pipe)
        raise
    finally:
        os.close(read_end)
    return owner_pipe


def wait_started(home: Home) -> None:
    def awaited() -> str | None:
        if is_running(home):
            return None
        if not _is_locked(home):
            raise LabError(f"the lab's supervisor ended:{tail(_log(home))}")
        return "the lab's supervisor does not answer"

    wait(awaited, 30, interval=0.02)


def is_running(home: Home) -> bool:
    return service_manager.manager_pid(home.socket) is not None


def end(home: Home, *, keep_logs: bool = False) -> bool:
    """End the lab in whatever state it is. Return whether there was anything to end."""
    if not home.path.is_dir():
        return False
    if home.cluster.exists() and not os.access(home.cluster, os.R_OK):
        raise LabError(f"{home.cluster} belongs to another user: run this as that user")
    if not home.record():
        # Either the last moment of a lab that is ending by itself, or the downloads of a new one.
        preparing = f"a lab is still being prepared in {home.path}: interrupt its `lab up`"
        wait(lambda: preparing if _is_locked(home) and not home.record() else None, 2)
        if not home.record():
            return False
    try:
        _signal_until_ended(home, signal.SIGTERM, keep_logs)
    except DeadlineError:
        _signal_until_ended(home, signal.SIGKILL, keep_logs)
    return True


def _is_locked(home: Home) -> bool:
    if (lock := home.lock()) is not None:
        os.close(lock)
    return lock is None


def _signal_until_ended(home: Home, number: int, keep_logs: bool) -> None:
    """Signal the supervisor until the home's lock is free, and then remove the lab's files."""

    def awaited() -> str | None:
        if (lock := home.lock()) is not None:
            try:
                release(home, keep_logs=keep_logs)
            finally:
                os.close(lock)
            return None
        if pid := service_manager.manager_pid(home.socket):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return f"the lab in {home.path} has not ended"

    wait(awaited, 20, interval=0.25)


def _log(home: Home) -> Path:
    return home.logs / "supervisor.log"
