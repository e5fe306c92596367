"""The host's systemd: its reboot, and services that keep AMD's GPUs open as an exporter does.

The services are those of the node's `services` option, and any with a unit file under /run.
"""

import re
from collections.abc import Callable, Sequence

from gpusteward_lab.hardware.faults import Fault
from gpusteward_lab.hardware.kernel import gpu_nodes
from gpusteward_lab.hardware.state import BootState, OpenFile, Task

_NOT_INSTALLED = 5  # systemctl's exit status
_UNIT_FOLDER = "/run/systemd/system/"
# The settings by which a unit is stopped with another, and how the other shows each.
_STOPPED_WITH = {"Requires": "RequiredBy", "BindsTo": "BoundBy", "PartOf": "ConsistsOf"}
_STARTED_WITH = ("Requires", "BindsTo")


def start(boot: BootState, name: str) -> None:
    """Start a service, which opens every AMD GPU, and the units that it requires."""
    if name in boot.services:
        return
    task = boot.services[name] = Task(next(boot.pids), name, f"/system.slice/{name}.service")
    nodes = {
        path: number
        for gpu in boot.driven_by("amdgpu")
        for path, number in gpu_nodes.compute_nodes(boot, gpu).items()
    }
    boot.open_files += tuple(OpenFile(task, path, number) for path, number in nodes.items())
    for setting in _STARTED_WITH:
        for needed in _dependencies(boot, name, setting):
            start(boot, needed)


def stop(boot: BootState, name: str) -> None:
    """Stop a service, and the units that are stopped with it."""
    if task := boot.services.pop(name, None):
        boot.close(lambda file: file.task == task)
        for setting in _STOPPED_WITH:
            for dependent in _dependents(boot, name, setting):
                stop(boot, dependent)


def systemctl(
    boot: BootState, arguments: Sequence[str], record: Callable[[], None]
) -> tuple[int, str]:
    """Run systemctl, and return its exit status and output.

    `record` journals a call that would change a unit.
    """
    match [word.removesuffix(".service") for word in arguments if word != "--"]:
        case ["show", option, *names] if option.startswith("--property="):
            properties = option.removeprefix("--property=").split(",")
            bare = "--value" in names
            shown = (
                _show(boot, name, properties, bare=bare) for name in names if name != "--value"
            )
            return 0, "\n\n".join(shown)
        case ["daemon-reload"]:
            return 0, ""
        case ["reboot"]:
            record()
            if boot.has(Fault.REBOOT_FAILS):
                boot.faults[Fault.REBOOT_FAILS] = frozenset()
                return 1, "Call to Reboot failed: Connection timed out"
            boot.reboot_requests += 1
            return 0, ""
        case ["start" | "stop" as verb, *names]:
            record()
            installed = {*boot.spec.services, *_unit_files(boot)}
            for name in names:
                if name in installed:
                    (start if verb == "start" else stop)(boot, name)
            reason = "not found" if verb == "start" else "not loaded"
            missing = [f"{name}.service" for name in names if name not in installed]
            errors = [f"Failed to {verb} {unit}: Unit {unit} {reason}." for unit in missing]
            return (_NOT_INSTALLED if missing else 0), "\n".join(errors)
    return 1, "systemctl: the lab simulates only reboot, start, stop, show and daemon-reload"


def _show(boot: BootState, name: str, wanted: Sequence[str], *, bare: bool) -> str:
    """Format a unit's properties, in systemd's order and not in the order asked for."""
    properties = {"Id": f"{name}.service"}
    for setting, shown_as in _STOPPED_WITH.items():
        dependents = _dependents(boot, name, setting)
        properties[shown_as] = " ".join(f"{dependent}.service" for dependent in dependents)
    properties["ActiveState"] = "active" if name in boot.services else "inactive"
    return "\n".join(
        value if bare else f"{key}={value}" for key, value in properties.items() if key in wanted
    )


def _unit_files(boot: BootState) -> dict[str, str]:
    return {
        path.removeprefix(_UNIT_FOLDER).removesuffix(".service"): content.decode()
        for path, content in boot.files.items()
        if path.startswith(_UNIT_FOLDER)
    }


def _dependencies(boot: BootState, name: str, setting: str) -> list[str]:
    """Return the units that a setting of a unit's file names."""
    lines = re.findall(rf"(?m)^{setting}=(.*)$", _unit_files(boot).get(name, ""))
    return [unit.removesuffix(".service") for line in lines for unit in line.split()]


def _dependents(boot: BootState, name: str, setting: str) -> list[str]:
    return [other for other in _unit_files(boot) if name in _dependencies(boot, other, setting)]
