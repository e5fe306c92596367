"""The MPS operand and a pod's CUDA process, on a simulated machine."""

import asyncio
import contextlib
import threading
from ctypes import byref, c_size_t, c_uint64

from gpusteward.cli.commands import supervise
from gpusteward.vendors.nvidia import mps_daemon
from gpusteward_lab.hardware.abi import mps
from gpusteward_lab.hardware.host import SimulatedHost, run_process
from gpusteward_lab.hardware.launcher import SimulatedLauncher


def hurry(monkeypatch):
    monkeypatch.setattr(mps_daemon, "POLL_INTERVAL", 0.02)
    monkeypatch.setattr(mps_daemon, "HEARTBEAT_INTERVAL", 0.2)


def start_operand(machine, *flags):
    options = supervise.parse(["nvidia", *flags])
    host, launcher = SimulatedHost(machine), SimulatedLauncher(machine)
    return asyncio.create_task(supervise.serve(options, host, launcher))


async def end(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


def modes(machine):
    return [mps.compute_mode(machine, gpu).name for gpu in machine.gpus]


class Client:
    """A process that takes a context and keeps it. `status` is CUDA's answer to that."""

    def __init__(self, machine, view, uid=0):
        self.status = None
        self._uid = uid
        self._finish = threading.Event()
        self._task = asyncio.create_task(run_process(machine, view, self._main))

    async def finish(self, size=1):
        """Return CUDA's answer to an allocation, and end."""
        self._size = size
        self._finish.set()
        return await self._task

    def _main(self, native):
        native.caller.uid = self._uid
        cuda, handle = native.load("libcuda.so.1"), c_uint64()
        self.status = cuda.cuInit(0) or cuda.cuCtxCreate_v2(byref(handle), 0, 0)
        self._finish.wait(60)
        return self.status or cuda.cuMemAlloc_v2(byref(handle), c_size_t(self._size))
