"""One node at one moment, as its hardware and its kubelet show it. No I/O."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpusteward.kubelet.podresources import KubeletView
from gpusteward_lab.chaos.fleet import BYSTANDER
from gpusteward_lab.hardware.ground_truth import GroundTruth


class Sample(NamedTuple):
    time: float
    census: GroundTruth
    kubelet: KubeletView
    listed: Sequence[str] = ()  # the devices in its ResourceSlices

    @property
    def capacity(self) -> int:
        return self.offered(0) + self.offered(1) + len(self.listed)

    @property
    def setups(self) -> list[str]:
        return [gpu.setup for gpu in self.census.gpus]

    def offered(self, gpu: int) -> int:
        return len(self._healthy(gpu))

    def free(self, gpu: int) -> int:
        """Count the devices that a new pod could get."""
        return len(self._healthy(gpu) - self.kubelet.holders.keys())

    def pods(self, gpu: int) -> set[str]:
        return {each.pod for each in self.kubelet.holders.values() if gpu_of(each.resource) == gpu}

    def claimable(self, gpu: int) -> int:
        return sum(self._is_on(gpu, name) for name in self.listed)

    def claimants(self, gpu: int) -> set[str]:
        uses = self.kubelet.uses
        return {use.pod for use in uses for _, name in use.devices if self._is_on(gpu, name)}

    def _healthy(self, gpu: int) -> set[str]:
        lists = self.kubelet.allocatable.items()
        return {id for resource, ids in lists if gpu_of(resource) == gpu for id in ids}

    def _is_on(self, gpu: int, name: str) -> bool:
        addresses = [each.address for each in self.census.gpus[gpu : gpu + 1]]
        return any(re.sub("[:.]", "-", each) in name for each in addresses)


def gpu_of(resource: str) -> int:
    return int(resource == BYSTANDER)
