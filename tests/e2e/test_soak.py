"""A few events of the soak on a real kubelet, whose lists can only be sampled."""

import pytest

from gpusteward_lab.soak import reboots, runner


@pytest.mark.release
def test_a_full_node_comes_through_races_at_reboots_and_new_driver_pods(cluster):
    result = runner.run(cluster.lab, reboots.schedule(seed=121, count=3, size=1), print)
    assert {event.reboot for event in result.events if event.race} == {True, False}
    assert {event.race for event in result.events} >= {"uvm-missing", "uvm-stale"}
    assert result.lists > len(result.events)
