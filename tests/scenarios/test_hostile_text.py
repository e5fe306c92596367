"""Text from a label, a profile or a ConfigMap reaches no program and no path, whatever it is.

The API server refuses some of it. The agent does not rely on that.
"""

import pytest

from gpusteward.api.desired_config import (
    DesiredConfig,
    MigRequest,
    PartitionRequest,
    SharingRequest,
    VgpuRequest,
)
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.layouts import Mig, Partition, PartitionGroup
from gpusteward.api.profile import VGPU, Rule, Selector
from gpusteward_lab.hardware.host import SimulatedHost

EVIL = "../../evil; $(id)"
CPX = (PartitionGroup(Partition("CPX")),)
REQUESTS = {
    "profile": ("t4", DesiredConfig(profile=EVIL, rules=(Rule(replicas=2),)), "success"),
    "selector": ("t4", DesiredConfig(rules=(Rule(Selector(uuid=(EVIL,), model=EVIL)),)), "success"),
    "mig profile": ("a100", DesiredConfig(rules=(Rule(mig=Mig(devices={EVIL: 1})),)), "failed"),
    "mig config": ("a100", DesiredConfig(mig=MigRequest(EVIL, labelled=True)), "failed"),
    "sharing config": ("t4", DesiredConfig(sharing=SharingRequest(EVIL)), "success"),
    "vgpu type": ("t4,driver=vgpu", DesiredConfig(VGPU, rules=(Rule(vgpu={EVIL: 1}),)), "failed"),
    "vgpu config": ("t4,driver=vgpu", DesiredConfig(VGPU, vgpu=VgpuRequest(EVIL)), "failed"),
    "partition config": (
        "mi300x",
        DesiredConfig(partitions=PartitionRequest(EVIL, groups=CPX)),
        "success",
    ),
    "service": (
        "mi300x",
        DesiredConfig(partitions=PartitionRequest("cpx", groups=CPX, services=(EVIL,))),
        "failed",
    ),
}


@pytest.mark.parametrize(("hardware", "purpose", "state"), REQUESTS.values(), ids=REQUESTS)
async def test_it_is_only_ever_compared(bench, monkeypatch, hardware, purpose, state):
    calls = []

    def spy(name):
        real = getattr(SimulatedHost, name)
        return lambda host, *args, **more: calls.append(repr(args)) or real(host, *args, **more)

    for name in ("read_bytes", "list_dir", "lstat", "write", "put_file", "make_link", "execute"):
        monkeypatch.setattr(SimulatedHost, name, spy(name))
    node = await bench(hardware, purpose=purpose, orders=MaintenanceRequest((EVIL,), (EVIL,), EVIL))
    assert (await node.settled()).state == state

    assert calls
    assert [call for call in calls if "evil" in call] == []
    assert list(node.options.state_dir.parent.rglob("*evil*")) == []
