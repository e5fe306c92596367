"""The records under /run/gpusteward keep their paths and keys, since they outlast an upgrade."""

import json
from dataclasses import replace

from gpusteward.host import sriov
from gpusteward.host.devices import module_load
from gpusteward.vendors.amd import reload_state


def record(node, name):
    path = f"/run/gpusteward/{name.format(node.function().address)}.json"
    return json.loads(node.host.read_bytes(path))


def test_the_record_of_an_amdgpu_reload(rig):
    node = rig("mi300x")
    gpus = {node.function().address: {"status": {"compute": "DPX"}, "dies": 8}}
    stored = {"underWay": True, "gpus": gpus, "staleLoad": 7, "leftRequest": True}
    node.host.put_file("/run/gpusteward/amdgpu-reload.json", json.dumps(stored).encode())
    reload_state.write(node.host, reload_state.read(node.host))
    assert record(node, "amdgpu-reload") == stored


async def test_the_record_of_valid_partition_modes(rig):
    node = rig("mi355x")
    node.context = replace(node.context, may_write=True)
    await node.discover()
    assert record(node, "amdgpu-pairs-{}").keys() == {"moduleLoad", "pairs"}


async def test_the_record_of_enforced_isolation(rig):
    node = rig("mi300x")
    gpu = await node.gpu()
    node.vendor.isolator.isolate_processes(node.host, gpu, [gpu.devices[0].id])
    assert record(node, "amdgpu-isolation-{}") == {
        "load": module_load(node.host, "amdgpu"),
        "former_modes": {"0": 0},
        "uncleared": {},
    }


async def test_the_records_of_error_counts(rig):
    node = rig("mi210")
    await node.discover()
    node.machine.fault("ecc")
    await node.discover()
    assert record(node, "amdgpu-ras-{}")["umc"] == 0
    assert record(node, "amdgpu-ras-{}-risen") == {"umc": 1}


def test_the_record_of_vfs_before_a_reset(rig):
    node = rig("arc-b60,vfs=2")
    sriov.remember_vfs(node.host, node.function().address)
    assert record(node, "reset-vfs-{}").keys() == {"vfs", "binding"}
