"""Tasks for the child process to import."""

import ctypes
import os
import signal
from pathlib import Path

from gpusteward.host.tasks import Native


def look_around(native: Native, request: str) -> dict[str, str]:
    print("noise from a library", flush=True)
    status = dict(
        line.split(":\t")
        for line in Path("/proc/self/status").read_text().splitlines()
        if ":\t" in line
    )
    with native.open(request) as device:
        read = os.read(device.descriptor, 2)
    return {
        "isolated": str(native.isolated),
        "dev": " ".join(sorted(os.listdir("/dev"))),
        "dev is writable": str(os.access("/dev", os.W_OK)),
        "capabilities": status["CapEff"].strip("0") + status["CapPrm"].strip("0"),
        "no new privileges": status["NoNewPrivs"],
        "read": read.hex(),
        "variable": os.environ["GIVEN"],
    }


def crash(native: Native, request: str) -> str:
    if request == "segfault":
        ctypes.string_at(0)
    return str(native.load(request))


def hang(native: Native, request: str) -> str:
    Path(request).write_text(str(os.getpid()))
    signal.pause()
    return "woken"
