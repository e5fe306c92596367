"""The chaos run's schedule, and that its judge objects to each broken promise."""

from typing import get_args

import pytest

from gpusteward.api import names
from gpusteward.kubelet.podresources import ClaimUse, Holder, KubeletView
from gpusteward_lab import mutants
from gpusteward_lab.chaos import fleet, scenarios
from gpusteward_lab.chaos.promises import SLICE_WITHDRAWAL, WITHDRAWAL, Judge
from gpusteward_lab.chaos.sample import Sample
from gpusteward_lab.chaos.steps import Action, Step, schedule, schedule_scenarios
from gpusteward_lab.cluster.audit import ApiWrite
from gpusteward_lab.hardware.ground_truth import GpuTruth, GroundTruth
from gpusteward_lab.soak.judge import BreachError

NODES, NODE = fleet.nodes(18), "mig-1"
MIGS, DRIVERS = (scenarios.targets(name, NODES) for name in ("empty-profile", "bad-driver"))
AMD = next(each for each in NODES if each.startswith("amd"))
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
        "metadata": {"name": NODE, "labels": {names.APPLIED_PROFILE: applied, **foreign}},
        "spec": {"taints": [{"key": fleet.FOREIGN_TAINT}]},
        "status": {"allocatable": {fleet.TENANT: str(count)}},
    }


def write(resource, name, pod="controller-a", time="2"):
    return ApiWrite(time, pod, "patch", resource, name, accepted=True)


def evict(judge, node, role="tenant", *, ran=True):
    name = f"{role}-{node}-x"
    judge.ran |= {name} if ran else set()
    judge.hear_write(write("pods/eviction", name))


def placed(*, repair=False, **grant):
    ask = {"repair": True} if repair else {}
    return {"spec": {"grant": {"stage": "Granted", **grant}}, "status": {"ask": ask}}


@pytest.fixture
def judge():
    judge = Judge(NODES)
    for name in NODES:
        judge.hear_sample(name, sample(pod="default/tenant"))
    judge.hear_write(write("leases", "gpusteward", time="1"))
    judge.settled()
    return judge


def test_a_seed_decides_its_steps_and_twenty_of_them_use_every_action():
    first, again, other = (schedule(seed, 30, NODES, light=True) for seed in (1, 1, 2))
    assert first == again != other
    used = {each.action for seed in range(20) for each in schedule(seed, 30, NODES, light=True)}
    played = [each for seed in range(20) for each in schedule_scenarios(seed, 2, NODES)]
    assert used | {each.action for each in played} == set(get_args(Action))
    assert {each.detail for each in played} == {"", "kill-leader"}


def test_a_scenario_is_left_out_of_a_fleet_in_which_it_could_show_nothing():
    assert schedule_scenarios(1, 10, fleet.nodes(1)) == []
    fitting = {each.action for each in schedule_scenarios(1, 10, fleet.nodes(2, ["driver"]))}
    assert {"bad-driver", "missing-driver"} <= fitting
    assert not fitting & {"false-alarm", "failing-check", "waiting-job"}


def test_every_mutation_still_fits_the_product(tmp_path):
    copy = mutants.write(tmp_path, mutants.MUTANTS) / "gpusteward"
    for file, _, new in (edit for edits in mutants.MUTANTS.values() for edit in edits):
        assert new in (copy / file).read_text()
        compile((copy / file).read_text(), file, "exec")


def test_an_orderly_change_passes(judge):
    judge.expect(RELABEL)
    evict(judge, NODE)
    judge.hear_sample(NODE, sample(writes=3, setup="whole", offered=0))
    judge.hear_sample(NODE, sample(writes=3, setup="whole", offered=1, launches=3))
    judge.hear_node(node("", 0), node("mig-b", 1))
    assert judge.samples[NODE].offered(0) == 1


def test_an_instance_may_come_and_go_beside_a_claim(judge):
    judge.expect(RELABEL)
    for instances, pods in (((1,), ["one"]), ((1, 2), ["one", "two"]), ((2,), ["two"])):
        judge.hear_sample(NODE, claimed(instances=instances, pods=pods, launches=3))
    assert judge.samples[NODE].claimants(0) == {"two"}


def test_a_pod_that_comes_late_is_a_cause_for_a_write(judge):
    judge.hear_sample(NODE, sample(pod="default/late"))
    assert judge.renewals_since_write == 0
    judge.hear_write(write("gpunodes/status", NODE, pod="agent"))


@pytest.mark.parametrize(
    ("step", "samples", "promise"),
    [
        (RELABEL, [sample(setup="whole")], 1),
        (RELABEL, [sample(usable=False), sample(WITHDRAWAL + 2, usable=False)], 1),
        (RELABEL, [sample(setup="whole", offered=0, pod="default/tenant")], 4),
        (RELABEL, [claimed(launches=3), claimed(instances=(2,), launches=4)], 4),
        (RELABEL, [claimed(pods=()), claimed(instances=(2,))], 1),
        (
            RELABEL,
            [claimed(pods=(), usable=False), claimed(SLICE_WITHDRAWAL + 2, pods=(), usable=False)],
            1,
        ),
        (Step("kill-agent", NODE), [sample(writes=1)], 5),
        (Step("delete-profile", "mig-a"), [sample(writes=1)], 5),
        (Step("relabel", NODE, "mig-bad"), [sample(writes=1)], 7),
    ],
)
def test_hardware_that_breaks_a_promise(judge, step, samples, promise):
    judge.expect(step)
    for each in samples[:-1]:
        judge.hear_sample(NODE, each)
    with pytest.raises(BreachError, match=f"promise {promise},"):
        judge.hear_sample(NODE, samples[-1])


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        (write("pods/eviction", "bystander-mig-1-x"), "promise 3,"),
        (write("pods/eviction", f"tenant-{AMD}-x"), "promise 3,"),
        (write("pods", "tenant-mig-1-x"), "promise 4,"),
        (write("nodes", AMD), "promise 10,"),
        (write("nodes", NODE, pod="controller-b"), "controller-a leads"),
    ],
)
def test_a_write_that_breaks_a_promise(judge, written, complaint):
    judge.expect(RELABEL)
    with pytest.raises(BreachError, match=complaint):
        judge.hear_write(written)


def test_objects_that_break_a_promise(judge):
    judge.expect(RELABEL)
    with pytest.raises(BreachError, match="promise 2,"):
        judge.hear_node(node("mig-a", 2), node("mig-b", 2))
    with pytest.raises(BreachError, match="promise 9,"):
        judge.hear_node(None, node("mig-a", 2, foreign={}))
    with pytest.raises(BreachError, match="promise 8,"):
        judge.hear_gpu_node(NODE, {NODE: {"status": {"state": "pending"}}})
    *fitting, extra = list(NODES)[: fleet.BUDGET + 1]
    granted = {"spec": {"grant": {"stage": "Granted"}}}
    judge.hear_gpu_node(NODE, dict.fromkeys(fitting, granted))
    with pytest.raises(BreachError, match="budget"):
        judge.hear_gpu_node(extra, dict.fromkeys([*fitting, extra], granted))


def test_only_a_repair_may_use_the_place_of_a_node_that_waits_for_pods(judge):
    judge.budget, waiting = 1, placed(blockedBy="Work")
    judge.hear_gpu_node("b", {"a": waiting, "b": placed(repair=True)})
    judge.hear_gpu_node("a", {"a": placed(), "b": placed(repair=True)})  # its job has ended
    for everyone in (
        {"c": waiting, "d": placed()},
        {"e": placed(), "f": placed(repair=True)},
        {"g": waiting, "h": placed(repair=True), "i": placed(repair=True)},
    ):
        with pytest.raises(BreachError, match="budget of 1"):
            judge.hear_gpu_node(min(everyone), everyone)


@pytest.mark.parametrize("harm", ["pods", "devices"])
def test_a_bad_edit_may_cost_one_node_and_no_second(judge, harm):
    judge.expect(Step("empty-profile"))
    evict(judge, MIGS[0])
    evict(judge, MIGS[0], "bystander")
    judge.hear_sample(MIGS[0], sample(writes=1, setup="empty", offered=0))
    assert judge.blast_radius.not_restored(judge.samples) == MIGS[:1]
    second = {
        "pods": lambda: evict(judge, MIGS[1]),
        "devices": lambda: judge.hear_sample(MIGS[1], sample(offered=1)),
    }
    with pytest.raises(BreachError, match="promise 11,"):
        second[harm]()


@pytest.mark.parametrize("scenario", ["missing-driver", "empty-selector"])
def test_a_mistake_that_needs_no_trial_may_cost_nothing(judge, scenario):
    judge.expect(Step(scenario))
    with pytest.raises(BreachError, match="promise 11,"):
        judge.hear_sample(DRIVERS[0], sample(offered=0))


def test_a_false_alarm_may_withdraw_everywhere_and_take_pods_for_two_remedies(judge):
    def remedy(node):
        evict(judge, node)
        judge.hear_sample(node, sample(writes=1, setup="reset", offered=0))

    judge.expect(Step("false-alarm"))
    for node in (*MIGS, *DRIVERS):
        for time in (2, WITHDRAWAL + 3):  # The pod's own device stays in the list.
            judge.hear_sample(node, sample(time, usable=False, offered=1, pod="default/tenant"))
    for node in MIGS:
        remedy(node)
    judge.check_evictions_had_remedies()
    with pytest.raises(BreachError, match="promise 11,"):
        remedy(DRIVERS[0])


def test_a_doubt_must_withdraw_free_devices_and_do_no_more(judge):
    judge.expect(Step("false-alarm"))
    evict(judge, NODE)
    with pytest.raises(BreachError, match="promise 12,"):
        judge.check_evictions_had_remedies()
    judge.hear_sample(NODE, sample(usable=False))
    with pytest.raises(BreachError, match="promise 1,"):
        judge.hear_sample(NODE, sample(WITHDRAWAL + 2, usable=False))


@pytest.mark.parametrize("step", [Step("fault", NODE, "uvm-missing"), Step("missing-check")])
def test_trouble_of_the_host_moves_only_a_pod_that_never_ran_and_resets_nothing(judge, step):
    judge.expect(step)
    evict(judge, NODE, ran=False)
    with pytest.raises(BreachError, match="promise 12,"):
        evict(judge, NODE)
    with pytest.raises(BreachError, match="promise 12,"):
        judge.hear_sample(NODE, sample(writes=1, setup="reset", offered=0))


def test_a_pod_may_leave_a_dead_gpu_and_a_job_must_outlast_a_change(judge):
    judge.expect(Step("fault", MIGS[1], scenarios.DEAD))
    evict(judge, MIGS[1])
    judge.expect(RELABEL)
    with pytest.raises(BreachError, match="promise 13,"):
        evict(judge, NODE, "job")
