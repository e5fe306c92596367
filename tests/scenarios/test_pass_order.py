"""The order within one pass of the agent, tested by holding the pass at each of its writes."""

import asyncio
import threading

import pytest

from gpusteward.agent.checkpoint import CheckpointStore
from gpusteward.agent.host_writer import HostWriter
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import PASSTHROUGH
from gpusteward_lab.light.devices import AdmissionError
from tests.support import until

GPU = "nvidia.com/gpu"


class SlowWrite:
    """Blocks a method that the loop runs in a thread, whenever its argument meets a condition."""

    def __init__(self, monkeypatch, owner, name, condition):
        self._reached, self._released = threading.Event(), threading.Event()
        method = getattr(owner, name)

        def blocking(instance, argument):
            if condition(argument):
                self._reached.set()
                self._released.wait()
            return method(instance, argument)

        monkeypatch.setattr(owner, name, blocking)

    async def __aenter__(self):
        await until(self._reached.is_set)
        await asyncio.sleep(1)  # on virtual time, this ends only once nothing else can run

    async def __aexit__(self, *_):
        self._released.set()


async def test_a_withdrawn_gpu_is_refused_before_the_kubelet_hears_of_it(bench, monkeypatch):
    node = await bench("t4")
    await node.settled()

    def withdraws(decision):
        return decision.state.checkpoint.disruption.withdrawn

    write = SlowWrite(monkeypatch, HostWriter, "write", withdraws)
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    async with write:
        assert node.offered() == {GPU: 1}
        with pytest.raises(AdmissionError):
            await node.kubelet.admit("late", {GPU: 1})


async def test_a_gpu_is_advertised_only_once_its_files_are_written(bench, monkeypatch):
    def offers(decision):
        return any(gpu.usable for gpu in decision.status.gpus)

    write = SlowWrite(monkeypatch, HostWriter, "write", offers)
    node = await bench("t4")
    async with write:
        assert not node.kubelet.healthy(GPU)
    await node.kubelet.until(lambda: node.kubelet.healthy(GPU))


async def test_no_step_starts_before_the_checkpoint_says_so(bench, monkeypatch):
    node = await bench("t4")
    await node.settled()

    def begins(checkpoint):
        return checkpoint.disruption.request and checkpoint.disruption.request.begun

    save = SlowWrite(monkeypatch, CheckpointStore, "save", begins)
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    async with save:
        assert node.machine.journal == []
    assert (await node.settled()).mode == PASSTHROUGH


async def test_no_claim_is_answered_before_the_checkpoint_has_it(dra_bench, monkeypatch):
    node = await dra_bench("t4")
    save = SlowWrite(monkeypatch, CheckpointStore, "save", lambda checkpoint: checkpoint.claims)
    preparing = asyncio.create_task(node.prepare("pod", *node.api.devices()))
    async with save:
        assert not preparing.done()
    await preparing
    assert node.records() == {"pod"}
