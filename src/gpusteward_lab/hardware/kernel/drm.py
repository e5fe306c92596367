"""Allocates DRM minors as Linux 6.12 does: 64 of each kind, then one pool from 192."""

import itertools

import msgspec

from gpusteward_lab.hardware.models import AmdModel
from gpusteward_lab.hardware.state import BootState, DrmDevice

_PARTITION_SLOTS = 7
_PARTITION_DEVICES = 64  # in all. AMD's DKMS driver frees them only when the module is unloaded.


def register(boot: BootState, address: str) -> None:
    """Give a GPU its DRM device and, if it can be partitioned, one for each partition slot."""
    gpu = boot.gpu_functions[address]
    existing = [device for card in boot.gpu_functions.values() for device in card.drm]
    taken = {minor for device in existing for minor in (device.card, device.render)}
    if boot.topology.driven_by("ast"):
        taken.add(0)

    def take(first: int) -> int:
        pool = itertools.chain(range(first, first + 64), itertools.count(192))
        taken.add(minor := next(minor for minor in pool if minor not in taken))
        return minor

    devices = [DrmDevice(take(0), take(128))]
    if isinstance(gpu.model, AmdModel) and gpu.partition:
        slots = range(boot.xcp_devices, _PARTITION_DEVICES)[:_PARTITION_SLOTS]
        boot.xcp_devices += len(slots)
        for partition, slot in enumerate(slots, 1):
            active = partition < gpu.model.compute_modes[gpu.partition]
            devices.append(DrmDevice(take(0), take(128), slot, active))
    boot.gpu_functions[address] = msgspec.structs.replace(gpu, drm=tuple(devices))


def unregister(boot: BootState, address: str) -> None:
    boot.gpu_functions[address] = msgspec.structs.replace(boot.gpu_functions[address], drm=())
