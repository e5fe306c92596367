"""Beside a vendor's operator, the agent checks and reports, and changes nothing."""

import pytest

from gpusteward.agent.observe import vendor_plugins
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.profile import PASSTHROUGH, Rule
from gpusteward.kubelet.device_plugin import SOCKET_PREFIX
from gpusteward.kubelet.proto.podresources_pb2 import DynamicResource
from gpusteward.kubelet.types import ListedDevice
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.light.plugin import PluginError
from tests.healing import DRIVER, GPU, eager
from tests.scenarios.test_takeover import vendor_plugin

HALVES = DesiredConfig(rules=(Rule(mig=Mig(devices={"3g.40gb": 2})),))
EXPORTER = OperandUse("exporter", "DriverClient", ("nvidia",))


def nvidias_plugin(ids_of=lambda gpus: [gpus[0].uuid]):
    return vendor_plugin(GPU, "nvidia-gpu.sock", ids_of)


def traces(node):
    """Return all that the agent has done to the node and the cluster, but for its own state."""
    options = node.options
    return [
        *node.machine.journal,
        *options.plugin_dir.glob(f"{SOCKET_PREFIX}*"),
        *options.registry_dir.glob("*"),
        *options.cdi_dir.glob("*"),
        *(path for path in options.state_dir.glob("*") if path.suffix != ".json"),
        *SimulatedHost(node.machine).names("/run/nvidia/validations"),
        *node.api.shown,
        *node.disruptions,
        *(node.status.operands or ()),
        *(key for key in node.status.labels if not key.startswith("gpusteward.io/")),
        *node.status.annotations,
    ]


@pytest.mark.parametrize(
    ("hardware", "purpose", "would"),
    [
        ("t4:2", DesiredConfig(), "exporter"),
        ("a100", HALVES, "3g.40gb"),
        ("t4", HALVES, "refuse the request"),
        ("a100,mig=1g.10gb:2", DesiredConfig(PASSTHROUGH), "to VFIO"),
        ("mi300x", DesiredConfig(rules=(Rule(partition=Partition("DPX")),)), "DPX"),
        ("flex-170", DesiredConfig(default_allocation="dra"), "change nothing"),
    ],
)
async def test_gpus_are_checked_as_found_and_the_plan_is_only_told(bench, hardware, purpose, would):
    settings = {"healing": eager(), "operands": (EXPORTER,), "runtime": "containerd://2.0.4"}
    node = await bench(hardware, observe_only=True, purpose=purpose, **settings)
    status = await node.settled()
    await node.more_passes()
    settled = node.condition("Settled")
    assert (status.state, settled.reason, set(node.verdicts())) == (
        "success",
        "Observing",
        {"Proven"},
    )
    assert would in settled.message
    assert node.condition("GPUReady").holds
    assert (traces(node), node.kubelet.devices, status.resources) == ([], {}, ())


async def test_a_discovery_makes_no_missing_node_of_a_mig_instance(bench):
    async def prepare(node):
        node.machine.override("/dev/nvidia-caps", None)

    node = await bench("a100,mig=3g.40gb:2", prepare=prepare, observe_only=True, healing=eager())
    assert (await node.settled()).state == "success"
    await node.more_passes()
    assert traces(node) == []


@pytest.mark.parametrize(
    ("fault", "reason", "remedy"),
    [("xid:48", "UncorrectableECC", "reset it"), ("uvm-missing", "DeviceNodeMissing", "make its")],
)
async def test_a_fault_and_its_remedy_are_reported_and_nothing_is_done(
    bench, fault, reason, remedy
):
    node = await bench("t4", prepare=nvidias_plugin(), observe_only=True, healing=eager())
    await node.settled()
    node.machine.fault(fault)
    await node.until(lambda: node.status.steps and node.status.state == "success")
    await node.more_passes()
    [gpu] = node.status.gpus
    assert (gpu.verdict.reason, gpu.holders) == (reason, ("default/job",))
    assert all(words in gpu.repairs.outlook for words in ("observeOnly", remedy))
    assert (node.condition("GPUReady").holds, node.condition("GPUDegraded").holds) == (False, True)
    assert (traces(node), node.status.stranded) == ([], ())
    page = (await node.agent.exporter.render()).decode()
    assert (f'reason="{reason}"' in page, "DCGM_" in page) == (True, False)


@pytest.mark.parametrize(
    ("id_of", "probed"),
    [
        (lambda gpu: gpu.uuid, {1}),
        (lambda gpu: f"{gpu.uuid}::3", {1}),
        (lambda gpu: "0", {1}),
        (lambda gpu: "an-id-of-its-own", set()),
    ],
    ids=["whole", "replica", "index", "unknown"],
)
async def test_no_kernel_runs_beside_the_vendors_pods(bench, id_of, probed):
    plugin = nvidias_plugin(lambda gpus: [id_of(gpus[0])])
    node = await bench("t4:2", prepare=plugin, observe_only=True)
    await node.settled("2/2")
    assert {gpu for gpu, count in node.machine.launches.items() if count} == probed


async def test_nor_beside_the_claims_of_the_vendors_dra_driver(bench):
    async def prepare(node):
        claim = DynamicResource(claim_resources=[{"driver_name": "gpu.nvidia.com"}])
        node.kubelet._claimed = lambda: {"default/job": {"main": [claim]}}
        await node.kubelet.restart()
        await node.kubelet.admit("job", {})

    node = await bench("t4+flex-170", prepare=prepare, observe_only=True)
    await node.settled("2/2")
    assert (node.verdicts(), node.machine.launches[0]) == (["Busy", "Proven"], 0)


async def test_nor_to_see_whether_a_fault_has_ended(bench):
    node = await bench("t4", ["compute-broken"], observe_only=True, probe_interval="1s")
    await node.finds("WrongResult")
    await nvidias_plugin()(node)
    await node.until(lambda: node.status.gpus[0].holders)
    probes, launches = node.agent.probes.counts, node.machine.launches[0]
    before = probes.total()
    await node.until(lambda: probes.total() > before)
    assert (node.machine.launches[0], node.verdicts()) == (launches, ["WrongResult"])


async def test_a_device_for_vms_is_not_opened_until_it_is_offered(bench):
    node = await bench("a10", purpose=DesiredConfig(PASSTHROUGH))
    await node.settled()
    await node.stop()
    node.lose_every_record()
    node.amend(observe_only=True)
    node.start()
    [gpu] = (await node.settled("1/1")).gpus
    assert (gpu.mode, gpu.verdict.depth, node.agent.probes.counts) == (PASSTHROUGH, "nodes", {})
    node.amend(observe_only=False)
    assert (await node.settled("1/1")).gpus[0].verdict.depth == "driver"


@pytest.mark.parametrize("returns", [True, False])
async def test_no_gpu_is_opened_while_the_vendors_plugin_is_stopped(bench, monkeypatch, returns):
    node = await bench("t4", prepare=nvidias_plugin(), observe_only=True)
    await node.settled()
    await node.other_plugin.close()
    await node.until(lambda: "has stopped" in "".join(node.status.warnings))
    tasks, run = [], SimulatedHost.run

    def counted(self, task, *arguments):
        tasks.append(task)
        return run(self, task, *arguments)

    monkeypatch.setattr(SimulatedHost, "run", counted)
    node.kubelet.release("job")
    node.machine.override("/sys/module/nvidia/version", "560.35.03\n")
    await node.more_passes(10)
    await node.agent.exporter.render()
    assert tasks == []

    if returns:
        await node.other_plugin.register()
    else:
        monkeypatch.setattr(vendor_plugins, "CHANGE_TIMEOUT", 0)
    await node.until(lambda: node.machine.launches[0] and not node.status.warnings)


async def test_a_plugin_that_lists_its_gpu_as_unhealthy_does_not_stop_the_checks(bench):
    node = await bench("t4", prepare=nvidias_plugin(), observe_only=True)
    await node.settled()
    node.other_plugin.publish((ListedDevice(node.machine.gpus[0].uuid, False, None),))
    await node.kubelet.until(lambda: not node.kubelet.healthy(GPU))
    await node.more_passes()
    assert node.status.warnings == ()


async def test_turning_it_off_leads_to_the_ordinary_takeover(bench):
    node = await bench("t4:2", prepare=nvidias_plugin(), observe_only=True)
    await node.settled()
    node.amend(observe_only=False)
    await node.waits("AnotherPlugin")
    await node.other_plugin.close()
    await node.until(lambda: node.status.state == "success")
    assert (node.offered(), node.disruptions) == ({GPU: 2}, [])
    assert [gpu.holders for gpu in node.status.gpus] == [("default/job",), ()]
    assert "nvidia.com/gpu.product" in node.status.labels


async def test_turning_it_off_makes_the_change_that_was_told(bench):
    node = await bench("a100", observe_only=True, purpose=HALVES)
    await node.settled()
    node.amend(observe_only=False)
    await node.until(lambda: node.status.state == "success" and node.offered() == {GPU: 2})


async def test_turning_it_on_withdraws_the_devices_and_leaves_pods_and_the_driver(bench):
    build = Build(DRIVER.name, "ours", "580.20.02", "digest")
    node = await bench("t4:2,driver=container", operands=(DRIVER,), builds=(build,))
    await node.settled("2/2")
    await node.kubelet.admit("job", {GPU: 1})
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    await node.waits("Emptying")
    writes = node.machine.journal

    node.amend(observe_only=True)
    await node.until(lambda: not list(node.options.plugin_dir.glob(f"{SOCKET_PREFIX}*")))
    status = await node.settled("2/2")
    assert (node.kubelet.counts(), status.ask) == ({GPU: (0, 0)}, None)
    assert (status.operands, node.driver_starts) == ((DRIVER.name,), 1)
    assert (sum(len(gpu.holders) for gpu in status.gpus), node.machine.journal) == (1, writes)

    await nvidias_plugin(lambda gpus: [gpu.uuid for gpu in gpus])(node)
    await node.restart()
    assert node.offered() == {GPU: 2}


async def test_turning_it_on_empties_the_slices_and_lets_claims_end(dra_bench):
    node = await dra_bench("h100", Rule(mig=Mig(on_demand=True)))
    first, second = (name for name in node.api.shown if "3g-40gb" in name)
    await node.prepare("pod", first)
    node.api.allocate("late", second)
    await node.settled()
    writes = node.machine.journal
    node.amend(observe_only=True)
    await node.until(lambda: not node.api.shown and node.status.state == "success")
    assert (node.status.gpus[0].holders, bool(node.view("pod").nodes)) == (("default/pod",), True)
    with pytest.raises(PluginError, match="observeOnly"):
        await node.prepare("late")
    for pod in ("late", "pod"):
        await node.end(pod)
    await node.until(lambda: not node.claims.driver)
    assert (node.machine.journal, node.status.orphans) == (writes, ())
