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
