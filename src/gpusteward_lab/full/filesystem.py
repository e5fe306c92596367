"""Mounts a full node's files. All of this happens in the node's own mount namespace."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpusteward_lab import linux
from gpusteward_lab.full.boot_config import (
    HOST_ROOT,
    KERNEL_DIR,
    OS_RELEASE,
    RUNTIME_DIR,
    SHOWN_FOLDERS,
    BootConfig,
)
from gpusteward_lab.hardware.userspace import network_driver

# The kubelet rewrites these for the whole machine unless they already read as it wants.
_KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "kmsg": (1, 3),  # the kubelet insists on one, and the machine's log is not the node's
    "tty": (5, 0),
    "fuse": (10, 229),
}
_REPLACED = ("/run", "/var/lib", "/var/log", "/dev")


def prepare(config: BootConfig) -> None:
    """Give the node its own /proc, /run, /var, /dev and /etc."""
    linux.mount("proc", "/proc", "proc")
    with _preserving(config.needed):
        Path(config.disk).mkdir(exist_ok=True)
        linux.bind(config.disk, "/var/lib")
        linux.mount_tmpfs("/var/log")
        linux.mount_tmpfs("/run")
        _replace_devices()
    # An overlay with no upper folder is read-only. The link avoids having to escape the path.
    Path("/run/node").mkdir()
    Path("/run/node/etc").symlink_to(config.etc)
    linux.mount("overlay", "/etc", "overlay", linux.MS_RDONLY, "lowerdir=/run/node/etc:/etc")
    for name, value in _KUBELET_SYSCTLS.items():
        _mask_sysctl(name, f"{value}\n")
    for folder in (HOST_ROOT, KERNEL_DIR, RUNTIME_DIR, "/run/cdi"):
        Path(folder).mkdir()
    for name in SHOWN_FOLDERS:
        Path(KERNEL_DIR, name).mkdir()
    # So that later mounts reach the hostPath volumes of running pods.
    linux.mount("none", "/", flags=linux.MS_REC | linux.MS_SHARED)


def join_hardware() -> None:
    """Make the node and its simulated host look like one machine."""
    boot_id = "kernel/random/boot_id"
    _mask_sysctl(boot_id, Path(HOST_ROOT, "proc/sys", boot_id).read_text())
    linux.bind(HOST_ROOT + OS_RELEASE, OS_RELEASE)  # where the kubelet finds its osImage
    # Pods mount this folder, so it must not go when the simulated network driver empties it.
    if (network := Path(HOST_ROOT + network_driver.READY_FILE).parent).exists():
        (network / ".lab-keep").touch()
    for folder in (RUNTIME_DIR, "/var/log/pods"):
        for path in (folder, HOST_ROOT + folder):
            os.makedirs(path, exist_ok=True)
        linux.bind(folder, HOST_ROOT + folder)


def _mask_sysctl(name: str, text: str) -> None:
    """Mount a file over a sysctl, so that the node neither reads nor writes the machine's."""
    real, copy = Path("/proc/sys", name), Path("/run/node", name.replace("/", "."))
    if real.exists():
        copy.write_text(text)
        linux.bind(copy, real)


def _replace_devices() -> None:
    """Mount a minimal /dev. A privileged pod gets all of /dev, which must not be the machine's."""
    linux.mount_tmpfs("/dev")
    for name, numbers in _DEVICES.items():
        os.mknod(f"/dev/{name}", stat.S_IFCHR, os.makedev(*numbers))
        os.chmod(f"/dev/{name}", 0o666)
    Path("/dev/shm").mkdir()
    Path("/dev/pts").mkdir()
    linux.mount("devpts", "/dev/pts", "devpts", options="newinstance,ptmxmode=666")
    Path("/dev/ptmx").symlink_to("pts/ptmx")
    Path("/dev/fd").symlink_to("/proc/self/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        Path("/dev", name).symlink_to(f"fd/{number}")


@contextmanager
def _preserving(folders: list[str]) -> Iterator[None]:
    """Bind back these folders if the block mounts over them, such as a home under /run."""
    covered = {
        path: os.open(path, os.O_PATH)
        for path in sorted({Path(folder).resolve() for folder in folders})
        if any(path.is_relative_to(replaced) for replaced in _REPLACED)
    }
    yield
    for path, descriptor in covered.items():
        path.mkdir(parents=True, exist_ok=True)
        linux.mount(f"/proc/self/fd/{descriptor}", path, flags=linux.MS_BIND)
        os.close(descriptor)
