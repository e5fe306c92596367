"""What Intel's cards come with, and what is said about those that are advertised."""

from dataclasses import replace

import pytest

from gpusteward.api.layouts import Share
from gpusteward.api.node import NodeSpec
from gpusteward.api.vendor_settings import INTEL_REGISTER_ANNOTATION, IntelNodeSettings
from gpusteward.vendors.abilities import AdvertisedDevice
from gpusteward.vendors.types import Device

FLEX = "Intel® Data Center GPU Flex 170,Xe-HPG,Alchemist"


def advertised(gpus):
    return [
        AdvertisedDevice(gpu, device, device.resource, Share())
        for gpu in gpus
        for device in gpu.devices
    ]


async def presented(rig, chosen=slice(None), **extras):
    discovery = await rig.discover()
    return rig.vendor.labeler.present(
        discovery,
        advertised(discovery.gpus[chosen]),
        "single",
        NodeSpec(extras=IntelNodeSettings(**extras)),
    )


def card(rig, index=0):
    return f"card{rig.machine.gpus[index].drm[0].card}"


async def test_nothing_is_added_unless_it_is_asked_for(rig):
    node = rig("flex-170")
    shown = await presented(node)
    assert (shown.annotations, shown.monitor_devices) == ({}, ())
    assert shown.labels == (await node.discover()).labels


async def test_the_annotation_has_seven_fields_for_each_card(rig):
    node = rig("arrow-lake+flex-170+arc-b60")
    records = {
        card(node, 0): "igpu,{},i915,Intel® Graphics,Xe-LPG,Arrow Lake-S,0",
        card(node, 1): f"dgpu,{{}},i915,{FLEX},{14248 << 20}",
        card(node, 2): f"dgpu,{{}},xe,Intel® Arc™ Pro B60 Graphics,Xe2,Battlemage,{24480 << 20}",
    }
    value = ":".join(record.format(name) for name, record in sorted(records.items()))
    assert (await presented(node, node_annotation=True)).annotations == {
        INTEL_REGISTER_ANNOTATION: value
    }


async def test_cards_are_listed_in_the_order_of_their_names_as_text(rig):
    value = (await presented(rig("flex-170:10"), node_annotation=True)).annotations[
        INTEL_REGISTER_ANNOTATION
    ]
    assert [entry.split(",")[1] for entry in value.split(":")][:3] == ["card1", "card10", "card2"]


async def test_memory_is_exact_and_counts_every_tile(rig):
    node = rig("flex-170")
    folder = f"{node.host.resolve(node.function().path)}/drm/card1"
    node.machine.override(f"{folder}/lmem_total_bytes", "1000001\n")
    node.machine.override(f"{folder}/gt/gt1/id", "1\n")
    shown = await presented(node, node_annotation=True)
    assert shown.annotations[INTEL_REGISTER_ANNOTATION] == f"dgpu,card1,i915,{FLEX},2000002"


@pytest.mark.parametrize("content", ["0xabcd\n", None], ids=["unknown", "unreadable"])
async def test_a_card_without_a_known_id_has_empty_fields(rig, content):
    node = rig("flex-170")
    node.machine.override(f"{node.host.resolve(node.function().path)}/device", content)
    shown = await presented(node, node_annotation=True)
    assert shown.annotations[INTEL_REGISTER_ANNOTATION] == f"dgpu,card1,i915,,,,{14248 << 20}"


async def test_a_monitor_covers_the_offered_cards_and_adds_their_mei_nodes(rig):
    node = rig("arrow-lake+flex-170+arc-b60")
    [monitor] = (await presented(node, slice(2), monitoring="single")).monitor_devices
    assert (monitor.device.id, monitor.device.resource) == ("all", "gpu.intel.com/monitoring")
    assert set(monitor.covers) == {f"{card(node, 0)}-0", f"{card(node, 1)}-0"}
    flex = node.machine.gpus[1].address
    paths = {f"/dev/mei{n}" for n, (address, _) in node.machine.boot.mei.items() if address == flex}
    assert {mei.path for mei in monitor.device.edits.nodes} == paths
    assert len(paths) == 2


async def test_split_monitoring_has_one_device_for_each_driver(rig):
    node = rig("flex-170+arc-b60")
    monitors = (await presented(node, monitoring="split")).monitor_devices
    assert [
        (monitor.device.id, monitor.device.resource, monitor.covers) for monitor in monitors
    ] == [
        ("i915", "gpu.intel.com/i915_monitoring", (f"{card(node, 0)}-0",)),
        ("xe", "gpu.intel.com/xe_monitoring", (f"{card(node, 1)}-0",)),
    ]


async def test_a_mei_node_that_is_missing_is_left_out(rig):
    node = rig("arc-b60")
    node.machine.override("/dev/mei0", None)
    [monitor] = (await presented(node, monitoring="single")).monitor_devices
    assert not monitor.device.edits.nodes


async def test_with_only_a_lost_card_there_is_no_monitor_and_no_annotation(rig):
    node = rig("flex-170")
    discovery = await node.discover()
    lost = replace(discovery.gpus[0], devices=(Device("card1-0", "gpu.intel.com/i915"),))
    extras = IntelNodeSettings(monitoring="single", node_annotation=True)
    shown = node.vendor.labeler.present(
        discovery, advertised([lost]), "single", NodeSpec(extras=extras)
    )
    assert (shown.annotations, shown.monitor_devices) == ({}, ())


async def test_a_host_without_by_path_gets_no_mount_of_it(rig):
    node = rig("flex-170")
    node.context = replace(node.context, extras=IntelNodeSettings(by_path="all"))
    assert [mount.path for mount in (await node.discover()).common_edits.mounts] == [
        "/dev/dri/by-path"
    ]
    node.machine.override("/dev/dri/by-path", None)
    assert not (await node.discover()).common_edits.mounts
