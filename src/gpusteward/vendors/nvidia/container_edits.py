"""What a container is given besides a GPU's node: the driver's files, hooks, groups and aliases.

The files are those that NVIDIA's container toolkit gives. The toolkit mounts each library once,
and its hooks then make the links. A mount for each name does the same with no hook.
"""

import contextlib
import platform
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.devices import node_stat
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.nvidia import device_nodes
from gpusteward.vendors.nvidia.userspace import GKE_ROOT, MULTIARCH, SOCKETS, UserspaceDriver
from gpusteward.vendors.types import (
    ContainerEdits,
    DeviceNode,
    DiscoveredGpu,
    Discovery,
    Mount,
    Toolkit,
)

# An image's loader looks in one of these without any help from its cache.
_CONTAINER_FOLDERS = (MULTIARCH, "/usr/lib64")
# These carry their own versions; every other library of the driver ends in the driver's.
_OWN_VERSION = re.compile(r"libnvidia-(nvvm70|egl-[a-z0-9]+)\.so\.[\d.]+")
# Names that programs ask for, and that a host need not have.
_EXTRA_NAMES = {
    "libcuda.so": "libcuda.so",
    "libGLX_nvidia.so": "libGLX_indirect.so.0",
    "libnvidia-allocator.so": "gbm/nvidia-drm_gbm.so",
    "libnvidia-opticalflow.so": "libnvidia-opticalflow.so",
    "libnvidia-vulkan-producer.so": "libnvidia-vulkan-producer.so",
    "libvdpau_nvidia.so": "vdpau/libvdpau_nvidia.so.1",
}
_PROGRAMS = (
    *("smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server"),
    *("imex", "imex-ctl", "xconfig"),
)
# How the Vulkan, EGL and OpenCL loaders and the X server find the driver.
_CONFIG_FILES = (
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/09_nvidia_wayland2.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "egl/egl_external_platform.d/20_nvidia_xcb.json",
    "egl/egl_external_platform.d/20_nvidia_xlib.json",
    "vulkan/icd.d/nvidia_icd.json",
    f"vulkan/icd.d/nvidia_icd.{platform.machine()}.json",  # in some RPM packages
    "vulkan/icd.d/nvidia_layers.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
    "OpenCL/vendors/nvidia.icd",
    "nvidia/nvoptix.bin",
    "X11/xorg.conf.d/10-nvidia.conf",
    "X11/xorg.conf.d/nvidia-drm-outputclass.conf",
)
_CONFIG_FOLDERS = ("/etc", "/usr/local/share", "/usr/share", "")  # GKE's are in the root itself
_XORG_FOLDERS = (
    "nvidia/xorg",
    *("xorg/modules/drivers", "xorg/modules/extensions"),
    *("xorg/modules/updates/drivers", "xorg/modules/updates/extensions"),
)
_HOOK_PROGRAM = "nvidia-cdi-hook"
_HOOK_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit", f"{GKE_ROOT}/toolkit")
_WORLD_READ_WRITE = 0o006


def common_edits(host: Host, driver: UserspaceDriver) -> ContainerEdits:
    """Return the control nodes and the driver's files, which a container needs with any GPU."""
    mounts = _driver_files(host, driver) if driver.folder else ()
    return ContainerEdits(device_nodes.control_nodes(host, driver), mounts)


def libraries(host: Host, driver: UserspaceDriver) -> dict[str, str]:
    """Return the driver's libraries in the form of `View.libraries`."""
    return common_edits(host, driver).view().libraries


def hook_program(host: Host) -> str | None:
    """Return the path of the container toolkit's hook program. gpusteward has none of its own."""
    paths = (host.locate(f"{folder}/{_HOOK_PROGRAM}") for folder in _HOOK_FOLDERS)
    return next(filter(None, paths), None)


def toolkit(host: Host, driver: UserspaceDriver) -> Toolkit:
    """Describe the host's container toolkit, with those hooks that its version has."""
    folders = [word for folder in _CONTAINER_FOLDERS for word in ("--folder", folder)]
    update_ldcache = ("update-ldcache", *folders)
    hooks = (
        # From toolkit 1.17.5. It only edits the loader's configuration, so it goes first.
        ("enable-cuda-compat", f"--host-driver-version={driver.version}"),
        update_ldcache,
        ("disable-device-node-modification",),  # from 1.18
        ("update-application-profile",),  # from 1.20
    )
    program = hook_program(host)
    # An old program fails on a command that it lacks, and the container fails with it.
    binary = _read_program(host, program) if program else b""
    return Toolkit(
        cdi_kind="nvidia.gpusteward.io/gpu",
        hook_program=program,
        hook_name=_HOOK_PROGRAM,
        hooks=tuple(hook for hook in hooks if hook is update_ldcache or hook[0].encode() in binary),
        list_variable="NVIDIA_VISIBLE_DEVICES",
        list_nothing="void",
        # Triton looks for libcuda in the linker cache, unless it is told the folder.
        env_without_hooks=(("TRITON_LIBCUDA_PATH", MULTIARCH),),
    )


def with_groups_and_aliases(host: Host, discovery: Discovery) -> Discovery:
    """Return the discovery with `group` and `alias` set on each node that containers get."""

    def complete_edits(edits: ContainerEdits, address: str = "") -> ContainerEdits:
        nodes = (_with_group_and_alias(host, node, address) for node in edits.nodes)
        return replace(edits, nodes=tuple(nodes))

    def complete_gpu(gpu: DiscoveredGpu) -> DiscoveredGpu:
        address = gpu.function.address
        devices = (
            device if device.vfio else replace(device, edits=complete_edits(device.edits, address))
            for device in gpu.devices
        )
        return replace(gpu, devices=tuple(devices))

    return replace(
        discovery,
        common_edits=complete_edits(discovery.common_edits),
        gpus=tuple(map(complete_gpu, discovery.gpus)),
    )


def drm_fingerprint(
    host: Host, functions: Sequence[pci.Function]
) -> tuple[tuple[int | None, str], ...]:
    """Return the group and the alias of each DRM node of these GPUs.

    udev gives a DRM node its group and its links a moment after the kernel has made the node.
    """
    nodes = (
        _with_group_and_alias(host, node, function.address)
        for function in functions
        for node in drm_nodes(host, function.path)
    )
    return tuple((node.group, node.alias) for node in nodes)


def _with_group_and_alias(host: Host, node: DeviceNode, address: str) -> DeviceNode:
    try:
        file = node_stat(host, node.source)
    except OSError:
        return node  # the check of the nodes reports it
    open_to_all = file.mode & _WORLD_READ_WRITE == _WORLD_READ_WRITE
    by_path = f"/dev/dri/by-path/pci-{address}-{node.key}"
    return replace(
        node,
        group=file.group if file.group and not open_to_all else None,
        alias=by_path if node.path.startswith("/dev/dri/") and host.find(by_path) else "",
    )


def _read_program(host: Host, program: str) -> bytes:
    content = b""
    for path in (program, f"{program}.real"):  # NVIDIA's operator installs a wrapper
        with contextlib.suppress(OSError):
            content += host.read_bytes(path)
    return content


def _driver_files(host: Host, driver: UserspaceDriver) -> tuple[Mount, ...]:
    library_mounts, others = _library_mounts(host, driver), _other_mounts(host, driver)
    named = _libraries_named_by_path(host, library_mounts, others)
    # A runtime refuses two mounts at one path.
    return tuple({mount.path: mount for mount in (*named, *library_mounts, *others)}.values())


def _library_mounts(host: Host, driver: UserspaceDriver) -> list[Mount]:
    """Return a mount for each library under its own name, and under the names of its links."""
    sources: dict[str, str] = {}  # by the name in the container
    # Debian keeps the libraries that have alternatives in a folder of their own, the rest above it.
    above = re.sub(r"(?<=-linux-gnu)/nvidia/[^/]+$", "", driver.folder)
    vdpau = f"{driver.folder}/vdpau"
    for folder in dict.fromkeys((driver.folder, above, vdpau)):
        names = host.names(driver.host_path(folder))
        for name in filter(re.compile("lib.*(cuda|nv)").match, names):
            source = host.locate(f"{folder}/{name}", driver.root) or ""
            file = posixpath.basename(source)
            if file.endswith(f".so.{driver.version}") or _OWN_VERSION.fullmatch(file):
                host_names = () if folder == vdpau else (name, file)
                for alias in filter(None, (*host_names, _EXTRA_NAMES.get(_library_key(source)))):
                    sources.setdefault(alias, source)
    return [
        Mount(_library_key(source), f"{folder}/{name}", source)
        for name, source in sources.items()
        for folder in _CONTAINER_FOLDERS
    ]


def _library_key(source: str) -> str:
    return posixpath.basename(source).partition(".so")[0] + ".so"


def _libraries_named_by_path(
    host: Host, library_mounts: list[Mount], others: list[Mount]
) -> Iterator[Mount]:
    """Yield a further mount for each library that a loader's JSON file names by its host path."""
    by_name = {posixpath.basename(mount.path): mount for mount in library_mounts}
    for config in (mount for mount in others if mount.path.endswith(".json")):
        for path in re.findall(r'"library_path"\s*:\s*"(/[^"]+)"', host.text(config.source) or ""):
            if library := by_name.get(posixpath.basename(path)):
                yield Mount(library.key, path, library.source)


def _other_mounts(host: Host, driver: UserspaceDriver) -> list[Mount]:
    """Return mounts for the programs, firmware, X modules, configuration files and sockets."""
    candidates = {  # where to look under the driver's root, by the path in the container
        f"/usr/bin/nvidia-{name}": [f"{folder}/nvidia-{name}" for folder in driver.program_folders]
        for name in _PROGRAMS
    }
    candidates |= _firmware_candidates(host, driver) | _xorg_candidates(host, driver)
    for name in _CONFIG_FILES:
        # Vulkan would count the GPUs twice if an image had the same file under /etc.
        inside = "/etc" if name.startswith(("vulkan", "OpenCL")) else "/usr/share"
        candidates[f"{inside}/{name}"] = [f"{folder}/{name}" for folder in _CONFIG_FOLDERS]
    candidates |= {socket: [socket, f"/var{socket}"] for socket in SOCKETS}
    mounts = []
    for path, locations in candidates.items():
        sources = (host.locate(location, driver.root) for location in locations)
        if source := next(filter(None, sources), None):
            key = path.replace(f"/{driver.version}", "").strip("/").replace("/", "-")
            mounts.append(Mount(key, path, source, read_only=path not in SOCKETS))
    return mounts


def _firmware_candidates(host: Host, driver: UserspaceDriver) -> dict[str, list[str]]:
    """Find the driver's firmware where the kernel looks for it, or else where GKE keeps it."""
    release, ours = host.text("/proc/sys/kernel/osrelease"), f"nvidia/{driver.version}"
    bases = (
        host.text("/sys/module/firmware_class/parameters/path"),
        *(f"/lib/firmware/updates/{release}", "/lib/firmware/updates"),
        *(f"/lib/firmware/{release}", "/lib/firmware", "/firmware"),
    )
    for base in filter(None, bases):
        if folder := host.locate(f"{base}/{ours}", driver.root):
            names = host.names(folder)
            return {f"/lib/firmware/{ours}/{name}": [f"{base}/{ours}/{name}"] for name in names}
    return {}


def _xorg_candidates(host: Host, driver: UserspaceDriver) -> dict[str, list[str]]:
    """Find the X server's modules. They keep their paths, which its configuration may name."""
    bases = (driver.folder, "/usr/lib", "/usr/lib64")
    folders = [f"{base}/{folder}" for base in bases for folder in _XORG_FOLDERS]
    modules = {}
    for name, suffix in (("nvidia_drv.so", ""), ("libglxserver_nvidia.so", f".{driver.version}")):
        for folder in folders:
            locations = [f"{folder}/{name}{suffix}", f"{folder}/{name}"]
            if any(host.locate(location, driver.root) for location in locations):
                modules[f"{folder}/{name}"] = locations
                break
    return modules
