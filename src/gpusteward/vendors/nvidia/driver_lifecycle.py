"""Tells which driver a node has, and clears the way for a driver container."""

from collections.abc import Hashable
from dataclasses import replace

from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.host import modules
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.nvidia import hooks, rdma, userspace, vgpu_manager
from gpusteward.vendors.nvidia.userspace import Driver
from gpusteward.vendors.types import HostContext

_VALIDATIONS = "/run/nvidia/validations"
_DRIVER_READY = f"{_VALIDATIONS}/driver-ready"
_TOOLKIT_READY = f"{_VALIDATIONS}/toolkit-ready"
_MANAGER_READY = f"{_VALIDATIONS}/vgpu-manager-ready"
_HOST_MANAGER_READY = f"{_VALIDATIONS}/host-vgpu-manager-ready"
NOTICES = (_DRIVER_READY, _TOOLKIT_READY, _MANAGER_READY, _HOST_MANAGER_READY)

# What a driver container writes, and leaves behind if it is killed.
_DAEMONS_STATUS = f"{_VALIDATIONS}/.driver-daemons-status"
_PROBE_PASSED = f"{_VALIDATIONS}/.driver-ctr-ready"
_FILES = (userspace.PID_FILE, _DAEMONS_STATUS, _PROBE_PASSED)
_VGPU_PID_FILE = "/run/nvidia/nvidia-vgpu-manager.pid"
# It outlives a clean stop too, where it is in nobody's way: it only counts with the module loaded.
_STATE_FILE = "/run/nvidia/nvidia-driver.state"
_MANAGER_PID_FILE = "/var/run/nvidia-vgpu-mgr/nvidia-vgpu-mgr.pid"  # under its root

# Each comes before those that it depends on.
_MODULES = (
    *("nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia_peermem", "nvidia_fs", "gdrdrv"),
    *(userspace.VGPU_MODULE, "nvidia", "nouveau", "nova", "nova_core"),
)


def installation(context: HostContext) -> Installation:
    host, found = context.host, userspace.find_driver(context)
    on_host = bool(found.folder) and not userspace.from_container(host, found)
    known = Installation(version=userspace.module_version(host))
    if not on_host:
        digest = (host.text(_STATE_FILE) or "") if modules.loaded(host, "nvidia") else ""
        known = replace(
            known, in_the_way=_in_the_way(context), digest=digest, awaits=rdma.awaited(context)
        )
    if not found.folder:
        return known
    root, env = userspace.program_setting(host, found)
    vgpu = userspace.serves_vgpus(host, found)
    ready = modules.loaded(host, userspace.VGPU_MODULE if vgpu else "nvidia") and (
        on_host or _container_serves(host, found, vgpu=vgpu)
    )
    return replace(
        known,
        mode=VGPU if vgpu else CONTAINER,
        on_host=on_host,
        ready=ready,
        libraries=found.on_host(found.folder),
        root=root,
        env=env,
        ready_files=_notices(context, found, vgpu=vgpu) if ready else {},
    )


def container_run(host: Host, found: Driver) -> Hashable:
    """Identify this run of a driver container, which may find its modules loaded already.

    Pids are reused, and are always the same in a PID namespace. A root is mounted anew each time.
    """
    root = host.locate(found.root)
    lines = (line.split(" ") for line in (host.text("/proc/1/mountinfo") or "").splitlines())
    # Its id and device, and the options, which name the container's own layer.
    mounts = tuple((each[0], each[2], each[-1]) for each in lines if each[4:5] == [root])
    return mounts, host.text(userspace.PID_FILE), host.text(_VGPU_PID_FILE)


async def clear(context: HostContext) -> None:
    host, found = context.host, installation(context)
    in_the_way = found.in_the_way
    # First, or after a failure half-way the next container would not load what has been unloaded.
    if not found.on_host and host.find(_STATE_FILE):
        _remove(host, _STATE_FILE)
    for name in _MODULES:
        if name in in_the_way:
            await modules.unload(host, name)
    if context.driver_root in in_the_way:
        await modules.unmount(host, context.driver_root)
    for path in _FILES:
        if path in in_the_way:
            _remove(host, path)


def _remove(host: Host, path: str) -> None:
    try:
        host.remove_file(path)
    except OSError as error:
        raise HostError(f"cannot remove {path}: {error.strerror}") from error


def _container_serves(host: Host, found: Driver, *, vgpu: bool) -> bool:
    """A container publishes its root once the driver has started, but the root outlives it."""
    if vgpu:
        pid = _manager_pid(host, found)
        return bool(pid) and not vgpu_manager.is_starting(host, pid)
    started = host.text(_DAEMONS_STATUS) in (None, "Ready")  # older images write no status
    names = ("nvidia-driver", userspace.PERSISTENCE_DAEMON)
    return started and bool(_find_process(host, userspace.PID_FILE, *names))


def manager_is_starting(host: Host, found: Driver) -> bool:
    """Whether a vGPU manager's container has yet to enable its VFs. No GPU may be opened then."""
    pid = _manager_pid(host, found) if userspace.from_container(host, found) else ""
    return bool(pid) and vgpu_manager.is_starting(host, pid)


def _manager_pid(host: Host, found: Driver) -> str:
    return _find_process(host, host.locate(_MANAGER_PID_FILE, found.root), vgpu_manager.DAEMON)


def _find_process(host: Host, pid_file: str | None, *names: str) -> str:
    """Return its pid, or "". The file spares a search, unless it is of another PID namespace."""

    def is_named(pid: str) -> bool:
        return pid.isdecimal() and host.text(f"/proc/{pid}/comm") in names

    noted = (pid_file and host.text(pid_file)) or ""
    return noted if is_named(noted) else next(filter(is_named, host.names("/proc")), "")


def _in_the_way(context: HostContext) -> tuple[str, ...]:
    host, root = context.host, context.driver_root
    return (
        *(name for name in _MODULES if modules.loaded(host, name)),
        *([root] if root.strip("/") and modules.mounted(host, root) else []),
        *(path for path in _FILES if host.find(path)),
    )


def _notices(context: HostContext, found: Driver, *, vgpu: bool) -> dict[str, str]:
    if vgpu:
        return {_HOST_MANAGER_READY if found.root == "/" else _MANAGER_READY: ""}

    def in_container(root: str) -> str:
        if root != "/" and root == context.driver_root.rstrip("/"):
            return "/driver-root"
        return f"/host{root}".rstrip("/")

    dev_root = found.dev_root or "/"
    variables = {
        "IS_HOST_DRIVER": str(found.root == "/").lower(),
        "NVIDIA_DRIVER_ROOT": found.root,
        "DRIVER_ROOT_CTR_PATH": in_container(found.root),
        "NVIDIA_DEV_ROOT": dev_root,
        "DEV_ROOT_CTR_PATH": in_container(dev_root),
    }
    notices = {_DRIVER_READY: "".join(f"{name}={value}\n" for name, value in variables.items())}
    return notices | ({_TOOLKIT_READY: ""} if hooks.hook_program(context.host) else {})
