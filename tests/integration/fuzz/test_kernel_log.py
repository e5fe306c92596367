"""Whatever a driver logs, it is read without a crash."""

import random

import pytest

from gpusteward.agent.health.kernel_log import KernelLogReader
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests import damage


@pytest.mark.parametrize("seed", damage.SEEDS)
def test_garbled_errors_are_incidents_or_nothing(seed):
    machine, chance = Machine("n=t4+mi210+flex-170+arc-b60"), random.Random(seed)
    for fault in ("xid:13", "ecc", "gpu-reset", "wedged", "off-bus"):
        machine.fault(fault)
    host = SimulatedHost(machine)
    reader, lines = (
        KernelLogReader(host, DRIVERS.values()),
        [line for _, line in host.kernel_log(-1)],
    )
    incidents, cursor = reader.read("boot", -1)
    assert len({incident.address for incident in incidents}) == 4

    for line in lines * 30:
        machine.log(damage.text(chance, line))
        incidents, cursor = reader.read("boot", cursor)
        assert all(incident.message.isprintable() for incident in incidents)
