"""DRM cards and render nodes, in sysfs and in /dev."""

import re

from gpusteward_lab.hardware.file_tree import CharDevice, FileTree, attribute
from gpusteward_lab.hardware.models import MIB, I915Model, XeModel
from gpusteward_lab.hardware.state import BootState, DrmDevice


def add(tree: FileTree, boot: BootState) -> None:
    major = boot.majors.drm
    tree.add("/sys/class/drm/version", attribute("drm 1.1.0 20060810"))
    if console := boot.console:
        _add_device(tree, console.path, f"pci-{console.address}", DrmDevice(0, None), major)
        _add_connector(tree, console.path, "card0", "VGA-1")
    for gpu in boot.gpu_functions.values():
        if not gpu.drm:
            continue
        path = boot.functions[gpu.address].path
        primary, *slots = gpu.drm
        card = f"card{primary.card}"
        _add_device(tree, path, f"pci-{gpu.address}", primary, major)
        for slot in slots:
            name = f"amdgpu_xcp_{slot.slot}"
            _add_device(tree, f"/sys/devices/platform/{name}", f"platform-{name}", slot, major)
        if (gpu.model.integrated or gpu.model.audio_id) and gpu in boot.gpus:
            _add_connector(tree, path, card, "DP-1")
        if boot.functions[gpu.address].boot_vga:
            _add_console(tree, path, card, boot.spec.kernel)
        if isinstance(gpu.model, XeModel):
            tree.folder(f"{path}/tile0/gt0")
        if isinstance(gpu.model, I915Model):
            tree.folder(f"{path}/drm/{card}/gt/gt0")
        if isinstance(gpu.model, I915Model) and not boot.spec.upstream_i915:
            # Only Intel's own builds of i915 have these.
            if size := gpu.model.memory_mib * MIB:
                tree.add(f"{path}/drm/{card}/lmem_total_bytes", attribute(size))
            if gpu in boot.gpus:
                tree.folder(f"{path}/drm/{card}/{'iov' if gpu.model.integrated else 'prelim_iov'}")


def _add_console(tree: FileTree, parent: str, card: str, kernel: str) -> None:
    """Add the signs of a console: the driver has the firmware's framebuffer, and a lit monitor."""
    tree.folder(f"{parent}/graphics/fb0")
    connector = {"status": "connected", "enabled": "enabled"}
    tree.add_attributes(f"{parent}/drm/{card}/{card}-DP-1", connector)
    if [int(part) for part in re.findall(r"\d+", kernel)[:2]] >= [6, 18]:
        tree.add(f"{parent}/drm/{card}/boot_display", attribute(1))


def _add_device(tree: FileTree, parent: str, udev_path: str, device: DrmDevice, major: int) -> None:
    for prefix, role, minor, permissions in (
        ("card", "card", device.card, 0o660),
        ("renderD", "render", device.render, 0o666),
    ):
        if minor is None:
            continue
        name = f"{prefix}{minor}"
        folder = f"{parent}/drm/{name}"
        tree.add(f"{folder}/dev", attribute(f"{major}:{minor}"))
        tree.add_link(f"{folder}/device", parent)
        tree.add_link(f"/sys/class/drm/{name}", folder)
        tree.add_link(f"/sys/dev/char/{major}:{minor}", folder)
        tree.add(f"/dev/dri/{name}", CharDevice(major, minor, permissions))
        tree.add_link(f"/dev/dri/by-path/{udev_path}-{role}", f"/dev/dri/{name}")


def _add_connector(tree: FileTree, parent: str, card: str, port: str) -> None:
    folder = f"{parent}/drm/{card}/{card}-{port}"
    tree.add_attributes(folder, {"status": "disconnected", "enabled": "disabled"})
    tree.add_link(f"{folder}/device", f"{parent}/drm/{card}")
    tree.add_link(f"/sys/class/drm/{card}-{port}", folder)
