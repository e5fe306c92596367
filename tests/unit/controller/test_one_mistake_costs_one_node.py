"""Which nodes get a new revision, and what becomes of one that harms its canary."""

import msgspec
import pytest
from msgspec.structs import replace

from gpusteward.api.conditions import GPU_DEGRADED
from gpusteward.api.labels import (
    ACCEPT_ANNOTATION,
    CANARY_LABEL,
    MODE_LABEL,
    PAUSED_LABEL,
    PROFILE_LABEL,
    RETRY_ANNOTATION,
)
from gpusteward.api.layouts import Mig
from gpusteward.api.profile import Rule
from gpusteward.api.rollout import Revision
from gpusteward.api.steps import DisruptionGrant
from gpusteward.controller.rollout.settings import settings_of

GRACE = 60  # healing.stallAfter
EMPTY = (Rule(mig=Mig(enabled=True)),)
DEGRADED = {"conditions": [{"type": GPU_DEGRADED, "status": "True"}]}
ASKS = {
    "state": "pending",
    "ask": {"id": "x", "cause": "", "gpus": []},
    "steps": [{"action": "Partition", "disruptive": True}],
}
BEGUN = ASKS | {"ask": ASKS["ask"] | {"begun": True}}


def three(fleet):
    fleet.join(a={"pods": 3}, b={"pods": 1}, c={"pods": 2})


CANARIES = {
    "the one with the fewest pods": ({"pods": 3}, {"pods": 1}),
    "a labelled one": ({}, {"pods": 9, "labels": {CANARY_LABEL: "true"}}),
    "a healthy one": ({"says": DEGRADED}, {"pods": 9}),
    "one that is not paused": ({"labels": {PAUSED_LABEL: "true"}}, {"pods": 9}),
}


@pytest.mark.parametrize(("other", "canary"), CANARIES.values(), ids=CANARIES)
def test_the_canary_is(fleet, other, canary):
    fleet.join(a=other, b=canary)
    fleet.check("bad")
    assert fleet.ever_had("bad") == "b"
    assert "the canary node b to prove validation.checks" in fleet.spec("a").rollout.awaits


def test_a_good_revision_reaches_every_node_and_leaves_no_trace(fleet):
    three(fleet)
    before = fleet.spec("b").rollout
    fleet.check("good")
    assert (fleet.having("good"), fleet.halted, fleet.policy.status.trials) == ("abc", "", ())
    assert {fleet.spec(name).rollout == before for name in "abc"} == {True}


@pytest.mark.parametrize("check", ["bad", "half"])
def test_a_harmful_revision_is_halted_and_undone_and_a_new_leader_keeps_it_so(fleet, check):
    three(fleet)
    fleet.check(check)
    fleet.change_leader()
    assert (fleet.having(check), fleet.halted) == ("b", "")
    fleet.wait(GRACE)
    for words in ("validation.checks", "node b", "a check fails", "rollout resume"):
        assert words in fleet.halted
    assert fleet.spec("b").rollout.rollback.gpus == ("0", "1")
    assert (fleet.spec("a").rollout.halted, fleet.policy.status.halts[0].waiting) == (True, 2)

    fleet.change_leader()
    fleet.join(late={})
    fleet.wait(86400)
    assert (fleet.ever_had(check), fleet.having(check)) == ("b", "")
    fleet.check()
    assert (fleet.halted, fleet.spec("b").rollout.rollback) == ("", None)


def test_a_halt_outlasts_its_canary(fleet):
    three(fleet)
    fleet.check("bad")
    fleet.wait(GRACE)
    fleet.delete("b")
    fleet.change_leader()
    assert (fleet.ever_had("bad"), bool(fleet.halted)) == ("", True)


def test_a_gpu_that_failed_before_does_not_count_against_a_revision(fleet):
    fleet.check("half")
    three(fleet)
    fleet.check("half", "good")
    assert (fleet.having("good"), fleet.halted) == ("abc", "")


def test_a_profile_that_leaves_no_device_is_undone_at_once_and_applied_on_request(fleet):
    fleet.edit(defaultProfile="two")
    three(fleet)
    fleet.profiles["two"] = EMPTY
    fleet.run()
    assert "GPUProfile two" in fleet.halted
    assert [fleet.spec(name).purpose.rules == EMPTY for name in "abc"] == [False] * 3
    assert fleet.policy.status.halts[0].as_asked
    fleet.resume(ACCEPT_ANNOTATION)
    assert [fleet.spec(name).purpose.rules for name in "abc"] == [EMPTY] * 3
    assert not fleet.halted


def test_a_nodes_own_label_is_obeyed_and_a_second_node_follows_only_after_resuming(fleet):
    three(fleet)
    fleet.label("a", PROFILE_LABEL, "empty")
    assert (fleet.having("empty"), fleet.halted) == ("a", "")
    fleet.label("bc", PROFILE_LABEL, "empty")
    assert (fleet.having("empty"), "node a" in fleet.halted) == ("a", True)
    fleet.resume(ACCEPT_ANNOTATION)
    assert fleet.having("empty") == "abc"


def test_retrying_costs_one_node_again_and_a_corrected_edit_needs_no_resuming(fleet):
    three(fleet)
    fleet.check("bad")
    fleet.wait(GRACE)
    fleet.resume(RETRY_ANNOTATION)
    assert (fleet.having("bad"), fleet.halted) == ("b", "")
    fleet.check("good")
    assert (fleet.having("good"), fleet.ever_had("bad")) == ("abc", "b")


def test_a_second_bad_edit_in_mid_trial_returns_to_the_revision_before_both(fleet):
    fleet.check("good")
    three(fleet)
    fleet.check("half")
    fleet.check("bad")
    fleet.wait(GRACE)
    assert (fleet.having("good"), fleet.ever_had("half"), fleet.ever_had("bad")) == (
        "abc",
        "b",
        "b",
    )


def test_other_edits_go_on_beside_a_halted_one(fleet):
    three(fleet)
    fleet.check("bad")
    fleet.wait(GRACE)
    fleet.label("abc", PROFILE_LABEL, "two")
    assert (fleet.having("two"), fleet.having("bad"), bool(fleet.halted)) == ("abc", "", True)


def test_each_kind_of_hardware_has_a_canary_and_they_take_turns(fleet):
    fleet.join(
        a={}, b={"pods": 4}, c={"hardware": "t4", "pods": 1}, d={"hardware": "t4", "pods": 2}
    )
    fleet.join(e={"hardware": "l4", "pods": 3})
    fleet.check("t4", "l4")
    fleet.wait(GRACE)
    assert (fleet.ever_had("t4"), fleet.having("t4")) == ("abc", "ab")


def test_a_revision_that_has_worked_on_like_hardware_needs_no_canary(fleet):
    three(fleet)
    fleet.label("a", PROFILE_LABEL, "two")
    fleet.label("a", PROFILE_LABEL, "four")
    fleet.change_leader()
    for name in "bc":
        fleet.nodes[name].live = False
    fleet.label("bc", PROFILE_LABEL, "two")
    assert fleet.having("two") == "bc"


def test_a_refusal_proves_nothing_and_the_last_good_revision_is_kept(fleet):
    fleet.edit(defaultProfile="two")
    three(fleet)
    for node in fleet.nodes.values():
        node.offering, node.says = {"refused": True}, {"state": "failed"}
    fleet.edit(defaultProfile="four")
    assert (fleet.having("four"), fleet.halted) == ("abc", "")
    fleet.nodes["b"].offering, fleet.nodes["b"].says = {}, {"state": "pending"}
    fleet.edit(defaultProfile="empty")
    fleet.nodes["b"].says = {}
    fleet.run()
    assert (fleet.having("two"), fleet.ever_had("empty")) == ("b", "b")


def test_a_refusal_that_comes_after_the_evictions_is_harm(fleet):
    three(fleet)
    fleet.label("b", CANARY_LABEL, "true")
    fleet.nodes["b"].says = BEGUN
    fleet.edit(defaultProfile="two")
    fleet.nodes["b"].offering, fleet.nodes["b"].says = {"refused": True}, {"state": "failed"}
    fleet.run()
    assert (fleet.ever_had("two"), "refused after" in fleet.halted) == ("b", True)


def test_checks_that_no_gpu_was_free_for_prove_nothing(fleet):
    three(fleet)
    fleet.nodes["b"].offering = {"unchecked": True}
    fleet.check("good")
    fleet.wait(86400)
    assert (fleet.having("good"), fleet.halted) == ("b", "")
    fleet.nodes["c"].pods = 0
    fleet.run()
    assert fleet.having("good") == "abc"


def test_a_canary_that_never_finishes_is_rolled_back(fleet):
    three(fleet)
    fleet.nodes["b"].says = {"state": "pending"}
    fleet.check("good")
    fleet.wait(1790)
    assert not fleet.halted
    fleet.wait(10)
    assert ("not finished" in fleet.halted, fleet.having("good")) == (True, "")


@pytest.mark.parametrize("why", ["paused", "silent", "timed out"])
def test_a_canary_that_has_not_begun_is_replaced_if_it_is(fleet, why):
    three(fleet)
    canary = fleet.nodes["b"]
    canary.says = {"state": "pending"}
    fleet.check("bad")
    canary.says = ASKS | {"claimable": 0}
    fleet.run()
    fleet.nodes["c"].pods = 0 if why == "timed out" else 2
    if why == "timed out":
        grant = DisruptionGrant("x", "Queued", "2999-01-01T00:00:00Z")
        canary.stored = replace(canary.stored, spec=replace(canary.stored.spec, grant=grant))
    canary.live = why != "silent"
    fleet.label("b", PAUSED_LABEL, str(why == "paused"))
    fleet.wait(GRACE if why == "silent" else 0)
    assert fleet.having("bad") == "c"


def test_at_the_first_install_only_one_node_may_evict_for_an_unproven_revision(fleet):
    fleet.edit(defaultProfile="empty")
    fleet.join(a={"pods": 2, "says": ASKS}, b={"pods": 1, "says": ASKS})

    def may_evict():
        return [not fleet.rollouts.directive(name).grant_awaits(repair=False) for name in "ab"]

    assert may_evict() == [False, True]
    fleet.nodes["b"].says = BEGUN
    fleet.run()
    fleet.change_leader()
    assert not may_evict()[0]
    fleet.nodes["b"].says = {}
    fleet.run()
    assert (may_evict()[0], "node b" in fleet.halted) == (False, True)
    fleet.resume(ACCEPT_ANNOTATION)
    assert may_evict()[0]


def test_only_drivers_are_staged_if_the_policy_says_so(fleet):
    fleet.edit(disruption={"canary": "Drivers"})
    three(fleet)
    fleet.check("bad")
    fleet.wait(GRACE)
    assert (fleet.having("bad"), fleet.halted) == ("abc", "")
    fleet.check()
    fleet.edit(nodeSelector={"pool": "gpus"})
    assert fleet.left == set("abc")


@pytest.mark.parametrize("nodes", ["a", "abc"])
def test_a_selector_that_matches_no_node_takes_none_until_it_is_resumed(fleet, nodes):
    fleet.join(**{name: {} for name in nodes})
    fleet.edit(nodeSelector={"pool": "gpus"})
    fleet.change_leader()
    assert (fleet.left, "nodeSelector" in fleet.halted) == (set(), True)
    assert fleet.spec("a").rollout.halted
    fleet.resume(ACCEPT_ANNOTATION)
    assert (fleet.left, fleet.halted) == (set(nodes), "")


def test_one_node_may_leave_the_selector_and_a_second_one_later(fleet):
    fleet.edit(nodeSelector={"pool": "gpus"})
    fleet.join(**{name: {"labels": {"pool": "gpus"}} for name in "abc"})
    fleet.label("a", "pool", "none")
    fleet.label("b", "pool", "none")
    assert (fleet.left, bool(fleet.halted)) == ({"a"}, True)
    fleet.label("b", "pool", "gpus")
    fleet.wait(600)
    fleet.label("c", "pool", "none")
    assert (fleet.left, fleet.halted) == ({"a", "c"}, "")


def test_a_revision_is_the_same_once_the_api_server_has_filled_in_its_defaults():
    bare = {"checks": [{"name": "a", "command": ["x"]}]}
    filled = {
        "purpose": {"sharing": {"vendor": "nvidia"}, "mig": {}, "sriovReport": "vfs"},
        "checks": [{"name": "a", "command": ["x"], "root": "host", "timeout": "1m"}],
        "rdma": {"method": "auto"},
    }
    one, other = (
        settings_of(msgspec.json.decode(msgspec.json.encode(fields), type=Revision))
        for fields in (bare, filled)
    )
    assert (one, one.changes_from(other)) == (other, {})
    assert one.key("h100") == other.key("h100") == "3d5efe07d9d9"  # proofs are stored under it


def test_a_canary_that_is_replaced_in_mid_change_halts_the_rollout(fleet):
    three(fleet)
    fleet.label("b", CANARY_LABEL, "true")
    fleet.nodes["b"].says = BEGUN
    fleet.edit(defaultProfile="two")
    fleet.delete("b")
    assert (fleet.ever_had("two"), "left the cluster" in fleet.halted) == ("", True)


def test_a_check_whose_program_only_the_canary_has_costs_one_more_node(fleet):
    fleet.join(a={}, **{name: {"pods": 1, "lacks": "dcgm"} for name in "bcd"})
    fleet.check("dcgm")
    assert fleet.ever_had("dcgm") == "ab"
    fleet.wait(GRACE)
    assert (fleet.ever_had("dcgm"), fleet.having("dcgm")) == ("ab", "a")
    assert "node b" in fleet.halted


def test_an_edit_that_meets_a_lone_node_in_its_boot_is_judged_all_the_same(fleet):
    fleet.join(a={})
    node = fleet.nodes["a"]
    node.says, node.offering = {"state": "pending", "claimable": 0}, {"gpus": []}
    fleet.run()
    fleet.check("bad")
    node.says, node.offering = {}, {}
    fleet.run()
    fleet.wait(GRACE)
    assert (fleet.having("bad"), bool(fleet.halted)) == ("", True)


def test_a_canary_that_has_no_free_gpu_for_a_check_still_takes_other_edits(fleet):
    fleet.join(a={"pods": 2, "offering": {"unchecked": True}})
    fleet.check("good")
    fleet.label("a", PROFILE_LABEL, "two")
    assert fleet.having("two") == fleet.having("good") == "a"


def test_a_second_vendors_gpu_does_not_hide_that_the_first_offers_nothing(fleet):
    gpus = [{"address": "0", "vendor": "nvidia"}, {"address": "1", "vendor": "intel"}]
    fleet.join(a={"says": {"gpus": [gpu | {"mode": "container"} for gpu in gpus]}})
    node = fleet.nodes["a"]
    node.report = lambda report=node.report: (
        replace(report(), claimable=1, offering=replace(report().offering, gpus=("1",)))
        if node.stored.spec.purpose.rules
        else report()
    )
    fleet.edit(defaultProfile="empty")
    assert ("no nvidia device" in fleet.halted, fleet.having("empty")) == (True, "")


def test_a_node_that_joins_with_other_labels_gets_the_last_good_profile(fleet):
    fleet.edit(defaultProfile="two")
    three(fleet)
    fleet.profiles["two"] = EMPTY
    fleet.run()
    fleet.join(late={"labels": {MODE_LABEL: "container"}})
    purpose = fleet.spec("late").purpose
    assert (purpose.mode, purpose.rules) == ("container", (Rule(replicas=2),))


def test_a_bad_edit_that_came_with_a_good_one_gets_no_second_canary(fleet):
    fleet.join(a={"labels": {PROFILE_LABEL: "two"}}, b={"pods": 1})
    fleet.profiles["two"] = (Rule(replicas=3),)
    fleet.check("bad")
    fleet.wait(GRACE)
    assert fleet.ever_had("bad") == "a"


def test_a_revision_that_is_forced_reaches_every_kind_of_hardware(fleet):
    fleet.join(a={}, b={"hardware": "t4"})
    fleet.check("bad")
    fleet.wait(GRACE)
    fleet.resume(ACCEPT_ANNOTATION)
    fleet.wait(GRACE)
    assert (fleet.having("bad"), fleet.halted) == ("ab", "")
