"""NVIDIA's `DriverManager`: detect the driver, unload it, and take single GPUs off it and back."""

import asyncio
import contextlib
import os
import re
from collections.abc import Hashable
from dataclasses import replace

from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.host import modules, pci
from gpusteward.host.base import Host, HostError
from gpusteward.host.holders import some_are_hidden
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.nvidia import container_edits, processes, procfs, rdma, smi, userspace
from gpusteward.vendors.nvidia.userspace import UserspaceDriver
from gpusteward.vendors.types import HostContext

# The agent writes these for NVIDIA's containers, which wait for them.
_VALIDATIONS = "/run/nvidia/validations"
_DRIVER_READY = f"{_VALIDATIONS}/driver-ready"
_TOOLKIT_READY = f"{_VALIDATIONS}/toolkit-ready"
_MANAGER_READY = f"{_VALIDATIONS}/vgpu-manager-ready"
_HOST_MANAGER_READY = f"{_VALIDATIONS}/host-vgpu-manager-ready"

# A driver container writes these, and leaves them behind if it is killed.
_DAEMONS_STATUS = f"{_VALIDATIONS}/.driver-daemons-status"
_CONTAINER_FILES = (userspace.PID_FILE, _DAEMONS_STATUS, f"{_VALIDATIONS}/.driver-ctr-ready")
_VGPU_CONTAINER_PID_FILE = "/run/nvidia/nvidia-vgpu-manager.pid"
_VGPU_DAEMON_PID_FILE = "/var/run/nvidia-vgpu-mgr/nvidia-vgpu-mgr.pid"  # under the container's root
# It outlives a clean stop too, where it is in nobody's way: it only counts with the module loaded.
_STATE_FILE = "/run/nvidia/nvidia-driver.state"

# Each comes before those that it depends on.
_MODULES = (
    *("nvidia_drm", "nvidia_modeset", "nvidia_uvm", "nvidia_peermem", "nvidia_fs", "gdrdrv"),
    *(userspace.VGPU_MODULE, "nvidia", "nouveau", "nova", "nova_core"),
)

_VF_CREATION_DELAY = 15  # seconds, unless DELAY_BEFORE_VF_CREATION says otherwise
_VF_CREATION_MARGIN = 5  # for what the vGPU manager's script does before and after that sleep
_VF_CREATION_TIMEOUT = 600  # after this, a search of all processes in each poll is not worth it
_STAT_START_TIME = 19  # the field of /proc/PID/stat, counted from the one after the name

_LOCK_ATTEMPTS, _LOCK_RETRY_INTERVAL = 10, 0.5
_DRM_RELEASES_GPUS_FROM = [580, 105]

ready_file_paths: tuple[str, ...] = (
    _DRIVER_READY,
    _TOOLKIT_READY,
    _MANAGER_READY,
    _HOST_MANAGER_READY,
)
releasing_processes: tuple[str, ...] = processes.DRIVER_DAEMONS


def installation(context: HostContext) -> Installation:
    """Describe the node's driver, and what a new driver container would find in its way."""
    host, driver = context.host, userspace.find_driver(context)
    on_host = bool(driver.folder) and not userspace.from_container(host, driver)
    installed = Installation(version=procfs.module_version(host))
    if not on_host:
        installed = replace(
            installed,
            in_the_way=_in_the_way(context),
            digest=(host.text(_STATE_FILE) or "") if modules.loaded(host, "nvidia") else "",
            awaits=rdma.missing_network_driver(context),
        )
    if not driver.folder:
        return installed
    root, env = userspace.program_environment(host, driver)
    vgpu = userspace.serves_vgpus(host, driver)
    ready = modules.loaded(host, userspace.VGPU_MODULE if vgpu else "nvidia") and (
        on_host or _container_is_ready(host, driver, vgpu=vgpu)
    )
    return replace(
        installed,
        mode=VGPU if vgpu else CONTAINER,
        on_host=on_host,
        ready=ready,
        libraries=driver.host_path(driver.folder),
        root=root,
        env=env,
        ready_files=_ready_files(context, driver, vgpu=vgpu) if ready else {},
    )


async def clear(context: HostContext) -> None:
    """Unload the modules, and remove the mount and the files, that a new container would meet."""
    host, installed = context.host, installation(context)
    # First, or after a failure half-way the next container would not load what has been unloaded.
    if not installed.on_host and host.find(_STATE_FILE):
        _remove_file(host, _STATE_FILE)
    for name in _MODULES:
        if name in installed.in_the_way:
            await modules.unload(host, name)
    if context.driver_root in installed.in_the_way:
        await modules.unmount(host, context.driver_root)
    for path in _CONTAINER_FILES:
        if path in installed.in_the_way:
            _remove_file(host, path)


async def release(context: HostContext, function: pci.Function) -> None:
    """Make the driver and its daemons let go of one GPU, while the others keep working.

    Raises HostError if the GPU stays in use: the driver would spin in the unbind for ever.
    """
    host, address = context.host, function.address
    if pci.driver_of(host, address) != "nvidia":
        return
    _check_modesetting(host, function)
    error = await smi.disable_persistence(context, address)
    if host.find(unbind_lock(address)):
        await _take_unbind_lock(host, address)
    elif holders := await asyncio.to_thread(_describe_holders, host, address):
        raise HostError("; ".join(filter(None, (f"{address} is open in {holders}", error))))
    elif error and _persistence_daemon_is_hidden(context):
        raise HostError(f"nvidia-persistenced may have {address} open, unseen; {error}")


async def adopt(context: HostContext, function: pci.Function, *, persistent: bool = False) -> None:
    """Give a GPU that is back on the driver its device nodes and its persistence mode.

    `persistent` turns persistence mode on even where no daemon runs.
    """
    host, address, driver = context.host, function.address, userspace.find_driver(context)
    if pci.driver_of(host, address) != "nvidia" or not driver.folder:
        return
    if host.text(unbind_lock(address)) == "1":  # left by a release that no unbind followed
        await host.set(unbind_lock(address), "0\n")
    # Run with privileges, the driver's programs make the nodes that they miss.
    if userspace.find_program(host, driver, "nvidia-smi"):
        await smi.run(context, address)
    if userspace.serves_vgpus(host, driver):
        return
    uvm_node = f"{driver.dev_root}/dev/nvidia-uvm"
    if not host.find(uvm_node) and userspace.find_program(host, driver, "nvidia-modprobe"):
        await userspace.run(context, "nvidia-modprobe", "-u", "-c", "0")
    if persistent or userspace.persistence_daemon_runs(host, driver):
        with contextlib.suppress(HostError):  # without it, the GPU is only slower to start
            await smi.set_persistence(context, address, on=True)


def unbind_lock(address: str) -> str:
    """Return the path of a GPU's unbind lock, which only a vGPU host driver has.

    The lock is granted for an idle GPU, and keeps new users out.
    """
    return f"{procfs.GPUS}/{address}/unbindLock"


def container_fingerprint(host: Host, driver: UserspaceDriver) -> Hashable:
    """Identify this run of a driver container, which may find its modules loaded already.

    Pids are reused, and are always the same in a PID namespace. A root is mounted anew each time.
    """
    root = host.locate(driver.root)
    lines = (line.split(" ") for line in (host.text("/proc/1/mountinfo") or "").splitlines())
    # The mount's id and device, and its options, which name the container's own layer.
    mounts = tuple((fields[0], fields[2], fields[-1]) for fields in lines if fields[4:5] == [root])
    return mounts, host.text(userspace.PID_FILE), host.text(_VGPU_CONTAINER_PID_FILE)


def vgpu_manager_is_starting(host: Host, driver: UserspaceDriver) -> bool:
    """Whether a vGPU manager's container has yet to enable its VFs. No GPU may be opened then."""
    pid = _vgpu_daemon_pid(host, driver) if userspace.from_container(host, driver) else ""
    return bool(pid) and _vf_creation_is_pending(host, pid)


def _container_is_ready(host: Host, driver: UserspaceDriver, *, vgpu: bool) -> bool:
    """Whether the driver container runs, and has finished starting.

    A container publishes its root once the driver has started, but the root outlives the container.
    """
    if vgpu:
        pid = _vgpu_daemon_pid(host, driver)
        return bool(pid) and not _vf_creation_is_pending(host, pid)
    started = host.text(_DAEMONS_STATUS) in (None, "Ready")  # older images write no status
    names = ("nvidia-driver", processes.PERSISTENCE_DAEMON)
    return started and bool(_find_process(host, userspace.PID_FILE, *names))


def _vf_creation_is_pending(host: Host, daemon_pid: str) -> bool:
    """Whether the container of this nvidia-vgpu-mgr is still starting, which it writes nowhere.

    Its script starts nvidia-vgpu-mgr, publishes its root, sleeps, and then enables the VFs of every
    GPU with sriov-manage. It exits if that keeps failing, as it does while a GPU is open. The VFs
    cannot be the sign: some GPUs get none, and the agent removes those that are not wanted.
    """
    fields = (host.text(f"/proc/{daemon_pid}/stat") or "").rpartition(")")[2].split()
    if len(fields) <= _STAT_START_TIME or not fields[_STAT_START_TIME].isdecimal():
        return False
    age = host.clock() - int(fields[_STAT_START_TIME]) / os.sysconf("SC_CLK_TCK")
    environment = host.text(f"/proc/{daemon_pid}/environ") or ""
    delay = re.search(r"(?:^|\0)DELAY_BEFORE_VF_CREATION=(\d+)", environment)
    since_sleep = age - (int(delay[1]) if delay else _VF_CREATION_DELAY)
    if since_sleep < _VF_CREATION_MARGIN:
        return True
    return since_sleep < _VF_CREATION_TIMEOUT and _container_runs_sriov_manage(host, daemon_pid)


def _container_runs_sriov_manage(host: Host, daemon_pid: str) -> bool:
    """Look for sriov-manage in the daemon's cgroup. The agent runs it too, but in another."""
    cgroup = host.text(f"/proc/{daemon_pid}/cgroup")
    return any(
        host.text(f"/proc/{pid}/comm") == "sriov-manage"
        and host.text(f"/proc/{pid}/cgroup") == cgroup
        for pid in host.names("/proc")
        if pid.isdecimal()
    )


def _vgpu_daemon_pid(host: Host, driver: UserspaceDriver) -> str:
    pid_file = host.locate(_VGPU_DAEMON_PID_FILE, driver.root)
    return _find_process(host, pid_file, processes.VGPU_DAEMON)


def _find_process(host: Host, pid_file: str | None, *names: str) -> str:
    """Return the pid of a process with one of these names; empty if none runs.

    The pid file spares a search, unless it is from another PID namespace.
    """

    def is_named(pid: str) -> bool:
        return pid.isdecimal() and host.text(f"/proc/{pid}/comm") in names

    recorded = (pid_file and host.text(pid_file)) or ""
    return recorded if is_named(recorded) else next(filter(is_named, host.names("/proc")), "")


def _in_the_way(context: HostContext) -> tuple[str, ...]:
    host, root = context.host, context.driver_root
    return (
        *(name for name in _MODULES if modules.loaded(host, name)),
        *([root] if root.strip("/") and modules.mounted(host, root) else []),
        *(path for path in _CONTAINER_FILES if host.find(path)),
    )


def _ready_files(context: HostContext, driver: UserspaceDriver, *, vgpu: bool) -> dict[str, str]:
    """Return the content of each file that announces a ready driver, by its path."""
    if vgpu:
        return {_HOST_MANAGER_READY if driver.root == "/" else _MANAGER_READY: ""}

    def in_container(root: str) -> str:
        if root != "/" and root == context.driver_root.rstrip("/"):
            return "/driver-root"
        return f"/host{root}".rstrip("/")

    dev_root = driver.dev_root or "/"
    variables = {
        "IS_HOST_DRIVER": str(driver.root == "/").lower(),
        "NVIDIA_DRIVER_ROOT": driver.root,
        "DRIVER_ROOT_CTR_PATH": in_container(driver.root),
        "NVIDIA_DEV_ROOT": dev_root,
        "DEV_ROOT_CTR_PATH": in_container(dev_root),
    }
    files = {_DRIVER_READY: "".join(f"{name}={value}\n" for name, value in variables.items())}
    return files | ({_TOOLKIT_READY: ""} if container_edits.hook_program(context.host) else {})


def _remove_file(host: Host, path: str) -> None:
    try:
        host.remove_file(path)
    except OSError as error:
        raise HostError(f"cannot remove {path}: {error.strerror}") from error


def _check_modesetting(host: Host, function: pci.Function) -> None:
    """Raise HostError if nvidia_drm would make the unbind hang.

    With modesetting, nvidia_drm holds every GPU from inside the kernel, and the console too.
    """
    version = [int(part) for part in re.findall(r"\d+", procfs.module_version(host))]
    modesetting = host.text("/sys/module/nvidia_drm/parameters/modeset") == "Y"
    if modesetting and version < _DRM_RELEASES_GPUS_FROM and host.names(f"{function.path}/drm"):
        raise HostError(
            f"nvidia_drm holds {function.address}: load it with modeset=0, "
            "or use driver 580.105 or later, which can let go of one GPU"
        )


def _persistence_daemon_is_hidden(context: HostContext) -> bool:
    if not some_are_hidden(context.host):
        return False
    return userspace.persistence_daemon_runs(context.host, userspace.find_driver(context))


def _describe_holders(host: Host, address: str) -> str:
    """Name every process that has a GPU open, the driver's daemons included."""
    minor = procfs.gpu_information(host, address).minor
    holders = [] if minor is None else processes.gpu_holders(host, minor)
    return ", ".join(f"{process.name} (pid {process.pid})" for process in holders)


async def _take_unbind_lock(host: Host, address: str) -> None:
    for _ in range(_LOCK_ATTEMPTS):
        await host.set(unbind_lock(address), "1\n")
        if host.text(unbind_lock(address)) == "1":
            return
        await asyncio.sleep(_LOCK_RETRY_INTERVAL)
    raise HostError(f"the driver does not grant {unbind_lock(address)}: the GPU is still in use")
