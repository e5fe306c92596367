"""What the commands say and do about trials and halts, on the controller's scripted fleet."""

import time

import pytest
from msgspec.structs import replace

from gpusteward.api.conditions import ROLLED_BACK, ROLLOUT_HALTED
from gpusteward.api.labels import ACCEPT_ANNOTATION, MODE_LABEL, PROFILE_LABEL, RETRY_ANNOTATION
from gpusteward.api.meta import AnnotatedMetadata, timestamp_at
from gpusteward.api.node_operands import Build
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.cli.commands import explain, rollout
from gpusteward.cli.commands.set_labels import next_progress
from gpusteward.cli.render.nodes import summarise
from gpusteward.cli.render.overview import NodeFilter, render_cluster, summarise_policy
from gpusteward.cli.render.rollout import render_rollout, rollout_status
from gpusteward.cli.view import Progress
from tests.unit.cli import test_health
from tests.unit.cli.scripted import edited, view_of
from tests.unit.cli.test_health import printed


@pytest.fixture
def on_trial(fleet):
    fleet.join(a={"pods": 2}, b={"pods": 1}, c={"pods": 3})
    fleet.check("bad")
    return fleet


@pytest.fixture
def halted(on_trial):
    on_trial.wait(61)
    return on_trial


def explained(fleet, name):
    return printed(explain.render(explain.explanation(view_of(fleet), name)))


def status_of(view):
    return printed(render_rollout(rollout_status(view)))


def resume(fleet, *ids, force=False):
    view, metadata = view_of(fleet), fleet.policy.metadata
    chosen = rollout.resumptions(view.policy_status.halts, ids, force=force)
    in_use = rollout.ids_in_use(view.policy_status.halts, view.gpu_nodes)
    after = metadata.annotations | rollout.resume_annotations(metadata.annotations, chosen, in_use)
    fleet.policy = replace(fleet.policy, metadata=replace(metadata, annotations=after))
    fleet.run()
    return chosen


def test_a_trial_is_shown_on_the_canary_and_on_those_that_wait(on_trial):
    assert "node b tries validation.checks, 2 nodes waiting" in status_of(view_of(on_trial))
    assert not rollout_status(view_of(on_trial)).halts
    assert "it is the canary for validation.checks" in explained(on_trial, "b")
    assert "so far it fails (a check fails); if that lasts 1m" in explained(on_trial, "b")
    assert "waits for the canary node b" in explained(on_trial, "a")


def test_explain_on_a_failed_canary_says_what_failed_and_how_to_go_on(halted):
    [halt], shown = halted.policy.status.halts, explained(halted, "b")
    assert "it was the canary for validation.checks, which has failed: a check fails" in shown
    assert "it was rolled back to its last good revision" in shown
    assert f"reverting or correcting the edit, or `gpusteward rollout resume {halt.id}`" in shown
    assert all(explain.explanation(view_of(halted), name).needs_attention for name in "ab")


def test_a_halt_is_shown_with_its_node_its_cause_and_the_way_on(halted):
    view, [halt] = view_of(halted), halted.policy.status.halts
    for words in (halt.id, "2 nodes waiting", "node b", "a check fails", "rollout resume"):
        assert words in status_of(view)
    nodes = [summarise(view.nodes[name], view.gpu_nodes[name]) for name in "abc"]
    shown = printed(render_cluster(nodes, NodeFilter(), summarise_policy(halted.policy)))
    assert shown.startswith("Halted: the rollout of validation.checks is halted")
    assert "a: its newest settings are halted" in shown


def test_rollout_status_counts_the_nodes_of_each_driver_version():
    build = Build("driver", version="580", successor="590", pull_error="590 cannot be pulled")
    assert "580 on 1 node; to be replaced now on n; stalled on n: 590 cannot be pulled" in (
        status_of(test_health.view(builds=(build,)))
    )


def test_status_names_a_selector_that_matches_no_node():
    policy = GPUPolicy(AnnotatedMetadata("default"))
    expressions = [{"key": "spot", "operator": "DoesNotExist"}]
    spec = edited(policy.spec, nodeSelector={"pool": "gpus"}, nodeSelectorExpressions=expressions)
    shown = printed(render_cluster([], NodeFilter(), summarise_policy(replace(policy, spec=spec))))
    assert "nodeSelector (pool=gpus,!spot)" in shown
    assert "No node has GPUs" not in shown


def set_outcomes(view, nodes, changes):
    before = dict.fromkeys(nodes, Progress("pending", "", ""))
    return {name: progress[:2] for name, progress in next_progress(before, view, changes).items()}


def test_set_fails_on_a_halt_and_does_not_take_it_for_the_answer_to_a_correction(fleet):
    fleet.join(a={}, b={}, c={})
    fleet.label("abc", PROFILE_LABEL, "empty")
    halt = ("failed", ROLLOUT_HALTED)
    outcomes = set_outcomes(view_of(fleet), "abc", {PROFILE_LABEL: "empty"})
    assert outcomes == {"a": ("success", "Offered"), "b": halt, "c": halt}
    for changes in ({PROFILE_LABEL: "two"}, {PROFILE_LABEL: None}):
        unseen = view_of(fleet).relabelled(changes, "b")
        assert set_outcomes(unseen, "b", changes) == {"b": ("pending", "AwaitingController")}


def test_set_fails_on_a_canary_that_was_rolled_back(halted):
    halted.label("b", MODE_LABEL, "container")
    outcomes = set_outcomes(view_of(halted), "b", {MODE_LABEL: "container"})
    assert outcomes == {"b": ("failed", ROLLED_BACK)}


def test_resume_tries_a_failure_again_on_one_node_and_force_goes_on(halted):
    [first] = resume(halted)
    assert (first.action, "tried again on a canary" in first.effect) == ("retry", True)
    assert len(halted.having("bad")) == 1
    halted.wait(61)
    [second] = resume(halted, force=True)
    assert halted.having("bad") == "abc"
    assert halted.policy.metadata.annotations == {
        RETRY_ANNOTATION: "",
        ACCEPT_ANNOTATION: second.id,
    }


def test_resume_applies_an_edit_that_only_does_what_it_says(fleet):
    fleet.join(a={}, b={})
    fleet.edit(defaultProfile="empty")
    [chosen] = resume(fleet)
    assert (chosen.action, "no device" in chosen.effect) == ("accept", True)
    assert fleet.having("empty") == "ab"


def test_an_obeyed_label_is_no_halt_and_is_resumed_only_by_its_id(fleet):
    fleet.join(a={}, b={})
    fleet.label("a", PROFILE_LABEL, "empty")
    status = rollout_status(view_of(fleet))
    assert (status.halts, resume(fleet)) == ([], [])
    with pytest.raises(rollout.UnknownHaltError, match=f"valid: {status.latent_halts[0].id}"):
        resume(fleet, "typo")
    resume(fleet, status.latent_halts[0].id)
    fleet.label("b", PROFILE_LABEL, "empty")
    assert fleet.having("empty") == "ab"


def test_a_second_resume_does_not_bring_back_the_first_halt_of_a_remedy(fleet):
    def trouble(stage):
        return {"reason": "WrongResult", "since": timestamp_at(time.time()), "stage": stage}

    fleet.join(**{name: {"pods": 1, "repairs": trouble("Pending")} for name in "abcd"})
    for canary, held in ("a", "cd"), ("b", "d"):
        fleet.nodes[canary].repairs["stage"] = "Failed"
        fleet.run()
        assert "for WrongResult: mending the cause" in explained(fleet, "d")
        assert [chosen.action for chosen in resume(fleet)] == ["retry"]
        assert (fleet.halted, fleet.held()) == ("", held)


def test_the_lists_of_ids_are_bounded_and_an_id_is_in_one_of_them():
    old = [f"{number:08x}" for number in range(rollout.MAX_IDS + 1)]
    chosen = [rollout.Resumption("new", "retry", ""), rollout.Resumption("x", "accept", "")]
    after = rollout.resume_annotations(
        {RETRY_ANNOTATION: ",".join([*old, "x"])}, chosen, {*old, "x"}
    )
    assert (after[RETRY_ANNOTATION].split(","), after[ACCEPT_ANNOTATION]) == (
        [*old[2:], "new"],
        "x",
    )
