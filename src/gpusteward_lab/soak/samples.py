"""A node's hardware and kubelet at one moment, and the blast radius that samples add up to."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusteward.kubelet.types import KubeletView
from gpusteward_lab.hardware.ground_truth import GroundTruth
from gpusteward_lab.soak.fleet import gpu_of


class Sample(NamedTuple):
    """One node at one moment. The methods take the index of a GPU."""

    time: float
    hardware: GroundTruth
    kubelet: KubeletView
    slice_devices: Sequence[str] = ()  # the names in the node's ResourceSlices

    @property
    def capacity(self) -> int:
        return len(self.healthy(0)) + len(self.healthy(1)) + len(self.slice_devices)

    @property
    def setups(self) -> list[str]:
        return [gpu.setup for gpu in self.hardware.gpus]

    def healthy(self, gpu: int) -> set[str]:
        """Return the device plugin's healthy devices."""
        lists = self.kubelet.allocatable.items()
        return {id for resource, ids in lists if gpu_of(resource) == gpu for id in ids}

    def pods(self, gpu: int) -> set[str]:
        """Return the pods that have a device of the device plugin."""
        holders = self.kubelet.holders.values()
        return {holder.pod for holder in holders if gpu_of(holder.resource) == gpu}

    def claimable(self, gpu: int) -> int:
        """Count the devices in the ResourceSlices."""
        return sum(self._is_on(gpu, name) for name in self.slice_devices)

    def claimants(self, gpu: int) -> set[str]:
        """Return the pods that have a device through a claim."""
        uses = self.kubelet.uses
        return {use.pod for use in uses for _, name in use.devices if self._is_on(gpu, name)}

    def _is_on(self, index: int, device: str) -> bool:
        gpus = self.hardware.gpus[index : index + 1]
        return any(re.sub("[:.]", "-", gpu.address) in device for gpu in gpus)


def same_setup(first: GroundTruth, second: GroundTruth) -> bool:
    """Return whether two readings have the same boot, GPU setups and MIG instances."""
    gpus = [[(gpu.setup, gpu.instances) for gpu in reading.gpus] for reading in (first, second)]
    return first.boot == second.boot and gpus[0] == gpus[1]


class BlastRadius:
    """The nodes that one mistake has harmed, compared with their samples from before it."""

    def __init__(self, before: Mapping[str, Sample], limit: int, *, false_alarm: bool) -> None:
        self.limit = limit  # how many nodes the mistake may harm
        self.evicted: set[str] = set()  # the nodes that have lost a running pod
        self._before = dict(before)
        self._false_alarm = false_alarm
        self._shrunk: set[str] = set()
        self._reset: set[str] = set()

    def update(self, node: str, sample: Sample) -> None:
        if sample.capacity < self._before[node].capacity:
            self._shrunk.add(node)
        if sample.setups != self._before[node].setups:
            self._reset.add(node)

    @property
    def nodes(self) -> set[str]:
        """The harmed nodes. A false alarm rightly withdraws devices, so that is no harm."""
        return self.evicted & self._reset if self._false_alarm else self.evicted | self._shrunk

    @property
    def evicted_without_repair(self) -> set[str]:
        """The nodes that have lost a pod to a false alarm, with no repair tried there."""
        return self.evicted - self._reset if self._false_alarm else set()

    def not_restored(self, samples: Mapping[str, Sample]) -> list[str]:
        """Return the nodes that are down, or have fewer devices than before."""
        return [
            node
            for node, before in self._before.items()
            if node not in samples or samples[node].capacity < before.capacity
        ]
