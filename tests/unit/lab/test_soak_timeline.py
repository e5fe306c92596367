"""A node's timeline is recorded truly, and its checker reports each violation."""

import pytest

from gpusteward.host.tasks import Native, View
from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward_lab.cluster.audit import LineReader
from gpusteward_lab.errors import InvariantError
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.devices import Device, Listing
from gpusteward_lab.light.injection import container_view
from gpusteward_lab.light.recording import RecordingHost
from gpusteward_lab.light.vectoradd import vectoradd
from gpusteward_lab.soak import timeline
from gpusteward_lab.soak.timeline import (
    DeviceList,
    DriverRestart,
    Epoch,
    EpochStart,
    TimelineChecker,
    restarted_unproven,
)

FIRST, BETWEEN, SECOND, REBOOTED = Epoch("a", 1), Epoch("a", None), Epoch("a", 2), Epoch("b", 1)
GPU = ("GPU-1::0", "GPU-1::1")
SERVING = (EpochStart(0, FIRST), DeviceList(1, FIRST, GPU))
RECREATED = (*SERVING, EpochStart(10, BETWEEN), EpochStart(11, SECOND))


def checked(*entries):
    checker = TimelineChecker()
    for entry in entries:
        checker.check(entry)
    return checker


def test_restarts_that_did_not_wait_for_the_first_to_help_are_counted():
    restarted = (*SERVING, EpochStart(10, BETWEEN), EpochStart(11, SECOND, usable=True))
    assert checked(*restarted).restart == DriverRestart(10, 11)
    assert checked(*restarted, EpochStart(20, REBOOTED, usable=True)).restart is None
    assert restarted_unproven([DriverRestart(1, 2), DriverRestart(3, 4), DriverRestart(3, 5)]) == 1
    assert restarted_unproven([DriverRestart(1, 3), DriverRestart(2, 4), DriverRestart(5, 6)]) == 2


def test_a_list_from_before_counts_for_nothing_until_it_is_withdrawn_and_proven():
    assert checked(*SERVING).offered == 2
    assert checked(*RECREATED).offered == 0
    checker = checked(*RECREATED, DeviceList(12, SECOND, ()), DeviceList(13, SECOND, GPU))
    assert (checker.offered, checker.slowest_withdrawal) == (2, 2)


def test_a_reboot_leaves_nothing_to_withdraw():
    checker = checked(*SERVING, EpochStart(10, REBOOTED))
    checker.check_withdrawn(1000)
    assert checker.offered == 0


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (DeviceList(12, SECOND, GPU, unproven=GPU), "GPU-1 was offered, though no kernel"),
        (DeviceList(12, SECOND, GPU, unusable=GPU), "could not work"),
        (DeviceList(12, SECOND, GPU), "was not withdrawn"),
        (DeviceList(60, SECOND, ()), "stayed healthy"),
    ],
)
def test_what_the_checker_refuses(last, message):
    with pytest.raises(InvariantError, match=message):
        checked(*RECREATED, last)


def test_a_node_that_is_slow_to_boot_offers_nothing_meanwhile():
    checker = checked(*SERVING, EpochStart(10, BETWEEN))
    checker.ended_boot = FIRST.boot
    checker.check_withdrawn(1000)
    for entry in (
        EpochStart(1000, REBOOTED),
        DeviceList(1001, REBOOTED, GPU),
        EpochStart(1010, Epoch("b", None)),
    ):
        checker.check(entry)
    with pytest.raises(InvariantError, match="stayed healthy"):
        checker.check_withdrawn(1060)


def test_silence_is_no_withdrawal():
    with pytest.raises(InvariantError, match="stayed healthy"):
        checked(*RECREATED).check_withdrawn(60)


def add(native: Native, _: None) -> int:
    return vectoradd(native, View({"/dev/nvidiactl": ""}))[0]


async def test_the_recording_host_counts_only_kernels_of_this_driver_container(tmp_path):
    machine = Machine("a=rtx-4090,driver=container")
    host, reader = RecordingHost(machine, tmp_path), LineReader(tmp_path / timeline.FILE)
    uuid = machine.gpus[0].uuid

    def unproven_and_unusable():
        host.record_list(Listing("nvidia.com/gpu", {f"{uuid}::0": Device(healthy=True)}))
        entry = timeline.decode(reader.read_new()[-1])
        return bool(entry.unproven), bool(entry.unusable)

    machine.start_driver("compute")
    assert unproven_and_unusable() == (True, False)
    answer = ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": uuid})
    assert await host.run(add, None, container_view(machine, answer, {}, tmp_path), 10) == 0
    assert unproven_and_unusable() == (False, False)
    machine.fault("uvm-stale")
    assert unproven_and_unusable() == (False, True)
    machine.stop_driver()
    machine.start_driver("compute")
    assert unproven_and_unusable() == (True, False)


def test_the_recording_host_sees_a_race_as_the_driver_starts(tmp_path):
    machine = Machine("a=rtx-4090,driver=container")
    RecordingHost(machine, tmp_path)
    machine.fault("uvm-missing:next")
    for _ in range(2):
        machine.start_driver("compute")
        machine.stop_driver()
    assert (
        checked(
            *map(timeline.decode, LineReader(tmp_path / timeline.FILE).read_new())
        ).broken_starts
        == 1
    )
