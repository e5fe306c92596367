"""Orders, the operand that fills them, and the probe, with no agent."""

import contextlib
from dataclasses import replace

import pytest

from gpusteward.api.node import GPUStatus
from gpusteward.host.base import HostError
from gpusteward.vendors.nvidia import mps
from gpusteward_lab.hardware.abi import mps as simulated
from tests.mps import Client, end, hurry, modes, start_operand
from tests.support import until

OUT_OF_MEMORY, UNAVAILABLE = 2, 46


class Shared:
    def __init__(self, rig):
        self.rig, self.machine, self.vendor = rig, rig.machine, rig.vendor

    async def order(self, replicas):
        discovery = await self.rig.discover()
        await self.vendor.start_daemon(
            self.rig.context, discovery.gpus[0], discovery.common_edits, replicas
        )

    def problem(self):
        return mps.applied(self.rig.host, self.bare).gpus[0].daemon.problem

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
            made = Shared(rig(hardware))
            await made.rig.host.execute(["nvidia-smi", "-c", mode], deadline=5)
            made.bare = await made.rig.discover()
            made.operand = start_operand(made.machine, *flags)
            stack.push_async_callback(lambda: end(made.operand))
            await made.order(4)
            await made.serving()
            return made

        yield share


async def test_each_client_gets_an_equal_part(shared):
    it = await shared()
    quarter = (it.gpu.memory_mib // 4) << 20
    modest, greedy = await it.client(), await it.client()
    assert await greedy.finish(quarter + 1) == OUT_OF_MEMORY
    assert await modest.finish() == 0
    [daemon] = simulated.daemons(it.machine)
    assert (daemon.server.threads, daemon.server.memory) == (25, {it.gpu.uuid: quarter})


async def test_a_gpu_whose_memory_size_is_not_known_is_not_shared_without_a_limit(rig):
    node = rig("t4")
    discovery = await node.discover()
    unsized = replace(discovery.gpus[0], memory_mib=0)
    with pytest.raises(HostError, match="memory size is not known"):
        await node.vendor.start_daemon(node.context, unsized, discovery.common_edits, 2)
    assert (modes(node.machine), (await node.gpu()).daemon) == (["DEFAULT"], None)


async def test_a_reset_stops_the_daemon_of_a_gpu_that_is_reset_with_it(shared):
    it = await shared(hardware="t4:2")
    assert await (await it.client()).finish() == 0  # and leaves its server behind
    sick = replace(it.bare.gpus[1], reset_with=(it.gpu.function.address,))  # as V100s on NVLink
    await it.vendor.reset(it.rig.context, sick)
    assert it.machine.boot.resets == {gpu.address: 1 for gpu in it.machine.gpus}


async def test_a_daemon_that_drops_its_memory_limit_serves_nobody(rig, monkeypatch):
    hurry(monkeypatch)
    answer = simulated.command

    def forgetful(machine, caller, line):
        return "" if line.startswith(mps.SET_MEMORY) else answer(machine, caller, line)

    monkeypatch.setattr(simulated, "command", forgetful)
    it = Shared(rig("t4"))
    it.bare, operand = await it.rig.discover(), start_operand(it.machine)
    try:
        await it.order(4)
        await until(lambda: "0 3840M`: it reads back as unset" in it.problem())
    finally:
        await end(operand)


async def test_a_server_that_began_before_the_limits_is_not_kept(shared, monkeypatch):
    it = await shared()
    answer, [first], early = simulated.command, simulated.daemons(it.machine), []

    def overtaken(machine, caller, line):
        if line.startswith(mps.SET_MEMORY) and not early:
            early.append(simulated._start_server(machine, simulated.daemons(machine)[0], 0))
        return answer(machine, caller, line)

    monkeypatch.setattr(simulated, "command", overtaken)
    first.quit = True
    await until(lambda: early and not early[0].alive())
    await it.serving()
    assert await (await it.client()).finish((it.gpu.memory_mib // 2) << 20) == OUT_OF_MEMORY


async def test_a_process_cannot_go_round_the_server(shared):
    it = await shared()
    assert (await it.probe()).message.endswith("right through MPS")
    view = (it.bare.common_edits + it.bare.gpus[0].devices[0].edits).view()
    assert await (await it.client(view=view)).finish() == UNAVAILABLE


async def test_a_probe_that_misses_the_daemon_does_not_pass_or_blame_the_gpu(shared):
    it = await shared()
    await end(it.operand)
    verdict = await it.probe()
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", "MPSUnavailable")


async def test_a_probe_through_the_daemon_finds_a_broken_gpu(shared):
    it = await shared()
    it.machine.fault("compute-broken")
    assert (await it.probe()).reason == "WrongResult"


async def test_a_server_that_cannot_have_the_gpu_does_not_blame_it(shared):
    it = await shared()
    squatter = await it.client(
        view=(it.bare.common_edits + it.bare.gpus[0].devices[0].edits).view()
    )
    verdict = await it.probe()
    assert (verdict.result, verdict.reason) == ("CouldNotCheck", "MPSUnavailable")
    assert await squatter.finish() == 0
    assert (await it.probe()).reason == "Proven"


async def test_the_probe_of_a_held_gpu_does_not_queue_behind_another_user(shared):
    it = await shared()
    client = await it.client(uid=1000)
    assert (await it.probe("driver")).reason == "Busy"
    assert await client.finish() == 0


async def test_several_users_run_at_once_if_the_operand_is_told(shared):
    it = await shared("--multi-user")
    clients = [await it.client(uid) for uid in (1000, 1001)]
    assert [await each.finish() for each in clients] == [0, 0]


async def test_a_daemon_that_dies_is_started_again_with_its_limits(shared):
    it = await shared()
    before, [daemon] = it.rig.poll(), simulated.daemons(it.machine)
    daemon.quit = True
    await until(lambda: it.rig.poll() != before and not it.problem())
    [successor] = simulated.daemons(it.machine)
    assert (successor is daemon, successor.threads) == (False, 25)


async def test_the_report_of_a_killed_operand_runs_out(shared, monkeypatch):
    it = await shared()
    path = mps.folder(it.gpu.function.address) + mps.REPORT
    last = it.rig.host.read_bytes(path)
    await end(it.operand)
    it.rig.host.put_file(path, last)
    assert not it.problem()
    monkeypatch.setattr(mps, "SILENCE", 0.05)
    await until(lambda: "no pod runs" in it.problem())


@pytest.mark.parametrize("mode", ["DEFAULT", "EXCLUSIVE_PROCESS", "PROHIBITED"])
async def test_stopping_leaves_the_gpu_as_it_was(shared, mode):
    it = await shared(mode=mode)
    assert (modes(it.machine), (await it.probe()).passed) == (["EXCLUSIVE_PROCESS"], True)
    await it.vendor.stop_daemon(it.rig.context, it.gpu)
    assert (modes(it.machine), simulated.daemons(it.machine)) == ([mode], [])
    assert not it.machine.boot.files
    assert await it.rig.discover() == it.bare


async def test_a_compute_mode_that_cannot_be_set_leaves_no_order(rig):
    it = rig("t4")
    discovery, execute = await it.discover(), it.host.execute

    async def refusing(argv, **options):
        if "-c" in argv:
            raise HostError("Insufficient Permissions")
        return await execute(argv, **options)

    it.host.execute = refusing
    with pytest.raises(HostError, match="Insufficient"):
        await it.vendor.start_daemon(it.context, discovery.gpus[0], discovery.common_edits, 2)
    assert (await it.gpu()).daemon is None


@pytest.mark.parametrize(("device", "most"), [("15f8", 16), ("1d01", 16), ("1db4", 48), ("", 48)])
def test_boards_before_volta_take_fewer_clients(device, most):
    assert mps.most_clients(GPUStatus("0000:01:00.0", "nvidia", 0, device)) == most
