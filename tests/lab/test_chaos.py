"""One short seed of the chaos run on each kind of node. `make soak` runs many."""

import pytest

from gpusteward_lab.chaos import fleet
from gpusteward_lab.chaos.run import endure, start_lab
from gpusteward_lab.chaos.steps import schedule


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("light", "size", "steps"), [(True, 30, 30), (False, 2, 10)])
def test_the_promises_hold_under_faults_and_outages(request, tmp_path, light, size, steps):
    if not light:
        request.getfixturevalue("full_nodes")
    nodes, told = fleet.nodes(size), []
    lab = start_lab(tmp_path, nodes, light=light)
    try:
        endure(lab, nodes, {1: schedule(1, steps, nodes, light=light)}, told.append)
    finally:
        lab.down()
    assert told[steps].startswith("Seed 1 passed")
