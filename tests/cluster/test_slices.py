"""The agent's ResourceSlices, against the real API server."""

import asyncio
import json

import pytest

from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.dra.slices import Pool, dry_run_pool
from gpusteward.api.node import DraSupport
from gpusteward.kube.kinds import GPU_NODE, RESOURCE_SLICE
from gpusteward_lab.tools import pins
from tests.claims import needs_dra
from tests.support import until


def pool(count):
    return Pool([{"name": f"gpu-{number}"} for number in range(count)])


@pytest.fixture
async def node(api, spawn):
    """Yield the publisher, and a function that has it publish pools and returns the slices."""
    made = await api.send("POST", GPU_NODE.path(), {**GPU_NODE.header, "metadata": {"name": "s"}})
    publisher = SlicePublisher(api, "s")
    await publisher.support()
    spawn(publisher.keep_slices(lambda: None))

    async def publish(pools):
        publisher.publish(pools, json.loads(made)["metadata"]["uid"])
        await until(lambda: publisher.confirmed)
        found = await api.get(RESOURCE_SLICE.path(), {"fieldSelector": "spec.nodeName=s"})
        return json.loads(found)["items"]

    yield publisher, publish
    await publish({})
    await api.send("DELETE", GPU_NODE.path("s"))


async def test_support_is_found_without_storing_anything(api):
    found = await SlicePublisher(api, "s").support()
    if pins.has_dra():
        assert found == DraSupport()
        assert json.loads(await api.get(RESOURCE_SLICE.path()))["items"] == []
    else:
        assert "does not serve resource.k8s.io/v1" in found.obstacle


@needs_dra
async def test_a_pool_grows_over_slices_and_shrinks_and_no_other_is_rewritten(node):
    _, publish = node
    [counted] = await publish({"s/gpu": dry_run_pool()})
    for generation, (count, sizes) in enumerate(((2, [2]), (200, [72, 128]), (1, [1])), 1):
        found = await publish({"s/gpu": dry_run_pool(), "s": pool(count)})
        found.remove(counted)
        assert sorted(len(item["spec"]["devices"]) for item in found) == sizes
        described = {"name": "s", "generation": generation, "resourceSliceCount": len(sizes)}
        assert all(item["spec"]["pool"] == described for item in found)


@needs_dra
async def test_a_slice_that_is_deleted_edited_or_copied_is_put_right(api, node):
    _, publish = node
    pools = {"s": pool(2)}
    for deed in ("delete", "edit", "copy"):
        [stored] = await publish(pools)
        path = RESOURCE_SLICE.path(stored["metadata"]["name"])
        stored["spec"]["devices"].append({"name": "intruder"})
        if deed == "copy":
            await api.send("POST", RESOURCE_SLICE.path(), stored | {"metadata": {"name": "copy"}})
        else:
            await api.send(*(("PUT", path, stored) if deed == "edit" else ("DELETE", path)))
        async with asyncio.timeout(20):
            while [entry["spec"]["devices"] for entry in await publish(pools)] != [
                pools["s"].devices
            ]:
                await asyncio.sleep(0.05)


@needs_dra
async def test_a_refused_slice_is_explained(node):
    publisher, publish = node
    await publish({})
    publisher.publish({"s": Pool([{"name": "Not A Label"}])}, "uid")
    assert "Not A Label" in await until(lambda: publisher.error)
    assert not publisher.confirmed
