"""Keeps a light node's ledger: each list that its kubelet gets, and the hardware's truth then."""

import time
from pathlib import Path

from gpusteward.host.native import Request, Result, Task, View
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.devices import Listing
from gpusteward_lab.soak import ledger

_RESOURCE = "nvidia.com/gpu"


class RecordingHost(SimulatedHost):
    """As the agent's host, it sees the processes end that have launched kernels."""

    def __init__(self, machine: Machine, state: Path) -> None:
        super().__init__(machine)
        self._file = state / ledger.FILE
        self._era = ledger.Era("", None)
        self._earlier_launches = dict(machine.launches)  # before this era, by GPU index
        self._computed: set[int] = set()  # the GPUs on which a kernel of this era has ended
        if machine.spec.driver_container:
            self._look()
            machine.watchers.append(self._look)

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        before = dict(self.machine.launches)
        result = await super().run(task, request, view, deadline)
        # The simulator runs a kernel within the call that launches it.
        with self.machine.lock:
            self._computed |= {
                index
                for index, count in self.machine.launches.items()
                if count > max(before[index], self._earlier_launches[index])
            }
        return result

    def note(self, listing: Listing) -> None:
        if listing.resource != _RESOURCE or not self.machine.spec.driver_container:
            return
        healthy = tuple(id_ for id_, device in listing.devices.items() if device.healthy)
        with self.machine.lock:
            gpus = self.machine.gpus
            computed = {gpu.uuid for gpu in gpus if gpu.index in self._computed}
            usable = {gpu.uuid for gpu in gpus if self.machine.usable(gpu.index)}
            unproven, unusable = (
                tuple(id_ for id_ in healthy if id_.partition("::")[0] not in sound)
                for sound in (computed, usable)
            )
            offer = ledger.Offer(time.monotonic(), self._era, healthy, unproven, unusable)
            ledger.append(self._file, offer)

    def _look(self, _: object = None) -> None:
        era = ledger.Era(self.machine.boot.id, self.machine.boot.container_pid)
        if era != self._era:
            self._era, self._computed = era, set()
            self._earlier_launches = dict(self.machine.launches)
            sound = all(self.machine.usable(gpu.index) for gpu in self.machine.gpus)
            ledger.append(self._file, ledger.Change(time.monotonic(), era, sound))
