"""The kubelet's limit on calls to its pod resources API."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from gpusteward.kubelet.podresources import PodResources
from gpusteward_lab.light.devices import DeviceManager
from gpusteward_lab.light.services import RateLimit


@pytest.fixture
async def client():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        async with DeviceManager(Path(folder, "plugins"), Path(folder, "pod-resources")):
            client = PodResources(Path(folder, "pod-resources"))
            yield client
            client.close()


async def test_a_call_over_the_limit_is_made_again_and_is_no_outage(client):
    views = await asyncio.gather(*(client.read() for _ in range(2 * RateLimit.BURST)))
    assert {view.error for view in views} == {""}


async def test_a_kubelet_that_refuses_every_call_is_reported(client, monkeypatch):
    monkeypatch.setattr(RateLimit, "BURST", 0)
    assert "rejected by rate limit" in (await client.read()).error
