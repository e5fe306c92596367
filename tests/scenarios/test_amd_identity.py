"""An AMD GPU is the same GPU in every compute mode."""

import json

import pytest

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.layouts import Partition
from gpusteward.api.profile import Rule, Selector
from gpusteward.host.pci import DEVICES
from gpusteward.vendors.amd import kfd
from gpusteward_lab.hardware.file_tree import File
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.unit.vendors.conftest import Rig

QUARANTINE = {"quarantine": "nothing has helped", "attempts": {"ResetGPU": 2}}


def eighths(uuid):
    return DesiredConfig(
        profile="p", rules=(Rule(Selector(uuid=(uuid,)), partition=Partition("CPX")),)
    )


def package_uuid(machine):
    return f"GPU-{machine.gpus[0].unique_id:016x}"


async def stopped_under_a_partitions_id(bench, record=None):
    """Return a node whose state file has a partition's id as its GPU's UUID, and that id."""
    node = await bench("mi300x", purpose=eighths(package_uuid(Machine("n=mi300x"))))
    await node.settled()
    await node.stop()
    old = f"GPU-{kfd.read_nodes(SimulatedHost(node.machine))[0].unique_id:016x}"
    assert old != package_uuid(node.machine)
    path = node.options.state_dir / "state.json"
    stored = json.loads(path.read_text().replace(package_uuid(node.machine), old))
    [identity] = stored["memory"]["identities"].values()
    identity.pop("formerUuid")
    stored["memory"]["book"]["cases"] = {old: record} if record else {}
    path.write_text(json.dumps(stored))
    node.amend(purpose=DesiredConfig())
    return node, old


async def test_a_rule_by_uuid_still_matches_once_it_has_been_applied(bench):
    node = await bench("mi300x")
    uuid = (await node.settled()).gpus[0].uuid
    whole = Rule(partition=Partition("SPX"))
    await node.switch(profile="p", rules=(*eighths(uuid).rules, whole))
    [gpu] = node.status.gpus
    assert (gpu.uuid, gpu.partition.compute, len(node.machine.journal)) == (uuid, "CPX", 1)


async def test_a_partitions_id_is_not_taken_while_the_gpus_own_is_refused():
    node = Rig("mi300x,partition=cpx")
    node.machine.override(f"{DEVICES}/{node.function().address}/unique_id", File(error=1))
    assert (await node.gpu()).uuid == ""


@pytest.mark.parametrize("rebooted", [False, True])
async def test_a_quarantine_under_a_partitions_id_is_kept(bench, rebooted):
    node, old = await stopped_under_a_partitions_id(bench, QUARANTINE)
    if rebooted:  # into SPX, where nothing shows that id
        node.machine.reboot()
    for _ in range(2):
        node.start()
        await node.until(lambda: node.status.gpus[0].uuid == package_uuid(node.machine))
        [gpu] = (await node.finds("Quarantined")).gpus
        assert (gpu.former_uuid, gpu.repairs.attempts) == (old, {"ResetGPU": 2})
        await node.stop()
    node.start()
    node.amend(orders=MaintenanceRequest(release=(f"{gpu.uuid}@1",)))
    await node.finds("Proven")
    assert (await node.restart()).gpus[0].repairs is None


async def test_attempts_under_a_partitions_id_are_kept(bench):
    node, _ = await stopped_under_a_partitions_id(bench, {"attempts": {"Reboot": 1}})
    node.machine.reboot()
    node.start()
    await node.until(lambda: node.status.gpus[0].uuid == package_uuid(node.machine))
    assert node.status.gpus[0].repairs.attempts == {"Reboot": 1}


async def test_a_rule_and_a_drain_that_name_a_partitions_id_hold(bench):
    node, old = await stopped_under_a_partitions_id(bench)
    writes, whole = len(node.machine.journal), Rule(partition=Partition("SPX"))
    node.amend(purpose=DesiredConfig(profile="p", rules=(*eighths(old).rules, whole)))
    node.amend(orders=MaintenanceRequest(drain=(old,)))
    node.start()
    await node.until(lambda: node.status.gpus[0].uuid == package_uuid(node.machine))
    await node.more_passes()
    assert (node.verdicts(), len(node.machine.journal)) == (["Drained"], writes)


async def test_a_card_that_replaces_a_partitioned_one_starts_clean(bench):
    node, _ = await stopped_under_a_partitions_id(bench, QUARANTINE)
    node.start()
    await node.until(lambda: node.status.gpus[0].uuid == package_uuid(node.machine))
    await node.stop()
    node.machine = Machine("other=mi300x")
    node.start()
    assert (await node.finds("Proven")).gpus[0].former_uuid == ""
