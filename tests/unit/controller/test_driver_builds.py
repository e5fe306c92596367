"""Which build of a driver a node gets for the revision that the rollout has given it."""

from dataclasses import replace

import msgspec
import pytest

from gpusteward.controller.operands.builds import BuildPlanner, DriverNode
from gpusteward.controller.operands.driver_spec import DriverSpec, build_for, original_of
from gpusteward.controller.operands.operating_systems import System

U, R = System("ubuntu24.04", "6.8"), System("rhel9", "5.14")
OLD, NEW, NEWER = (DriverSpec(f"d:{version}", suffixed=True) for version in (570, 580, 590))


def build(recipe, system=U, proven=0):
    return msgspec.structs.replace(build_for(recipe, system), proven=proven)


def on(recipe, system=U, given=None, **facts):
    facts = {"deployed": True, "revision": (given or recipe).revision} | facts
    return DriverNode(system, build(recipe, system).id, **facts)


def builds(recipe, found, **members):
    made = BuildPlanner()
    made.aim(recipe, {each.id: each for each in found})
    for node, member in members.items():
        made.note(node, member)
    made.advance()
    return made


BEFORE = [build(OLD, U, 1), build(OLD, R, 1)]
UNTRIED = [*BEFORE, build(NEW), build(NEW, R)]
PROVEN = [*BEFORE, build(NEW, U, 2), build(NEW, R)]
ORIGINAL = [msgspec.structs.replace(original_of(OLD), proven=1), build(OLD)]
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
        on(OLD, given=NEW, foreign=True),
        "d:570",
    ),
    "without usable settings nothing moves": (None, UNTRIED, on(NEW), "d:580"),
    "an original stays": (OLD, ORIGINAL, DriverNode(U, "original", deployed=True), "d:570"),
    "unless its tag exists only with a suffix": (
        OLD,
        ORIGINAL,
        DriverNode(U, "original", deployed=True, unpulled=True),
        "to d:570",
    ),
}


@pytest.mark.parametrize(("recipe", "found", "member", "expected"), CASES.values(), ids=list(CASES))
def test_the_build_of_a_node(recipe, found, member, expected):
    made = builds(recipe, found, a=member)
    decision = made.decision("a")
    image = (decision.successor or made.builds[decision.build]).image.partition("-")[0]
    assert "to " * bool(decision.successor) + image == expected


def test_a_change_on_one_node_is_no_news_to_the_fleet():
    made = builds(NEW, UNTRIED, **{str(n): on(OLD) for n in range(1000)})
    made.note("7", on(OLD, given=NEW))
    assert made.advance() == {"7"}


def test_a_proof_outlasts_the_node_and_the_last_proven_build_stays_until_then():
    made = builds(NEW, UNTRIED, a=on(NEW))
    assert (made.needed(), made.proofs()) == ({build(OLD).id, build(NEW).id}, {})
    for member in (on(NEW, proves=True), on(NEW)):
        made.note("a", member)
        made.advance()
    assert made.proofs() == {build(NEW).id: 2}
    made.aim(NEW, {each.id: each for each in PROVEN})
    made.advance()
    assert (made.needed(), made.proofs(), made.progress()) == ({build(NEW).id}, {}, "")


def test_the_build_that_a_canary_may_return_to_stays():
    made = builds(NEW, PROVEN, a=on(NEW, last_good=OLD.revision))
    assert build(OLD).id in made.needed()


def test_a_revision_that_is_gone_back_to_is_the_last_proven_again():
    assert builds(OLD, PROVEN, a=on(OLD)).proofs()[build(OLD).id] == 3


def test_a_node_that_waits_for_its_first_driver_hears_of_the_daemon_set():
    made = builds(NEW, [], a=DriverNode(U), b=DriverNode(R))
    made.aim(NEW, {build(NEW).id: build(NEW)})
    assert made.advance() == {"a"}
    assert not made.advance()
