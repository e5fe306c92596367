"""What the host's own system does at every boot, before any pod runs."""

from contextlib import suppress

from gpusteward_lab.hardware.kernel import amdgpu, mig, modules, pci
from gpusteward_lab.hardware.kernel.module_table import BUILT_IN_DRIVERS, MODULE_OF, MODULES
from gpusteward_lab.hardware.spec import enables_vfs
from gpusteward_lab.hardware.state import BootState
from gpusteward_lab.hardware.userspace import network_driver, nvidia_driver, nvidia_nodes, systemd


def start(boot: BootState) -> None:
    """Load the drivers, apply the spec's layouts and start the host's services."""
    for driver in BUILT_IN_DRIVERS:
        pci.register_driver(boot, driver)
    _reserve_for_vfio(boot)
    wanted = [MODULE_OF.get(function.driver or "") for function in boot.topology.functions]
    for name in dict.fromkeys(wanted):
        if name and name != "nvidia":
            modules.load(boot, "gim" if (name, boot.spec.driver) == ("amdgpu", "gim") else name)
    if boot.spec.rdma:
        network_driver.start(boot)
    if flavour := boot.installed(""):
        with suppress(OSError):  # The driver does not load if VFIO has all its GPUs.
            nvidia_driver.start(boot, flavour, "")
            mig.create_boot_layout(boot)
            nvidia_nodes.make_for_nvml(boot, "")
            if flavour == "compute":
                modules.load(boot, "nvidia_drm")
    places = boot.spec.places
    for gpu in boot.gpus:
        vfs = places[gpu.index].vfs if places else boot.spec.vfs
        if vfs and gpu.driver == gpu.model.driver and enables_vfs(gpu.model, boot.spec.driver):
            pci.enable_vfs(boot, gpu.address, vfs)
    for gpu in boot.driven_by("amdgpu"):
        if gpu.partition:
            compute = places[gpu.index].compute if places else boot.spec.partition
            amdgpu.set_compute(boot, gpu.address, compute or gpu.partition)
    for name in boot.spec.services:
        systemd.start(boot, name)


def _reserve_for_vfio(boot: BootState) -> None:
    """Set overrides on whole cards, as driverctl does."""
    slots = {boot.gpus[index].address[:-1] for index in boot.spec.vfio}
    for function in boot.topology.functions:
        if function.address[:-1] in slots:
            module = modules.vfio_module(function)
            modules.load(boot, module)
            pci.set_override(boot, function.address, MODULES[module].drivers[0])
            pci.probe(boot, function.address)
