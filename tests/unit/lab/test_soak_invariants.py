"""The chaos schedule's checker reports each violated invariant."""

import pytest

from gpusteward.api.labels import APPLIED_PROFILE_LABEL
from gpusteward.kubelet.types import ClaimUse, Holder, KubeletView
from gpusteward_lab.cluster.audit import ApiWrite
from gpusteward_lab.errors import InvariantError
from gpusteward_lab.hardware.ground_truth import GpuTruth, GroundTruth
from gpusteward_lab.soak import fleet
from gpusteward_lab.soak.invariants import SLICE_WITHDRAWAL_TIMEOUT, FleetChecker
from gpusteward_lab.soak.samples import Sample
from gpusteward_lab.soak.steps import FATAL_FAULT, Step, scenario_nodes
from gpusteward_lab.soak.timeline import WITHDRAWAL_TIMEOUT

NODES, NODE = fleet.chaos_nodes(18), "mig-1"
MIGS, DRIVERS = (scenario_nodes(name, NODES) for name in ("empty-profile", "bad-driver"))
AMD = next(name for name in NODES if name.startswith("amd"))
RELABEL = Step("relabel", NODE, "mig-b")


def sample(time=1, writes=0, setup="halves", usable=True, launches=2, offered=2, pod=None):
    gpu = GpuTruth("nvidia", 2, setup, usable, launches)
    lists = {fleet.TENANT: frozenset(map(str, range(offered)))}
    holders = {"0": Holder(fleet.TENANT, pod)} if pod else {}
    return Sample(time, GroundTruth("boot", writes, (gpu,)), KubeletView(lists, holders))


def claimed(time=1, instances=(1,), launches=2, usable=True, pods=("one",)):
    gpu = GpuTruth("nvidia", 1, "on", usable, launches, frozenset(instances), "0000:19:00.0")
    name = "nvidia-0000-19-00-0-1g-10gb-0"
    uses = tuple(ClaimUse("", pod, "", frozenset({("pool", name)})) for pod in pods)
    return Sample(time, GroundTruth("boot", 0, (gpu,)), KubeletView(uses=uses), [name])


def node(applied, count, foreign=fleet.FOREIGN_LABELS):
    return {
        "metadata": {"name": NODE, "labels": {APPLIED_PROFILE_LABEL: applied, **foreign}},
        "spec": {"taints": [{"key": fleet.FOREIGN_TAINT}]},
        "status": {"allocatable": {fleet.TENANT: str(count)}},
    }


def write(resource, name, pod="controller-a", time="2"):
    return ApiWrite(time, pod, "patch", resource, name, accepted=True)


def evict(checker, node, role="tenant", *, ran=True):
    name = f"{role}-{node}-x"
    checker.started_pods |= {name} if ran else set()
    checker.check_write(write("pods/eviction", name))


def with_slot(*, repair=False, **grant):
    ask = {"repair": True} if repair else {}
    return {"spec": {"grant": {"stage": "Granted", **grant}}, "status": {"ask": ask}}


@pytest.fixture
def checker():
    checker = FleetChecker(NODES)
    for name in NODES:
        checker.check_sample(name, sample(pod="default/tenant"))
    checker.check_write(write("leases", "gpusteward", time="1"))
    checker.mark_settled()
    return checker


def test_an_orderly_change_passes(checker):
    checker.expect(RELABEL)
    evict(checker, NODE)
    checker.check_sample(NODE, sample(writes=3, setup="whole", offered=0))
    checker.check_sample(NODE, sample(writes=3, setup="whole", offered=1, launches=3))
    checker.check_node(node("", 0), node("mig-b", 1))
    assert len(checker.samples[NODE].healthy(0)) == 1


def test_an_instance_may_come_and_go_beside_a_claim(checker):
    checker.expect(RELABEL)
    for instances, pods in (((1,), ["one"]), ((1, 2), ["one", "two"]), ((2,), ["two"])):
        checker.check_sample(NODE, claimed(instances=instances, pods=pods, launches=3))
    assert checker.samples[NODE].claimants(0) == {"two"}


def test_a_pod_that_comes_late_is_a_cause_for_a_write(checker):
    checker.check_sample(NODE, sample(pod="default/late"))
    assert checker.renewals_since_write == 0
    checker.check_write(write("gpunodes/status", NODE, pod="agent"))


@pytest.mark.parametrize(
    ("step", "samples", "invariant"),
    [
        (RELABEL, [sample(setup="whole")], 1),
        (RELABEL, [sample(usable=False), sample(WITHDRAWAL_TIMEOUT + 2, usable=False)], 1),
        (RELABEL, [sample(setup="whole", offered=0, pod="default/tenant")], 4),
        (RELABEL, [claimed(launches=3), claimed(instances=(2,), launches=4)], 4),
        (RELABEL, [claimed(pods=()), claimed(instances=(2,))], 1),
        (
            RELABEL,
            [
                claimed(pods=(), usable=False),
                claimed(SLICE_WITHDRAWAL_TIMEOUT + 2, pods=(), usable=False),
            ],
            1,
        ),
        (Step("kill-agent", NODE), [sample(writes=1)], 5),
        (Step("delete-profile", "mig-a"), [sample(writes=1)], 5),
        (Step("relabel", NODE, "mig-bad"), [sample(writes=1)], 7),
    ],
)
def test_hardware_that_violates_an_invariant(checker, step, samples, invariant):
    checker.expect(step)
    for earlier in samples[:-1]:
        checker.check_sample(NODE, earlier)
    with pytest.raises(InvariantError, match=f"promise {invariant},"):
        checker.check_sample(NODE, samples[-1])


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (write("pods/eviction", "bystander-mig-1-x"), "promise 3,"),
        (write("pods/eviction", f"tenant-{AMD}-x"), "promise 3,"),
        (write("pods", "tenant-mig-1-x"), "promise 4,"),
        (write("nodes", AMD), "promise 10,"),
        (write("nodes", NODE, pod="controller-b"), "controller-a leads"),
    ],
)
def test_a_write_that_violates_an_invariant(checker, written, message):
    checker.expect(RELABEL)
    with pytest.raises(InvariantError, match=message):
        checker.check_write(written)


def test_objects_that_violate_an_invariant(checker):
    checker.expect(RELABEL)
    with pytest.raises(InvariantError, match="promise 2,"):
        checker.check_node(node("mig-a", 2), node("mig-b", 2))
    with pytest.raises(InvariantError, match="promise 9,"):
        checker.check_node(None, node("mig-a", 2, foreign={}))
    with pytest.raises(InvariantError, match="promise 8,"):
        checker.check_gpu_node(NODE, {NODE: {"status": {"state": "pending"}}})
    *fitting, extra = list(NODES)[: fleet.BUDGET + 1]
    granted = {"spec": {"grant": {"stage": "Granted"}}}
    checker.check_gpu_node(NODE, dict.fromkeys(fitting, granted))
    with pytest.raises(InvariantError, match="budget"):
        checker.check_gpu_node(extra, dict.fromkeys([*fitting, extra], granted))


def test_only_a_repair_may_use_the_slot_of_a_node_that_waits_for_pods(checker):
    checker.budget, waiting = 1, with_slot(blockedBy="Work")
    checker.check_gpu_node("b", {"a": waiting, "b": with_slot(repair=True)})
    checker.check_gpu_node(
        "a", {"a": with_slot(), "b": with_slot(repair=True)}
    )  # its job has ended
    for gpu_nodes in (
        {"c": waiting, "d": with_slot()},
        {"e": with_slot(), "f": with_slot(repair=True)},
        {"g": waiting, "h": with_slot(repair=True), "i": with_slot(repair=True)},
    ):
        with pytest.raises(InvariantError, match="budget of 1"):
            checker.check_gpu_node(min(gpu_nodes), gpu_nodes)


@pytest.mark.parametrize("harm", ["pods", "devices"])
def test_a_bad_edit_may_cost_one_node_and_no_second(checker, harm):
    checker.expect(Step("empty-profile"))
    evict(checker, MIGS[0])
    evict(checker, MIGS[0], "bystander")
    checker.check_sample(MIGS[0], sample(writes=1, setup="empty", offered=0))
    assert checker.blast_radius.not_restored(checker.samples) == MIGS[:1]
    second = {
        "pods": lambda: evict(checker, MIGS[1]),
        "devices": lambda: checker.check_sample(MIGS[1], sample(offered=1)),
    }
    with pytest.raises(InvariantError, match="promise 11,"):
        second[harm]()


@pytest.mark.parametrize("scenario", ["missing-driver", "empty-selector"])
def test_a_mistake_that_needs_no_trial_may_cost_nothing(checker, scenario):
    checker.expect(Step(scenario))
    with pytest.raises(InvariantError, match="promise 11,"):
        checker.check_sample(DRIVERS[0], sample(offered=0))


def test_a_false_alarm_may_withdraw_everywhere_and_take_pods_for_two_repairs(checker):
    def repair(node):
        evict(checker, node)
        checker.check_sample(node, sample(writes=1, setup="reset", offered=0))

    checker.expect(Step("false-alarm"))
    for node in (*MIGS, *DRIVERS):
        for time in (2, WITHDRAWAL_TIMEOUT + 3):  # The pod's own device stays in the list.
            checker.check_sample(node, sample(time, usable=False, offered=1, pod="default/tenant"))
    for node in MIGS:
        repair(node)
    checker.check_evictions_had_repairs()
    with pytest.raises(InvariantError, match="promise 11,"):
        repair(DRIVERS[0])


def test_a_false_alarm_must_withdraw_free_devices_and_do_no_more(checker):
    checker.expect(Step("false-alarm"))
    evict(checker, NODE)
    with pytest.raises(InvariantError, match="promise 12,"):
        checker.check_evictions_had_repairs()
    checker.check_sample(NODE, sample(usable=False))
    with pytest.raises(InvariantError, match="promise 1,"):
        checker.check_sample(NODE, sample(WITHDRAWAL_TIMEOUT + 2, usable=False))


@pytest.mark.parametrize("step", [Step("fault", NODE, "uvm-missing"), Step("missing-check")])
def test_a_fault_of_the_host_moves_only_a_pod_that_never_ran_and_resets_nothing(checker, step):
    checker.expect(step)
    evict(checker, NODE, ran=False)
    with pytest.raises(InvariantError, match="promise 12,"):
        evict(checker, NODE)
    with pytest.raises(InvariantError, match="promise 12,"):
        checker.check_sample(NODE, sample(writes=1, setup="reset", offered=0))


def test_a_pod_may_leave_a_dead_gpu_and_a_job_must_outlast_a_change(checker):
    checker.expect(Step("fault", MIGS[1], FATAL_FAULT))
    evict(checker, MIGS[1])
    checker.expect(RELABEL)
    with pytest.raises(InvariantError, match="promise 13,"):
        evict(checker, NODE, "job")
