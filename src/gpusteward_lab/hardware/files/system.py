"""The files of the host as a whole: its OS release, mounts, device majors and the like."""

import posixpath

from gpusteward_lab.hardware import driver_layouts
from gpusteward_lab.hardware.file_tree import File, FileTree, Folder, Link, attribute
from gpusteward_lab.hardware.files.processes import INITIAL_PID_NAMESPACE, PID_NAMESPACE
from gpusteward_lab.hardware.kernel.telemetry import host_memory_used
from gpusteward_lab.hardware.spec import MachineSpec
from gpusteward_lab.hardware.state import DRIVER_ROOT, BootState

# In process a compiled file is only the start of an ELF header: 64 bits, little-endian, x86-64.
_ELF = b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + b"\x03\x00\x3e\x00"
_FOLDERS = ("/dev", "/run", "/usr/bin", "/usr/lib/x86_64-linux-gnu", "/sys/devices/platform")
_OS_NAMES = {
    "debian": "Debian GNU/Linux",
    "rhel": "Red Hat Enterprise Linux",
    "rocky": "Rocky Linux",
    "sles": "SUSE Linux Enterprise Server",
}


def add(tree: FileTree, boot: BootState) -> None:
    for path, target in boot.spec.layout.links.items():
        tree.folder(posixpath.normpath(posixpath.join(posixpath.dirname(path), target)))
        tree.add(path, Link(target))
    for path in _FOLDERS:
        tree.add(path, Folder())
    add_root(tree, "")
    for name in ("umount", "nsenter"):
        tree.add(f"/usr/bin/{name}", program())
    tree.add(f"/var/log/pods/kube-system_kube-proxy_{'0' * 32}", Folder())
    tree.add("/proc/1/comm", attribute("systemd"))
    tree.add(PID_NAMESPACE, INITIAL_PID_NAMESPACE)
    tree.add("/proc/1/mountinfo", attribute(_mounts(boot)))
    if boot.container_pid:
        tree.add(f"/proc/{boot.container_pid}/comm", attribute("nvidia-driver"))
    tree.add("/proc/devices", attribute(_device_majors(boot)))
    available = max(120_000_000 - (host_memory_used(boot) >> 10), 0)
    meminfo = f"MemTotal:       125506464 kB\nMemAvailable:   {available} kB"
    tree.add("/proc/meminfo", attribute(meminfo))
    tree.add("/proc/sys/kernel/osrelease", attribute(boot.spec.kernel))
    tree.add("/proc/sys/kernel/random/boot_id", attribute(boot.id))
    # A driver container's pod mounts these.
    tree.add("/etc/os-release", attribute(_os_release(boot.spec)))
    tree.add("/sys/fs/cgroup", Folder())
    tree.add("/sys/module/firmware_class/parameters/path", attribute(""))
    dmi = "/sys/devices/virtual/dmi/id"
    tree.add_attributes(dmi, {"sys_vendor": "gpusteward", "product_name": "Lab Server"})
    tree.add_link("/sys/class/dmi/id", dmi)
    online = "0-1" if boot.topology.sockets > 1 else "0"
    tree.add_attributes("/sys/devices/system/node", {"online": online})


def program(artifact: str = "host-program", strings: bytes = b"") -> File:
    """Return a program or a library. On a full node, the compiled shim `artifact` replaces it."""
    return File(_ELF + strings, 0o755, artifact=artifact)


def add_root(tree: FileTree, root: str) -> None:
    """Add what the host and a driver container both have: a merged /usr, a loader and kmod."""
    for name in ("lib", "lib64", "bin", "sbin"):
        tree.add(f"{root}/{name}", Link(f"usr/{name}"))
    tree.add(f"{root}/usr{driver_layouts.LOADER}", File(_ELF, 0o755))
    for name in ("modinfo", "modprobe", "rmmod"):
        tree.add(f"{root}/usr/sbin/{name}", program())


def _os_release(spec: MachineSpec) -> str:
    name, version = _OS_NAMES.get(spec.os_id, spec.os_id.title()), spec.os_version
    return f'PRETTY_NAME="{name} {version}"\nNAME="{name}"\nID={spec.os_id}\nVERSION_ID="{version}"'


def _mounts(boot: BootState) -> str:
    mounts = [("/", "ext4"), ("/dev", "devtmpfs"), ("/proc", "proc"), ("/sys", "sysfs")]
    mounts.append(("/run", "tmpfs"))
    if boot.container_flavour:
        mounts += [(DRIVER_ROOT, "overlay"), (f"{DRIVER_ROOT}/dev", "tmpfs")]
    ids = {path: number for number, (path, _) in enumerate(mounts, 20)}
    if boot.container_flavour:
        ids |= {path: ids[path] + 2 * boot.container_mount for path, _ in mounts[-2:]}
    above = {DRIVER_ROOT: "/run", f"{DRIVER_ROOT}/dev": DRIVER_ROOT}
    return "\n".join(
        f"{ids[path]} {ids[above.get(path, '/')]} 0:{ids[path]} / {path} rw - {kind} {kind} rw"
        for path, kind in mounts
    )


def _device_majors(boot: BootState) -> str:
    majors = boot.majors
    characters = [(1, "mem"), (5, "/dev/tty"), (136, "pts"), (majors.drm, "drm")]
    characters += [(majors.misc, "misc"), (majors.mei, "mei")]
    by_module = {
        "amdgpu": [(majors.kfd, "kfd")],
        "nvidia": [
            (majors.nvidia, "nvidia"),
            (majors.nvidia, "nvidiactl"),
            (majors.caps, "nvidia-caps"),
        ],
        "nvidia_modeset": [(majors.nvidia, "nvidia-modeset")],
        "nvidia_uvm": [(majors.uvm, "nvidia-uvm")],
        "vfio": [(majors.vfio_group, "vfio")]
        + [(majors.vfio_device, "vfio-dev")] * boot.spec.iommufd,
    }
    characters += [row for module in boot.modules for row in by_module.get(module, ())]
    # Block devices are numbered apart, so one of them may share a GPU driver's major.
    blocks = [(7, "loop"), (8, "sd"), (majors.uvm, "device-mapper"), (259, "blkext")]
    return "\n\n".join(
        "\n".join([title, *(f"{major:3} {name}" for major, name in sorted(rows))])
        for title, rows in (("Character devices:", characters), ("Block devices:", blocks))
    )
