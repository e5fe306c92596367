"""What a seed is turned into."""

from gpusteward_lab.soak import steps
from gpusteward_lab.soak.fleet import chaos_nodes
from gpusteward_lab.soak.steps import random_steps, reboot_events, scenario_steps

NODES = chaos_nodes(18)
ACTIONS = {
    *steps.CHANGES,
    *steps.CLUSTER_OUTAGES,
    *steps.NODE_OUTAGES,
    *steps.LIGHT_NODE_OUTAGES,
    *steps.SCENARIOS,
}


def test_a_seed_decides_its_steps_and_twenty_of_them_use_every_action():
    first, again, other = (random_steps(seed, 30, NODES, light=True) for seed in (1, 1, 2))
    assert first == again != other
    used = {step.action for seed in range(20) for step in random_steps(seed, 30, NODES, light=True)}
    played = [step for seed in range(20) for step in scenario_steps(seed, 2, NODES)]
    assert used | {step.action for step in played} == ACTIONS
    assert {step.detail for step in played} == {"", "kill-leader"}


def test_a_scenario_is_left_out_of_a_fleet_in_which_it_could_show_nothing():
    assert scenario_steps(1, 10, chaos_nodes(1)) == []
    fitting = {step.action for step in scenario_steps(1, 10, chaos_nodes(2, ["driver"]))}
    assert {"bad-driver", "missing-driver"} <= fitting
    assert not fitting & {"false-alarm", "failing-check", "waiting-job"}


def test_a_seed_decides_every_reboot_event():
    events = reboot_events(7, 30, "abc")
    assert events == reboot_events(7, 30, "abc") != reboot_events(8, 30, "abc")
    assert all({event.node: event.runs_pod for event in events}.values())


def test_in_a_round_every_node_reboots_into_the_same_race():
    events = reboot_events(7, 6, "abc", together=True)
    assert all(event.reboot for event in events)
    rounds = [(number, node) for number in (1, 2) for node in "abc"]
    assert [(event.round, event.node) for event in events] == rounds
    assert [event.race for event in events] == ["uvm-stale"] * 3 + ["uvm-missing"] * 3
