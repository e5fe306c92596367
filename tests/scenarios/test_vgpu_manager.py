"""The vGPU manager's container, which enables VFs some time after it has published its root."""

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.profile import VGPU
from gpusteward.vendors.nvidia import driver_lifecycle, nvml
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.state import DRIVER_ROOT
from gpusteward_lab.hardware.userspace.driver_container import CONTROL_FILE
from tests.scenarios.test_obstructed_changes import MANAGER


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(seconds):
        monkeypatch.setattr(SimulatedHost, "clock", lambda host: host.machine.clock() + seconds)

    return skip


def sleeping_manager(delay):
    machine = Machine("n=a10,driver=container")
    machine.write(CONTROL_FILE, f"start vgpu delay={delay}".encode())
    return (
        machine,
        lambda: (
            driver_lifecycle.installation(HostContext(SimulatedHost(machine), DRIVER_ROOT)).ready
        ),
    )


@pytest.mark.parametrize(
    ("delay", "age", "ready"), [(15, 15, False), (15, 21, True), (60, 50, False)]
)
def test_the_manager_is_not_ready_while_its_script_sleeps(skip_ahead, delay, age, ready):
    _, is_ready = sleeping_manager(delay)
    skip_ahead(age)
    assert is_ready() == ready


def test_the_manager_is_not_ready_while_its_own_sriov_manage_runs(skip_ahead):
    machine, is_ready = sleeping_manager(15)
    skip_ahead(30)
    control = f"{DRIVER_ROOT}/dev/nvidiactl"
    machine.start_process("sriov-manage", control, cgroup="/kubepods/gpusteward-agent")
    assert is_ready()
    pid = machine.start_process("sriov-manage", control, cgroup=machine.boot.nvidia_daemon.cgroup)
    assert not is_ready()
    machine.end_process(pid)
    assert is_ready()


async def test_no_gpu_is_opened_or_changed_until_the_manager_has_enabled_its_vfs(
    bench, skip_ahead, monkeypatch
):
    tasks, run = [], SimulatedHost.run
    monkeypatch.setattr(
        SimulatedHost, "run", lambda host, task, *rest: tasks.append(task) or run(host, task, *rest)
    )

    async def prepare(node):
        node.start_driver = lambda *_: node.machine.write(CONTROL_FILE, b"start vgpu delay=600")

    node = await bench(
        "a10,driver=container", operands=(MANAGER,), purpose=DesiredConfig(VGPU), prepare=prepare
    )
    await node.until(lambda: any(gpu.driver_version for gpu in node.status.gpus))  # discovered
    await node.waits("AwaitingOperands")
    await node.more_passes(10)
    assert (tasks, node.machine.journal) == ([], [])

    node.machine.write(CONTROL_FILE, b"enable_vfs")
    skip_ahead(610)
    await node.until(lambda: node.status.state == "success")
    assert nvml.query in tasks
    assert sum(node.offered().values()) == 2
