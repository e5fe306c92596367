"""The agent's own view of a driver's start."""

from tests.healing import DRIVER, GPU


async def test_a_driver_container_serves_the_gpus_beside_one_that_was_dead_before(bench):
    node = await bench("h100:2,driver=container", ["off-bus@0"], operands=(DRIVER,))
    status = await node.finds("OffBus", "Proven")
    assert (status.drivers[0].ready, node.offered()) == (True, {GPU: 1})
