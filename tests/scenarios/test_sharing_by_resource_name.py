"""NVIDIA's plugin config shares by name, and under `auto` one GPU's layout renames another's."""

import pytest

from gpusteward.api.desired_config import DesiredConfig, SharedResource, SharingRequest
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import Rule, Selector

GPU, HALF, SMALL = "nvidia.com/gpu", "nvidia.com/mig-3g.40gb", "nvidia.com/mig-1g.10gb"
RENAMES = {HALF: f"{HALF}.shared"}
HALVES, UNEVEN = Mig(devices={"3g.40gb": 2}), Mig(devices={"3g.40gb": 1, "1g.10gb": 1})


def layouts(first, second, replicas, **others):
    entries = tuple(
        SharedResource(name, Rule(replicas=count, resource_name=RENAMES.get(name, "")))
        for name, count in replicas.items()
    )
    return DesiredConfig(
        profile="p",
        rules=(Rule(Selector(index=(0,)), mig=first), Rule(mig=second)),
        sharing=SharingRequest("four", labelled=True, resources=entries),
        **others,
    )


async def with_pod_on_first_gpu(bench, purpose, resource):
    node = await bench("h100:2", purpose=purpose)
    await node.until(lambda: node.status.state == "success")
    first = {device.id for device in node.status.gpus[0].devices}
    others = []
    while True:  # the least used device is given, so the first GPU's turn comes
        [given] = (await node.kubelet.admit("x/tenant", {resource: 1})).ids[resource]
        if given.partition("::")[0] in first:
            break
        node.kubelet.release("x/tenant")
        others.append(f"x/other-{len(others)}")
        await node.kubelet.admit(others[-1], {resource: 1})
    for pod in others:
        node.kubelet.release(pod)
    await node.until(lambda: [gpu.holders for gpu in node.status.gpus] == [("x/tenant",), ()])
    return node


@pytest.mark.parametrize("second", [UNEVEN, Mig(enabled=False)], ids=["two sizes", "whole"])
async def test_a_layout_that_would_unshare_another_gpu_is_refused(bench, second):
    node = await with_pod_on_first_gpu(bench, layouts(HALVES, HALVES, {GPU: 4}), GPU)
    before = len(node.machine.journal), len(node.disruptions)
    node.amend(purpose=layouts(HALVES, second, {GPU: 4}))
    message = await node.waits("SharingLost")
    assert all(word in message for word in ("GPU 0", "config four", GPU, HALF))
    assert (node.status.state, node.offered()) == ("failed", {GPU: 16})
    assert (len(node.machine.journal), len(node.disruptions)) == before


async def test_that_refusal_outlasts_a_reboot_and_ends_with_the_remedy_that_it_names(bench):
    node = await with_pod_on_first_gpu(bench, layouts(HALVES, HALVES, {GPU: 4}), GPU)
    node.amend(purpose=layouts(HALVES, UNEVEN, {GPU: 4}))
    await node.waits("SharingLost")
    node.kubelet.release("x/tenant")
    await node.reboot()
    await node.waits("SharingLost")
    await node.until(lambda: node.offered() == {GPU: 16})

    node.amend(purpose=layouts(HALVES, UNEVEN, {GPU: 4}, naming={"nvidia": "mixed"}))
    await node.until(lambda: node.status.state == "success")
    assert node.offered() == {HALF: 3, SMALL: 1}


@pytest.mark.parametrize(
    ("old", "new", "replicas", "held_as", "offered"),
    [
        (HALVES, UNEVEN, {GPU: 4, HALF: 2}, GPU, {RENAMES[HALF]: 6, SMALL: 1}),
        (Mig(enabled=False), HALVES, {GPU: 4}, HALF, {GPU: 16}),
    ],
    ids=["a second size", "one size again"],
)
async def test_sharing_that_follows_a_new_name_waits_for_the_pods_of_an_unchanged_gpu(
    bench, old, new, replicas, held_as, offered
):
    node = await with_pod_on_first_gpu(bench, layouts(HALVES, old, replicas), held_as)
    node.amend(purpose=layouts(HALVES, new, replicas))
    assert "pod x/tenant" in await node.waits("Held")
    await node.until(lambda: node.status.ask is None)
    await node.kubelet.pre_start("x/tenant")
    node.kubelet.release("x/tenant")
    await node.until(lambda: node.status.state == "success")
    assert node.offered() == offered


async def test_a_new_size_in_free_room_evicts_nobody_and_names_the_resource_that_ends(bench):
    one, replicas = Mig(devices={"3g.40gb": 1}), {GPU: 4, SMALL: 2}
    node = await with_pod_on_first_gpu(bench, layouts(one, one, replicas), GPU)
    disruptions = list(node.disruptions)
    node.amend(purpose=layouts(UNEVEN, UNEVEN, replicas), paused=True)
    await node.waits("Paused")
    assert f"no device will be left of {GPU}, which" in node.status.warnings[0]
    node.amend(paused=False)
    assert "pod x/tenant" in await node.waits("Held")
    assert node.disruptions == disruptions


async def test_a_whole_gpu_stays_shared_beside_one_that_is_divided(bench):
    whole = Mig(enabled=False)
    node = await with_pod_on_first_gpu(bench, layouts(whole, whole, {GPU: 4}), GPU)
    node.amend(purpose=layouts(whole, UNEVEN, {GPU: 4}))
    await node.until(lambda: node.status.state == "success")
    assert (node.offered(), node.status.warnings) == ({GPU: 4, HALF: 1, SMALL: 1}, ())


async def test_a_config_that_begins_to_share_instances_still_empties_them(bench):
    node = await with_pod_on_first_gpu(bench, layouts(HALVES, HALVES, {}), GPU)
    node.amend(purpose=layouts(HALVES, HALVES, {GPU: 4}))
    await node.until(lambda: node.status.ask and node.status.ask.pods == ("x/tenant",))
