"""The budget, and which pods may be evicted, as tables."""

import json

import pytest

from gpusteward.api.change import DisruptionGrant, DisruptionRequest
from gpusteward.api.meta import timestamp
from gpusteward.api.names import CHANGING_TAINT
from gpusteward.api.node import NodeSpec, ResourceStatus
from gpusteward.api.policy import Disruption
from gpusteward.controller.budget import Budget, slot_count
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, Report
from gpusteward.controller.disruption import DisruptionCoordinator
from gpusteward.controller.gpu_pods import GpuPod, gpu_pod, protection
from gpusteward.kube.api import Page

GPU = "nvidia.com/gpu"


@pytest.mark.parametrize(
    ("setting", "nodes", "expected"),
    [("10%", 0, 1), ("10%", 19, 1), ("10%", 20, 2), ("100%", 7, 7), (3, 1, 3)],
)
def test_a_share_is_rounded_down_but_is_at_least_one(setting, nodes, expected):
    assert slot_count(setting, nodes) == expected


def test_places_go_to_whoever_came_first():
    woken = []
    budget = Budget(woken.append)
    assert [budget.admit(node) for node in "abc"] == [True, False, False]
    budget.release("a")
    assert (woken, budget.admit("c"), budget.admit("a")) == (["b"], False, False)
    assert budget.admit("b")
    budget.resize(2)
    assert (woken[-1], budget.admit("a"), budget.admit("c")) == ("c", False, True)


def test_repairs_go_first_and_a_node_whose_repair_is_off_keeps_its_old_turn():
    budget = Budget(lambda _: None)
    assert [budget.admit(node, repair=node in "cd") for node in "abcd"] == [True] + [False] * 3
    budget.release("a")
    assert (budget.admit("b"), budget.admit("c", repair=True)) == (False, True)
    budget.release("c")
    assert (budget.admit("d"), budget.admit("b")) == (False, True)


def test_a_node_that_only_waits_lends_its_place_to_one_repair_and_to_no_change():
    woken = []
    budget = Budget(woken.append)
    assert [budget.admit(node, repair=node in "cd") for node in "abcd"] == [True] + [False] * 3
    budget.lend("a", waiting=True)
    assert woken == ["c"]
    assert [budget.admit(node, repair=node in "cd") for node in "bcd"] == [False, True, False]
    budget.lend("c", waiting=True)
    assert not budget.admit("d", repair=True)


def test_inherited_places_count_even_if_there_are_too_many():
    budget = Budget(lambda _: None)
    budget.seat("a")
    budget.seat("b")
    budget.release("a")
    assert not budget.admit("c")
    budget.release("b")
    assert budget.admit("c")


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
    return gpu_pod(json.dumps(pod).encode())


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


async def test_a_stale_cache_frees_no_place():
    class NoPods:
        async def pages(self, *_):
            yield Page(None)

    disruptions = DisruptionCoordinator(NoPods(), lambda _: None)
    queued = NodeSpec(grant=DisruptionGrant("x", "Queued", timestamp(later_by=-5)))
    cached = GPUNodeRecord(spec=queued, status=Report(ask=DisruptionRequest("x", "", ("gpu",))))

    async def grant(name, ready=True):
        node = NodeRecord(name, taints=({"key": CHANGING_TAINT},))
        return (await disruptions.answer(node, cached, Disruption(), agent_ready=ready)).grant

    disruptions.stored("a", await grant("a"))
    await grant("a", ready=False)  # from the old cache, so its write would conflict
    assert (await grant("b")).stage == "Queued"
    disruptions.stored("a", None)
    assert (await grant("b")).stage == "Granted"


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
        spec=NodeSpec(grant=DisruptionGrant("x", "Granted", timestamp())),
        status=Report(ask=ask, resources=(ResourceStatus(GPU, 2, 0),)),
    )
    api, node = OnePod(), NodeRecord("n", counts={GPU: ("2", allocatable)})
    answer = await DisruptionCoordinator(api, lambda _: None).answer(
        node, gpu_node, FORCEFUL, agent_ready=True, superseded=superseded
    )
    assert any(path.endswith("/x/eviction") for path in api.posts) == evicted
    assert answer.taint == (allocatable != "0")
