"""The simulated KFD is locked by an unbind or a reset of any GPU, as amdgpu's is."""

import errno

import pytest

from gpusteward.host.tasks import Native, View
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine

DRIVER = "/sys/bus/pci/drivers/amdgpu"


def open_kfd(native: Native, request: str) -> int:
    try:
        with native.open("/dev/kfd"):
            return 0
    except OSError as error:
        return error.errno


async def open_errno(host):
    return await host.run(open_kfd, "", View({"/dev/kfd": "/dev/kfd"}), 10)


def rebind(host, address):
    host.write(f"{DRIVER}/unbind", address)
    host.write(f"{DRIVER}/bind", address)


async def reload(host):
    for program in ("rmmod", "modprobe"):
        await host.execute([program, "amdgpu"], deadline=10)


@pytest.mark.parametrize(("option", "code"), [("", errno.EINVAL), (",kfd=old", errno.EAGAIN)])
async def test_an_unbind_locks_kfd_for_every_gpu_until_the_module_is_reloaded(option, code):
    machine = Machine(f"n=mi210:2{option}")
    host = SimulatedHost(machine)
    rebind(host, machine.gpus[0].address)
    assert (await open_errno(host), machine.usable(0), machine.usable(1)) == (code, False, False)
    await reload(host)
    assert (await open_errno(host), machine.usable(0), machine.usable(1)) == (0, True, True)


async def test_a_reset_locks_kfd_while_it_lasts_and_no_work_on_another_gpu_survives_it():
    machine = Machine("n=mi210+mi300x")
    host, before = SimulatedHost(machine), machine.ground_truth().gpus[1].setup
    machine.fault("resetting", 0)
    assert (await open_errno(host), machine.usable(1)) == (errno.EINVAL, False)
    machine.fault("resetting", 0, clear=True)
    assert (await open_errno(host), machine.usable(1)) == (0, True)
    assert machine.ground_truth().gpus[1].setup != before


async def test_partition_devices_are_given_back_only_when_the_module_is_unloaded():
    machine = Machine("n=mi300x:8")
    host = SimulatedHost(machine)
    for gpu in machine.gpus[:2]:
        rebind(host, gpu.address)
    assert [len(gpu.drm) for gpu in machine.gpus[:2]] == [8, 2]
    await reload(host)
    assert {len(gpu.drm) for gpu in machine.gpus} == {8}
