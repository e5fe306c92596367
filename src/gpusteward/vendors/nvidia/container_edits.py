"""The driver's files that a container is given: those that NVIDIA's container toolkit gives.

The toolkit mounts each library once, and its hooks then make the links. A mount for each name
does the same with no hook.
"""

import platform
import posixpath
import re
from collections.abc import Iterator

from gpusteward.host.base import Host
from gpusteward.vendors.nvidia.layout import MULTIARCH, Driver
from gpusteward.vendors.types import Mount

# An image's loader looks in one of these without any help from its cache.
CONTAINER_FOLDERS = (MULTIARCH, "/usr/lib64")
SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")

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


def driver_files(host: Host, driver: Driver) -> list[Mount]:
    libraries, others = _libraries(host, driver), _other_files(host, driver)
    named = _libraries_named_by_path(host, libraries, others)
    # A runtime refuses two mounts at one path.
    return list({mount.path: mount for mount in (*named, *libraries, *others)}.values())


def _libraries(host: Host, driver: Driver) -> list[Mount]:
    """Mount each library under its own name and under the names of its links."""
    sources: dict[str, str] = {}  # by the name in the container
    # Debian keeps the libraries that have rivals in a folder of their own, and the rest above it.
    above = re.sub(r"(?<=-linux-gnu)/nvidia/[^/]+$", "", driver.folder)
    vdpau = f"{driver.folder}/vdpau"
    for folder in dict.fromkeys((driver.folder, above, vdpau)):
        for name in filter(re.compile("lib.*(cuda|nv)").match, host.names(driver.on_host(folder))):
            source = host.locate(f"{folder}/{name}", driver.root) or ""
            file = posixpath.basename(source)
            if file.endswith(f".so.{driver.version}") or _OWN_VERSION.fullmatch(file):
                own_names = () if folder == vdpau else (name, file)
                for alias in filter(None, (*own_names, _EXTRA_NAMES.get(_library_key(source)))):
                    sources.setdefault(alias, source)
    return [
        Mount(_library_key(source), f"{folder}/{name}", source)
        for name, source in sources.items()
        for folder in CONTAINER_FOLDERS
    ]


def _library_key(source: str) -> str:
    return posixpath.basename(source).partition(".so")[0] + ".so"


def _libraries_named_by_path(
    host: Host, libraries: list[Mount], others: list[Mount]
) -> Iterator[Mount]:
    """A loader's JSON file may name a library by its path on the host, so mount it there too."""
    by_name = {posixpath.basename(mount.path): mount for mount in libraries}
    for config in (mount for mount in others if mount.path.endswith(".json")):
        for path in re.findall(r'"library_path"\s*:\s*"(/[^"]+)"', host.text(config.source) or ""):
            if library := by_name.get(posixpath.basename(path)):
                yield Mount(library.key, path, library.source)


def _other_files(host: Host, driver: Driver) -> list[Mount]:
    candidates = {  # by the path in the container
        f"/usr/bin/nvidia-{name}": [f"{folder}/nvidia-{name}" for folder in driver.program_folders]
        for name in _PROGRAMS
    }
    candidates |= _firmware(host, driver) | _xorg_modules(host, driver)
    for name in _CONFIG_FILES:
        # Vulkan would count the GPUs twice if an image had the same file under /etc.
        inside = "/etc" if name.startswith(("vulkan", "OpenCL")) else "/usr/share"
        candidates[f"{inside}/{name}"] = [f"{folder}/{name}" for folder in _CONFIG_FOLDERS]
    candidates |= {socket: [socket, f"/var{socket}"] for socket in SOCKETS}

    mounts = []
    for path, places in candidates.items():
        sources = (host.locate(place, driver.root) for place in places)
        if source := next(filter(None, sources), None):
            key = path.replace(f"/{driver.version}", "").strip("/").replace("/", "-")
            mounts.append(Mount(key, path, source, read_only=path not in SOCKETS))
    return mounts


def _firmware(host: Host, driver: Driver) -> dict[str, list[str]]:
    """Look where the kernel does, and then where GKE keeps it."""
    release, own = host.text("/proc/sys/kernel/osrelease"), f"nvidia/{driver.version}"
    tops = (
        host.text("/sys/module/firmware_class/parameters/path"),
        *(f"/lib/firmware/updates/{release}", "/lib/firmware/updates"),
        *(f"/lib/firmware/{release}", "/lib/firmware", "/firmware"),
    )
    for top in filter(None, tops):
        if folder := host.locate(f"{top}/{own}", driver.root):
            names = host.names(folder)
            return {f"/lib/firmware/{own}/{name}": [f"{top}/{own}/{name}"] for name in names}
    return {}


def _xorg_modules(host: Host, driver: Driver) -> dict[str, list[str]]:
    """They keep their paths, which the X server's configuration may name."""
    tops = (driver.folder, "/usr/lib", "/usr/lib64")
    folders = [f"{top}/{folder}" for top in tops for folder in _XORG_FOLDERS]
    modules = {}
    for name, suffix in (("nvidia_drv.so", ""), ("libglxserver_nvidia.so", f".{driver.version}")):
        for folder in folders:
            places = [f"{folder}/{name}{suffix}", f"{folder}/{name}"]
            if any(host.locate(place, driver.root) for place in places):
                modules[f"{folder}/{name}"] = places
                break
    return modules
