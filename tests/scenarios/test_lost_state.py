"""Losing the state file, or its whole folder, loses nothing that the hardware cannot tell again."""

import json
import shutil

import pytest
from msgspec.structs import replace

from gpusteward.agent import status_backup
from gpusteward.agent.checkpoint import (
    AppliedConfig,
    AppliedState,
    Checkpoint,
    CheckpointStore,
    save,
)
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.layouts import Mig, Share
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import Rule, Selector
from gpusteward.api.rollout import LastGood, NodeRollout, Revision
from gpusteward_lab.hardware.machine import Machine
from tests.healing import GPU, OFF, eager, listed_as, resets


def tear(folder):
    path = folder / "state.json"
    path.write_bytes(path.read_bytes()[:200])


def delete(folder):
    (folder / "state.json").unlink()


LOSSES = pytest.mark.parametrize("lose", [tear, delete, shutil.rmtree])


async def restart_after(lose, node):
    await node.stop()
    lose(node.options.state_dir)
    if lose is not shutil.rmtree:
        node.stored_status = None  # the disk must do
    node.kubelet.history.clear()
    node.start()
    return await node.settled()


@LOSSES
async def test_a_gpu_with_a_logged_fatal_error_stays_out(bench, lose):
    node = await bench("t4:2", healing=eager())
    await node.settled()
    node.machine.fault("xid:54", 1)
    await node.finds("Proven", "FatalXID")
    for _ in range(2):
        await restart_after(lose, node)
        await node.finds("Proven", "FatalXID")
        assert listed_as(node, node.machine.gpus[1].uuid) == {False}
        assert len(node.events("GPUError")) == 1


@LOSSES
async def test_an_error_that_is_logged_while_the_agent_is_away_counts(bench, lose):
    node = await bench("t4", healing=OFF)
    await node.settled()
    await node.stop()
    node.machine.fault("xid:54", 0)
    await restart_after(lose, node)
    assert node.verdicts() == ["FatalXID"]


@LOSSES
async def test_a_quarantine_stays_and_an_old_release_does_not_act_again(bench, lose):
    healing = eager(attempts=1, probation=False, canary=False)
    node = await bench("t4:2", healing=healing, orders=MaintenanceRequest(release=("1@once",)))
    await node.settled()
    node.machine.fault("compute-broken", 1)
    node.amend(orders=replace(node.request.spec.orders, revalidate="now"))
    before = (await node.finds("Proven", "Quarantined")).gpus[1].repairs
    node.machine.fault("compute-broken", 1, clear=True)
    await restart_after(lose, node)
    assert (await node.finds("Proven", "Quarantined")).gpus[1].repairs == before
    assert (before.attempts, len(resets(node))) == ({"ResetGPU": 1}, 1)
    assert listed_as(node, node.machine.gpus[1].uuid) == {False}


async def test_a_gpu_that_has_left_the_bus_is_still_missed_and_its_pod_named(bench):
    node = await bench("t4:2", healing=OFF)
    await node.settled()
    await node.kubelet.admit("job", {GPU: 2})
    await node.stop()
    node.machine.override(f"/sys/bus/pci/devices/{node.machine.gpus[1].address}", None)
    node.start()
    before = await node.until(lambda: node.status.summary == "1/2" and node.status.stranded)
    after = await restart_after(shutil.rmtree, node)
    assert (after.summary, after.stranded) == ("1/2", before.stranded)


@LOSSES
async def test_an_instance_that_the_kubelet_does_not_show_is_kept(dra_bench, lose):
    """It shows no claim of an init container, and on 1.34 none for an extended resource."""
    node = await dra_bench("h100", Rule(mig=Mig(on_demand=True)))
    await node.prepare("pod", next(name for name in node.api.shown if name.endswith("3g-40gb-4")))
    node.kubelet.release("pod")
    await node.more_passes()
    [kept] = node.instances()
    status = await restart_after(lose, node.node)
    await node.more_passes()
    assert status.gpus[0].holders == ("default/pod",)
    assert kept.serial in [instance.serial for instance in node.instances()]
    await node.end("pod")
    await node.until(lambda: not node.instances())


REBOOTS = pytest.mark.parametrize("reboots", [False, True], ids=["same boot", "next boot"])
FOUR_WAYS = DesiredConfig(rules=(Rule(replicas=4),))


async def wipe(node, *, reboots):
    await node.stop()
    shutil.rmtree(node.options.state_dir)
    if reboots:
        node.machine.reboot()
    node.kubelet.history.clear()
    node.start()


HELD_EDITS = {
    "an exclusion": {"purpose": DesiredConfig(rules=(Rule(Selector(index=(1,)), exclude=True),))},
    "a setting": {"resource_names": (ResourceName("*", "gpusteward.io/any"),)},
}


@REBOOTS
@pytest.mark.parametrize("edit", HELD_EDITS.values(), ids=HELD_EDITS)
async def test_a_paused_node_goes_on_holding_an_edit_back(bench, edit, reboots):
    node = await bench("t4:2", purpose=FOUR_WAYS)
    await node.settled()
    node.amend(paused=True, **edit)
    await node.waits("Paused")
    await wipe(node, reboots=reboots)
    await node.finds("Proven", "Proven")
    await node.waits("Paused")
    assert node.offered() == {GPU: 8}


async def test_a_paused_node_goes_on_serving_claims(dra_bench):
    node = (await dra_bench("t4")).node
    node.amend(paused=True, purpose=DesiredConfig())
    await node.waits("Paused")
    await wipe(node, reboots=False)
    await node.until(lambda: node.status.claimable == 1)
    assert node.offered() == {}


@REBOOTS
async def test_a_change_of_sharing_goes_on_waiting_for_its_place(bench, reboots):
    node = await bench("t4", purpose=FOUR_WAYS)
    await node.settled()
    await node.kubelet.admit("job", {GPU: 4})
    node.granting = False
    node.amend(purpose=DesiredConfig())
    await node.waits("Queued")
    await wipe(node, reboots=reboots)
    await node.until(lambda: node.status.gpus[0].usable)
    await node.waits("Queued")
    assert node.offered() == {GPU: 4}


@REBOOTS
async def test_a_canary_still_returns_to_its_old_layout(bench, reboots):
    node = await bench("a100")
    await node.settled()
    on_trial = NodeRollout(last_good=LastGood(Revision(DesiredConfig())))
    node.amend(
        purpose=DesiredConfig(rules=(Rule(mig=Mig(devices={"3g.40gb": 2})),)), rollout=on_trial
    )
    await node.settled()
    await wipe(node, reboots=reboots)
    await node.settled()
    node.amend(purpose=DesiredConfig(), rollout=NodeRollout())
    await node.settled()
    assert (node.machine.gpus[0].mig, node.offered()) == (False, {GPU: 1})


@pytest.mark.parametrize("hardware", ["t4", "t4,driver=container"])
async def test_attempts_and_flaps_outlast_a_reboot_that_wipes_the_folder(bench, hardware):
    node = await bench(hardware, healing=eager(canary=False))
    await node.settled()
    node.machine.fault("xid:48")
    await node.until(lambda: resets(node) and node.verdicts() == ["Proven"])
    await node.more_passes()
    await wipe(node, reboots=True)
    if "container" in hardware:  # until it has started, the GPU tells no UUID
        await node.until(lambda: all(node.verdicts()))
        await node.more_passes()
        node.machine.start_driver("compute")
    repairs = (await node.finds("Proven")).gpus[0].repairs
    assert repairs
    assert (repairs.attempts, repairs.flaps) == ({"ResetGPU": 1}, 1)


def test_the_copy_in_the_status_does_not_grow_with_devices_or_replicas():
    def size(devices):
        shares = {f"MIG-{number:036}": Share(replicas=256) for number in range(devices)}
        service = AppliedConfig("container", "7 x 1g.10gb", shares)
        served = {f"0000:{bus:02x}:00.0": service for bus in range(16)}
        return len(status_backup.encode(Checkpoint(applied=AppliedState(FOUR_WAYS, gpus=served))))

    assert size(1) == size(7) < 1024


async def test_the_backup_serves_with_no_api_server(bench):
    node = await bench("t4:2", healing=OFF)
    await node.settled()
    node.machine.fault("xid:54", 1)
    await node.finds("Proven", "FatalXID")
    await node.stop()
    await node.kubelet.until(lambda: not node.kubelet.healthy(GPU))
    tear(node.options.state_dir)
    node.request = node.stored_status = None
    node.start()
    await node.kubelet.until(lambda: node.kubelet.healthy(GPU))
    assert node.kubelet.healthy(GPU) == [node.machine.gpus[0].uuid]


async def test_the_files_are_written_only_if_they_change_or_go(bench):
    def versions():
        paths = sorted(node.options.state_dir.glob("state*.json"))
        return [(path.name, path.stat().st_mtime_ns) for path in paths]

    node = await bench("t4")
    await node.settled()
    await node.more_passes()
    before, checkpoint = versions(), node.status.checkpoint
    await node.more_passes(10)
    assert (len(before), versions(), node.status.checkpoint) == (2, before, checkpoint)
    delete(node.options.state_dir)
    await node.until(lambda: len(versions()) == 2)


async def test_a_checkpoint_that_cannot_be_read_costs_no_gpu(bench):
    node = await bench("t4")
    await node.settled()
    await node.stop()
    node.stored_status = replace(node.stored_status, checkpoint='{"book": 1}')
    await restart_after(shutil.rmtree, node)
    assert node.offered() == {GPU: 1}


def test_what_an_earlier_release_wrote_wins_over_the_backup_and_replaces_it(tmp_path):
    older, newer = (Checkpoint(listed=frozenset({name})) for name in ("older", "newer"))
    CheckpointStore(tmp_path).save(older)
    save(tmp_path / "state.json", newer)
    store = CheckpointStore(tmp_path)
    assert (store.load(), store.is_saved(newer)) == ((newer, ""), False)
    store.save(newer)
    delete(tmp_path)
    assert CheckpointStore(tmp_path).load() == (newer, "")


def test_the_backup_does_not_stand_in_for_a_file_of_a_later_format(tmp_path):
    CheckpointStore(tmp_path).save(Checkpoint(listed=frozenset({"older"})))
    (tmp_path / "state.json").write_text(json.dumps({"format": 2, "memory": {}}))
    state, warning = CheckpointStore(tmp_path).load()
    assert (state, "it has format 2" in warning) == (Checkpoint(), True)


async def test_another_machine_of_the_same_name_misses_none_of_the_old_gpus(bench):
    node = await bench("a100:2", healing=OFF)
    await node.settled()
    await node.stop()
    node.machine = Machine("other=t4")
    status = await restart_after(shutil.rmtree, node)
    assert (status.summary, len(status.gpus), node.offered()) == ("1/1", 1, {GPU: 1})
    listed = {id for listing in node.kubelet.history for id in listing.devices}
    assert listed == {node.machine.gpus[0].uuid}
