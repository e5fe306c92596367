"""Slices for an API server that is newer than the lab's."""

import asyncio
import json

import pytest

from gpusteward.agent.dra import publisher as cluster_module
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.dra.slices import dry_run_pool
from gpusteward.api.node import DraSupport
from gpusteward.kube.api import ApiError
from gpusteward.kube.informer import Informer
from tests.support import until


class Newer:
    """Refuses what the validation of Kubernetes 1.35 does, which the lab cannot run."""

    def __init__(self, minor="35"):
        self.minor = minor
        self.stored = []
        self.dry_runs = self.version_requests = 0

    async def get(self, path):
        assert path == "/version"
        self.version_requests += 1
        return json.dumps({"major": "1", "minor": self.minor}).encode()

    async def send(self, method, path, body, params=None):
        self.dry_runs += bool(params)
        if self.minor != "34" and {"devices", "sharedCounters"} <= body["spec"].keys():
            raise ApiError(422, "only one of sharedCounters or devices is allowed")
        self.stored += [] if params else [body["spec"]]
        metadata = {"name": str(len(self.stored))} | body["metadata"]
        return json.dumps(body | {"metadata": metadata}).encode()


async def test_counters_get_a_slice_of_their_own_where_the_server_wants_that():
    api, pool = Newer(), dry_run_pool()
    cluster = SlicePublisher(api, "n")
    assert await cluster.support() == DraSupport()
    cluster.publish({"n/gpu": pool}, "uid")
    await cluster._write("n")
    counters, devices = api.stored
    assert (counters["sharedCounters"], devices["devices"]) == (pool.counters, pool.devices)
    assert (
        counters["pool"]
        == devices["pool"]
        == {"name": "n/gpu", "generation": 1, "resourceSliceCount": 2}
    )


@pytest.mark.parametrize("minor", ["35", "36+", ""])
async def test_stored_slices_are_split_after_the_control_plane_is_upgraded(monkeypatch, minor):
    async def list_nothing(informer):
        informer.synced.set()

    monkeypatch.setattr(Informer, "run", list_nothing)
    monkeypatch.setattr(cluster_module, "VERSION_POLL_INTERVAL", 0.01)
    api = Newer("34")
    cluster = SlicePublisher(api, "n")
    await cluster.support()
    cluster.publish({"n/gpu": dry_run_pool()}, "uid")
    keeping = asyncio.create_task(cluster.keep_slices(lambda: None))
    try:
        await until(lambda: api.version_requests > 2)
        assert (len(api.stored), api.dry_runs, cluster.confirmed) == (1, 1, True)

        api.minor = minor
        await until(lambda: len(api.stored) == 3 and cluster.confirmed)
        kinds = [("sharedCounters" in spec, "devices" in spec) for spec in api.stored[1:]]
        assert kinds == [(True, False), (False, True)]
    finally:
        keeping.cancel()
