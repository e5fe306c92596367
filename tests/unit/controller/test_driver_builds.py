"""Which build of a driver a node gets for the revision that the rollout has given it."""

from dataclasses import replace

import msgspec
import pytest

from gpusteward.controller.operands.builds import BuildPlanner, DriverNode
from gpusteward.controller.operands.driver_spec import build_for
from gpusteward.controller.operands.operating_systems import System
from gpusteward.vendors.common.operands import DriverSpec

U, R = System("ubuntu24.04", "6.8"), System("rhel9", "5.14")
OLD, NEW, NEWER = (DriverSpec(f"d:{version}", suffixed=True) for version in (570, 580, 590))


def build(spec, system=U, proven=0):
    return msgspec.structs.replace(build_for(spec, system), proven=proven)


def on(spec, system=U, given=None, **facts):
    facts = {"deployed": True, "revision": (given or spec).revision} | facts
    return DriverNode(system, build(spec, system).id, **facts)


def builds(spec, existing, **nodes):
    planner = BuildPlanner()
    planner.set_driver(spec, {info.id: info for info in existing})
    for node, state in nodes.items():
        planner.set_node(node, state)
    planner.advance()
    return planner


BEFORE = [build(OLD, U, 1), build(OLD, R, 1)]
UNTRIED = [*BEFORE, build(NEW), build(NEW, R)]
PROVEN = [*BEFORE, build(NEW, U, 2), build(NEW, R)]
CASES = {
    "it stays until it is given the revision": (NEW, PROVEN, on(OLD), "d:570"),
    "also if it has never been given one": (NEW, PROVEN, on(OLD, revision=""), "d:570"),
    "and then moves": (NEW, UNTRIED, on(OLD, given=NEW), "to d:580"),
    "but not before the DaemonSet exists": (NEW, BEFORE, on(OLD, given=NEW), "d:570"),
    "it gets the build once the operand is gone": (
        NEW,
        UNTRIED,
        on(OLD, given=NEW, deployed=False),
        "d:580",
    ),
    "a canary is rolled back": (NEW, UNTRIED, on(NEW, given=OLD), "to d:570"),
    "also to a driver that is disabled": (None, BEFORE, on(OLD, deployed=False), "d:570"),
    "a newcomer gets the last proven build": (NEW, UNTRIED, DriverNode(U), "d:570"),
    "or the new one once that is proven": (NEW, PROVEN, DriverNode(U), "d:580"),
    "a node that has changed its system does not wait": (
        NEW,
        UNTRIED,
        replace(on(OLD), system=R),
        "to d:570",
    ),
    "even if only the new revision is built for it": (
        NEW,
        [build(OLD, U, 1), build(NEW, R)],
        replace(on(OLD), system=R),
        "to d:580",
    ),
    "an administrator's label is left alone": (
        NEW,
        PROVEN,
        on(OLD, given=NEW, pinned=True),
        "d:570",
    ),
    "without usable settings nothing moves": (None, UNTRIED, on(NEW), "d:580"),
}


@pytest.mark.parametrize(("spec", "existing", "state", "expected"), CASES.values(), ids=list(CASES))
def test_the_build_of_a_node(spec, existing, state, expected):
    planner = builds(spec, existing, a=state)
    choice = planner.choice("a")
    image = (choice.successor or planner.builds[choice.build]).image.partition("-")[0]
    assert "to " * bool(choice.successor) + image == expected


def test_a_change_on_one_node_concerns_no_other():
    planner = builds(NEW, UNTRIED, **{str(n): on(OLD) for n in range(1000)})
    planner.set_node("7", on(OLD, given=NEW))
    assert planner.advance() == {"7"}


def test_a_proof_outlasts_the_node_and_the_last_proven_build_stays_until_then():
    planner = builds(NEW, UNTRIED, a=on(NEW))
    assert (planner.builds_to_keep(), planner.proofs_to_record()) == (
        {build(OLD).id, build(NEW).id},
        {},
    )
    for state in (on(NEW, proves_build=True), on(NEW)):
        planner.set_node("a", state)
        planner.advance()
    assert planner.proofs_to_record() == {build(NEW).id: 2}
    planner.set_driver(NEW, {info.id: info for info in PROVEN})
    planner.advance()
    assert (planner.builds_to_keep(), planner.proofs_to_record(), planner.progress()) == (
        {build(NEW).id},
        {},
        "",
    )


def test_the_build_that_a_canary_may_return_to_stays():
    planner = builds(NEW, PROVEN, a=on(NEW, last_good=OLD.revision))
    assert build(OLD).id in planner.builds_to_keep()


def test_a_revision_that_is_gone_back_to_is_the_last_proven_again():
    assert builds(OLD, PROVEN, a=on(OLD)).proofs_to_record()[build(OLD).id] == 3


def test_a_node_that_waits_for_its_first_driver_hears_of_the_daemon_set():
    planner = builds(NEW, [], a=DriverNode(U), b=DriverNode(R))
    planner.set_driver(NEW, {build(NEW).id: build(NEW)})
    assert planner.advance() == {"a"}
    assert not planner.advance()
