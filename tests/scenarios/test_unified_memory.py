"""A GB10 uses the host's memory, and NVML gives no size for it."""

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import Rule

HOST_MIB = 122564


async def test_it_is_offered_and_labelled_as_shared(bench):
    node = await bench("gb10", purpose=DesiredConfig(profile="p", rules=(Rule(replicas=4),)))
    status = await node.settled()
    assert (status.state, node.offered()) == ("success", {"nvidia.com/gpu": 4})
    assert (status.gpus[0].memory_mib, status.gpus[0].unified_memory_mib) == (0, HOST_MIB)
    assert status.labels["nvidia.com/gpu.replicas"] == "4"
    assert status.labels["nvidia.com/gpu.product"] == "NVIDIA-GB10-SHARED"
    assert "nvidia.com/gpu.memory" not in status.labels


async def test_a_mig_layout_is_refused_and_not_waited_for(bench):
    rule = Rule(mig=Mig(devices={"1g.10gb": 1}))
    node = await bench("gb10", purpose=DesiredConfig(profile="p", rules=(rule,)))
    assert (await node.settled()).state == "failed"
    assert node.condition("Settled").reason == "NoMIG"


async def test_a_claim_can_select_it_by_the_hosts_memory(dra_bench):
    node = await dra_bench("gb10")
    [pool] = node.api.pools.values()
    assert pool.devices[0]["capacity"]["memory"]["value"] == f"{HOST_MIB}Mi"
