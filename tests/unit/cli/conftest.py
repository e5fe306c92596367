import pytest

from gpusteward.cli import host as host_commands
from gpusteward_lab.hardware import container
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.unit.controller.conftest import fleet

__all__ = ["fleet"]


@pytest.fixture
def on_host(monkeypatch):
    """Return a function that puts the commands on simulated hardware, or in a container on it."""

    def start(hardware, *faults, inside=None, gpus=(0,), mig_device=None):
        machine = Machine(f"n={hardware}", faults=faults)
        host = SimulatedHost(machine)
        if inside:
            host = container.enter(machine, inside, gpus, mig_device)
        monkeypatch.setattr(host_commands, "LocalHost", lambda _: host)
        return host

    return start
