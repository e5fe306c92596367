"""Asks the machine's init system for a reboot, so that it stops its services first."""

from gpusteward.host.base import Host, HostError
from gpusteward.host.services import ON_HOST, SYSTEMCTL

_TIMEOUT = 60.0
# If a root or a kernel has been staged, systemd goes straight to it, and no GPU is reset.
_THROUGH_FIRMWARE = {"SYSTEMCTL_SKIP_AUTO_SOFT_REBOOT": "1", "SYSTEMCTL_SKIP_AUTO_KEXEC": "1"}


async def reboot(host: Host) -> None:
    """Request a reboot. Only a new boot id shows that it was carried out. Raises HostError."""
    if host.text("/proc/1/comm") == "systemd":
        try:
            await host.execute([*SYSTEMCTL, "reboot"], env=_THROUGH_FIRMWARE, deadline=_TIMEOUT)
        except HostError as error:
            if "Access denied" in str(error):  # all that systemd 257 says of an inhibitor lock
                raise HostError(f"{error}; see `systemd-inhibit --list` on the node") from error
            raise
    elif host.locate("/sbin/shutdown"):
        # Not `reboot`: BusyBox's signals process 1, which from a pod is the pod's own.
        await host.execute([*ON_HOST, "/sbin/shutdown", "-r", "now"], deadline=_TIMEOUT)
    else:
        raise HostError("cannot reboot: the host has neither systemd nor /sbin/shutdown")
