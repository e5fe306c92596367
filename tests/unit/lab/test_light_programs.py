"""The stand-ins that a light node plays in process."""

import asyncio

import pytest

from gpusteward.api.paths import DRIVER_READY_FOLDER
from gpusteward.host.tasks import View
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light import operands
from gpusteward_lab.light.vm import vm


async def start(program):
    """Return the program's task once it is ready."""
    ready = asyncio.Queue()
    task = asyncio.create_task(program(ready.put))
    async with asyncio.timeout(10):
        assert await ready.get()
    return task


async def stop(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def view_of_first_gpu(machine):
    address = machine.gpus[0].address
    group = SimulatedHost(machine).link_name(f"/sys/bus/pci/devices/{address}/iommu_group")
    nodes = {path: path for path in ("/dev/vfio/vfio", f"/dev/vfio/{group}")}
    return View(nodes, env={"PCI_RESOURCE_NVIDIA_COM_T4": address})


async def test_a_vm_refuses_a_group_that_is_not_viable():
    machine = Machine("a=t4:2,group=pairs,vfio=0")
    code, output = await vm(machine, view_of_first_gpu(machine), [], None)
    assert (code, "not viable" in output) == (1, True)


async def test_a_vm_holds_its_group_until_it_is_stopped():
    machine = Machine("a=t4,vfio=0")
    view = view_of_first_gpu(machine)
    first = await start(lambda set_ready: vm(machine, view, ["hold"], set_ready))
    assert "busy" in (await vm(machine, view, [], None))[1]
    await stop(first)
    assert (await vm(machine, view, [], None))[0] == 0


async def test_a_driver_is_loaded_while_its_container_runs():
    machine = Machine("a=t4,driver=container")
    host = SimulatedHost(machine)
    running = await start(lambda set_ready: operands.driver(machine, "compute", set_ready))
    assert host.find("/sys/module/nvidia")
    await stop(running)
    assert not host.find("/sys/module/nvidia")


async def test_the_gate_waits_for_its_own_vendor():
    machine = Machine("a=t4+mi210")
    machine.put_file(f"{DRIVER_READY_FOLDER}/amd", b"")
    gate = asyncio.create_task(operands.gate(machine, ["nvidia"], None))
    await asyncio.sleep(0)  # It has looked once.
    assert not gate.done()
    machine.put_file(f"{DRIVER_READY_FOLDER}/nvidia", b"")
    assert await gate == (0, "")


async def test_a_driver_is_ready_once_any_gpu_answers():
    machine, ready = Machine("a=t4:2,driver=container", faults=["off-bus"]), asyncio.Queue()
    running = asyncio.create_task(operands.driver(machine, "compute", ready.put))
    await asyncio.sleep(0)  # It has looked once.
    assert ready.empty()
    machine.fault("off-bus", 1, clear=True)
    async with asyncio.timeout(10):
        assert await ready.get()
    await stop(running)
