"""One short seed of the chaos run on each kind of node. `make soak` runs many."""

import pytest

from gpusteward_lab import mutants
from gpusteward_lab.chaos import fleet
from gpusteward_lab.chaos.run import endure, start_lab
from gpusteward_lab.chaos.steps import Step, schedule
from gpusteward_lab.soak.judge import BreachError


def run_chaos(home, nodes, steps, *, light=True):
    lab, told = start_lab(home, nodes, light=light), []
    try:
        endure(lab, nodes, {1: steps}, told.append)
    finally:
        lab.down()
    return told


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("light", "size", "steps"), [(True, 30, 30), (False, 2, 10)])
def test_the_promises_hold_under_faults_and_outages(request, tmp_path, light, size, steps):
    if not light:
        request.getfixturevalue("full_nodes")
    nodes = fleet.nodes(size)
    told = run_chaos(tmp_path, nodes, schedule(1, steps, nodes, light=light), light=light)
    assert told[steps].startswith("Seed 1 passed")


@pytest.mark.release
@pytest.mark.timeout(900)
def test_a_mistake_costs_one_node_a_doubt_takes_no_more_and_work_is_kept(tmp_path):
    steps = [Step("false-alarm"), Step("harmful-label", detail="kill-leader"), Step("waiting-job")]
    told = run_chaos(tmp_path, fleet.nodes(3, ["mig", "driver"]), steps)
    assert told[len(steps)].startswith("Seed 1 passed")


@pytest.mark.release
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("mutant", "kind", "size", "scenario", "promise"),
    [
        ("canary", "mig", 2, "empty-profile", 11),
        ("evidence", "vm", 3, "false-alarm", 12),
        ("jobs", "mig", 2, "waiting-job", 13),
    ],
)
def test_the_judge_objects_to_a_promise_that_is_broken_on_purpose(
    tmp_path, monkeypatch, mutant, kind, size, scenario, promise
):
    monkeypatch.setenv("PYTHONPATH", str(mutants.write(tmp_path / "mutant", [mutant])))
    with pytest.raises(BreachError, match=rf"\({scenario}\): promise {promise},") as breach:
        run_chaos(tmp_path / "lab", fleet.nodes(size, [kind]), [Step(scenario)])
    print(breach.value)
