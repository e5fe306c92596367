"""The devices as ResourceSlices list them, and as claims know them. No I/O.

An allocation outlasts a reboot, and a device id may not. So a name tells a place: the GPU's
address, and where on it a partition lies. It changes whenever what is there does.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from gpusteward.agent.checkpoint import DisruptionState, Records, current_record
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.replicas import Replica, replicas_among
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.api.layouts import DRA, Slice
from gpusteward.kubelet.types import KubeletView
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.types import Device, Placement

DRAINING = "it is being emptied for a change"


@dataclass(frozen=True)
class AllocatableDevice:
    """One entry of a ResourceSlice."""

    pool: str
    name: str
    gpu: Gpu
    device: Device | None  # None for a placement that has not been made
    verdict: CheckResult | None  # the device's own; None while it is not proven
    placement: Placement | None = None  # only if it is made on demand
    gpu_verdict: CheckResult | None = None  # and then this is what it is listed on
    withdrawn: str = ""  # why no further claim may have it

    @property
    def usable(self) -> bool:
        return bool(self.verdict and self.verdict.passed)

    @property
    def listed(self) -> bool:
        """Whether the scheduler is to see it.

        A GPU's placements are listed together: the scheduler counts only what listed devices take.
        """
        verdict = self.gpu_verdict if self.placement else self.verdict
        return bool(verdict and verdict.passed and not self.withdrawn)

    @property
    def is_for_vm(self) -> bool:
        return bool(self.device and self.device.vfio)


def allocatable_devices(
    node_name: str,
    node: NodeState,
    records: Records,
    disruption: DisruptionState,
    kubelet: KubeletView,
    vendor_dra: Mapping[str, str],
) -> dict[str, AllocatableDevice]:
    """Return the devices of the GPUs that are for claims, by name."""
    devices: dict[str, AllocatableDevice] = {}
    for gpu in node.gpus:
        if gpu.config.allocation != DRA or not gpu.probe_targets:
            continue
        why_not = _withdrawal(gpu, disruption, kubelet, vendor_dra.get(gpu.vendor.name, ""))
        for device in _devices_of(node_name, gpu, records, why_not):
            twin = devices.get(device.name)  # the GPUs of one IOMMU group are one device
            devices[device.name] = (
                replace(twin, withdrawn=twin.withdrawn or device.withdrawn) if twin else device
            )
    return devices


def _withdrawal(
    gpu: Gpu, disruption: DisruptionState, kubelet: KubeletView, vendor_dra: str
) -> Callable[[tuple[Device, ...]], str]:
    """Return a function that says why no new claim may have some of this GPU's devices."""
    on_a_list = bool(replicas_among(gpu, kubelet.listed))
    plugin_pods = Allocations(kubelet).pods_on(gpu)

    def why_not(devices: tuple[Device, ...]) -> str:
        if vendor_dra:
            return vendor_dra
        kept = devices and Replica("", devices).is_kept(disruption.keeps)
        if gpu.address in disruption.withdrawn and not kept:
            return DRAINING
        if on_a_list:
            return "a device plugin offers it"
        pods = (pod for device in devices for pod in plugin_pods.get(device.id, ()))
        return next((f"pod {pod} has it from a device plugin" for pod in pods), "")

    return why_not


def _devices_of(
    node_name: str, gpu: Gpu, records: Records, why_not: Callable[[tuple[Device, ...]], str]
) -> Iterator[AllocatableDevice]:
    def verdict(target: ProbeTarget) -> CheckResult | None:
        record = current_record(target, records)
        return record.verdict if record else None

    # A device that is only remembered has no nodes, and no known place.
    present = {
        device_name(gpu, target.device): (target.device, verdict(target))
        for target in gpu.probe_targets
        if target.device and target.device.edits.nodes
    }
    if not gpu.config.on_demand:
        for name, (device, device_verdict) in present.items():
            yield AllocatableDevice(
                node_name, name, gpu, device, device_verdict, withdrawn=why_not((device,))
            )
    elif (whole := gpu.probe_targets[0]).overall:
        pool, why = f"{node_name}/{dns_label(gpu.address)}", why_not(gpu.devices)
        for placement in gpu.placements:
            name = _partition_name(gpu, placement.partition)
            made, device_verdict = present.get(name, (None, None))
            yield AllocatableDevice(
                pool, name, gpu, made, device_verdict, placement, verdict(whole), why
            )


def device_name(gpu: Gpu, device: Device) -> str:
    """Return a device's name in ResourceSlices and claims."""
    if (vfio := device.vfio) and vfio.vgpu_type:
        instance = vfio.address[:8] if vfio.mediated else vfio.address[-4:]
        return f"{name_prefix(gpu)}-{dns_label(vfio.vgpu_type)[:20]}-{dns_label(instance)}"
    if vfio:
        return f"{gpu.vendor.name}-{dns_label(vfio.address)}-vfio"
    if partition := partition_of(gpu, device):
        alike = [other for other in gpu.slices if other.start == partition.start]
        return _partition_name(gpu, partition) + (f"-{n}" if (n := alike.index(partition)) else "")
    return name_prefix(gpu)


def partition_of(gpu: Gpu, device: Device) -> Slice | None:
    """Return where a device lies. None if it is all of a GPU, and no partition by name either."""
    divided = len(gpu.slices) > 1 or gpu.placements
    return next((part for part in gpu.slices if divided and part.device == device.id), None)


def name_prefix(gpu: Gpu) -> str:
    """Return what the names of all of a GPU's devices begin with."""
    return f"{gpu.vendor.name}-{dns_label(gpu.address)}"


def dns_label(text: str) -> str:
    """Spell text for a DNS label. 1g.10gb+me and 1g.10gb-me are different profiles."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower().replace("+", "-with-")).strip("-")


def fit(gpu: Gpu, placements: Iterable[Placement]) -> bool:
    """Whether a GPU can have all these partitions at once."""
    needed = sum((Counter(placement.counters) for placement in placements), Counter[str]())
    return needed <= Counter(gpu.shared_counters)


def _partition_name(gpu: Gpu, partition: Slice) -> str:
    return f"{name_prefix(gpu)}-{dns_label(partition.profile)}-{partition.start}"
