"""NVIDIA's driver container and its vGPU manager, as their script `nvidia-driver` behaves."""

import errno
import re
from contextlib import suppress
from dataclasses import replace

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import dev, modules
from gpusteward_lab.hardware.state import DRIVER_ROOT, NVIDIA_VERSION, BootState, Flavour
from gpusteward_lab.hardware.userspace import network_driver, nvidia_driver

CONTROL_FILE = "/run/nvidia/.lab-driver"
STATE_FILE = "/run/nvidia/nvidia-driver.state"
_PID_FILES = {
    "compute": "/run/nvidia/nvidia-driver.pid",
    "vgpu": "/run/nvidia/nvidia-vgpu-manager.pid",
}
_USAGE = (
    "write start compute|vgpu [version=V] [digest=D] [pod=ID] [rdma=true] [delay=S], "
    "enable_vfs, reload_nvidia_peermem [host-mofed=true], stop or kill"
)


def command(boot: BootState, written: str) -> None:
    """Take a write to CONTROL_FILE. After a failure, that file reads as the reason."""
    boot.container_log = ""
    try:
        match written.split():
            case ["start", "compute" | "vgpu" as kind, *words]:
                options = _parse_options(words, "version", "digest", "pod", "rdma", "delay")
                _init(boot, "compute" if kind == "compute" else "vgpu", options)
            case ["reload_nvidia_peermem", *words]:
                on_host = _parse_options(words, "host-mofed").get("host-mofed") == "true"
                _reload_peermem(boot, host_mofed=on_host)
            case ["enable_vfs"]:
                _enable_vfs(boot)
            case ["stop"]:
                _shut_down(boot)
            case ["kill"]:
                _kill(boot)
            case _:
                raise OSError(errno.EINVAL, _USAGE)
    except OSError as error:
        boot.container_log = str(error.strerror)
        raise


def unmount(boot: BootState) -> None:
    """Unmount the container's root from DRIVER_ROOT."""
    boot.container_flavour = None
    dev.discard_changes(boot, DRIVER_ROOT)


def _parse_options(words: list[str], *known: str) -> dict[str, str]:
    options = {key: value for key, _, value in (word.partition("=") for word in words)}
    if options.keys() - known or not re.fullmatch(r"[-.\w]*", options.get("version", "")):
        raise OSError(errno.EINVAL, _USAGE)
    return options


def _init(boot: BootState, flavour: Flavour, options: dict[str, str]) -> None:
    """Start the container: load or adopt the modules, mount its root and start its daemon."""
    if not boot.spec.driver_container:
        raise OSError(errno.EEXIST, "only a node with driver=container takes a driver container")
    if boot.flavour not in (None, flavour):
        raise OSError(errno.EBUSY, f"the {boot.flavour} driver's modules are still loaded")
    _kill(boot)
    _fail_if_stalled(boot, options.get("pod", ""))
    # Only the digest decides on the fast path. The script never looks at the module's version.
    digest = options.get("digest", "") if flavour == "compute" else ""
    stored = boot.files.get(STATE_FILE, b"").decode(errors="replace").rstrip("\n")
    fast = bool(boot.flavour and digest and digest == stored)
    if not fast:
        _unload(boot)
    unmount(boot)
    boot.container_flavour, boot.container_mount = flavour, next(boot.serials)
    boot.library_version = options.get("version") or NVIDIA_VERSION
    try:
        nvidia_driver.start(boot, flavour, DRIVER_ROOT, load=not fast)
    except OSError as error:
        unmount(boot)
        raise OSError(error.errno, "could not insert 'nvidia': no NVIDIA GPU is free") from None
    boot.container_pid = next(boot.pids)
    boot.files[_PID_FILES[flavour]] = f"{boot.container_pid}\n".encode()
    if flavour == "vgpu":
        if "delay" in options:
            _delay_vf_creation(boot, options["delay"])
        else:  # as if it had started long ago
            _enable_vfs(boot)
        return
    if options.get("rdma") == "true" and not fast:
        with suppress(OSError):  # The script goes on without it.
            modules.load(boot, "nvidia_peermem", DRIVER_ROOT)
    boot.files[STATE_FILE] = f"{digest}\n".encode()  # Nothing but a reboot removes it.


def _delay_vf_creation(boot: BootState, delay: str) -> None:
    """Leave the vGPU manager where its script sleeps: published, but with no VFs yet."""
    earlier, variable = boot.nvidia_daemon, f"DELAY_BEFORE_VF_CREATION={delay}"
    assert earlier
    boot.nvidia_daemon = daemon = earlier._replace(started=boot.clock(), environment=(variable,))
    boot.open_files = tuple(
        replace(file, task=daemon) if file.task == earlier else file for file in boot.open_files
    )


def _enable_vfs(boot: BootState) -> None:
    for gpu in boot.driven_by("nvidia"):
        nvidia_driver.manage_vfs(boot, gpu, enable=True)


def _fail_if_stalled(boot: BootState, pod: str) -> None:
    """Fail every start in the first pod that meets the fault `driver-stalled`.

    A new pod ends the fault. A start that names no pod counts as that of a new one.
    """
    if not boot.has(Fault.DRIVER_STALLED):
        return
    if boot.stalled_pod is None or (pod and pod == boot.stalled_pod):
        boot.stalled_pod = pod
        raise OSError(errno.EIO, "the installer failed on what an earlier try left in this pod")
    boot.faults[Fault.DRIVER_STALLED], boot.stalled_pod = frozenset(), None


def _reload_peermem(boot: BootState, *, host_mofed: bool) -> None:
    """Try once to load nvidia_peermem, as the sidecar does. EAGAIN means that it would wait."""
    network = "mlx5_core" in boot.modules if host_mofed else network_driver.READY_FILE in boot.files
    if not network or boot.container_flavour != "compute" or not boot.container_pid:
        raise OSError(errno.EAGAIN, "waiting for the network driver and NVIDIA's")
    try:
        modules.load(boot, "nvidia_peermem", DRIVER_ROOT)
    except OSError as error:
        raise OSError(error.errno, f"could not insert 'nvidia_peermem': {error.strerror}") from None


def _shut_down(boot: BootState) -> None:
    """Stop the container as on SIGTERM. If the driver is in use, the modules and mount stay."""
    _kill(boot)
    _unload(boot)
    unmount(boot)
    for path in _PID_FILES.values():
        boot.files.pop(path, None)


def _unload(boot: BootState) -> None:
    """Unload all of the container's modules, or none."""
    if not (flavour := boot.flavour if boot.spec.driver_container else None):
        return
    for gpu in boot.driven_by("nvidia") if flavour == "vgpu" else ():
        with suppress(OSError):
            nvidia_driver.manage_vfs(boot, gpu, enable=False)
    known = ("nvidia_peermem", *reversed(nvidia_driver.MODULES[flavour]))
    loaded = [name for name in known if name in boot.modules]
    for name in loaded:
        own_holders = set(modules.holders(boot, name)).intersection(loaded)
        if modules.refcount(boot, name) > len(own_holders):
            raise OSError(errno.EBUSY, f"could not unload {name}, which is in use")
    for name in loaded:
        modules.unload(boot, name)


def _kill(boot: BootState) -> None:
    """End the container's processes, and leave all else behind."""
    if boot.spec.driver_container:
        boot.close(lambda file: file.task == boot.nvidia_daemon)
        boot.nvidia_daemon = boot.container_pid = None
