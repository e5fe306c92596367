"""Short runs of the soak on each kind of node. `make soak` and `make soak-reboots` run long."""

import pytest

from gpusteward_lab import mutants
from gpusteward_lab.errors import InvariantError
from gpusteward_lab.soak import chaos, fleet, reboots, runner
from gpusteward_lab.soak.steps import Step, random_steps


def run(home, schedule, *, light=True, values=(), report=print):
    with runner.start_lab(home, schedule, light=light, values=values) as lab:
        return runner.run(lab, schedule, report)


def run_chaos(home, nodes, steps, *, light=True):
    lines = []
    run(home, chaos.schedule(nodes, {1: steps}), light=light, report=lines.append)
    return lines


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("light", "size", "steps"), [(True, 30, 30), (False, 2, 10)])
def test_the_invariants_hold_under_faults_and_outages(request, tmp_path, light, size, steps):
    if not light:
        request.getfixturevalue("full_nodes")
    nodes = fleet.chaos_nodes(size)
    lines = run_chaos(tmp_path, nodes, random_steps(1, steps, nodes, light=light), light=light)
    assert lines[steps].startswith("Seed 1 passed")


@pytest.mark.release
@pytest.mark.timeout(900)
def test_a_mistake_costs_one_node_a_false_alarm_takes_no_more_and_work_is_kept(tmp_path):
    steps = [Step("false-alarm"), Step("harmful-label", detail="kill-leader"), Step("waiting-job")]
    lines = run_chaos(tmp_path, fleet.chaos_nodes(3, ["mig", "driver"]), steps)
    assert lines[len(steps)].startswith("Seed 1 passed")


@pytest.mark.release
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("mutant", "kind", "size", "scenario", "invariant"),
    [
        ("canary", "mig", 2, "empty-profile", 11),
        ("evidence", "vm", 3, "false-alarm", 12),
        ("jobs", "mig", 2, "waiting-job", 13),
    ],
)
def test_the_checker_reports_an_invariant_that_is_violated_on_purpose(
    tmp_path, monkeypatch, mutant, kind, size, scenario, invariant
):
    monkeypatch.setenv("PYTHONPATH", str(mutants.write(tmp_path / "mutant", [mutant])))
    with pytest.raises(InvariantError, match=rf"\({scenario}\): promise {invariant},") as violation:
        run_chaos(tmp_path / "lab", fleet.chaos_nodes(size, [kind]), [Step(scenario)])
    print(violation.value)


@pytest.mark.release
@pytest.mark.timeout(900)
def test_nothing_is_offered_unproven_and_no_node_stays_broken(tmp_path):
    result = run(tmp_path, reboots.schedule(seed=1, count=200, size=10))
    assert len({(event.reboot, event.race) for event in result.events}) == 6
    assert result.lists >= 200


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("mends", "rounds"), [("true", 2), ("false", 5)])
def test_a_race_at_every_boot_of_every_node_at_once_is_repaired(tmp_path, mends, rounds):
    schedule = reboots.schedule(seed=1, count=4 * rounds, size=4, together=True)
    result = run(tmp_path, schedule, values=[f"policy.healing.deviceNodes={mends}"])
    assert result.restarts == (0 if mends == "true" else 4 * rounds)
    assert result.restarted_unproven <= 2  # the canary, and one that raced with it
