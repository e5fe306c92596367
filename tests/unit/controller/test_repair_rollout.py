"""The repair for a fault that several nodes share is tried on one, and goes on if it helps."""

import pytest

from gpusteward.api.labels import ACCEPT_ANNOTATION, RETRY_ANNOTATION
from gpusteward.api.meta import timestamp_at


def report(fleet, nodes, stage, reason="WrongResult"):
    for name in nodes:
        node = fleet.nodes[name]
        goes_on = node.repairs and stage in ("Trying", "Failed")
        since = node.repairs["since"] if goes_on else timestamp_at(fleet.now)
        node.repairs = {"reason": reason, "stage": stage, "since": since}
        node.repairs |= {"reported": reason != "WrongResult", "attempts": {"ResetGPU": 2}}
    fleet.run()
    fleet.wait(5)


@pytest.fixture
def busy(fleet):
    fleet.join(a={"pods": 2}, b={"pods": 1}, c={"pods": 3}, d={"pods": 4})
    return fleet


def test_one_node_alone_is_never_held(busy):
    report(busy, "c", "Pending")
    report(busy, "a", "Pending", "UncorrectableECC")
    assert busy.held() == ""


def test_the_others_follow_once_it_has_helped_on_the_node_with_the_least_to_lose(busy):
    report(busy, "abcd", "Pending")
    assert busy.held() == "acd"
    assert "node b" in busy.rollouts.directive("a").grant_awaits(repair=True)
    report(busy, "b", "Trying")
    report(busy, "b", "Helped")
    busy.change_leader()
    assert busy.held() == ""

    report(busy, "a", "Failed")  # one dead GPU among them stops nobody
    assert (busy.held(), busy.halted) == ("", "")


def test_an_earlier_success_vouches_for_no_later_trouble(busy):
    report(busy, "b", "Helped")
    report(busy, "acd", "Pending")
    assert busy.held() == "cd"


def test_a_remedy_that_has_not_helped_is_halted_until_it_is_resumed(busy):
    report(busy, "abcd", "Pending")
    report(busy, "b", "Failed")
    busy.change_leader()
    busy.wait(86400)
    assert busy.held() == "acd"
    assert busy.spec("a").held_remedies[0].until > timestamp_at(busy.now)
    for words in ("WrongResult", "node b", "2 x ResetGPU", "rollout resume"):
        assert words in busy.halted
    busy.resume(RETRY_ANNOTATION)
    assert (busy.held(), busy.halted) == ("cd", "")
    report(busy, "a", "Failed")
    busy.resume(ACCEPT_ANNOTATION)
    assert busy.held() == ""


def test_a_second_node_may_try_if_it_has_no_pods_and_a_third_may_not(fleet):
    fleet.join(a={}, b={}, c={})
    report(fleet, "abc", "Pending")
    report(fleet, "a", "Failed")
    assert (fleet.held(), fleet.halted) == ("c", "")
    report(fleet, "b", "Failed")
    assert (fleet.held(), bool(fleet.halted)) == ("c", True)


def test_a_failure_of_long_ago_holds_nobody(busy):
    report(busy, "ab", "Failed")
    busy.wait(3600)
    report(busy, "c", "Pending")
    assert busy.held() == ""


def test_a_fault_that_the_hardware_reports_is_held_for_an_hour_at_most(busy):
    report(busy, "ab", "Failed", "UncorrectableECC")
    report(busy, "c", "Pending", "UncorrectableECC")
    assert busy.held() == "c"
    busy.wait(3600)
    assert busy.held() == ""


def test_no_remedy_is_held_if_the_policy_says_so(busy):
    busy.edit(healing={"canary": False})
    report(busy, "abcd", "Pending")
    assert busy.held() == ""


def test_a_halt_outlasts_the_node_that_it_failed_on(busy):
    report(busy, "abcd", "Pending")
    report(busy, "b", "Failed")
    busy.delete("b")
    busy.change_leader()
    assert (busy.held(), "node b" in busy.halted) == ("acd", True)
    busy.resume(RETRY_ANNOTATION)
    assert busy.held() == "cd"


def test_a_canary_that_tries_for_ever_counts_as_failed(busy):
    report(busy, "abcd", "Pending")
    report(busy, "b", "Trying")
    busy.wait(4000)
    assert "node b" in busy.halted


@pytest.mark.parametrize("since", ["2001-09-09t01:46:40z", "2001-09-09T01:46:60Z"])
def test_no_spelling_of_a_time_stops_the_controller(busy, since):
    busy.nodes["a"].repairs = {"reason": "WrongResult", "stage": "Pending", "since": since}
    busy.run()
    assert busy.held() == ""
