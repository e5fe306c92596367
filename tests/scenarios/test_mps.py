"""Sharing by MPS: the agent, with the real operand over a simulated daemon."""

import asyncio
import contextlib

import pytest

from gpusteward.api.desired_config import DesiredConfig, SharedResource, SharingRequest
from gpusteward.api.layouts import Mig
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import MPS_DAEMON
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, Rule, Selector
from gpusteward.vendors.registry import BUILT_IN_OPERANDS
from gpusteward_lab.hardware.abi import mps as simulated
from gpusteward_lab.light.devices import AdmissionError, PluginError
from gpusteward_lab.light.injection import container_view
from tests.mps import Client, end, hurry, modes, start_operand
from tests.support import until

GPU = "nvidia.com/gpu"
OPERAND = BUILT_IN_OPERANDS[MPS_DAEMON].use
DEFAULT, EXCLUSIVE = "DEFAULT", "EXCLUSIVE_PROCESS"


def mps(replicas, index=None, **more):
    select = Selector(index=() if index is None else (index,))
    return Rule(select, replicas=replicas, sharing="mps", **more)


def profile(*rules):
    return DesiredConfig(profile="p", rules=rules)


async def run_operand(node):
    """Play its DaemonSet: a pod runs while the node is labelled for it, and `node.pulls`."""
    while True:
        await until(lambda: MPS_DAEMON in node.request.spec.deployed and node.pulls, timeout=600)
        node.pods_started += 1
        pod = start_operand(node.machine)
        try:
            await until(
                lambda: not (MPS_DAEMON in node.request.spec.deployed and node.pulls), timeout=600
            )
        finally:
            await end(pod)


@pytest.fixture
async def sharing(bench, monkeypatch):
    hurry(monkeypatch)
    async with contextlib.AsyncExitStack() as stack:

        async def start(hardware, *rules, operands=(OPERAND,), pulls=True, **spec):
            spec.setdefault("purpose", profile(*rules))
            node = await bench(hardware, operands=operands, **spec)
            node.pulls, node.pods_started = pulls, 0
            stack.push_async_callback(end, asyncio.create_task(run_operand(node)))
            return node

        yield start


async def client(node, pod, resource=GPU):
    grant = await node.kubelet.admit(pod, {resource: 1})
    view = container_view(node.machine, grant.answer, {}, node.options.state_dir)
    started = Client(node.machine, view, uid=1000)
    await until(lambda: started.status is not None)
    assert started.status == 0
    return started


def threads(node):
    by_index = {daemon.gpus[0].index: daemon.threads for daemon in simulated.daemons(node.machine)}
    return dict(sorted(by_index.items()))


async def test_no_kernel_runs_for_a_pod_that_joins_another(sharing):
    node = await sharing("t4", mps(2))
    await node.settled("1/1")
    for pod in ("first", "second"):
        await node.kubelet.admit(pod, {GPU: 1})
    await node.kubelet.pre_start("first")
    before = dict(node.machine.launches)
    node.an_hour_passes()
    await node.kubelet.pre_start("second")
    assert node.machine.launches == before


async def test_each_gpu_has_its_own_count_and_is_proven_through_its_daemon(sharing):
    node = await sharing("t4:3", mps(2, 0), mps(4, 1))
    status = await node.settled("3/3")
    assert (status.state, node.offered(), threads(node)) == ("success", {GPU: 7}, {0: 50, 1: 25})
    assert modes(node.machine) == [EXCLUSIVE, EXCLUSIVE, DEFAULT]
    assert ["through MPS" in gpu.verdict.message for gpu in status.gpus] == [True, True, False]
    assert "failed" not in node.states


async def test_the_operand_and_the_compute_mode_come_and_go_with_mps(sharing):
    node = await sharing("t4")
    assert (await node.settled()).operands == ()
    node.amend(purpose=profile(mps(2)))
    assert (await node.settled()).operands == (MPS_DAEMON,)
    node.amend(purpose=profile(mps(5)))
    await node.settled()
    assert (node.offered(), threads(node), node.pods_started) == ({GPU: 5}, {0: 20}, 1)
    node.amend(purpose=profile(Rule(replicas=3)))
    status = await node.settled()
    assert (status.state, status.operands, node.offered()) == ("success", (), {GPU: 3})
    assert (modes(node.machine), threads(node)) == ([DEFAULT], {})


async def test_the_vendors_plugin_config_can_ask_for_it(sharing):
    request = SharingRequest("shared", resources=(SharedResource(GPU, mps(3)),))
    node = await sharing("t4", purpose=DesiredConfig(sharing=request))
    await node.settled()
    assert (node.offered(), threads(node)) == ({GPU: 3}, {0: 33})


@pytest.mark.parametrize("injection", ["native", "cdi", "envvar"])
async def test_a_pod_gets_the_pipes_and_the_shared_memory(sharing, injection):
    node = await sharing("t4", mps(2), injection=injection, runtime="containerd://2.1.0")
    assert (await node.settled()).injection.startswith(injection)
    answer = (await node.kubelet.admit("a", {GPU: 1})).answer
    mounts = {mount.container_path: (mount.host_path, mount.read_only) for mount in answer.mounts}
    folder = "/run/gpusteward/mps/" + node.machine.gpus[0].address.replace(":", "-")
    assert mounts[answer.envs["CUDA_MPS_PIPE_DIRECTORY"]] == (f"{folder}/pipe", False)
    assert mounts["/dev/shm"] == (f"{folder}/shm", False)


@pytest.mark.parametrize(
    "other", [mps(4, 1), Rule(Selector(index=(1,))), Rule(Selector(index=(1,)), PASSTHROUGH)]
)
async def test_a_change_of_one_gpu_leaves_the_clients_of_another_running(sharing, other):
    first = mps(2, 0, resource_name=f"{GPU}.first")
    exporter = OperandUse("dcgm-exporter", "DriverClient", ("nvidia",), (CONTAINER,))
    node = await sharing("t4:2", first, mps(2, 1), operands=(OPERAND, exporter))
    await node.settled()
    bystander, victim = await client(node, "stays", f"{GPU}.first"), await client(node, "goes")
    node.amend(purpose=profile(first, other))
    await node.waits("Emptying")
    assert node.status.ask.pods == ("default/goes",)
    assert await victim.finish() == 0
    node.kubelet.release("goes")
    assert (await node.settled("2/2")).state == "success"
    assert (await bystander.finish(), node.pods_started) == (0, 1)


async def test_nothing_is_offered_until_the_daemon_answers_or_while_it_does_not(sharing):
    node = await sharing("t4", mps(2), pulls=False)
    await node.until(lambda: "no pod runs" in node.condition("Settled").message)
    assert MPS_DAEMON in await node.waits("AwaitingOperands")
    assert not node.kubelet.healthy(GPU)
    node.pulls = True
    await node.settled("1/1")
    await node.kubelet.admit("a", {GPU: 1})

    node.pulls = False
    status = await node.finds("MPSUnavailable")
    assert (status.gpus[0].verdict.result, node.offered()) == ("CouldNotCheck", {GPU: 0})
    with pytest.raises(PluginError, match="MPS control daemon"):
        await node.kubelet.pre_start("a")
    node.pulls = True
    await node.until(lambda: node.offered() == {GPU: 2})
    assert node.disruptions == []


async def test_a_restart_of_the_agent_leaves_clients_and_hardware_alone(sharing):
    node = await sharing("t4", mps(2))
    await node.settled()
    running, writes = await client(node, "a"), node.machine.journal
    assert (await node.restart()).state == "success"
    assert (await running.finish(), node.machine.journal) == (0, writes)


async def test_after_a_reboot_no_replica_is_offered_before_its_daemon(sharing):
    node = await sharing("t4", mps(2))
    await node.settled()
    await node.stop()
    node.pulls = False
    node.machine.reboot()
    node.amend(paused=True)
    await node.kubelet.restart()
    node.kubelet.history.clear()
    node.start()
    await node.waits("Paused")
    assert not any(
        device.healthy for sent in node.kubelet.history for device in sent.devices.values()
    )
    node.pulls = True
    node.amend(paused=False)
    await node.settled("1/1")
    assert (node.offered(), modes(node.machine)) == ({GPU: 2}, [EXCLUSIVE])


async def test_an_agent_that_is_killed_at_each_write_still_restores_the_mode(sharing):
    node = await sharing("t4")
    await node.settled()
    node.die_at_each_write()
    node.amend(purpose=profile(mps(2)))
    await node.settled("1/1")
    assert (modes(node.machine), threads(node)) == ([EXCLUSIVE], {0: 50})
    node.amend(purpose=profile())
    await node.settled("1/1")
    assert (modes(node.machine), len(node.deaths)) == ([DEFAULT], 2)


async def test_somebody_elses_mps_server_is_still_named(sharing):
    node = await sharing("t4")
    await node.settled()
    node.machine.start_process("nvidia-cuda-mps-server", 0)
    node.amend(purpose=profile(mps(2)))
    assert "(nvidia-cuda-mps) on the host" in await node.waits("HeldByProcess")
    assert node.machine.journal == []


async def test_a_container_gets_replicas_of_one_gpu_only(sharing):
    node = await sharing("t4:2", mps(3, fail_requests_greater_than_one=False))
    await node.settled()
    [ids] = (await node.kubelet.admit("a", {GPU: 2})).ids.values()
    assert len({id.partition("::")[0] for id in ids}) == 1
    with pytest.raises(AdmissionError, match="only one GPU's daemon"):
        await node.kubelet.admit("b", {GPU: 4})


async def test_mig_and_mps_can_take_turns(sharing):
    node = await sharing("h100", mps(2))
    await node.settled()
    node.amend(purpose=profile(Rule(mig=Mig(devices={"3g.40gb": 2}))))
    assert ((await node.settled()).state, threads(node)) == ("success", {})
    node.amend(purpose=profile(mps(4, mig=Mig(enabled=False))))
    assert ((await node.settled()).state, threads(node)) == ("success", {0: 25})


REFUSALS = {
    "no operand": ("t4", mps(2), "NoMPSOperand", f"enable operands.{MPS_DAEMON}"),
    "another vendor": ("mi210", mps(2), "NoMPS", "which amd GPUs do not have"),
    "too many": ("t4", mps(49), "TooManyReplicas", "2 to 48"),
    "MIG": ("h100", mps(2, mig=Mig(devices={"3g.40gb": 2})), "MPSOnPartitions", "a whole GPU"),
    "no programs": ("t4", mps(2), "NoMPS", "has no nvidia-cuda-mps-server"),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_what_cannot_work_is_refused_before_any_eviction(sharing, case):
    hardware, rule, reason, words = REFUSALS[case]

    async def prepare(node):
        if case == "no programs":
            node.machine.override("/usr/bin/nvidia-cuda-mps-server", None)

    operands = () if case == "no operand" else (OPERAND,)
    node = await sharing(hardware, operands=operands, prepare=prepare)
    await node.settled()
    offered = node.offered()
    await node.kubelet.admit("a", offered)
    node.amend(purpose=profile(rule))
    assert words in await node.waits(reason)
    assert (node.offered(), node.disruptions, node.machine.journal) == (offered, [], [])
