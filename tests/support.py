"""Waiting for conditions, and finding the vendors' real files."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.virtual_time import VirtualTimeLoop

CHECKOUT = Path(__file__).parent.parent
PROGRAM = str(Path(sys.executable).with_name("gpusteward"))


async def until(condition, timeout=None, also_at=None):
    """Return the first true value of `condition`. Try it often, and whenever an event is set."""
    is_virtual = isinstance(asyncio.get_running_loop(), VirtualTimeLoop)
    event, interval = also_at or asyncio.Event(), 0.005
    async with asyncio.timeout(timeout or (120 if is_virtual else 20)):
        while not (value := condition()):
            event.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await event.wait()
            interval = min(interval * 1.5, 0.25) if is_virtual else interval
    return value


def eventually(read, expected=None, timeout=90):
    """Wait until `read()` equals `expected`, or with none given until it is true."""
    deadline = time.monotonic() + timeout
    while True:
        value = read()
        if value if expected is None else value == expected:
            return value
        assert time.monotonic() < deadline, (
            f"still {value!r}, waiting for {expected or 'anything'!r}"
        )
        time.sleep(0.1)


def real_file(name):
    folder = os.environ.get("GPUSTEWARD_REAL_DATA")
    if not folder:
        pytest.skip("GPUSTEWARD_REAL_DATA does not name a folder of the vendors' real files")
    return Path(folder, name)


def gpusteward(*args, **env):
    """Run the installed command, as a user would."""
    env = os.environ | {key: str(value) for key, value in env.items()}
    return subprocess.run([PROGRAM, *args], env=env, capture_output=True, text=True)
