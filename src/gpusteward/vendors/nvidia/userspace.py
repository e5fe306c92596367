"""Finds the user-space driver, on the host or in a driver container, and runs its programs."""

import posixpath
from collections.abc import Iterator

from gpusteward.host import ldcache, modules
from gpusteward.host.base import Host
from gpusteward.host.devices import character_majors
from gpusteward.vendors.nvidia import container_edits, layout, permissions
from gpusteward.vendors.nvidia.layout import CUDA as CUDA
from gpusteward.vendors.nvidia.layout import MULTIARCH as MULTIARCH
from gpusteward.vendors.nvidia.layout import NVML as NVML
from gpusteward.vendors.nvidia.layout import Driver as Driver
from gpusteward.vendors.types import TASK_TIMEOUT, ContainerEdits, DeviceNode, HostContext

VGPU_MODULE = "nvidia_vgpu_vfio"
UVM_NODES = ("nvidia-uvm", "nvidia-uvm-tools")  # by minor
PERSISTENCE_DAEMON = "nvidia-persiste"  # the kernel cuts a process's name to 15 bytes
PID_FILE = "/run/nvidia/nvidia-driver.pid"  # a driver container writes it before it loads modules
# It marks the module under any name, such as Debian's nvidia-current.
MODULE_ALIAS = "alias char-major-195-"


def module_version(host: Host) -> str:
    return host.text("/sys/module/nvidia/version") or ""


def find_driver(context: HostContext) -> Driver:
    """Prefer the libraries that match the loaded module, and then the host's own."""
    loaded, fallback = module_version(context.host), None
    for candidate in _candidates(context):
        if _is_stray(context.host, candidate, loaded):
            continue
        if candidate.version == loaded or not loaded:
            return candidate
        fallback = fallback or candidate
    return fallback or Driver()


def _roots(context: HostContext) -> list[str]:
    return list(dict.fromkeys(("/", context.driver_root.rstrip("/") or "/", layout.GKE_ROOT)))


def _candidates(context: HostContext) -> Iterator[Driver]:
    """Yield each copy of NVML: those in the usual folders, and then those in a linker cache."""
    host, roots = context.host, _roots(context)

    def places() -> Iterator[tuple[str, str]]:
        yield from ((root, folder) for root in roots for folder in layout.LIBRARY_FOLDERS)
        for root in roots:
            yield from ((root, folder) for folder in ldcache.folders(host, root, NVML))

    seen = set()
    for root, folder in places():
        if (library := host.locate(f"{folder}/{NVML}", root)) and library not in seen:
            seen.add(library)
            real_folder = posixpath.relpath(posixpath.dirname(library), root)
            version = library.rpartition(".so.")[2]
            yield Driver(root, f"/{real_folder}", version, _dev_root(host, root))


def _is_stray(host: Host, driver: Driver, loaded: str) -> bool:
    """Whether these are libraries on a host with no kernel module, as a package may leave them.

    A driver container may replace what is not a host's driver, so in doubt they are not stray.
    """
    if driver.root != "/":
        return False
    if driver.version == loaded and not host.find(PID_FILE):
        return False  # the host has loaded their module
    aliases = modules.alias_table(host)
    return bool(aliases) and MODULE_ALIAS not in aliases


def _dev_root(host: Host, root: str) -> str:
    """Some roots have no nodes and use the host's. One that has lost nvidiactl is not such."""
    if root == "/" or not host.find(f"{root}/dev"):
        return ""
    if host.find(f"{root}/dev/nvidiactl"):
        return root
    if not from_container(host, Driver(root)):
        return ""
    has_others = any(name.startswith("nvidia") for name in host.names(f"{root}/dev"))
    return root if has_others or not host.find("/dev/nvidiactl") else ""


def program_setting(host: Host, driver: Driver) -> tuple[str, dict[str, str]]:
    """Return the root in which the driver's programs run, and their environment.

    A root that holds only the driver's files, as on GKE, has no C library. Its programs then run
    on the host's, and are told where their own libraries are.
    """
    root, folders = driver.root, driver.program_folders
    if root == "/" or from_container(host, driver) or layout.has_c_library(host, root):
        return root, {"PATH": ":".join(folders)}
    path = ":".join((*map(driver.on_host, folders), *folders))
    return "/", {"PATH": path, "LD_LIBRARY_PATH": driver.on_host(driver.folder)}


async def run(context: HostContext, *argv: str) -> str:
    """Run one of the driver's programs. Raises HostError."""
    root, env = program_setting(context.host, find_driver(context))
    return await context.host.execute(argv, root=root, env=env, deadline=TASK_TIMEOUT)


async def smi(context: HostContext, address: str, *words: str) -> str:
    return await run(context, "nvidia-smi", "-i", address, *words)


def has_program(host: Host, driver: Driver, name: str) -> bool:
    return layout.find_program(host, driver, name) is not None


def from_container(host: Host, driver: Driver) -> bool:
    """Some systems install the driver for good, but in a root of its own such as /opt/nvidia."""
    volatile = driver.root.startswith(("/run/", "/var/run/"))
    return driver.root != "/" and (volatile or has_program(host, driver, "nvidia-driver"))


def serves_vgpus(host: Host, driver: Driver) -> bool:
    """Whether this is a vGPU host driver, which has no CUDA and cannot serve containers."""
    if modules.loaded(host, VGPU_MODULE):
        return True
    return bool(driver.folder) and has_program(host, driver, "nvidia-vgpu-mgr")


def missing_library(context: HostContext, driver: Driver, name: str) -> str:
    if driver.folder:
        return f"{name} is not beside {NVML}; searched {driver.on_host(driver.folder)}"
    folders, roots = ", ".join(layout.LIBRARY_FOLDERS), ", ".join(_roots(context))
    return f"{name} was not found; searched {folders} and the linker cache under {roots}"


def _node(
    driver: Driver, name: str, key: str, major: int | None, minor: int, mode: int | None
) -> DeviceNode:
    numbers = None if major is None else (major, minor)
    return DeviceNode(key, f"/dev/{name}", f"{driver.dev_root}/dev/{name}", numbers, mode)


def _main_major(majors: dict[str, int]) -> int | None:
    return majors.get("nvidia") or majors.get("nvidia-frontend")


def gpu_node(
    driver: Driver, majors: dict[str, int], minor: int, mode: int | None = None
) -> DeviceNode:
    return _node(driver, f"nvidia{minor}", "nvidia", _main_major(majors), minor, mode)


def control_nodes(host: Host, driver: Driver) -> tuple[DeviceNode, ...]:
    majors, mode = character_majors(host), permissions.read(host).least
    main, uvm = _main_major(majors), majors.get("nvidia-uvm")
    nodes = [_node(driver, "nvidiactl", "nvidiactl", main, 255, mode)]
    uvm_mode = mode and mode & permissions.OPEN_TO_ALL  # the parameters do not add to theirs
    nodes += (_node(driver, name, name, uvm, n, uvm_mode) for n, name in enumerate(UVM_NODES))
    modeset = _node(driver, "nvidia-modeset", "nvidia-modeset", main, 254, mode)
    # Only graphics needs it, and headless hosts have none. A container always loads its module.
    brought = modules.loaded(host, "nvidia_modeset") and from_container(host, driver)
    if host.find(modeset.source) or (brought and mode is not None):
        nodes.append(modeset)
    return tuple(nodes)


def shared_access(host: Host, driver: Driver) -> ContainerEdits:
    files = container_edits.driver_files(host, driver) if driver.folder else []
    return ContainerEdits(control_nodes(host, driver), tuple(files))


def daemon_sockets(host: Host, driver: Driver) -> list[str | None]:
    """These come and go with their daemons, and a mount of a missing one stops a container."""
    return [
        host.locate(var + path, driver.root)
        for path in container_edits.SOCKETS
        for var in ("", "/var")
    ]


def persistence_daemon_runs(host: Host, driver: Driver) -> bool:
    listens = any("persistenced" in (each or "") for each in daemon_sockets(host, driver))
    return listens or from_container(host, driver)  # which always starts it
