"""Stops the host's systemd services that keep a GPU open, and starts them after a change."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError

# A line for each service: its name, its state, and the units that ran until it was stopped.
# A reboot starts them, and clears /run.
_RECORD = "/run/gpusteward/stopped-services"
_TIMEOUT = 120.0
ON_HOST = ("nsenter", "--mount=/proc/1/ns/mnt")
# systemd's private socket turns away callers from another PID namespace, and D-Bus does not.
SYSTEMCTL = (*ON_HOST, "env", "SYSTEMCTL_FORCE_BUS=1", "systemctl")
_NAME = re.compile(r"[\w:@][-\w:.@\\]{0,246}", re.ASCII)  # systemctl would expand a pattern
_VITAL = re.compile(
    r"kubelet|containerd|crio|docker|cri-docker|k0s\w*|(k3s|rke2|dbus)(-\w+)?|snap\.microk8s\..+"
)
# systemd stops the first three with a unit. The last are sockets and timers that would start it.
_RELATED = ("RequiredBy", "BoundBy", "ConsistsOf", "TriggeredBy")


class _State(StrEnum):
    IDLE = "idle"  # it did not run, so it is not to be started
    STOPPED = "stopped"
    UNSURE = "unsure"  # it ran, and a stop or a start has been asked for but not seen through


@dataclass(frozen=True)
class _Entry:
    state: str = _State.IDLE
    units: tuple[str, ...] = ()


def why_unstoppable(name: str) -> str:
    """Say why a service cannot be stopped. Empty if it can."""
    if not _NAME.fullmatch(name):
        return f"{name!r} is not the name of one systemd service"
    if _VITAL.fullmatch(name.removesuffix(".service")):
        return f"the node cannot do without {name}, so it is never stopped"
    return ""


def stopped(host: Host) -> tuple[str, ...]:
    """Return the services that `restore` has yet to deal with."""
    return tuple(_read(host))


def unsure(host: Host) -> tuple[str, ...]:
    """Return the recorded services that may be running, since a stop or a start was cut short."""
    return tuple(name for name, entry in _read(host).items() if entry.state == _State.UNSURE)


async def stop(host: Host, names: Sequence[str]) -> None:
    """Stop services, and record every unit that stops with them, so that `restore` starts it."""
    record = _read(host)
    for name in names:
        running = await _running_units(host, name)
        units = tuple(dict.fromkeys((*record.get(name, _Entry()).units, *running)))
        if running:
            record[name] = _Entry(_State.UNSURE, units)
            _write(host, record)
            await _systemctl(host, "stop", "--", *running)
        record[name] = _Entry(_State.STOPPED if units else _State.IDLE, units)
        _write(host, record)


async def restore(host: Host) -> None:
    """Start the recorded services that ran before, last first.

    A service that fails to start stays on record, and holds up no other.
    """
    record, failures = _read(host), []
    for name, entry in reversed(list(record.items())):
        if entry.units:
            record[name] = _Entry(_State.UNSURE, entry.units)
            _write(host, record)
            try:
                await _systemctl(host, "start", "--", *entry.units)
            except HostError as error:
                failures.append(str(error))
                continue
        del record[name]
        _write(host, record)
    if failures:
        raise HostError("; ".join(failures))


async def _running_units(host: Host, name: str) -> list[str]:
    """Return the active units that must stop for a service to stop, and to stay so.

    Raise HostError if the node needs one of them. Its name alone does not tell: it may be an alias
    of the kubelet, or a service that the kubelet requires.
    """
    if problem := why_unstoppable(name):
        raise HostError(problem)
    running: list[str] = []
    units = [_unit(name)]
    for unit in units:  # grows as related units are found
        wanted = ",".join(("Id", "ActiveState", *_RELATED))
        shown = await _systemctl(host, "show", f"--property={wanted}", "--", unit)
        properties = dict(re.findall(r"(?m)^(\w+)=(.*)$", shown))
        if properties.get("ActiveState") not in ("inactive", "failed"):
            real_name = properties.get("Id", unit)
            if _VITAL.fullmatch(real_name.rpartition(".")[0]):
                raise HostError(f"stopping {name} would stop {real_name}, which the node needs")
            running.append(real_name)
        for relation in _RELATED:
            units += [
                other for other in _split_units(properties.get(relation, "")) if other not in units
            ]
    return running


def _split_units(shown: str) -> list[str]:
    """Split a list of units. systemctl quotes a name that has an escape, as a shell would."""
    return [name.strip('"').replace("\\\\", "\\") for name in shown.split()]


def _unit(name: str) -> str:
    return f"{name.removesuffix('.service')}.service"


async def _systemctl(host: Host, *arguments: str) -> str:
    return await host.execute([*SYSTEMCTL, *arguments], deadline=_TIMEOUT)


def _read(host: Host) -> dict[str, _Entry]:
    record = {}
    for name, state, units in re.findall(r"(?m)^(\S+) (\S+)(.*)$", host.text(_RECORD) or ""):
        ran = () if state == _State.IDLE else tuple(units.split() or [_unit(name)])
        record[name] = _Entry(state, ran)
    return record


def _write(host: Host, record: dict[str, _Entry]) -> None:
    lines = (" ".join((name, entry.state, *entry.units)) for name, entry in record.items())
    state_files.write(host, _RECORD, "".join(f"{line}\n" for line in lines).encode())
