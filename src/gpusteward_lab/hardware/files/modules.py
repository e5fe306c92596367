"""Kernel modules: those that are loaded, and the aliases of those that are installed."""

from contextlib import AbstractContextManager
from functools import partial

from gpusteward_lab.hardware.file_tree import File, FileTree, attribute
from gpusteward_lab.hardware.kernel import modules
from gpusteward_lab.hardware.kernel.module_table import MODULES
from gpusteward_lab.hardware.state import BootState, digest


def add(tree: FileTree, boot: BootState, lock: AbstractContextManager[object]) -> None:
    def refcount(name: str) -> str:
        with lock:
            return f"{modules.refcount(boot, name)}\n"

    def listing() -> str:
        with lock:
            return "".join(_proc_modules_line(boot, name) for name in reversed(boot.modules))

    for name, serial in boot.modules.items():
        folder, version = f"/sys/module/{name}", version_of(name, boot.nvidia_version)
        values = {"initstate": "live", "srcversion": source_version(name, version)}
        tree.add_attributes(folder, values | ({"version": version} if version else {}))
        tree.serials[folder] = serial
        tree.add(f"{folder}/refcnt", File(show=partial(refcount, name)))
        tree.folder(f"{folder}/holders")
        for holder in modules.holders(boot, name):
            tree.add_link(f"{folder}/holders/{holder}", f"/sys/module/{holder}")
    tree.add("/proc/modules", File(show=listing))

    aliases = [
        f"alias vfio_pci:{MODULES[name].vfio_alias} {name}"
        for name in modules.available(boot)
        if MODULES[name].vfio_alias
    ]
    if "nvidia" in modules.available(boot):
        aliases.append("alias char-major-195-* nvidia")
    text = "\n".join(["# Aliases extracted from modules themselves.", *aliases])
    tree.add(f"/usr/lib/modules/{boot.spec.kernel}/modules.alias", attribute(text))


def version_of(name: str, nvidia: str) -> str | None:
    """Return a module's version. NVIDIA's modules have the driver's version, `nvidia`."""
    return nvidia if MODULES[name].flavours else MODULES[name].version


def source_version(name: str, version: str | None) -> str:
    return digest(name, version).hex()[:23].upper()


def _proc_modules_line(boot: BootState, name: str) -> str:
    holders = "".join(f"{holder}," for holder in modules.holders(boot, name)) or "-"
    return f"{name} 65536 {modules.refcount(boot, name)} {holders} Live 0x0000000000000000\n"
