"""A few events of the soak on a real kubelet, whose lists can only be sampled."""

import pytest

from gpusteward_lab.soak.run import soak


@pytest.mark.release
def test_a_full_node_comes_through_races_at_reboots_and_new_driver_pods(cluster):
    outcome = soak(cluster.lab, seed=121, count=3, nodes=1, report=print)
    assert {each.reboot for each in outcome.events if each.race} == {True, False}
    assert {each.race for each in outcome.events} >= {"uvm-missing", "uvm-stale"}
    assert outcome.lists > len(outcome.events)
