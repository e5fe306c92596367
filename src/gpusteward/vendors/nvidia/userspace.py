"""Finds the user-space driver, on the host or in a driver container, and runs its programs."""

import platform
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

from gpusteward.host import ldcache, modules
from gpusteward.host.base import Host
from gpusteward.vendors.nvidia import procfs
from gpusteward.vendors.types import TASK_TIMEOUT, HostContext

CUDA = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"
VGPU_MODULE = "nvidia_vgpu_vfio"
PID_FILE = "/run/nvidia/nvidia-driver.pid"  # a driver container writes it before it loads modules
SOCKETS = ("/run/nvidia-persistenced/socket", "/run/nvidia-fabricmanager/socket")
# It marks the module under any name, such as Debian's nvidia-current.
MODULE_ALIAS = "alias char-major-195-"

# GKE installs only the driver's own files here: bin, lib64, firmware and vulkan.
GKE_ROOT = "/home/kubernetes/bin/nvidia"
MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
LIBRARY_FOLDERS = (
    f"{MULTIARCH}/nvidia/current",  # Debian
    MULTIARCH,
    "/usr/lib64",
    MULTIARCH.removeprefix("/usr"),
    "/lib64",
    "/usr/lib",
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/local/lib",
    "/usr/lib/nvidia/tesla",  # Bottlerocket
    "/usr/local/nvidia/lib64",  # in a pod on GKE
)
_PROGRAM_FOLDERS = (
    *("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin"),
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
)
_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")


@dataclass(frozen=True)
class UserspaceDriver:
    """Where the driver's libraries, programs and device nodes are."""

    root: str = "/"
    folder: str = ""  # of the libraries, under the root; empty if none were found
    version: str = ""  # of the libraries
    dev_root: str = ""  # the folder on the host that has the driver's /dev

    def host_path(self, path: str) -> str:
        """Return the host's name for a path under the root."""
        return self.root.rstrip("/") + path

    @property
    def program_folders(self) -> tuple[str, ...]:
        """The usual folders, and then the `bin` beside the libraries."""
        beside = posixpath.join(posixpath.dirname(self.folder) or "/", "bin")
        return tuple(dict.fromkeys((*_PROGRAM_FOLDERS, beside)))


def find_driver(context: HostContext) -> UserspaceDriver:
    """Locate the driver. Libraries that match the loaded module come first, then the host's own."""
    loaded_version, fallback = procfs.module_version(context.host), None
    for candidate in _candidates(context):
        if _is_stray(context.host, candidate, loaded_version):
            continue
        if candidate.version == loaded_version or not loaded_version:
            return candidate
        fallback = fallback or candidate
    return fallback or UserspaceDriver()


def missing_library_message(context: HostContext, driver: UserspaceDriver, name: str) -> str:
    if driver.folder:
        return f"{name} is not beside {NVML}; searched {driver.host_path(driver.folder)}"
    folders, roots = ", ".join(LIBRARY_FOLDERS), ", ".join(_roots(context))
    return f"{name} was not found; searched {folders} and the linker cache under {roots}"


def find_program(host: Host, driver: UserspaceDriver, name: str) -> str | None:
    """Return the file of one of the driver's programs, as a path on the host."""
    files = (host.locate(f"{folder}/{name}", driver.root) for folder in driver.program_folders)
    return next(filter(None, files), None)


def program_environment(host: Host, driver: UserspaceDriver) -> tuple[str, dict[str, str]]:
    """Return the root in which the driver's programs run, and their environment variables.

    A root that holds only the driver's files, as on GKE, has no C library. Its programs then run
    on the host's, and are told where their own libraries are.
    """
    root, folders = driver.root, driver.program_folders
    if root == "/" or from_container(host, driver) or _has_c_library(host, root):
        return root, {"PATH": ":".join(folders)}
    path = ":".join((*map(driver.host_path, folders), *folders))
    return "/", {"PATH": path, "LD_LIBRARY_PATH": driver.host_path(driver.folder)}


async def run(context: HostContext, *argv: str) -> str:
    """Run one of the driver's programs, and return its output. Raises HostError."""
    root, env = program_environment(context.host, find_driver(context))
    return await context.host.execute(argv, root=root, env=env, deadline=TASK_TIMEOUT)


def from_container(host: Host, driver: UserspaceDriver) -> bool:
    """Whether a driver container brought this driver.

    A root of its own is not enough: some systems install the driver for good under /opt/nvidia.
    """
    volatile = driver.root.startswith(("/run/", "/var/run/"))
    return driver.root != "/" and (volatile or bool(find_program(host, driver, "nvidia-driver")))


def serves_vgpus(host: Host, driver: UserspaceDriver) -> bool:
    """Whether this is a vGPU host driver, which has no CUDA and cannot serve containers."""
    if modules.loaded(host, VGPU_MODULE):
        return True
    return bool(driver.folder and find_program(host, driver, "nvidia-vgpu-mgr"))


def daemon_sockets(host: Host, driver: UserspaceDriver) -> list[str | None]:
    """Return the host path of each socket that the driver's daemons can have; None if it is absent.

    Sockets come and go with their daemons, and a mount of a missing socket stops a container.
    """
    return [host.locate(var + path, driver.root) for path in SOCKETS for var in ("", "/var")]


def persistence_daemon_runs(host: Host, driver: UserspaceDriver) -> bool:
    listens = any("persistenced" in (socket or "") for socket in daemon_sockets(host, driver))
    return listens or from_container(host, driver)  # a driver container always starts it


def _roots(context: HostContext) -> list[str]:
    return list(dict.fromkeys(("/", context.driver_root.rstrip("/") or "/", GKE_ROOT)))


def _candidates(context: HostContext) -> Iterator[UserspaceDriver]:
    """Yield each copy of NVML: those in the usual folders, and then those in a linker cache."""
    host, roots = context.host, _roots(context)

    def folders() -> Iterator[tuple[str, str]]:
        yield from ((root, folder) for root in roots for folder in LIBRARY_FOLDERS)
        for root in roots:
            yield from ((root, folder) for folder in ldcache.folders(host, root, NVML))

    seen = set()
    for root, folder in folders():
        if (library := host.locate(f"{folder}/{NVML}", root)) and library not in seen:
            seen.add(library)
            real_folder = posixpath.relpath(posixpath.dirname(library), root)
            version = library.rpartition(".so.")[2]
            yield UserspaceDriver(root, f"/{real_folder}", version, _dev_root(host, root))


def _is_stray(host: Host, driver: UserspaceDriver, loaded_version: str) -> bool:
    """Whether these are libraries on a host with no kernel module, as a package may leave them.

    A driver container may replace what is not a host's driver, so in doubt they are not stray.
    """
    if driver.root != "/":
        return False
    if driver.version == loaded_version and not host.find(PID_FILE):
        return False  # the host has loaded their module
    aliases = modules.alias_table(host)
    return bool(aliases) and MODULE_ALIAS not in aliases


def _dev_root(host: Host, root: str) -> str:
    """Return `root` if the driver keeps its device nodes there; empty if it uses the host's.

    A driver container that has only lost its nvidiactl still keeps its own nodes.
    """
    if root == "/" or not host.find(f"{root}/dev"):
        return ""
    if host.find(f"{root}/dev/nvidiactl"):
        return root
    if not from_container(host, UserspaceDriver(root)):
        return ""
    has_others = any(name.startswith("nvidia") for name in host.names(f"{root}/dev"))
    return root if has_others or not host.find("/dev/nvidiactl") else ""


def _has_c_library(host: Host, root: str) -> bool:
    return any(host.locate(loader, root) for loader in _LOADERS)
