"""The budget, the grants, and which pods may be evicted, as tables."""

import json

import pytest
from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.labels import CHANGING_TAINT
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import NodeSpec, ResourceStatus
from gpusteward.api.policy import Disruption
from gpusteward.api.steps import DisruptionGrant, DisruptionRequest
from gpusteward.clock import Clock, Instant
from gpusteward.controller.budget import Budget, DisruptionCoordinator, slot_count
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.disruption import Hold, NodeFacts, Phase, grant, phase
from gpusteward.controller.events import EventRecorder
from gpusteward.controller.eviction import Evictor
from gpusteward.controller.gpu_pods import GpuPod, gpu_pod, protection
from gpusteward.kube.api import Page

GPU = "nvidia.com/gpu"
NOW = Instant(2_000_000_000, 500)


def ago(seconds):
    return timestamp_at(NOW.wall - seconds)


def coordinator(api):
    recorder = EventRecorder(api, Clock())
    return DisruptionCoordinator(Evictor(api, recorder), recorder, lambda _: None)


@pytest.mark.parametrize(
    ("setting", "nodes", "expected"),
    [("10%", 0, 1), ("10%", 19, 1), ("10%", 20, 2), ("100%", 7, 7), (3, 1, 3)],
)
def test_a_share_is_rounded_down_but_is_at_least_one(setting, nodes, expected):
    assert slot_count(setting, nodes) == expected


def test_slots_go_to_whoever_came_first():
    woken = []
    budget = Budget(woken.append)
    assert [budget.acquire(node) for node in "abc"] == [True, False, False]
    budget.release("a")
    assert (woken, budget.acquire("c"), budget.acquire("a")) == (["b"], False, False)
    assert budget.acquire("b")
    budget.resize(2)
    assert (woken[-1], budget.acquire("a"), budget.acquire("c")) == ("c", False, True)


def test_repairs_go_first_and_a_node_whose_repair_is_off_keeps_its_old_turn():
    budget = Budget(lambda _: None)
    assert [budget.acquire(node, repair=node in "cd") for node in "abcd"] == [True] + [False] * 3
    budget.release("a")
    assert (budget.acquire("b"), budget.acquire("c", repair=True)) == (False, True)
    budget.release("c")
    assert (budget.acquire("d"), budget.acquire("b")) == (False, True)


def test_a_node_that_only_waits_lends_its_slot_to_one_repair_and_to_no_change():
    woken = []
    budget = Budget(woken.append)
    assert [budget.acquire(node, repair=node in "cd") for node in "abcd"] == [True] + [False] * 3
    budget.lend("a", waiting=True)
    assert woken == ["c"]
    assert [budget.acquire(node, repair=node in "cd") for node in "bcd"] == [False, True, False]
    budget.lend("c", waiting=True)
    assert not budget.acquire("d", repair=True)


def test_inherited_slots_count_even_if_there_are_too_many():
    budget = Budget(lambda _: None)
    budget.occupy("a")
    budget.occupy("b")
    budget.release("a")
    assert not budget.acquire("c")
    budget.release("b")
    assert budget.acquire("c")


FORCEFUL = Disruption(
    vms="Evict", do_not_disrupt="Evict", force=True, jobs="Evict", local_data="Evict"
)
PODS = {
    "a replica": ({}, "", ""),
    "a bare pod": ({"replaced": False}, "no controller", ""),
    "a job": ({"job": True}, "disruption.jobs", ""),
    "a pod with scratch data": ({"local_data": True}, "disruption.localData", ""),
    "a VM": ({"vm": True}, "it is a VM", ""),
    "a marked pod": ({"do_not_disrupt": True}, "karpenter.sh/do-not-disrupt", ""),
    "a static pod": ({"static": True}, "static", "static"),
    "a pod on its way out": ({"ending": True}, "terminating", "terminating"),
}


@pytest.mark.parametrize(("traits", "by_default", "by_force"), PODS.values(), ids=PODS)
def test_who_is_awaited(traits, by_default, by_force):
    for rules, words in ((Disruption(), by_default), (FORCEFUL, by_force)):
        why = protection(GpuPod("default/x", "uid", **traits), rules)
        assert words in why if words else not why


def test_work_is_not_awaited_on_a_gpu_where_it_cannot_go_on():
    rules, job = Disruption(gpu_pods="Wait"), {"job": True, "local_data": True}
    assert not protection(GpuPod("default/x", "uid", **job), rules, can_work=False)
    for traits in ({"replaced": False}, {"vm": True}, {"do_not_disrupt": True}):
        assert protection(GpuPod("default/x", "uid", **job, **traits), rules, can_work=False)


def read(spec, **status):
    pod = {"metadata": {"name": "x", "namespace": "default"}, "spec": spec, "status": status}
    return gpu_pod(json.dumps(pod).encode(), NOW.wall)


def test_only_live_pods_that_ask_for_a_gpu_can_ever_be_evicted():
    asking = [{"resources": {"limits": {"amd.com/gpu": "1"}}}]
    assert read({"containers": [{"resources": {"limits": {"cpu": "1"}}}]}) is None
    assert read({"containers": asking}, phase="Succeeded") is None
    assert not read({"containers": asking}, phase="Pending").admitted
    assert read({"initContainers": asking}).initialising_on == {"amd.com/gpu"}
    initialised = [{"type": "Initialized", "status": "True"}]
    assert not read({"initContainers": asking}, conditions=initialised).initialising_on


def test_what_counts_as_a_job_and_as_local_data():
    asking = {"containers": [{"resources": {"limits": {GPU: "1"}}}]}
    policies = ("Always", "OnFailure", "Never")
    assert [read(asking | {"restartPolicy": p}).job for p in policies] == [False, True, True]
    volumes = ({"emptyDir": {}}, {"emptyDir": {"medium": "Memory"}}, {"configMap": {}})
    assert [read(asking | {"volumes": [v]}).local_data for v in volumes] == [True, False, False]


def test_a_pod_is_refused_only_while_no_container_runs_on_its_gpu():
    spec = {"containers": [{"name": "gpu", "resources": {"limits": {GPU: "1"}}}, {"name": "proxy"}]}

    def refused(state):
        proxy = {"name": "proxy", "state": {"running": {}}}
        return read(spec, containerStatuses=[{"name": "gpu", "state": state}, proxy]).refused

    assert refused({"waiting": {"reason": "CreateContainerConfigError"}})
    assert not refused({"waiting": {"reason": "PodInitializing"}})
    assert not refused({"running": {}})


async def test_a_stale_cache_frees_no_slot():
    class NoPods:
        async def pages(self, *_):
            yield Page(None)

    disruptions = coordinator(NoPods())
    queued = NodeSpec(grant=DisruptionGrant("x", "Queued", ago(5)))
    cached = GPUNodeRecord(
        spec=queued, status=AgentReport(ask=DisruptionRequest("x", "", ("gpu",)))
    )

    async def answer(name, ready=True):
        node = NodeRecord(name, taints=({"key": CHANGING_TAINT},))
        return (
            await disruptions.reconcile(node, cached, Disruption(), NOW, agent_ready=ready)
        ).grant

    disruptions.grant_written("a", await answer("a"))
    await answer("a", ready=False)  # from the old cache, so its write would conflict
    assert (await answer("b")).stage == "Queued"
    disruptions.grant_written("a", None)
    assert (await answer("b")).stage == "Granted"


@pytest.mark.parametrize(
    ("allocatable", "superseded", "evicted"),
    [("0", False, True), ("2", False, False), ("0", True, False)],
)
async def test_nobody_is_evicted_before_the_node_shows_it_or_for_an_old_request(
    allocatable, superseded, evicted
):
    class OnePod:
        def __init__(self):
            self.posts = []

        async def pages(self, *_):
            metadata = {"name": "x", "namespace": "default", "uid": "u"}
            spec = {"containers": [{"resources": {"limits": {GPU: "1"}}}]}
            yield Page(None, [json.dumps({"metadata": metadata, "spec": spec}).encode()])

        async def send(self, _, path, *__, **___):
            self.posts.append(path)

    ask = DisruptionRequest("x", "", ("gpu",), (GPU,), ("default/x",), withdrawn=True)
    gpu_node = GPUNodeRecord(
        spec=NodeSpec(grant=DisruptionGrant("x", "Granted", ago(0))),
        status=AgentReport(ask=ask, resources=(ResourceStatus(GPU, 2, 0),)),
    )
    api, node = OnePod(), NodeRecord("n", counts={GPU: ("2", allocatable)})
    decision = await coordinator(api).reconcile(
        node, gpu_node, FORCEFUL, NOW, agent_ready=True, superseded=superseded
    )
    assert any(path.endswith("/x/eviction") for path in api.posts) == evicted
    assert decision.taint == (allocatable != "0")


REQUEST = DisruptionRequest("x", "partition", ("gpu",), (GPU,), ("default/x",))
WITHDRAWN, BEGUN = replace(REQUEST, withdrawn=True), replace(REQUEST, begun=True)
QUEUED, GRANTED, CLEARED = (
    DisruptionGrant("x", stage, ago(60)) for stage in ("Queued", "Granted", "Cleared")
)
OVERDUE = replace(GRANTED, since=ago(1800))
RULES, POD = Disruption(), GpuPod("default/x", "uid")
# The request, the present grant, the rules and the node; the phase and the next grant's stage.
PHASES = {
    "no request": (None, GRANTED, RULES, {}, Phase.IDLE, None),
    "cleared for good": (REQUEST, CLEARED, None, {}, Phase.CLEARED, "Cleared"),
    "the policy is deleted": (REQUEST, GRANTED, None, {}, Phase.REVOKED, "Queued"),
    "but a change that has begun goes on": (BEGUN, GRANTED, None, {}, Phase.FROZEN, "Granted"),
    "blocked for too long": (REQUEST, OVERDUE, RULES, {}, Phase.TIMED_OUT, "Queued"),
    "work has no timeout": (
        WITHDRAWN,
        replace(OVERDUE, blocked_by="Work"),
        RULES,
        {},
        Phase.DRAINING,
        "Granted",
    ),
    "the agent is away": (REQUEST, GRANTED, RULES, {"agent_live": False}, Phase.FROZEN, "Granted"),
    "not withdrawn yet": (REQUEST, GRANTED, RULES, {}, Phase.WITHDRAWING, "Granted"),
    "nothing is left": (
        replace(WITHDRAWN, idle=True),
        GRANTED,
        RULES,
        {},
        Phase.DRAINING,
        "Cleared",
    ),
    "after a timeout": (
        REQUEST,
        replace(QUEUED, since=ago(-9)),
        RULES,
        {},
        Phase.BACKING_OFF,
        "Queued",
    ),
    "a halted rollout": (REQUEST, QUEUED, RULES, {"hold": Hold("it")}, Phase.HELD, "Queued"),
    "an image": (REQUEST, QUEUED, RULES, {"hold": Hold("it", True)}, Phase.QUEUED, "Queued"),
    "the taint comes first": (REQUEST, QUEUED, RULES, {"tainted": False}, Phase.QUEUED, "Queued"),
    "a new request": (REQUEST, None, RULES, {}, Phase.QUEUED, "Granted"),
    "one that follows another": (
        replace(REQUEST, id="y"),
        CLEARED,
        RULES,
        {},
        Phase.QUEUED,
        "Granted",
    ),
}


@pytest.mark.parametrize("case", PHASES.values(), ids=PHASES)
def test_each_phase_leads_to_its_grant(case):
    *inputs, facts, expected, stage = case
    node = NodeFacts(**facts)
    decision = grant(*inputs, has_slot=True, pods=(), now=NOW, node=node)
    assert phase(*inputs, node, NOW.wall) is expected
    assert (decision.grant and decision.grant.stage) == stage


def test_a_node_waits_for_a_slot_and_briefly_for_a_pod_that_is_bound_to_it():
    def decide(seconds=0, state=None, has_slot=True):
        now, pods = Instant(NOW.wall, NOW.monotonic + seconds), [GpuPod("a/b", "u", admitted=False)]
        return grant(REQUEST, QUEUED, RULES, has_slot=has_slot, pods=pods, now=now, state=state)

    assert "in the budget" in decide(has_slot=False).grant.waiting_for[0]
    first = decide()
    assert (first.taint, decide(9, first.state).grant) == (True, QUEUED)
    assert decide(10, first.state).grant.stage == "Granted"


def test_a_refused_eviction_is_named_and_a_successor_of_the_same_name_is_spared():
    def decide(pod, **more):
        return grant(WITHDRAWN, GRANTED, RULES, has_slot=True, pods=[pod], now=NOW, **more)

    first = decide(POD)
    assert ([eviction.pod for eviction in first.evictions], first.grant.blocked_by) == ([POD], None)
    refused = decide(POD, refusals={POD.key: "no"}).grant
    assert (refused.waiting_for, refused.blocked_by) == (("pod default/x to end (no)",), "Pods")
    assert not decide(GpuPod(POD.key, "another"), state=first.state).evictions
