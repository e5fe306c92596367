"""The kernel modules and PCI drivers that the simulated host has."""

from typing import NamedTuple

from gpusteward_lab.hardware.pci_topology import NVSWITCH_DRIVER
from gpusteward_lab.hardware.state import Flavour


class KernelModule(NamedTuple):
    """A module: the modules that it needs, and the PCI drivers that it registers."""

    needs: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    version: str | None = None  # The mainline kernel's have none, and NVIDIA's have the driver's.
    flavours: tuple[Flavour, ...] = ()  # the NVIDIA drivers that bring it
    vfio_alias: str = ""  # the functions for which it is a VFIO driver


_VFIO_PCI = ("vfio_pci_core", "vfio")
MODULES = {
    "ast": KernelModule(drivers=("ast",)),
    "mlx5_core": KernelModule(drivers=("mlx5_core",)),
    "ib_core": KernelModule(),
    "ib_uverbs": KernelModule(("ib_core",)),
    "mlx5_ib": KernelModule(("mlx5_core", "ib_core", "ib_uverbs")),
    "snd_hda_intel": KernelModule(drivers=("snd_hda_intel",)),
    "i915": KernelModule(drivers=("i915",)),
    "xe": KernelModule(drivers=("xe",)),
    "amdgpu": KernelModule(drivers=("amdgpu",), version="6.10.5"),
    "gim": KernelModule(drivers=("gim",), version="8.1.0.K"),
    "pci_stub": KernelModule(drivers=("pci-stub",)),
    "pci_pf_stub": KernelModule(drivers=("pci-pf-stub",)),
    "iommufd": KernelModule(),
    "vfio": KernelModule(("iommufd",)),
    "vfio_iommu_type1": KernelModule(("vfio",)),
    "vfio_pci_core": KernelModule(("vfio",)),
    "vfio_pci": KernelModule(_VFIO_PCI, ("vfio-pci",), vfio_alias="v*d*sv*sd*bc*sc*i*"),
    "nvgrace_gpu_vfio_pci": KernelModule(
        _VFIO_PCI, ("nvgrace_gpu_vfio_pci",), vfio_alias="v000010DEd00002342sv*sd*bc*sc*i*"
    ),
    "mdev": KernelModule(),
    "nvidia": KernelModule(drivers=("nvidia", NVSWITCH_DRIVER), flavours=("compute", "vgpu")),
    "nvidia_uvm": KernelModule(("nvidia",), flavours=("compute",)),
    "nvidia_modeset": KernelModule(("nvidia",), flavours=("compute",)),
    "nvidia_drm": KernelModule(("nvidia_modeset",), flavours=("compute",)),
    "nvidia_peermem": KernelModule(("nvidia", "ib_core"), flavours=("compute",)),
    "nvidia_vgpu_vfio": KernelModule(("nvidia", "mdev", *_VFIO_PCI), flavours=("vgpu",)),
}
BUILT_IN_DRIVERS = ("pcieport",)
MODULE_OF = {driver: name for name, module in MODULES.items() for driver in module.drivers}
VFIO_DRIVERS = {driver for driver, name in MODULE_OF.items() if MODULES[name].vfio_alias}
# These do no DMA for the host, so a VM may have the IOMMU group of their devices.
NO_DMA_DRIVERS = {*VFIO_DRIVERS, "pci-stub", "pcieport"}
# These take writes to sriov_numvfs. NVIDIA's and AMD's drivers do not.
SRIOV_DRIVERS = {"i915", "xe", "pci-pf-stub"}
