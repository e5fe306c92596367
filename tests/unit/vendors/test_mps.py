"""Orders, the operand that fills them, and the probe, with no agent."""

import contextlib
from dataclasses import replace

import msgspec
import pytest

from gpusteward.api.node import GPUStatus
from gpusteward.api.paths import SHARING_FOLDER
from gpusteward.host.base import HostError
from gpusteward.host.tasks import View
from gpusteward.vendors.nvidia import mps, mps_daemon
from gpusteward_lab.hardware.abi import mps as simulated
from tests.mps import Client, end, hurry, modes, start_operand
from tests.support import until

pytestmark = pytest.mark.real_time  # The operand's reports expire by the host's clock.

OUT_OF_MEMORY, UNAVAILABLE = 2, 46


class SharedGpu:
    """A simulated node whose first GPU is shared through MPS."""

    def __init__(self, rig):
        self.rig, self.machine, self.vendor = rig, rig.machine, rig.vendor

    async def order(self, replicas):
        discovery = await self.rig.discover()
        await self.vendor.sharing_daemon.start_daemon(
            self.rig.context, discovery.gpus[0], discovery.common_edits, replicas
        )

    def problem(self):
        return mps.with_daemons(self.rig.host, self.unshared).gpus[0].daemon.problem

    async def serving(self):
        await until(lambda: not self.problem())
        discovery = await self.rig.discover()
        self.gpu = discovery.gpus[0]
        self.edits = discovery.common_edits + self.gpu.devices[0].edits

    async def probe(self, depth="compute", edits=None):
        gpu, host = self.gpu, self.rig.host
        return await self.vendor.probe(host, gpu, gpu.devices[0], edits or self.edits, depth)

    async def client(self, uid=0, view=None):
        client = Client(self.machine, view or self.edits.view(), uid)
        await until(lambda: client.status is not None)
        return client


@pytest.fixture
async def shared(rig, monkeypatch):
    """Return a function that shares a T4 four ways."""
    hurry(monkeypatch)
    async with contextlib.AsyncExitStack() as stack:

        async def share(*flags, mode="DEFAULT", hardware="t4"):
            setup = SharedGpu(rig(hardware))
            await setup.rig.host.execute(["nvidia-smi", "-c", mode], deadline=5)
            setup.unshared = await setup.rig.discover()
            setup.operand = start_operand(setup.machine, *flags)
            stack.push_async_callback(lambda: end(setup.operand))
            await setup.order(4)
            await setup.serving()
            return setup

        yield share


async def test_each_client_gets_an_equal_part(shared):
    setup = await shared()
    quarter = (setup.gpu.memory_mib // 4) << 20
    modest, greedy = await setup.client(), await setup.client()
    assert await greedy.finish(quarter + 1) == OUT_OF_MEMORY
    assert await modest.finish() == 0
    [daemon] = simulated.daemons(setup.machine)
    assert (daemon.server.threads, daemon.server.memory) == (25, {setup.gpu.uuid: quarter})


async def test_a_gpu_whose_memory_size_is_not_known_is_not_shared_without_a_limit(rig):
    node = rig("t4")
    discovery = await node.discover()
    unsized = replace(discovery.gpus[0], memory_mib=0)
    with pytest.raises(HostError, match="memory size is not known"):
        await node.vendor.sharing_daemon.start_daemon(
            node.context, unsized, discovery.common_edits, 2
        )
    assert (modes(node.machine), (await node.gpu()).daemon) == (["DEFAULT"], None)


async def test_a_reset_stops_the_daemon_of_a_gpu_that_is_reset_with_it(shared):
    setup = await shared(hardware="t4:2")
    assert await (await setup.client()).finish() == 0  # and leaves its server behind
    faulty = replace(
        setup.unshared.gpus[1], reset_with=(setup.gpu.function.address,)
    )  # as V100s on NVLink
    await setup.vendor.repairer.reset(setup.rig.context, faulty)
    assert setup.machine.boot.resets == {gpu.address: 1 for gpu in setup.machine.gpus}


async def test_a_daemon_that_drops_its_memory_limit_serves_nobody(rig, monkeypatch):
    hurry(monkeypatch)
    answer = simulated.command

    def forgetful(machine, caller, line):
        return "" if line.startswith(mps.SET_MEMORY) else answer(machine, caller, line)

    monkeypatch.setattr(simulated, "command", forgetful)
    setup = SharedGpu(rig("t4"))
    setup.unshared, operand = await setup.rig.discover(), start_operand(setup.machine)
    try:
        await setup.order(4)
        await until(lambda: "0 3840M`: it reads back as unset" in setup.problem())
    finally:
        await end(operand)


async def test_a_server_that_began_before_the_limits_is_not_kept(shared, monkeypatch):
    setup = await shared()
    answer, [first], early = simulated.command, simulated.daemons(setup.machine), []

    def overtaken(machine, caller, line):
        if line.startswith(mps.SET_MEMORY) and not early:
            early.append(simulated._start_server(machine, simulated.daemons(machine)[0], 0))
        return answer(machine, caller, line)

    monkeypatch.setattr(simulated, "command", overtaken)
    first.quit = True
    await until(lambda: early and not early[0].alive())
    await setup.serving()
    assert await (await setup.client()).finish((setup.gpu.memory_mib // 2) << 20) == OUT_OF_MEMORY


async def test_a_process_cannot_go_round_the_server(shared):
    setup = await shared()
    assert (await setup.probe()).message.endswith("right through MPS")
    view = (setup.unshared.common_edits + setup.unshared.gpus[0].devices[0].edits).view()
    assert await (await setup.client(view=view)).finish() == UNAVAILABLE


async def test_a_probe_that_misses_the_daemon_does_not_pass_or_blame_the_gpu(shared):
    setup = await shared()
    await end(setup.operand)
    verdict = await setup.probe()
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", "MPSUnavailable")


async def test_a_probe_through_the_daemon_finds_a_broken_gpu(shared):
    setup = await shared()
    setup.machine.fault("compute-broken")
    assert (await setup.probe()).reason == "WrongResult"


async def test_a_server_that_cannot_have_the_gpu_does_not_blame_it(shared):
    setup = await shared()
    direct_client = await setup.client(
        view=(setup.unshared.common_edits + setup.unshared.gpus[0].devices[0].edits).view()
    )
    verdict = await setup.probe()
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", "MPSUnavailable")
    assert await direct_client.finish() == 0
    assert (await setup.probe()).reason == "Proven"


async def test_the_probe_of_a_held_gpu_does_not_queue_behind_another_user(shared):
    setup = await shared()
    client = await setup.client(uid=1000)
    assert (await setup.probe("driver")).reason == "Busy"
    assert await client.finish() == 0


async def test_several_users_run_at_once_if_the_operand_is_told(shared):
    setup = await shared("--multi-user")
    clients = [await setup.client(uid) for uid in (1000, 1001)]
    assert [await client.finish() for client in clients] == [0, 0]


async def test_a_daemon_that_dies_is_started_again_with_its_limits(shared):
    setup = await shared()
    before, [daemon] = setup.rig.poll(), simulated.daemons(setup.machine)
    daemon.quit = True
    await until(lambda: setup.rig.poll() != before and not setup.problem())
    [successor] = simulated.daemons(setup.machine)
    assert (successor is daemon, successor.threads) == (False, 25)


async def test_the_report_of_a_killed_operand_runs_out(shared, monkeypatch):
    setup = await shared()
    path = mps_daemon.gpu_folder(setup.gpu.function.address) + mps_daemon.REPORT_SUFFIX
    last = setup.rig.host.read_bytes(path)
    await end(setup.operand)
    setup.rig.host.put_file(path, last)
    assert not setup.problem()
    monkeypatch.setattr(mps, "REPORT_TIMEOUT", 0.05)
    await until(lambda: "no pod runs" in setup.problem())


@pytest.mark.parametrize("mode", ["DEFAULT", "EXCLUSIVE_PROCESS", "PROHIBITED"])
async def test_stopping_leaves_the_gpu_as_it_was(shared, mode):
    setup = await shared(mode=mode)
    assert (modes(setup.machine), (await setup.probe()).passed) == (["EXCLUSIVE_PROCESS"], True)
    await setup.vendor.sharing_daemon.stop_daemon(setup.rig.context, setup.gpu)
    assert (modes(setup.machine), simulated.daemons(setup.machine)) == ([mode], [])
    assert not setup.machine.boot.files
    assert await setup.rig.discover() == setup.unshared


async def test_a_compute_mode_that_cannot_be_set_leaves_no_order(rig):
    setup = rig("t4")
    discovery, execute = await setup.discover(), setup.host.execute

    async def refusing(argv, **options):
        if "-c" in argv:
            raise HostError("Insufficient Permissions")
        return await execute(argv, **options)

    setup.host.execute = refusing
    with pytest.raises(HostError, match="Insufficient"):
        await setup.vendor.sharing_daemon.start_daemon(
            setup.context, discovery.gpus[0], discovery.common_edits, 2
        )
    assert (await setup.gpu()).daemon is None


@pytest.mark.parametrize(("device", "most"), [("15f8", 16), ("1d01", 16), ("1db4", 48), ("", 48)])
def test_boards_before_volta_take_fewer_clients(device, most):
    assert mps.most_clients(GPUStatus("0000:01:00.0", "nvidia", 0, device)) == most


def test_the_files_that_older_operands_share_keep_their_keys():
    order = mps_daemon.DaemonOrder(7, "DEFAULT", 2, ("set",), {"a": "/a"}, View())
    assert msgspec.json.decode(msgspec.json.encode(order)) == {
        "load": 7,
        "mode_before": "DEFAULT",
        "replicas": 2,
        "settings": ["set"],
        "programs": {"a": "/a"},
        "view": {"nodes": {}, "libraries": {}, "env": {}, "folders": {}},
        "withdrawn": False,
    }
    report = mps_daemon.DaemonReport("1f", "", 2.5)
    assert msgspec.json.encode(report) == b'{"run":"1f","problem":"","at":2.5}'
    folder = mps_daemon.gpu_folder("0000:01:00.0")
    assert folder + mps_daemon.ORDER_SUFFIX == f"{SHARING_FOLDER}/0000-01-00.0.order.json"
    assert folder + mps_daemon.REPORT_SUFFIX == f"{SHARING_FOLDER}/0000-01-00.0.report.json"
