"""NVIDIA's real MPS control daemon and nvidia-smi, as far as they go with no GPU."""

import asyncio
import contextlib
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from gpusteward.host import state_files
from gpusteward.host.base import HostError
from gpusteward.host.launch import Command, LocalLauncher
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import View
from gpusteward.vendors.nvidia import mps, mps_daemon, smi, userspace
from gpusteward.vendors.types import HostContext
from gpusteward_lab.tools import simulator
from gpusteward_lab.tools.cache import Cache, default_root
from tests.mps import end, hurry
from tests.nvidia_packages import private_dev as private_dev
from tests.support import until
from tests.unit.vendors.conftest import Rig

ADDRESS = "0000:01:00.0"
SUCCESS, NOT_SUPPORTED, NO_PERMISSION = 0, 3, 4


async def test_programs_that_these_tests_start_cannot_reach_this_machines_dev():
    argv = ["sh", "-c", "test -w /dev || echo /dev/*"]
    listing = "/dev/null /dev/random /dev/shm /dev/urandom /dev/zero\n"
    assert subprocess.check_output(argv, text=True) == listing
    assert await LocalHost(Path("/")).execute(argv, deadline=60) == listing


class FolderLauncher(LocalLauncher):
    """The real launcher, but for the tmpfs that it would leave on this machine."""

    def provide(self, path, folders):
        for name in folders:
            Path(self._root + path, name).mkdir(parents=True, exist_ok=True)

    async def serve(self, command):
        # Name the folders outright, as `ask` does, so that nothing is made under this /tmp.
        folders = self._under_root(command.view.folders)
        env = {name: folders.get(value, value) for name, value in command.view.env.items()}
        await super().serve(command._replace(view=View(env=env)))


class Operand:
    def __init__(self, root):
        self.host, self.launcher = LocalHost(root), FolderLauncher(root)
        self.folder = mps_daemon.gpu_folder(ADDRESS)
        self.view = View(
            env={mps.PIPE_VARIABLE: mps.PIPES}, folders={mps.PIPES: f"{self.folder}/pipe"}
        )
        self.programs = {mps_daemon.CONTROL: f"/{mps_daemon.CONTROL}"}

    async def order(self, *settings):
        """Return the problem that the operand reports, once the daemon has started."""
        order = mps_daemon.DaemonOrder(None, "DEFAULT", 2, settings, self.programs, self.view)
        self.host.put_file(self.folder + mps_daemon.ORDER_SUFFIX, msgspec.json.encode(order))
        await until(lambda: self._report() and "is starting" not in self._report().problem)
        return self._report().problem

    async def ask(self, line):
        return await self.launcher.ask(
            Command((mps_daemon.CONTROL,), self.programs, self.view), line
        )

    async def limits(self):
        memory = await self.ask("get_default_device_pinned_mem_limit 0\n")
        return memory, await self.ask("get_default_active_thread_percentage\n")

    def _report(self):
        return state_files.read(
            self.host, self.folder + mps_daemon.REPORT_SUFFIX, mps_daemon.DaemonReport
        )


@pytest.fixture
async def operand(real_nvidia, monkeypatch):
    hurry(monkeypatch)
    async with contextlib.AsyncExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, for its sockets
        (root / mps_daemon.CONTROL).symlink_to(real_nvidia.program(mps_daemon.CONTROL))
        operand = Operand(root)
        supervisor = mps_daemon.supervise(operand.host, operand.launcher, multi_user=False)
        stack.push_async_callback(end, asyncio.create_task(supervisor))
        yield operand


@pytest.mark.parametrize(
    ("memory_mib", "replicas", "limits"),
    [(15360, 4, ("3G", "25.0")), (15360, 48, ("320M", "2.0")), (183359, 3, ("59G", "33.0"))],
)
async def test_the_real_daemon_holds_the_limits_that_are_ordered(
    operand, memory_mib, replicas, limits
):
    gpu = replace(await Rig("t4").gpu(), memory_mib=memory_mib)
    assert await operand.order(*mps.limit_commands(gpu, replicas)) == ""
    assert await operand.limits() == limits


async def test_the_real_daemon_drops_a_limit_by_uuid_so_a_stored_order_gets_the_ordinal(operand):
    by_uuid = f"{mps.SET_MEMORY} GPU-12345678-1234-1234-1234-123456789012"
    assert await operand.order(f"{by_uuid} 2000M") == ""
    assert await operand.limits() == ("1G", "100.0")
    assert await operand.ask(f"{by_uuid} 500M\n") == ""
    assert await operand.limits() == ("", "100.0")


async def test_a_limit_that_the_real_daemon_drops_is_reported(operand):
    problem = await operand.order(f"{mps.SET_THREADS} 200")
    assert f"did not take `{mps.SET_THREADS} 200`: it reads back as 100.0" in problem


async def test_the_real_daemons_log_has_its_settings_and_no_health_questions(operand, capfd):
    await operand.order(f"{mps.SET_THREADS} 50")
    await operand.ask("the last line\n")
    log = []
    await until(lambda: log.append(capfd.readouterr().out) or "the last line" in "".join(log))
    assert f"Cmd:{mps.SET_THREADS} 50" in "".join(log)
    assert not [word for word in ("Accepting", " UI", "Cmd:get_default") if word in "".join(log)]


@pytest.fixture(scope="module")
def gcc():
    return simulator.gcc(Cache(default_root(), print))


@pytest.fixture
def refusing(real_nvidia, gcc, tmp_path, monkeypatch):
    """Return a function that gives a host whose real nvidia-smi gets this status from NVML."""

    def context(status):
        source, library = Path(__file__).with_name("refusing_nvml.c"), tmp_path / userspace.NVML
        compiler = [gcc, "-shared", "-fPIC", f"-DSTATUS={status}"]
        subprocess.run([*compiler, source, "-o", library], check=True)
        env = {"PATH": str(real_nvidia.program("nvidia-smi").parent)}
        setting = "/", env | {"LD_LIBRARY_PATH": str(tmp_path)}
        monkeypatch.setattr(userspace, "program_environment", lambda *_: setting)
        return HostContext(LocalHost(Path("/")), str(tmp_path))

    return context


@pytest.mark.parametrize(
    ("arguments", "refusal"),
    [
        (("-c", "EXCLUSIVE_PROCESS"), "Unable to set the compute mode"),
        (("-mig", "1"), "Unable to enable MIG Mode"),
        (("-pm", "0"), "Unable to set persistence mode"),
    ],
)
async def test_a_refusal_of_the_real_nvidia_smi_is_an_error_with_its_cause(
    refusing, arguments, refusal
):
    context = refusing(NOT_SUPPORTED)
    assert (await smi.run(context, ADDRESS, *arguments)).endswith("All done.\n")  # and status 0
    with pytest.raises(smi.RefusedError, match=f"failed: {refusal} for .*: Not Supported$"):
        await smi.change(context, ADDRESS, *arguments)

    context = refusing(NO_PERMISSION)
    with pytest.raises(HostError, match="failed: Terminating early"):
        await smi.run(context, ADDRESS, *arguments)
    with pytest.raises(smi.RefusedError, match=f"{refusal} for .*: Insufficient Permissions$"):
        await smi.change(context, ADDRESS, *arguments)


async def test_a_setting_that_the_real_nvidia_smi_claims_to_have_made_is_read_back(refusing):
    context = refusing(SUCCESS)
    with pytest.raises(smi.RefusedError, match="compute mode is DEFAULT, not EXCLUSIVE_PROCESS"):
        await smi.set_compute_mode(context, ADDRESS, "EXCLUSIVE_PROCESS")
    with pytest.raises(smi.RefusedError, match="persistence mode is ENABLED, not DISABLED"):
        await smi.set_persistence(context, ADDRESS, on=False)
    await smi.set_compute_mode(context, ADDRESS, "DEFAULT")
    await smi.set_persistence(context, ADDRESS, on=True)


async def test_a_pending_mig_mode_is_no_refusal_of_the_real_nvidia_smi(refusing):
    output = await smi.change(refusing(SUCCESS), ADDRESS, "-mig", "1")
    assert output.startswith("Warning: MIG mode is in pending enable state")
