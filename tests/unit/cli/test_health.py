"""What status, explain and plan say of repairs, news and drivers."""

import io
import re
from dataclasses import replace

import pytest
from msgspec import structs
from rich.console import Console

from gpusteward.agent.plan.inputs import PlanInput
from gpusteward.agent.plan.planner import Plan, plan_change
from gpusteward.api.conditions import GPU_DEGRADED, GPU_READY, SETTLED, condition
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import (
    GpuEvent,
    MaintenanceRequest,
    RepairHold,
    RepairStatus,
    StrandedPod,
)
from gpusteward.api.labels import APPLIED_MODE_LABEL, PAUSED_LABEL, STATE_LABEL
from gpusteward.api.layouts import Share
from gpusteward.api.meta import Metadata, timestamp
from gpusteward.api.node import DeviceStatus, GPUNode, GPUStatus, NodeSpec, NodeStatus, Verdict
from gpusteward.api.node_operands import Build
from gpusteward.api.policy import Healing, PolicySpec
from gpusteward.api.steps import Step
from gpusteward.cli.commands import explain
from gpusteward.cli.plan.layouts import layout_changes
from gpusteward.cli.plan.preview import preview_node, scope_notes
from gpusteward.cli.render.nodes import render_nodes, summarise
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog

GPU = GPUStatus(
    "0000:3b:00.0",
    "nvidia",
    0,
    uuid="GPU-aa",
    driver="nvidia",
    mode="container",
    in_service=True,
    devices=(DeviceStatus("GPU-aa", "nvidia.com/gpu", True),),
)
OTHER = GPUStatus("0000:5e:00.0", "nvidia", 1)
RELEASE = "`gpusteward release n --gpu GPU-aa`"
GIVEN_UP = RepairStatus(
    {"MendNodes": 3, "ResetGPU": 1}, "nothing is left to try", 2, quarantined=True
)


def view(repairs=None, drain=(), builds=(), reason="Offered", gpu=GPU, spec=(), **status):
    given, settled = MaintenanceRequest(drain=drain), reason == "Offered"
    report = NodeStatus(
        boot_id="boot",
        observed_generation=1,
        state="success" if settled else "pending",
        gpus=(structs.replace(gpu, repairs=repairs),),
        labels={},
        conditions=(condition(SETTLED, settled, reason, "as the agent says"),),
        **status,
    )
    labels = {STATE_LABEL: report.state, APPLIED_MODE_LABEL: "container"}
    node = NodeRecord("n", boot_id="boot", labels=labels, orders=given)
    request = NodeSpec(orders=given, builds=builds, **dict(spec))
    gpu_node = GPUNode(Metadata("n", generation=1), request, report)
    return ClusterView({"n": node}, {"n": gpu_node}, Catalog(PolicySpec()))


def printed(renderable):
    console = Console(file=io.StringIO(), width=2000)
    console.print(renderable)
    return console.file.getvalue()


def summary(cluster):
    return summarise(cluster.nodes["n"], cluster.gpu_nodes["n"])


def fleet(cluster):
    return printed(render_nodes([summary(cluster)], each_gpu=False))


def one_node(cluster):
    return printed(render_nodes([summary(cluster)], each_gpu=True))


def explained(cluster):
    return printed(explain.render(explain.explanation(cluster, "n")))


everywhere = pytest.mark.parametrize("show", [fleet, one_node, explained])


@everywhere
def test_a_quarantined_gpu_is_shown_with_its_record_and_the_way_back(show):
    shown = show(view(GIVEN_UP))
    assert (
        "quarantined; tried MendNodes 3 times, ResetGPU once; failed at least twice; "
        "nothing is left to try"
    ) in shown
    assert RELEASE in shown


@everywhere
def test_only_a_gpu_that_is_kept_out_needs_a_release(show):
    assert RELEASE in show(view(RepairStatus(drained=True), drain=("GPU-aa",)))
    under_repair = show(view(RepairStatus({"MendNodes": 1}, "a reset is next")))
    assert "a reset is next" in under_repair
    assert "release" not in under_repair


@everywhere
def test_a_drain_entry_that_has_no_effect_is_pointed_out(show):
    shown = show(view(drain=("gpu-AA", "0", "nvidia/0", "3B:00.0", "$(old)")))
    assert shown.count("drains none") == 1
    assert "`gpusteward release n --gpu '$(old)'`" in shown


@pytest.mark.parametrize(
    ("cluster", "problem"),
    [
        (view(GIVEN_UP), True),
        (view(builds=(Build("driver", stalled="ImagePullBackOff"),)), True),
        (view(RepairStatus(drained=True)), False),
        (view(RepairStatus({"MendNodes": 1})), False),
        (view(builds=(Build("driver", version="550"),)), False),
    ],
)
def test_only_what_needs_a_person_is_a_problem(cluster, problem):
    assert bool(summary(cluster).problems) == problem


@everywhere
def test_a_build_in_motion_is_shown(show):
    builds = (
        Build("a", version="550", successor="version 570"),
        Build("b", awaits="node x to pass"),
        Build("c", stalled="ImagePullBackOff", recreations=2),
    )
    shown = show(view(builds=builds))
    for words in ("version 550", "by version 570", "node x to pass", "BackOff", "recreated twice"):
        assert words in shown


def test_a_steady_build_and_old_news_do_not_crowd_the_fleet():
    news = tuple(
        GpuEvent(str(hour), f"2025-01-01T0{hour}:00:00Z", "GPUFault", f"fault {hour}", ("a/b",))
        for hour in reversed(range(7))
    )
    well = view(builds=(Build("driver", version="550"),), news=news)
    assert len(fleet(well).splitlines()) == 2
    for shown in (one_node(well), explained(well)):
        assert "operand driver: version 550" in shown
        assert [f"fault {hour} (pods: a/b)" in shown for hour in (1, 2, 6)] == [False, True, True]
    troubled = fleet(view(GIVEN_UP, news=news))
    assert ("fault 6" in troubled, "fault 5" in troubled) == (True, False)


@everywhere
def test_no_word_of_a_status_is_markup_a_terminal_code_or_a_format(show):
    odd = "[/x]{y}\x1b[2J\x9b\n"
    cluster = view(
        RepairStatus({odd: 1}, odd, quarantined=True),
        drain=(odd + "?",),
        builds=(Build(odd, version=odd, successor=odd, awaits=odd, stalled=odd),),
        gpu=structs.replace(GPU, address=odd, verdict=Verdict("Fault", "bus", odd, odd)),
        news=(GpuEvent("1", odd, "GPUFault", odd, (odd,)),),
    )
    shown = show(cluster)
    assert "[/x]{y}" in shown
    assert not {"\x1b", "\x9b"} & set(shown)


@pytest.mark.parametrize(
    ("cluster", "words"),
    [
        (view(reason="Repairing"), "needs nobody"),
        (view(reason="Rebooting"), "its console"),
        (view(reason="AwaitingRollout"), "reverting the edit"),
        (view(builds=(Build("driver", stalled="CrashLoopBackOff"),)), "spec.nodeName=n"),
    ],
)
def test_explain_says_what_would_unblock_a_repair_or_a_rollout(cluster, words):
    (remedy,) = explain.explanation(cluster, "n").remedies
    assert words in remedy


def step(action, *gpus):
    return Step(action, "do it", "nvidia", tuple(gpu.address for gpu in gpus), disruptive=True)


@pytest.mark.parametrize(
    ("taken", "words"),
    [
        (step("Reboot"), ["the node reboots"]),
        (step("Reboot", GPU, OTHER), ["the node reboots"]),
        (step("ResetGPU", GPU, OTHER), [f"{OTHER.title} must be emptied too"]),
        (step("Drain", GPU, OTHER), []),
    ],
)
def test_plan_says_how_far_a_repair_reaches(taken, words):
    scopes = scope_notes([taken], [GPU, OTHER])
    assert all(word in scope for word, scope in zip(words, scopes, strict=True))


@pytest.mark.parametrize("action", ["MendNodes", "Reboot", "Drain", "ResetGPU"])
def test_plan_shows_a_repair_that_only_the_agent_knows_and_draws_no_new_layout(action):
    assert (
        "its agent also means to do it"
        in preview_node(view(steps=(step(action, GPU),)), "n").warnings
    )
    shared = structs.replace(GPU.devices[0], share=Share(replicas=5))
    node = PlanInput([structs.replace(GPU, devices=(shared,))])
    plan = plan_change(node, DesiredConfig())
    assert list(layout_changes(node, Plan(plan.targets, (step(action, GPU),)))) == []


def test_plan_warns_that_a_change_brings_no_gpu_back():
    (warning,) = preview_node(view(GIVEN_UP), "n").warnings
    assert "is quarantined, so it is not offered" in warning


def failing(reason, message="it is broken", result="Fault"):
    return structs.replace(GPU, verdict=Verdict(result, "bus", reason, message))


def with_conditions(cluster, *conditions, **labels):
    node = cluster.nodes["n"]
    node = replace(node, conditions=conditions, labels={**node.labels, **labels})
    return replace(cluster, nodes={"n": node})


READY = condition(GPU_READY, True, "Proven", "fine")


@everywhere
def test_only_a_gpu_that_has_recovered_is_said_to_have(show):
    assert "recovered" not in show(view(RepairStatus(outlook="a reset is next", flaps=1)))
    assert "failed and recovered once" in show(view(RepairStatus(flaps=1, recovered=True)))


@pytest.mark.parametrize(
    ("gpu", "attention"),
    [(failing("OffBus"), True), (failing("Drained", result="CouldNotCheck"), False), (GPU, False)],
)
def test_explain_fails_for_a_dead_gpu_on_a_node_that_serves_on(gpu, attention):
    cluster = with_conditions(view(gpu=gpu), READY)
    assert explain.explanation(cluster, "n").needs_attention == attention
    assert explained(cluster).startswith("n: success, ready, 1 GPU not usable") == attention


@everywhere
def test_a_paused_node_is_said_to_be_paused_and_how_to_end_that(show):
    cluster = view(RepairStatus(outlook="nothing is done", stage="Pending"), spec={"paused": True})
    shown = show(with_conditions(cluster, READY, **{PAUSED_LABEL: "true"}))
    assert f"`kubectl label node n {PAUSED_LABEL}-`" in shown
    assert re.search("it is paused|ready, paused", shown)


@everywhere
def test_the_release_command_has_one_spelling(show):
    message = f"nothing has helped; {RELEASE} puts it back"
    degraded = condition(GPU_DEGRADED, True, "Quarantined", message)
    cluster = with_conditions(view(GIVEN_UP, gpu=failing("Quarantined", message)), READY, degraded)
    assert set(re.findall("`gpusteward release .*?`", show(cluster))) == {RELEASE}
    assert fleet(cluster).count(RELEASE) == 1


def test_the_pods_of_a_fault_are_named_once():
    news = GpuEvent("1", "2025-01-01T00:00:00Z", "GPUFault", "it failed (held by ml/a)", ("ml/a",))
    assert explained(view(news=(news,))).count("ml/a") == 1


def test_a_drain_does_not_hide_a_fault_in_the_table():
    worn = view(RepairStatus(drained=True), ("GPU-aa",), gpu=failing("RemapFailed"))
    assert "drained, fault" in one_node(worn)


@pytest.mark.parametrize(
    ("reported", "probation", "returns"),
    [(False, True, True), (True, True, False), (False, False, False)],
)
def test_a_gpu_on_probation_is_not_said_to_need_a_release(reported, probation, returns):
    healing = Healing(probation=probation)
    repairs = RepairStatus(quarantined=True, reason="WrongResult", reported=reported)
    cluster = view(repairs, spec={"healing": healing})
    cluster = replace(cluster, catalog=Catalog(PolicySpec(healing=healing)))
    assert ["returns by itself" in show(cluster) for show in (fleet, explained)] == [returns] * 2
    assert ("until it is released" not in preview_node(cluster, "n").warnings[0]) == returns


@everywhere
def test_a_held_remedy_is_shown_until_its_hold_ends(show):
    def held(seconds):
        hold = RepairHold("WrongResult", "node x to recover", timestamp(later_by=seconds))
        return show(view(spec={"held_remedies": (hold,)}))

    assert "the remedy for WrongResult is held: it waits for node x to recover" in held(600)
    assert "held" not in held(-1)


def test_stranded_pods_are_named_with_what_frees_them():
    cluster = view(stranded=(StrandedPod("ml/a", "GPU 0 is off the bus", dead=True),))
    assert "stranded on a dead GPU: ml/a" in fleet(cluster)
    assert "Stranded pods:\n  ml/a: GPU 0 is off the bus" in explained(cluster)
    assert "deleting them" in explained(cluster)


def test_a_node_that_only_observes_is_settled_and_says_so():
    cluster = with_conditions(view(spec={"observe_only": True}), READY)
    node = replace(cluster.nodes["n"], labels={STATE_LABEL: "success"})
    cluster = replace(cluster, nodes={"n": node}, catalog=Catalog(PolicySpec(observe_only=True)))
    assert explained(cluster).startswith("n: success, ready, only observing")
    assert re.search(r"n +success +yes .* nothing \(observeOnly\)", fleet(cluster))
