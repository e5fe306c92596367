"""The programs umount and nsenter, and what nsenter runs: umount, systemctl and shutdown."""

import posixpath

from gpusteward_lab.hardware.programs.invocation import ExitError, Invocation
from gpusteward_lab.hardware.state import DRIVER_ROOT
from gpusteward_lab.hardware.userspace import driver_container, systemd


def umount(run: Invocation) -> None:
    """Fail: run from a container, umount would change only the container's own mounts."""
    path = _check_mounted(run)
    raise ExitError(f"umount: {path}: the lab simulates only the host's mounts; use nsenter")


def nsenter(run: Invocation) -> list[str]:
    match run.arguments:
        case ["--mount=/proc/1/ns/mnt", "systemctl", *rest] | [
            "--mount=/proc/1/ns/mnt",
            "env",
            "SYSTEMCTL_FORCE_BUS=1",
            "systemctl",
            *rest,
        ]:
            return _systemctl(Invocation(run.machine, run.boot, "systemctl", rest, "", run.alive))
        case ["--mount=/proc/1/ns/mnt", "/sbin/shutdown", "-r", "now"]:
            run.machine.record("shutdown", "-r now")
            run.boot.reboot_requests += 1
            return []
        case (
            ["--mount=/proc/1/ns/mnt", "--", "umount", *rest]
            | ["--mount=/proc/1/ns/mnt", "umount", *rest]
            | ["-t", "1", "-m", "--", "umount", *rest]
            | ["-t", "1", "-m", "umount", *rest]
        ):
            run = Invocation(run.machine, run.boot, "umount", rest, "", run.alive)
        case _:
            raise ExitError("nsenter: the lab simulates only umount, shutdown and systemctl")
    path = _check_mounted(run)
    run.record()
    if not {"-l", "--lazy", "-R", "--recursive"} & set(rest):  # Its /proc and /sys are below it.
        raise ExitError(f"umount: {path}: target is busy.", 32)
    driver_container.unmount(run.boot)
    return []


def _check_mounted(run: Invocation) -> str:
    _, paths = run.parse("-l|--lazy -R|--recursive -f|--force")
    path = posixpath.normpath(" ".join(paths))
    if path != DRIVER_ROOT or not run.boot.container_flavour:
        raise ExitError(f"umount: {path}: not mounted.", 32)
    return path


def _systemctl(run: Invocation) -> list[str]:
    status, output = systemd.systemctl(run.boot, run.arguments, run.record)
    if status:
        raise ExitError(output, status)
    return output.splitlines()
