"""The device nodes that a process opens to use a GPU."""

from gpusteward_lab.hardware.device_numbers import NVIDIACTL_MINOR, VFIO_MINOR, DeviceNumber
from gpusteward_lab.hardware.kernel import caps, mig, vgpu
from gpusteward_lab.hardware.state import BootState, Gpu


def vm_nodes(boot: BootState, gpu: Gpu) -> dict[str, DeviceNumber]:
    """Return the nodes for a VM that has all of a GPU: the GPU itself, its VFs or its vGPUs."""
    names = (gpu.address, *boot.vfs(gpu.address), *vgpu.on_gpu(boot, gpu.address))
    groups = {boot.iommu_groups[name] for name in names if name in boot.vfio_devices}
    nodes = {f"/dev/vfio/{n}": DeviceNumber(boot.majors.vfio_group, n) for n in sorted(groups)}
    return nodes and {"/dev/vfio/vfio": DeviceNumber(boot.majors.misc, VFIO_MINOR), **nodes}


def compute_nodes(boot: BootState, gpu: Gpu) -> dict[str, DeviceNumber]:
    """Return the nodes for computing on a GPU, or on its first MIG device."""
    majors = boot.majors
    if gpu.minor is not None:
        minors = [minor for device in mig.devices(gpu)[:1] for minor in device.minors]
        return {
            "/dev/nvidiactl": DeviceNumber(majors.nvidia, NVIDIACTL_MINOR),
            f"/dev/nvidia{gpu.minor}": DeviceNumber(majors.nvidia, gpu.minor),
            **{caps.node_path(minor): DeviceNumber(majors.caps, minor) for minor in minors},
        }
    renders = [device.render for device in gpu.drm if device.active and device.render]
    nodes = {f"/dev/dri/renderD{minor}": DeviceNumber(majors.drm, minor) for minor in renders}
    return nodes | ({"/dev/kfd": DeviceNumber(majors.kfd, 0)} if gpu.driver == "amdgpu" else {})
