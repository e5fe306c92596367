"""The soak's schedule, its witness and its judge, which must be able to say no."""

import pytest

from gpusteward.host.native import Native, View
from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.devices import Device, Listing
from gpusteward_lab.light.injection import container_view
from gpusteward_lab.light.recording import RecordingHost
from gpusteward_lab.light.vectoradd import vectoradd
from gpusteward_lab.soak import ledger
from gpusteward_lab.soak.events import schedule, schedule_rounds
from gpusteward_lab.soak.judge import BreachError, Judge, Restart, restarted_unproven
from gpusteward_lab.soak.ledger import Change, Era, Offer

FIRST, BETWEEN, SECOND, REBOOTED = Era("a", 1), Era("a", None), Era("a", 2), Era("b", 1)
GPU = ("GPU-1::0", "GPU-1::1")
SERVING = (Change(0, FIRST), Offer(1, FIRST, GPU))
RECREATED = (*SERVING, Change(10, BETWEEN), Change(11, SECOND))


def judged(*entries):
    judge = Judge()
    for entry in entries:
        judge.hear(entry)
    return judge


def test_a_seed_decides_every_event():
    events = schedule(7, 30, "abc")
    assert events == schedule(7, 30, "abc") != schedule(8, 30, "abc")
    assert all({each.node: each.runs_pod for each in events}.values())


def test_in_a_round_every_node_reboots_into_the_same_race():
    events = schedule_rounds(7, 6, "abc")
    assert all(each.reboot for each in events)
    assert [(each.round, each.node) for each in events] == [(n, x) for n in (1, 2) for x in "abc"]
    assert [each.race for each in events] == ["uvm-stale"] * 3 + ["uvm-missing"] * 3


def test_restarts_that_did_not_wait_for_the_first_to_help_are_counted():
    restarted = (*SERVING, Change(10, BETWEEN), Change(11, SECOND, sound=True))
    assert judged(*restarted).restart == Restart(10, 11)
    assert judged(*restarted, Change(20, REBOOTED, sound=True)).restart is None
    assert restarted_unproven([Restart(1, 2), Restart(3, 4), Restart(3, 5)]) == 1
    assert restarted_unproven([Restart(1, 3), Restart(2, 4), Restart(5, 6)]) == 2


def test_a_list_from_before_counts_for_nothing_until_it_is_withdrawn_and_proven():
    assert judged(*SERVING).offered == 2
    assert judged(*RECREATED).offered == 0
    judge = judged(*RECREATED, Offer(12, SECOND, ()), Offer(13, SECOND, GPU))
    assert (judge.offered, judge.slowest_withdrawal) == (2, 2)


def test_a_reboot_leaves_nothing_to_withdraw():
    judge = judged(*SERVING, Change(10, REBOOTED))
    judge.check_withdrawn(1000)
    assert judge.offered == 0


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        (Offer(12, SECOND, GPU, unproven=GPU), "GPU-1 was offered, though no kernel"),
        (Offer(12, SECOND, GPU, unusable=GPU), "could not work"),
        (Offer(12, SECOND, GPU), "was not withdrawn"),
        (Offer(60, SECOND, ()), "stayed healthy"),
    ],
)
def test_what_the_judge_refuses(last, complaint):
    with pytest.raises(BreachError, match=complaint):
        judged(*RECREATED, last)


def test_a_node_that_is_slow_to_boot_offers_nothing_meanwhile():
    judge = judged(*SERVING, Change(10, BETWEEN))
    judge.powered_off(FIRST.boot)
    judge.check_withdrawn(1000)
    for entry in Change(1000, REBOOTED), Offer(1001, REBOOTED, GPU), Change(1010, Era("b", None)):
        judge.hear(entry)
    with pytest.raises(BreachError, match="stayed healthy"):
        judge.check_withdrawn(1060)


def test_silence_is_no_withdrawal():
    with pytest.raises(BreachError, match="stayed healthy"):
        judged(*RECREATED).check_withdrawn(60)


def add(native: Native, _: None) -> int:
    return vectoradd(native, View({"/dev/nvidiactl": ""}))[0]


async def test_the_witness_counts_only_kernels_of_this_driver_container(tmp_path):
    machine = Machine("a=rtx-4090,driver=container")
    witness, reader = RecordingHost(machine, tmp_path), ledger.Reader(tmp_path / ledger.FILE)
    uuid = machine.gpus[0].uuid

    async def doubts():
        witness.note(Listing("nvidia.com/gpu", {f"{uuid}::0": Device(healthy=True)}))
        offer = (await reader.news())[-1]
        return bool(offer.unproven), bool(offer.unusable)

    machine.start_driver("compute")
    assert await doubts() == (True, False)
    answer = ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": uuid})
    assert await witness.run(add, None, container_view(machine, answer, {}, tmp_path), 10) == 0
    assert await doubts() == (False, False)
    machine.fault("uvm-stale")
    assert await doubts() == (False, True)
    machine.stop_driver()
    machine.start_driver("compute")
    assert await doubts() == (True, False)


async def test_the_witness_sees_a_race_strike_as_the_driver_starts(tmp_path):
    machine = Machine("a=rtx-4090,driver=container")
    RecordingHost(machine, tmp_path)
    machine.fault("uvm-missing:next")
    for _ in range(2):
        machine.start_driver("compute")
        machine.stop_driver()
    assert judged(*await ledger.Reader(tmp_path / ledger.FILE).news()).broken_starts == 1
