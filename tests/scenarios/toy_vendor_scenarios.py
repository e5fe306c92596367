"""What must work once the toy vendor is registered. test_toy_vendor.py runs this file."""

import msgspec
import pytest
import yaml

from gpusteward.api.layouts import DRA
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import ProfileSpec, Rule, Selector
from gpusteward.api.schema import structural
from gpusteward.config.validate import schema_errors
from gpusteward.controller import node_spec, node_status
from gpusteward.controller.cache.nodes import GPUNodeRecord, node_record
from gpusteward.controller.preemption import is_meant_for_gpus
from gpusteward.host.pci import DEVICES, DRIVERS
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward_lab.chart_files import chart_files
from gpusteward_lab.hardware.file_tree import Link
from gpusteward_lab.hardware.host import run_process
from gpusteward_lab.light.injection import container_view

GPU = "toy.example/gpu"
HARDWARE = "flex-170:2"  # the simulator has no toy GPU, so these are disguised as two


async def disguise_as_toys(node):
    """Give the simulated GPUs the toy's PCI ids and kernel driver. Their DRM nodes stay."""
    node.machine.override(f"{DRIVERS}/toygpu/bind", "")
    for gpu in node.machine.gpus:
        folder = node.machine.tree.lookup(f"{DEVICES}/{gpu.address}")[0]
        node.machine.override(f"{folder}/vendor", "0x70f0\n")
        node.machine.override(f"{folder}/class", "0x030200\n")
        node.machine.override(f"{folder}/driver", Link(f"{DRIVERS}/toygpu"))


@pytest.fixture
async def node(bench):
    node = await bench(HARDWARE, prepare=disguise_as_toys)
    await node.settled("2/2")
    return node


def render_node(gpu):
    return f"/dev/dri/renderD{gpu.drm[0].render}"


def controllers_view(labels, **status):
    """Return the record that the controller would keep of a Node."""
    metadata = {"name": "n", "labels": {"kubernetes.io/os": "linux"} | labels}
    return node_record(msgspec.json.encode({"metadata": metadata, "status": status}))


async def test_its_gpus_are_discovered_probed_and_advertised(node):
    assert [(gpu.vendor, gpu.model, gpu.verdict.message) for gpu in node.status.gpus] == [
        ("toy", "Toy One", f"{render_node(gpu)} opens") for gpu in node.machine.gpus
    ]
    assert node.offered() == {GPU: 2}


async def test_a_pod_gets_one_gpu_and_can_open_its_node(node):
    answer = (await node.kubelet.admit("pod", {GPU: 1})).answer
    status = await node.until(lambda: any(gpu.holders for gpu in node.status.gpus))
    (held,) = (node.machine.gpus[gpu.index] for gpu in status.gpus if gpu.holders)
    view = container_view(node.machine, answer, {}, node.options.state_dir)
    assert set(view.nodes) == {f"/dev/dri/card{held.drm[0].card}", render_node(held)}

    def workload(native):
        with native.open(render_node(held)):
            return "ran"

    assert await run_process(node.machine, view, workload) == "ran"


async def test_a_claim_gets_a_gpu(dra_bench):
    rule = Rule(Selector(vendor="toy"), allocation=DRA)
    node = await dra_bench(HARDWARE, rule, allocation="devicePlugin", prepare=disguise_as_toys)
    await node.until(lambda: node.status.claimable == 2)
    await node.prepare("pod", min(node.api.shown))
    assert render_node(node.machine.gpus[0]) in node.view("pod").nodes


async def test_a_gpu_without_its_node_is_withdrawn(node):
    node.machine.override(render_node(node.machine.gpus[1]), None)
    await node.finds("Proven", "DeviceNodeMissing")
    assert node.offered() == {GPU: 1}


async def test_the_controller_makes_it_a_ready_gpu_node(node):
    fresh = controllers_view({"feature.node.kubernetes.io/pci-0302_70f0.present": "true"})
    assert is_meant_for_gpus(fresh, startup_taint="none")
    spec = node_spec.requested_spec(fresh, None, node_spec.Catalog(PolicySpec()))
    node.ask(**msgspec.structs.asdict(spec))
    status = await node.finds("Proven", "Proven")

    stored = {"metadata": {"generation": node.request.generation}, "spec": spec, "status": status}
    gpu_node = msgspec.json.decode(msgspec.json.encode(stored), type=GPUNodeRecord)
    counts = {GPU: "2"}
    record = controllers_view(
        {}, nodeInfo={"bootID": status.boot_id}, capacity=counts, allocatable=counts
    )
    role = node_spec.role(record, gpu_node)
    desired = node_status.from_report(record, role, gpu_node, agent_ready=True)

    assert role is node_spec.Role.MANAGED
    assert desired.lift_startup_taint
    assert [(entry.name, entry.allocatable) for entry in desired.confirmed] == [(GPU, 2)]
    assert desired.labels.items() >= {
        ("toy.example/gpu.count", "2"),
        ("gpusteward.io/present", "true"),
        ("gpusteward.io/ready", "true"),
        ("gpusteward.io/state", "success"),
    }


def test_the_generated_chart_knows_it():
    files = chart_files()
    assert "toy" in yaml.safe_load(files["files/vendors.yaml"])["names"]  # for its DeviceClass
    assert "- toy\n" in files["crds/gpuprofiles.yaml"]
    profile = {"gpus": [{"select": {"vendor": "toy"}, "resourceName": "toy.example/big"}]}
    schema = structural(ProfileSpec, VENDOR_LISTS, defaults=False)
    assert schema_errors(profile, schema, "spec") == []
