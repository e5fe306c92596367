"""Sets up the host's systemd for a test, as its administrator would."""

from gpusteward.host.services import ON_HOST, SYSTEMCTL

DEADLINE = 120


async def on_host(host, *argv):
    return await host.execute([*ON_HOST, *argv], deadline=DEADLINE)


async def systemctl(host, *arguments):
    return await host.execute([*SYSTEMCTL, *arguments], deadline=DEADLINE)


def service(unit="", settings="ExecStart=/usr/bin/sleep infinity"):
    """Return a unit file with these lines in its two sections."""
    return f"[Unit]\nStartLimitIntervalSec=0\n{unit}\n[Service]\n{settings}\n"


async def install(host, units):
    """Add unit files, given by name."""
    for name, text in units.items():
        host.put_file(f"/run/systemd/system/{name}", text.encode())
    await systemctl(host, "daemon-reload")


async def active(host, *units):
    """Return those of the units that are active."""
    shown = await systemctl(host, "show", "--property=ActiveState", "--value", *units)
    return {unit for unit, state in zip(units, shown.split(), strict=True) if state == "active"}
