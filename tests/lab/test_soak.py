"""Light nodes through many reboots and driver pods. The simulator is the judge."""

import pytest

from gpusteward_lab.soak.run import LIGHT_NODES, soak, start_lab


@pytest.mark.release
@pytest.mark.timeout(900)
def test_nothing_is_offered_unproven_and_no_node_stays_broken(tmp_path):
    lab = start_lab(tmp_path, light=True)
    try:
        outcome = soak(lab, seed=1, count=200, nodes=LIGHT_NODES, report=print)
    finally:
        lab.down()
    assert len({(each.reboot, each.race) for each in outcome.events}) == 6
    assert outcome.lists >= 200


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("mends", "rounds"), [("true", 2), ("false", 5)])
def test_a_race_at_every_boot_of_every_node_at_once_is_repaired(tmp_path, mends, rounds):
    lab = start_lab(tmp_path, light=True, values=[f"policy.healing.deviceNodes={mends}"])
    try:
        outcome = soak(lab, seed=1, count=4 * rounds, nodes=4, report=print, together=True)
    finally:
        lab.down()
    assert outcome.restarts == (0 if mends == "true" else 4 * rounds)
    assert outcome.restarted_unproven <= 2  # the canary, and one that raced with it
