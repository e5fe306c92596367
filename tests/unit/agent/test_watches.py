"""What wakes the agent between its polls."""

from gpusteward.agent.observe.watches import concerns_gpus


def test_only_kernel_events_about_gpus_wake_the_loop():
    assert concerns_gpus(b"bind@/devices/pci0000:00/0000:00:02.0\0ACTION=bind\0SUBSYSTEM=pci\0")
    assert not concerns_gpus(b"add@/devices/virtual/net/veth1\0ACTION=add\0SUBSYSTEM=net\0")
