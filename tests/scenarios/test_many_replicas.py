"""A node with thousands of replicas, whose passes are slow and whose list keeps growing."""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpusteward.agent.devices import replicas, topology
from gpusteward.agent.health.probe_runner import ProbeRunner
from gpusteward.agent.observed import Probe
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import MAX_REPLICAS, Rule
from gpusteward.kubelet import plugin_manager
from gpusteward.kubelet.podresources import PodResources
from gpusteward.kubelet.types import KubeletView, ListedDevice
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.light.devices import Device, DeviceManager
from tests.support import until

GPU, DEVICES = "nvidia.com/gpu", 8


class SlowPasses:
    """Runs the plugins in passes of a minute each, which read the kubelet before they publish."""

    def __init__(self, folder, kubelet):
        self.now = 1.0
        self.kubelet = kubelet
        self.manager = plugin_manager.DevicePluginManager(
            folder,
            None,
            {},
            SimpleNamespace(monotonic=lambda: self.now, wall=lambda: self.now),
            lambda: None,
        )
        self.sockets = set()
        self._folder = folder

    async def offer(self, proven, shown=None):
        healthy = self.kubelet.healthy(GPU) if shown is None else shown
        self.now += 60
        listings = tuple(ListedDevice(str(n), n < proven, None) for n in range(DEVICES))
        view = KubeletView({GPU: frozenset(healthy)})
        await self.manager.publish({GPU: listings}, view)
        await self.kubelet.until(lambda: len(self.kubelet.healthy(GPU)) == proven)
        self.sockets.update(self._folder.glob("gpusteward-*"))
        return self.manager.statuses(view)[GPU]


@pytest.fixture
async def passes():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        plugins = Path(folder, "plugins")
        async with DeviceManager(plugins, Path(folder, "pod-resources")) as kubelet:
            slow = SlowPasses(plugins, kubelet)
            yield slow
            await slow.manager.close()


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
    parsed, parse = [], topology._natural_key
    monkeypatch.setattr(topology, "_natural_key", lambda id: parsed.append(id) or parse(id))
    available = {
        f"card{card}-{place}": topology.SharedDevice(str(card), str(card), MAX_REPLICAS)
        for card in (10, 9)
        for place in reversed(range(2, MAX_REPLICAS))
    }
    assert topology.prefer_replicas(available, [], 3, "auto") == ["card9-2", "card10-2", "card9-3"]
    assert len(parsed) == 2


async def test_a_pass_goes_through_the_replicas_only_once(bench, monkeypatch):
    purpose = DesiredConfig(profile="p", rules=(Rule(replicas=MAX_REPLICAS),))
    node = await bench("t4", purpose=purpose)
    await node.settled()
    await node.kubelet.admit("x/a", {GPU: 1})
    made, original = [], replicas.Replica
    monkeypatch.setattr(
        replicas, "Replica", lambda *fields: made.append(fields) or original(*fields)
    )
    first = node.passes
    await node.more_passes()
    assert len(made) / (node.passes - first) < 2 * MAX_REPLICAS


async def test_reading_the_kubelets_list_does_not_copy_it_for_each_device():
    count, copied = 1000, []

    def note_copy(frame, event, function):
        if event == "c_call" and function.__name__ in ("union", "copy"):
            copied.append(len(function.__self__))

    with tempfile.TemporaryDirectory() as folder:
        async with DeviceManager(Path(folder, "plugins"), Path(folder, "resources")) as kubelet:
            kubelet.devices[GPU] = {str(n): Device(healthy=True) for n in range(count)}
            client = PodResources(Path(folder, "resources"))
            sys.setprofile(note_copy)
            try:
                view = await client.read()
            finally:
                sys.setprofile(None)
                client.close()
    assert len(view.allocatable[GPU]) == count
    assert sum(copied) < 10 * count


async def test_new_devices_are_proven_one_after_another_without_a_pass_for_each(bench):
    node = await bench("h100,mig=1g.10gb:7")
    await node.settled()
    await node.stop()
    gpus = node.agent.exporter.snapshot.gpus
    probes = [Probe(gpu, target, "compute") for gpu in gpus for target in gpu.probe_targets]
    runner = ProbeRunner(SimulatedHost(node.machine), node.clock, lambda: None)
    runner.run(probes, {})
    await until(lambda: not runner.is_busy)
    assert len(runner.take_results()) == runner.counts.total() == 7
