"""A GPU that goes straight from one pod to the next is still proven, and searched."""

import asyncio
from types import SimpleNamespace

import pytest

from gpusteward.agent.devices import allocator
from gpusteward.agent.dra import claims
from gpusteward.agent.health import probes
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import PASSTHROUGH, Rule
from gpusteward.host.tasks import TaskTimeoutError
from gpusteward.retry import RetryPolicy
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.light.plugin import PluginError
from tests.healing import GPU

CHECK = Check("burn-in", ("burn-in",), timeout="10m")
TWO_WAYS = DesiredConfig(rules=(Rule(replicas=2),))


@pytest.fixture
def burn_in(monkeypatch):
    """Stand in for the program of CHECK, which runs until `may_end` is set."""
    program, execute = SimpleNamespace(runs=0, may_end=asyncio.Event()), SimulatedHost.execute
    program.may_end.set()

    async def run(self, argv, **options):
        if argv[0] != "burn-in":
            return await execute(self, argv, **options)
        program.runs += 1
        await program.may_end.wait()
        return ""

    monkeypatch.setattr(SimulatedHost, "execute", run)
    return program


async def start(node, pod, resource=GPU):
    await node.kubelet.admit(pod, {resource: 1})
    await node.kubelet.pre_start(pod)
    await node.until(lambda: f"default/{pod}" in node.status.gpus[0].holders)


async def hand_over(node, old, new, resource=GPU):
    """Admit a pod in the place of another, so that the agent never sees the GPU free."""
    node.kubelet.release(old)
    await node.kubelet.admit(new, {resource: 1})


def sandbox(node, pod):
    """Make the folder for a pod's logs, as the kubelet does. Return the pod's cgroup."""
    uid = node.kubelet.uids[f"default/{pod}"]
    node.machine.override(f"/var/log/pods/default_{pod}_{uid}", Folder())
    return f"/kubepods/pod{uid}/c"


def stranded(node):
    return [(pod.pod, pod.resource, pod.dead) for pod in node.status.stranded]


@pytest.mark.real_time
async def test_a_gpu_that_breaks_behind_a_queue_starts_no_further_pod(bench):
    node = await bench("t4")
    await node.settled()
    await start(node, "first")
    node.machine.fault("compute-broken")
    node.an_hour_passes()
    await hand_over(node, "first", "next")
    with pytest.raises(PluginError, match="values wrong"):
        await node.kubelet.pre_start("next")
    await node.until(lambda: stranded(node) == [("default/next", GPU, False)])

    node.machine.fault("compute-broken", clear=True)
    node.an_hour_passes()
    await node.finds("Proven")
    await node.kubelet.pre_start("next")


@pytest.mark.parametrize(("hardware", "resource"), [("t4", GPU), ("mi210", "amd.com/gpu")])
async def test_the_checks_run_between_pods_once_an_interval(bench, burn_in, hardware, resource):
    node = await bench(hardware, checks=(CHECK,))
    await node.settled()
    await start(node, "pod-0", resource)
    runs = []
    for number in range(1, 5):
        if number % 2:
            node.an_hour_passes()
            await node.more_passes()  # in which a GPU with no kernel gets its shallow probe
        await hand_over(node, f"pod-{number - 1}", f"pod-{number}", resource)
        await node.kubelet.pre_start(f"pod-{number}")
        runs.append(burn_in.runs)
    assert runs == [2, 2, 3, 3]


async def test_a_free_gpu_with_a_fresh_proof_is_answered_without_a_pass(bench, monkeypatch):
    node = await bench("t4")
    await node.settled()
    monkeypatch.setattr(node.agent.observer.kubelet, "read", asyncio.Event().wait)
    monkeypatch.setattr(allocator, "PRE_START_TIMEOUT", 0)
    await node.kubelet.admit("pod", {GPU: 1})
    await node.kubelet.pre_start("pod")
    assert node.machine.launches == {0: 1}


async def test_a_slow_check_runs_to_its_end_over_several_calls(bench, burn_in, monkeypatch):
    node = await bench("t4", checks=(CHECK,))
    await node.settled()
    await start(node, "first")
    node.an_hour_passes()
    burn_in.may_end.clear()
    monkeypatch.setattr(allocator, "PRE_START_TIMEOUT", 0.01)
    await hand_over(node, "first", "next")
    for _ in range(3):
        with pytest.raises(PluginError, match="is being"):
            await node.kubelet.pre_start("next")
        await node.until(lambda: burn_in.runs == 2)
        await node.more_passes()
    assert (stranded(node), node.offered()) == ([], {GPU: 1})

    burn_in.may_end.set()
    await node.until(lambda: not node.agent._decision.awaited)
    node.an_hour_passes()  # however late the kubelet comes back
    await node.more_passes()
    await node.kubelet.pre_start("next")
    assert burn_in.runs == 2


async def test_a_pod_that_waits_on_a_gpu_being_emptied_still_gets_its_proof(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("job", {GPU: 1})
    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    await node.waits("Emptying")
    node.an_hour_passes()
    await node.kubelet.pre_start("job")
    assert node.machine.launches == {0: 2}


async def test_an_agent_that_restarts_before_the_container_still_proves_the_gpu(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("pod", {GPU: 1})
    await node.more_passes()
    node.an_hour_passes()
    await node.restart()
    await node.kubelet.pre_start("pod")
    assert node.machine.launches == {0: 2}


async def test_only_a_pods_first_container_waits_for_a_kernel(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("pod", {GPU: 1}, "prepare", init=True)
    await node.kubelet.admit("pod", {GPU: 1})
    node.an_hour_passes()
    await node.kubelet.pre_start("pod", "prepare")
    for _ in range(2):  # its main container, and a restart of that
        node.an_hour_passes()
        await node.kubelet.pre_start("pod")
    await node.more_passes()
    assert node.machine.launches == {0: 2}


async def test_a_full_time_sliced_gpu_that_breaks_starts_no_further_pod(bench):
    node = await bench("t4", purpose=TWO_WAYS)
    await node.settled()
    for pod in ("one", "two"):
        await start(node, pod)
    await node.more_passes()
    node.machine.fault("compute-broken")
    await hand_over(node, "two", "three")
    node.an_hour_passes()
    with pytest.raises(PluginError, match="values wrong"):
        await node.kubelet.pre_start("three")
    await node.until(lambda: ("default/three", GPU, False) in stranded(node))


@pytest.mark.parametrize(
    ("hardware", "resource", "kernels"), [("t4", GPU, 1), ("mi210", "amd.com/gpu", 0)]
)
async def test_beside_other_tenants_a_kernel_runs_once_an_interval_and_no_check(
    bench, burn_in, monkeypatch, hardware, resource, kernels
):
    async def starts(*pods):
        """Return how many kernels and checks have run for these pods."""
        before = sum(node.machine.launches.values()), burn_in.runs
        await asyncio.gather(*map(node.kubelet.pre_start, pods))
        await node.more_passes()
        return sum(node.machine.launches.values()) - before[0], burn_in.runs - before[1]

    # Or a routine probe could catch up on the checks in the moment that a replica is free.
    monkeypatch.setattr(probes, "RetryPolicy", lambda *_: RetryPolicy(3000, 3000))
    node = await bench(hardware, purpose=TWO_WAYS, checks=(CHECK,))
    await node.settled()
    for pod in "ab":
        await node.kubelet.admit(pod, {resource: 1})
    await node.more_passes()
    node.an_hour_passes()
    assert await starts("a", "b") == (kernels, 1)

    await hand_over(node, "b", "c", resource)
    await node.more_passes()
    node.an_hour_passes()
    assert await starts("c") == (kernels, 0)
    await hand_over(node, "c", "d", resource)
    assert await starts("d") == (0, 0)

    await hand_over(node, "a", "e", resource)
    await hand_over(node, "d", "f", resource)
    assert await starts("e", "f") == (kernels, 1)


async def test_a_pod_starts_with_no_kernel_beside_a_tenant_that_needs_the_memory(bench):
    node = await bench("t4", purpose=TWO_WAYS)
    await node.settled()
    await start(node, "large")
    node.machine.start_process("train", 0, memory=13 << 30)
    await node.kubelet.admit("next", {GPU: 1})
    await node.more_passes()
    node.an_hour_passes()
    await node.kubelet.pre_start("next")
    await node.finds("Busy")
    assert node.machine.launches == {0: 1}


async def test_only_the_pods_that_cannot_start_on_a_drained_gpu_are_named(bench):
    node = await bench("t4", purpose=TWO_WAYS, healing=Healing())
    await node.settled()
    await start(node, "running")
    await node.kubelet.admit("job", {GPU: 1})
    node.amend(orders=MaintenanceRequest(drain=("0",)))
    await node.waits("Emptying")
    assert stranded(node) == [("default/job", GPU, False)]
    assert node.status.stranded[0].cause.endswith(") is drained for maintenance")

    for pod in ("job", "running"):  # a container that restarts is refused too
        with pytest.raises(PluginError, match="it is drained"):
            await node.kubelet.pre_start(pod)
    await node.until(lambda: len(stranded(node)) == 2)

    node.amend(orders=MaintenanceRequest())
    await node.finds("Proven")
    for pod in ("job", "running"):
        await node.kubelet.pre_start(pod)
    node.amend(orders=MaintenanceRequest(drain=("0",)))
    await node.waits("Emptying")
    assert stranded(node) == []


async def test_without_the_setting_a_pod_starts_on_an_old_proof(bench):
    node = await bench("t4", between_tenants=False)
    await node.settled()
    await start(node, "first")
    await hand_over(node, "first", "next")
    node.an_hour_passes()
    await node.kubelet.pre_start("next")
    assert node.machine.launches == {0: 1}


async def test_a_pod_whose_gpu_hangs_in_its_probe_is_named(bench, monkeypatch):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("pod", {GPU: 1})
    node.an_hour_passes()

    async def hang(*_):
        raise TaskTimeoutError("no answer")

    monkeypatch.setattr(SimulatedHost, "run", hang)
    with pytest.raises(PluginError, match="no answer"):
        await node.kubelet.pre_start("pod")
    await node.until(lambda: stranded(node) == [("default/pod", GPU, False)])


@pytest.mark.parametrize("successor", ["next", "first"])
async def test_a_waiting_pod_does_not_start_beside_a_dead_pods_process(
    bench, monkeypatch, successor
):
    node = await bench("t4")
    await node.settled()
    await start(node, "first")
    pid = node.machine.start_process("train", 0, cgroup=sandbox(node, "first"))
    await hand_over(node, "first", successor)
    with monkeypatch.context() as patch:
        patch.setattr(allocator, "PRE_START_TIMEOUT", 0.01)
        with pytest.raises(PluginError):
            await node.kubelet.pre_start(successor)
        await node.until(lambda: stranded(node) == [(f"default/{successor}", GPU, False)])
        with pytest.raises(PluginError, match=f"process {pid} "):
            await node.kubelet.pre_start(successor)

    starting = asyncio.create_task(node.kubelet.pre_start(successor))
    await node.more_passes()
    assert not starting.done()
    node.machine.end_process(pid)
    await starting
    assert node.machine.launches == {0: 2}


async def test_a_dead_pods_process_still_counts_after_the_agent_restarts(bench):
    node = await bench("t4")
    await node.settled()
    await start(node, "killed")
    node.machine.start_process("train", 0, cgroup=sandbox(node, "killed"))
    node.kubelet.release("killed")
    await node.finds("ProcessesLeftBehind")
    await node.restart()
    assert (node.verdicts(), node.offered()) == (["ProcessesLeftBehind"], {GPU: 0})


async def test_a_process_stops_counting_when_the_kubelet_lists_its_pod_again(bench):
    async def prepare(node):
        node.machine.override(f"/var/log/pods/default_exporter_{'1' * 32}", Folder())
        node.machine.start_process("exporter", 0, cgroup=f"/kubepods/pod{'1' * 32}/c")

    node = await bench("t4", prepare=prepare)
    await node.finds("ProcessesLeftBehind")
    await node.kubelet.admit("exporter", {})
    await node.finds("Proven")


async def test_a_gpu_that_only_an_init_container_has_is_held(bench):
    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("pod", {GPU: 1}, "convert", init=True)
    await node.kubelet.admit("pod", {})
    sandbox(node, "pod")
    await node.kubelet.pre_start("pod", "convert")
    await node.until(lambda: node.status.gpus[0].holders)
    node.an_hour_passes()
    await node.restart()
    await node.more_passes()
    assert (node.status.gpus[0].holders, node.machine.launches) == (("default/pod",), {0: 1})

    node.amend(purpose=DesiredConfig(PASSTHROUGH))
    assert "pod default/pod to end" in await node.waits("Emptying")
    node.kubelet.release("pod")  # which leaves its logs, and its entry in the checkpoint
    await node.until(lambda: node.bindings() == ["vfio-pci"])


POD_CGROUPS = {
    "cgroupfs": "kubepods/burstable/pod{}",
    "guaranteed": "kubepods/pod{}",
    "systemd": "kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{}.slice",
    "cgroupRoot": "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod{}.slice",
    "v1": "memory/kubepods/burstable/pod{}",
}


@pytest.mark.parametrize("layout", POD_CGROUPS.values(), ids=POD_CGROUPS)
async def test_a_completed_pod_that_is_still_listed_gives_up_its_init_containers_gpu(bench, layout):
    def cgroup(uid):
        return "/sys/fs/cgroup/" + layout.format(uid.replace("-", "_") if "." in layout else uid)

    node = await bench("t4")
    await node.settled()
    await node.kubelet.admit("pod", {GPU: 1}, "convert", init=True)
    await node.kubelet.admit("pod", {})
    pod_cgroup = cgroup(node.kubelet.uids["default/pod"])
    for folder in (cgroup("0" * 32), pod_cgroup):
        node.machine.override(folder, Folder())
    sandbox(node, "pod")
    await node.until(lambda: node.status.gpus[0].holders == ("default/pod",))
    node.machine.restore(pod_cgroup)
    await node.until(lambda: not node.status.gpus[0].holders)


async def test_a_claim_with_admin_access_puts_off_no_routine_probe(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("monitor", *node.api.shown, admin=True)
    await node.until(lambda: node.status.gpus[0].holders)
    assert node.status.gpus[0].verdict.deferred == ()
    node.machine.fault("compute-broken")
    node.an_hour_passes()
    await node.finds("WrongResult")


async def test_a_tenants_claim_gets_its_proof_beside_one_with_admin_access(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("monitor", *node.api.shown, admin=True)
    await node.prepare("first", *node.api.shown)
    await node.more_passes()
    node.machine.fault("compute-broken")
    node.an_hour_passes()
    await node.is_refused_with("has yet to give its devices back", "next", *node.api.shown)
    assert node.machine.launches == {0: 1}
    await node.end("first")
    with pytest.raises(PluginError, match="values wrong"):
        await node.prepare("next")


@pytest.mark.real_time
async def test_a_gpu_that_breaks_behind_a_queue_of_claims_serves_no_further_one(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("first", *node.api.shown)
    node.machine.fault("compute-broken")
    node.an_hour_passes()
    await node.is_refused_with("has yet to give its devices back", "next", *node.api.shown)
    await node.end("first")
    with pytest.raises(PluginError, match="values wrong"):
        await node.prepare("next")
    await node.until(lambda: node.status.orphans == ("uid-next",))


async def test_a_claim_waits_for_a_slow_check_only_if_the_proof_is_old(dra_bench, burn_in):
    node = await dra_bench("t4", checks=(CHECK,))
    await node.prepare("first", *node.api.shown)
    node.an_hour_passes()
    burn_in.may_end.clear()
    await node.is_refused_with("has yet to give its devices back", "next", *node.api.shown)
    await node.end("first")
    await node.is_refused_with("is being checked", "next")
    await node.until(lambda: burn_in.runs == 2)
    await node.is_refused_with("is being checked", "next")
    assert node.status.orphans == ()
    burn_in.may_end.set()
    await node.prepare("next")
    await node.end("next")
    await node.prepare("last", *node.api.shown)
    assert burn_in.runs == 2


async def test_a_claim_is_not_prepared_beside_a_dead_pods_process(dra_bench, monkeypatch):
    node = await dra_bench("t4")
    await node.prepare("first", *node.api.shown)
    await node.until(lambda: node.status.gpus[0].holders)
    node.machine.start_process("train", 0, cgroup=sandbox(node, "first"))
    await node.is_refused_with("has yet to give its devices back", "next", *node.api.shown)
    preparing, cdi = asyncio.create_task(node.prepare("next")), node.agent.observer._cdi
    obstacle = cdi.obstacle

    async def give_back_in_mid_pass(*arguments):
        monkeypatch.setattr(cdi, "obstacle", obstacle)
        await node.claims.unprepare("default/first")
        node.kubelet.release("first")
        return await obstacle(*arguments)

    monkeypatch.setattr(cdi, "obstacle", give_back_in_mid_pass)
    await node.finds("ProcessesLeftBehind")
    assert not preparing.done()
    monkeypatch.setattr(claims, "PREPARE_TIMEOUT", 0)
    with pytest.raises(PluginError, match="left it in use"):
        await preparing
    await node.until(lambda: node.status.orphans == ("uid-next",))
