"""Whatever sysfs and procfs say, it is read without a crash."""

import asyncio
import random

import pytest

from gpusteward.agent.metrics.telemetry import Sampler
from gpusteward.agent.standalone import discover
from gpusteward.cli import host
from gpusteward.clock import Clock
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests import damage
from tests.support import CHECKOUT

MACHINES = [
    "a100+t4,mig=3g.40gb+1g.10gb",
    "mi300x+mi210",
    "flex-170+arc-b60,vfs=2",
    "a10+t4,driver=vgpu",
    "t4+mi210,vfio=1",
]


class Garbling(SimulatedHost):
    """Damages a share of the files, each in the same way at every read."""

    def __init__(self, machine, seed):
        super().__init__(machine)
        self._seed = seed
        self._share = random.Random(seed).choice((0.05, 0.15, 0.4))

    def read_bytes(self, path, limit=-1):
        content, chance = super().read_bytes(path, limit), random.Random(f"{self._seed} {path}")
        if chance.random() > self._share:
            return content
        text = damage.text(chance, content.decode(errors="surrogateescape"))
        return text.encode(errors="surrogateescape")


async def sample(context):
    sampler = Sampler(context, Clock(), changing=tuple)
    sampler.follow(await discover(context), {}, ())
    await sampler.readings()


@pytest.mark.parametrize("seed", damage.SEEDS)
@pytest.mark.parametrize("hardware", MACHINES)
def test_a_garbled_host_is_still_shown_planned_for_and_saved(monkeypatch, tmp_path, hardware, seed):
    garbled = Garbling(Machine(f"n={hardware}"), seed)
    monkeypatch.setattr(host, "LocalHost", lambda _: garbled)
    damage.survived("inspect", codes=[0])
    damage.survived("validate", codes=[0, 1])
    damage.survived("apply", "--dry-run", "-f", CHECKOUT / "examples/divided.yaml")
    damage.survived("apply", "--dry-run", "--mode=vm-passthrough")
    damage.survived("snapshot", tmp_path / "saved", codes=[0])
    damage.survived("inspect", "--snapshot", tmp_path / "saved", codes=[0])
    asyncio.run(sample(HostContext(garbled, host.DRIVER_ROOT)))
    assert garbled.machine.journal == []
