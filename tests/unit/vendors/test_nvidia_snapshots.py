"""A snapshot of NVIDIA's GPUs replays as they were seen."""

from gpusteward.snapshot.replay import replay_context
from gpusteward.snapshot.take import take_snapshot


async def replayed(node):
    return await node.vendor.discover(
        replay_context(await take_snapshot(node.context)), node.functions()
    )


async def test_a_gb10_keeps_the_hosts_memory(rig):
    node = rig("gb10")
    [gpu] = (await replayed(node)).gpus
    assert gpu.usable_memory_mib == (await node.gpu()).usable_memory_mib > 0


async def test_gpus_that_were_waited_for_until_they_joined_the_fabric_are_healthy(rig):
    discovery = await replayed(rig("b200:2,persistenced=off"))
    assert [gpu.problem for gpu in discovery.gpus] == [None, None]
