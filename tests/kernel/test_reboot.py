"""Asking systemd for a reboot. These run last, and `guest.py` checks that the kernel restarts."""

import pytest

from gpusteward.host import power
from gpusteward.host.base import HostError
from tests.kernel.systemd import active, install, on_host, service, systemctl
from tests.support import until

pytestmark = pytest.mark.usefixtures("real_kernel")


async def inhibit(host, mode):
    """Start a service that holds an inhibitor lock, and return its name once it does."""
    unit, held = f"{mode}.service", f"/run/{mode}-held"
    command = f"systemd-inhibit --what=shutdown --mode={mode} sh -c 'touch {held}; sleep infinity'"
    await install(host, {unit: service(settings=f"ExecStart={command}")})
    await systemctl(host, "start", unit)
    await until(lambda: host.find(held), timeout=120)
    return unit


async def test_a_reboot_that_the_administrator_blocks_is_an_error(host):
    blocker = await inhibit(host, "block")
    try:
        with pytest.raises(HostError, match="inhibit"):
            await power.reboot(host)
    finally:
        await systemctl(host, "stop", blocker)
    assert "reboot" not in await systemctl(host, "list-jobs")


async def test_a_reboot_waits_for_the_kubelet_stops_services_and_goes_through_the_firmware(host):
    settings = "ExecStart=/usr/bin/sleep infinity\nExecStop=/usr/bin/touch /run/stopped-cleanly"
    await install(host, {"database.service": service(settings=settings)})
    await systemctl(host, "start", "database.service")
    kubelet = await inhibit(host, "delay")  # as for its graceful node shutdown
    # With a root staged here, a plain `systemctl reboot` restarts only user space.
    host.put_file("/run/nextroot/etc/os-release", b"ID=staged\n")
    await on_host(host, "mount", "--bind", "/run/nextroot", "/run/nextroot")

    await power.reboot(host)
    assert await active(host, "database.service") == {"database.service"}
    await systemctl(host, "stop", "--no-block", kubelet)
    await until(lambda: host.find("/run/stopped-cleanly"), timeout=120)
