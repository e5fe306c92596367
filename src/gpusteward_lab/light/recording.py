"""Records a light node's timeline for the soak: each device list, and the GPUs' state then."""

import time
from pathlib import Path

from gpusteward.host.tasks import Request, Result, Task, View
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.devices import Listing
from gpusteward_lab.soak import timeline

_RESOURCE = "nvidia.com/gpu"


class RecordingHost(SimulatedHost):
    """The agent's simulated host, which also sees each probe's CUDA kernels end."""

    def __init__(self, machine: Machine, state: Path) -> None:
        super().__init__(machine)
        self._file = state / timeline.FILE
        self._epoch = timeline.Epoch("", None)
        self._launches_before_epoch = dict(machine.launches)  # by GPU index
        self._proven: set[int] = set()  # the GPUs on which a CUDA kernel has ended in this epoch
        if machine.spec.driver_container:
            self._record_epoch()
            machine.watchers.append(self._record_epoch)

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        before = dict(self.machine.launches)
        result = await super().run(task, request, view, deadline)
        # The simulator runs a CUDA kernel within the call that launches it.
        with self.machine.lock:
            self._proven |= {
                index
                for index, count in self.machine.launches.items()
                if count > max(before[index], self._launches_before_epoch[index])
            }
        return result

    def record_list(self, listing: Listing) -> None:
        """Append a list that the kubelet got, marking its unproven and its unusable devices."""
        if listing.resource != _RESOURCE or not self.machine.spec.driver_container:
            return
        healthy = tuple(id for id, device in listing.devices.items() if device.healthy)
        with self.machine.lock:
            gpus = self.machine.gpus
            proven = {gpu.uuid for gpu in gpus if gpu.index in self._proven}
            usable = {gpu.uuid for gpu in gpus if self.machine.usable(gpu.index)}
            unproven, unusable = (
                tuple(id for id in healthy if id.partition("::")[0] not in uuids)
                for uuids in (proven, usable)
            )
            entry = timeline.DeviceList(time.monotonic(), self._epoch, healthy, unproven, unusable)
            timeline.append(self._file, entry)

    def _record_epoch(self, _: object = None) -> None:
        """Append the start of an epoch, if the boot or the driver container has changed."""
        epoch = timeline.Epoch(self.machine.boot.id, self.machine.boot.container_pid)
        if epoch != self._epoch:
            self._epoch, self._proven = epoch, set()
            self._launches_before_epoch = dict(self.machine.launches)
            usable = all(self.machine.usable(gpu.index) for gpu in self.machine.gpus)
            timeline.append(self._file, timeline.EpochStart(time.monotonic(), epoch, usable))
