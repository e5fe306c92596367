"""A node with thousands of replicas, whose passes are slow and whose list keeps growing."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpusteward.agent import prefer, replicas
from gpusteward.api.change import Purpose
from gpusteward.api.profile import MAX_REPLICAS, Rule
from gpusteward.kubelet import outlet
from gpusteward.kubelet.endpoint import Listing
from gpusteward.kubelet.podresources import KubeletView
from gpusteward_lab.light.devices import DeviceManager

GPU, DEVICES = "nvidia.com/gpu", 8


class SlowPasses:
    """Runs an outlet in passes of a minute each, which read the kubelet before they publish."""

    def __init__(self, folder, kubelet):
        self.now = 1.0
        self.kubelet = kubelet
        self.outlet = outlet.Outlet(folder, None, {}, lambda: None)
        self.sockets = set()
        self._folder = folder

    async def offer(self, proven, shown=None):
        healthy = self.kubelet.healthy(GPU) if shown is None else shown
        self.now += 60
        listings = tuple(Listing(str(n), n < proven, None) for n in range(DEVICES))
        view = KubeletView({GPU: frozenset(healthy)})
        [delivery] = await self.outlet.sync({GPU: listings}, view)
        await self.kubelet.until(lambda: len(self.kubelet.healthy(GPU)) == proven)
        self.sockets.update(self._folder.glob("gpusteward-*"))
        return delivery


@pytest.fixture
async def passes(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        plugins = Path(folder, "plugins")
        async with DeviceManager(plugins, Path(folder, "pod-resources")) as kubelet:
            slow = SlowPasses(plugins, kubelet)
            clock = SimpleNamespace(monotonic=lambda: slow.now, time=lambda: slow.now)
            monkeypatch.setattr(outlet, "time", clock)
            yield slow
            await slow.outlet.close()


async def test_a_kubelet_that_follows_a_growing_list_is_never_hung_up_on(passes):
    """It takes every device for unhealthy until the next list, and fails the pods that come."""
    for proven in range(DEVICES + 1):
        await passes.offer(proven)
    assert (await passes.offer(DEVICES)).confirmed
    assert len(passes.sockets) == 1


async def test_a_kubelet_that_has_stopped_following_is_registered_with_again(passes):
    for proven in range(1, 4):
        await passes.offer(proven, shown=["0"])
    assert len(passes.sockets) == 2


def test_choosing_a_replica_parses_one_id_for_each_device(monkeypatch):
    parsed, parse = [], prefer._naturally
    monkeypatch.setattr(prefer, "_naturally", lambda id: parsed.append(id) or parse(id))
    available = {
        f"card{card}-{place}": prefer.Replica(str(card), str(card), MAX_REPLICAS)
        for card in (10, 9)
        for place in reversed(range(2, MAX_REPLICAS))
    }
    assert prefer.prefer_replicas(available, [], 3, "auto") == ["card9-2", "card10-2", "card9-3"]
    assert len(parsed) == 2


async def test_a_pass_goes_through_the_replicas_only_once(bench, monkeypatch):
    purpose = Purpose(profile="p", rules=(Rule(replicas=MAX_REPLICAS),))
    node = await bench("t4", purpose=purpose)
    await node.settled()
    await node.kubelet.admit("x/a", {GPU: 1})
    made, slot = [], replicas.Slot
    monkeypatch.setattr(replicas, "Slot", lambda *fields: made.append(fields) or slot(*fields))
    first = node.passes
    await node.more_passes()
    assert len(made) / (node.passes - first) < 2 * MAX_REPLICAS
