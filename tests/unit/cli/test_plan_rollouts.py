"""What `plan` predicts of a staged rollout, against what the controller then does."""

import time
from dataclasses import replace

import pytest
from msgspec import structs

from gpusteward.api.labels import CANARY_LABEL, PROFILE_LABEL
from gpusteward.api.node import DriverStatus
from gpusteward.api.node_operands import Build
from gpusteward.api.profile import Rule
from gpusteward.api.rollout import NodeRollout
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.drivers import with_drivers
from gpusteward.cli.plan.report import build_report
from gpusteward.cli.plan.rollout import Canary
from gpusteward.cli.render.plan import render_plan
from tests.unit.cli.scripted import edited, view_of
from tests.unit.cli.test_health import printed

DRIVER = "nvidia-driver"


def checks(*names):
    return {"checks": [{"name": name, "command": ["x"]} for name in names]}


def planned(view, labels=None, chosen=None, profiles=(), config_maps=(), environ=(), **spec):
    files = InputFiles(dict(profiles), edited(view.catalog.policy, **spec) if spec else None)
    chosen = list(chosen or view.gpu_nodes)
    after = proposal.with_files(view, files).relabelled(labels or {}, chosen)
    after = with_drivers(after, dict(config_maps), None if environ is None else dict(environ))
    return build_report(view, after, files, chosen, time.time())


def shown(report):
    return printed(render_plan(report, every_node=False))


def stages(report):
    return {node.name: node.stage for node in report.nodes}


@pytest.fixture
def three(fleet):
    fleet.join(a={"pods": 2}, b={"pods": 1}, c={"pods": 3})
    return fleet


def test_a_settled_fleet_has_nothing_to_change(three):
    assert shown(planned(view_of(three), defaultProfile="")).startswith("Nodes to change: 0 of 3.")


def test_a_new_check_changes_every_node_and_begins_on_the_controllers_canary(three):
    report = planned(view_of(three), validation=checks("bad"))
    assert "Nodes to change: 3 of 3" in shown(report)
    assert report.canaries == [Canary("b", "validation.checks", ("a", "c"))]
    three.check("bad")
    assert three.having("bad") == "b"


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        ({"defaultProfile": "two"}, "GPUProfile two"),
        ({"defaultMode": "container"}, "mode container"),
        ({"nvidia": {"migStrategy": "mixed"}}, "the naming strategy"),
        ({"nvidia": {"injection": "native"}}, "nvidia.injection"),
        ({"resourceNames": [{"model": "*", "name": "nvidia.com/x"}]}, "resourceNames"),
        ({"observeOnly": True}, "observeOnly"),
    ],
)
def test_every_staged_setting_is_previewed(three, edit, what):
    three.label("c", CANARY_LABEL, "true")
    report = planned(view_of(three), **edit)
    assert (report.canaries, report.complete) == ([Canary("c", what, ("a", "b"))], True)


def test_each_kind_of_hardware_has_a_canary_of_its_own(three):
    three.join(d={"hardware": "t4", "pods": 5}, e={"hardware": "t4", "pods": 6})
    report = planned(view_of(three), validation=checks("t4"))
    assert [(c.node, c.followers) for c in report.canaries] == [("b", ("a", "c")), ("d", ("e",))]
    three.check("t4")
    assert three.having("t4") == "abcd"


def test_a_proven_profile_needs_no_canary_and_only_chosen_nodes_are_relabelled(three):
    two = {PROFILE_LABEL: "two"}
    assert planned(view_of(three), two, "ac").canaries == [Canary("a", "GPUProfile two", ("c",))]
    three.label("b", PROFILE_LABEL, "two")
    report = planned(view_of(three), two, "ac")
    assert (stages(report), report.canaries) == ({"a": "direct", "c": "direct"}, [])


def test_a_trial_under_way_keeps_its_canary(three):
    three.check("bad")
    three.label("c", CANARY_LABEL, "true")
    assert stages(planned(view_of(three))) == {"a": "follower", "b": "canary", "c": "follower"}


def test_a_halted_edit_stays_halted_while_another_goes_on_and_a_revert_ends_it(three):
    three.check("bad")
    three.wait(61)
    report = planned(view_of(three))
    assert (set(stages(report).values()), "node b" in report.halts[0]) == ({"halted"}, True)
    beside = planned(view_of(three), defaultProfile="two")
    assert stages(beside) == {"a": "follower", "b": "canary", "c": "follower"}
    assert "only the others go on" in shown(beside)
    assert shown(planned(view_of(three), validation={})).startswith("Nodes to change: 0 of 3.")


def test_an_edit_that_leaves_no_device_is_said_to_halt_at_its_canary(three):
    three.edit(defaultProfile="two")
    report = planned(view_of(three), profiles={"two": (Rule(exclude=True),)})
    assert all(node.offers_nothing for node in report.nodes)
    assert "would halt at the canary node b" in report.halts[0]


@pytest.mark.parametrize(
    ("pool", "expected"),
    [("", dict.fromkeys("abc", "halted")), ("ab", {"a": "", "b": "", "c": "leaving"})],
)
def test_a_selector_is_previewed_as_the_controller_guards_it(three, pool, expected):
    three.label(pool, "pool", "gpus")
    report = planned(view_of(three), nodeSelector={"pool": "gpus"})
    assert (stages(report), report.nodes[2].offers_nothing) == (expected, True)
    three.edit(nodeSelector={"pool": "gpus"})
    assert three.left == {name for name, stage in expected.items() if stage == "leaving"}
    assert bool(three.halted) == bool(report.halts)


def test_plan_never_says_that_nothing_changes_when_it_cannot_tell(three):
    assert "Nodes to change: cannot tell" in shown(
        planned(view_of(three), hostPaths={"cdi": "/etc/cdi"})
    )
    three.label("ab", "pool", "gpus")
    three.edit(nodeSelector={"pool": "gpus"})
    widened = shown(planned(view_of(three), nodeSelector={}))
    assert ("cannot tell" in widened, "c: the policy selects them" in widened) == (True, True)


def driver(**settings):
    return {DRIVER: {"enabled": True, "image": "example.com/driver", **settings}}


@pytest.fixture
def on_driver(three):
    view = view_of(three)
    policy = edited(view.catalog.policy, operands=driver(version="580.1"))
    view = with_drivers(replace(view, catalog=replace(view.catalog, policy=policy)), {}, {})
    revision = view.catalog.drivers[DRIVER]
    runs = {
        "operands": view.catalog.operands,
        "deployed": (DRIVER,),
        "builds": (Build(DRIVER, version="580.1", revision=revision),),
        "rollout": NodeRollout(drivers={DRIVER: revision}),
    }
    loaded = (DriverStatus("nvidia", "container", ready=True),)
    gpu_nodes = {
        name: structs.replace(
            node,
            spec=structs.replace(node.spec, **runs),
            status=structs.replace(node.status, drivers=loaded),
        )
        for name, node in view.gpu_nodes.items()
    }
    return replace(view, gpu_nodes=gpu_nodes)


def test_a_new_driver_version_is_previewed_with_its_canary_and_its_gpus(on_driver):
    assert shown(planned(on_driver)).startswith("Nodes to change: 0 of 3.")
    report = planned(on_driver, operands=driver(version="590.2"))
    assert report.canaries == [Canary("b", f"operand {DRIVER}", ("a", "c"))]
    assert "Nodes to change: 3 of 3, 1 at a time" in shown(report)
    assert "to replace it by example.com/driver:590.2" in shown(report)
    assert all(node.disrupted and not node.offers_nothing for node in report.nodes)


def test_disabling_a_driver_is_said_to_leave_nothing(on_driver):
    report = planned(on_driver, operands={})
    assert report.canaries[0].what == f"disabling operand {DRIVER}"
    assert all(node.offers_nothing for node in report.nodes)


def test_enabling_a_driver_is_staged(three):
    report = planned(view_of(three), operands=driver(version="580.1"))
    assert report.canaries == [Canary("b", f"operand {DRIVER}", ("a", "c"))]


def test_a_driver_that_cannot_be_worked_out_is_not_called_unchanged(on_driver):
    configured = driver(version="580.1", config={"name": "options"})
    hidden = planned(on_driver, operands=configured)
    assert ("cannot tell" in shown(hidden), hidden.is_failure) == (True, False)
    missing = planned(on_driver, operands=configured, config_maps={"options": None})
    assert ("no ConfigMap options" in missing.errors[0], missing.is_failure) == (True, True)
    unnamed = planned(on_driver, operands={DRIVER: {"enabled": True}}, environ=None)
    assert "cannot tell" in shown(unnamed)
