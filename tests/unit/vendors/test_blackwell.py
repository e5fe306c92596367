"""The B200, and the RTX PRO 6000 with its suffixed MIG profiles."""

import itertools
import re

import pytest

from gpusteward.api.layouts import Share
from gpusteward.api.node import GPUStatus
from gpusteward.api.refusal import RefusalError
from gpusteward.vendors.nvidia.mig import placement, plan
from tests.unit.vendors.test_mig import calls, ids, labels, partition, set_vgpus, steps_to

# From NVIDIA's MIG user guide: each profile, and how many fit.
PUBLISHED = {
    "b200": {"1g.23gb": 7, "1g.23gb+me": 1, "1g.45gb": 4, "2g.45gb": 3}
    | {"3g.90gb": 2, "4g.90gb": 1, "7g.180gb": 1},
    "rtx-pro-6000": {"1g.24gb": 4, "1g.24gb+me": 1, "1g.24gb+gfx": 4, "1g.24gb+me.all": 1}
    | {"1g.24gb-me": 4, "2g.48gb": 2, "2g.48gb+gfx": 2, "2g.48gb+me.all": 1, "2g.48gb-me": 2}
    | {"4g.96gb": 1, "4g.96gb+gfx": 1},
}
BALANCED = {
    "b200": {"1g.23gb": 2, "2g.45gb": 1, "3g.90gb": 1},
    "rtx-pro-6000": {"1g.24gb": 2, "2g.48gb": 1},
}


@pytest.mark.parametrize("model", PUBLISHED)
async def test_every_published_profile_is_named_and_made_as_often_as_it_fits(rig, model):
    node = rig(model)
    gpu = await node.gpu()
    assert gpu.architecture == "blackwell"
    assert {profile.name: profile.most for profile in gpu.mig.profiles} == PUBLISHED[model]
    configs = plan.built_in_configs(gpu.mig.profiles)
    assert configs["all-balanced"].devices == BALANCED[model]
    for name, count in PUBLISHED[model].items():
        dotted = name.replace("+", ".")
        made = await partition(node, configs[f"all-{dotted}"])
        resources = [device.resource_if_mixed for device in made.devices]
        assert resources == [f"nvidia.com/mig-{dotted}"] * count
        assert {instance.profile.name for instance in node.machine.gpus[0].instances} == {name}


@pytest.mark.parametrize("model", PUBLISHED)
async def test_the_planner_admits_exactly_the_layouts_that_the_gpu_does(rig, model):
    node = rig(model)
    table, hardware = (await node.gpu()).mig.profiles, node.machine.gpus[0].model.mig
    for count in (2, 3):
        for names in itertools.combinations_with_replacement(PUBLISHED[model], count):
            layout = placement.place(table, {name: names.count(name) for name in names})
            assert bool(layout) == bool(hardware.arrange(names)), names
            assert not layout or hardware.fits([(s.profile, s.start) for s in layout]), names


async def test_an_instance_with_all_media_engines_leaves_room_only_for_those_with_none(rig):
    node = rig("rtx-pro-6000")
    with pytest.raises(RefusalError, match="they need 5 video decoders, and it has 4"):
        await steps_to(node, {"1g.24gb+me.all": 1, "1g.24gb+gfx": 1})
    assert len((await partition(node, {"1g.24gb+me.all": 1, "1g.24gb-me": 3})).devices) == 4


async def test_profiles_that_differ_only_in_their_suffix_get_their_own_valid_labels(rig):
    node = rig("rtx-pro-6000")
    await partition(node, {"1g.24gb+me": 1, "1g.24gb-me": 2, "1g.24gb+gfx": 1})
    described = await labels(node, "mixed", Share(2))
    for suffix, count, encoders in ((".me", "1", "1"), ("-me", "2", "0"), (".gfx", "1", "1")):
        prefix = f"mig-1g.24gb{suffix}"
        assert (described[f"{prefix}.count"], described[f"{prefix}.engines.encoder"]) == (
            count,
            encoders,
        )
        assert described[f"{prefix}.product"].endswith(f"-MIG-1g.24gb{suffix}-SHARED")
    valid = re.compile(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?")
    assert [text for pair in described.items() for text in pair if not valid.fullmatch(text)] == []


async def test_a_vgpu_gets_the_profile_that_the_driver_names_for_it(rig):
    node = rig("rtx-pro-6000,driver=vgpu")
    first = await set_vgpus(node, {"DC-2-48Q": 1})
    more = {"DC-2-48Q": 1, "DC-1-24Q": 2}
    status = GPUStatus(
        first.function.address,
        "nvidia",
        0,
        vgpus={"DC-2-48Q": 1},
        vgpu_types=first.vgpu_types,
        mig=first.mig,
        slices=first.slices,
    )
    assert node.vendor.vgpu_manager.only_adds_vgpus(status, more)
    assert ids(first) < ids(await set_vgpus(node, more))
    made = sorted(instance.profile.name for instance in node.machine.gpus[0].instances)
    assert made == ["1g.24gb+gfx", "1g.24gb+gfx", "2g.48gb+gfx"]
    assert calls(node, "Destroy") == []


async def test_b200s_are_linked_and_judged_through_switches_that_are_not_on_pci(rig):
    node = rig("b200:2")
    first, second = (await node.discover()).gpus
    assert (first.links, first.problem) == ({second.function.address: 18}, None)
    assert (first.reset_with, node.machine.boot.topology.driven_by("nvidia-nvswitch")) == ((), [])
    node.machine.fault("fabric-down", 0)
    assert (await node.gpu()).problem.reason == "FabricNotReady"
