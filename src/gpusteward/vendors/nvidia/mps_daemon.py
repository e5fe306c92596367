"""The MPS operand: keep the driver's control daemon running for each GPU that has an order.

Each GPU has a daemon of its own, since limits are set for a whole daemon and stopping one ends all
its clients. The agent (`mps`) and the operand meet only in two files for each GPU: the agent's
order and the operand's report. They are under /run, so a reboot forgets them along with the compute
mode. The operand's pod outlives upgrades of the agent, so fields may be added to both files, but
none may change.
"""

import asyncio
import contextlib
import logging
import re
import secrets

import msgspec

from gpusteward.api.paths import SHARING_FOLDER
from gpusteward.host import state_files
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.host.launch import Command, Launcher
from gpusteward.host.tasks import View
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

CONTROL = "nvidia-cuda-mps-control"
ORDER_SUFFIX, REPORT_SUFFIX = ".order.json", ".report.json"  # added to `gpu_folder`
# A daemon sees one GPU. Given that GPU's UUID, it says nothing and sets no limit.
ORDINAL = 0
POLL_INTERVAL = 0.5
HEARTBEAT_INTERVAL = 2.0

_DAEMON_TIMEOUT = 5.0  # for a command, and for a daemon that is starting or told to quit
_MAX_RESTART_DELAY = 10.0  # less than mps.REPORT_TIMEOUT
_LOGS = "/tmp/nvidia-log"
_FOLDERS = {"pipe": 0o755, "shm": 0o1777, "log": 0o1777}  # a server runs as its clients' user
_PING = "get_default_active_thread_percentage"
# The five lines that the daemon logs for each ping.
_PING_LOG = re.compile(rf"\] (Accepting connection\.+|NEW UI|Cmd:{_PING}|[\d.]+|UI closed)$")


class DaemonOrder(msgspec.Struct, frozen=True):
    """The agent's request for a daemon on one GPU."""

    # Another load of the kernel module has forgotten the compute mode, and voids the order.
    module_load: int | None = msgspec.field(name="load")
    mode_before: str  # the compute mode to restore
    replicas: int
    settings: tuple[str, ...]  # commands for the daemon
    programs: dict[str, str]  # paths on the host, by name
    view: View
    withdrawn: bool = False


class DaemonReport(msgspec.Struct, frozen=True):
    """The operand's heartbeat for one GPU. It exists for as long as a daemon may run."""

    run_id: str = msgspec.field(name="run")  # new with each start of the daemon
    problem: str
    # On the monotonic clock, which containers share.
    written_at: float = msgspec.field(name="at")


def gpu_folder(address: str) -> str:
    """Return the folder on the host that has the pipes and the shared memory of a GPU's daemon."""
    return f"{SHARING_FOLDER}/{address.replace(':', '-')}"  # Docker splits mounts at colons


def read_order(host: Host, folder: str) -> DaemonOrder | None:
    """Return the order for a GPU's folder, unless it is from an earlier load of the module."""
    order = state_files.read(host, folder + ORDER_SUFFIX, DaemonOrder)
    return order if order and order.module_load == module_load(host, "nvidia") else None


async def supervise(host: Host, launcher: Launcher, *, multi_user: bool) -> None:
    """Start, replace and stop daemons as the orders change, until cancelled."""
    running: dict[str, tuple[DaemonOrder, asyncio.Task[None]]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            names = {name.removesuffix(ORDER_SUFFIX) for name in host.names(SHARING_FOLDER)}
            orders = {
                folder: order
                for folder in (f"{SHARING_FOLDER}/{name}" for name in names)
                if (order := read_order(host, folder)) and not order.withdrawn
            }
            for folder, (order, task) in list(running.items()):
                if task.done():
                    del running[folder]
                elif orders.get(folder) != order and not task.cancelling():
                    task.cancel()
            for folder in orders.keys() - running.keys():
                daemon = _ControlDaemon(host, launcher, folder, orders[folder], multi_user)
                running[folder] = orders[folder], group.create_task(daemon.keep_running())
            await asyncio.sleep(POLL_INTERVAL)


def _reads_back_as(answer: str, value: str) -> bool:
    """Whether the daemon's answer confirms a value.

    The daemon cuts a size down to whole units of its own choice: 2000M reads as 1G.
    """
    units = {"": 1, "M": 1 << 20, "G": 1 << 30}
    read, wanted = (re.fullmatch(r"(\d+)(?:\.0+)?([MG]?)", text) for text in (answer, value))
    if not (read and wanted):
        return False
    return int(read[1]) == int(wanted[1]) * units[wanted[2]] // units[read[2]] > 0


class _ControlDaemon:
    """The daemon of one order, through all of its restarts."""

    def __init__(
        self, host: Host, launcher: Launcher, folder: str, order: DaemonOrder, multi_user: bool
    ) -> None:
        self._host, self._launcher, self._folder, self._order = host, launcher, folder, order
        view = msgspec.structs.replace(
            order.view,
            folders=order.view.folders | {_LOGS: f"{folder}/log"},
            env=order.view.env | {"CUDA_MPS_LOG_DIRECTORY": _LOGS},
        )
        flags = ("-f", "-M") if multi_user else ("-f",)
        self._daemon = Command((CONTROL, *flags), order.programs, view, _PING_LOG)
        self._front_end = Command((CONTROL,), order.programs, view)
        self._run_id = ""
        self._problem: str | None = None

    async def keep_running(self) -> None:
        """Run the daemon, and restart it with back-off, until cancelled."""
        failures = 0
        try:
            self._report("its MPS control daemon is starting")
            while True:
                try:
                    await self._run_once()
                except HostError as error:
                    failures = failures + 1 if self._problem else 1
                    self._report(f"its MPS control daemon is down: {error}")
                await asyncio.sleep(RetryPolicy(POLL_INTERVAL, _MAX_RESTART_DELAY).delay(failures))
        finally:
            self._clean_up()

    async def _run_once(self) -> None:
        """Run the daemon until it ends, and then raise HostError to say why it did."""
        self._launcher.provide(self._folder, _FOLDERS)
        self._run_id = secrets.token_hex(4)
        process = asyncio.create_task(self._launcher.serve(self._daemon))
        try:
            await self._configure(process)
            while not process.done():
                # A slow daemon is left alone: its clients work on without it.
                self._report(await self._ping())
                await asyncio.wait([process], timeout=HEARTBEAT_INTERVAL)
        finally:
            await self._stop(process)
        process.result()
        raise HostError("it was told to quit")

    async def _configure(self, process: asyncio.Task[None]) -> None:
        """Wait until the daemon answers, and give it the order's settings."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _DAEMON_TIMEOUT
        while problem := await self._ping():
            if process.done():
                return
            if loop.time() > deadline:
                raise HostError(problem)
            await asyncio.wait([process], timeout=POLL_INTERVAL / 5)
        for setting in self._order.settings:
            await self._apply(setting)
        # A server keeps the limits that it began with, and a running pod can start one at any time.
        if self._order.settings and await self._send("get_server_list"):
            raise HostError("a client started its server before the limits were read back")

    async def _apply(self, setting: str) -> None:
        """Make a setting and read it back: the front end exits with 0 whatever the daemon did."""
        name, *device, value = setting.split()
        ordinal = f" {ORDINAL}" if device else ""  # a stored order may name the GPU by UUID
        reply = await self._send(f"{name}{ordinal} {value}")
        answer = await self._send(f"get{name.removeprefix('set')}{ordinal}")
        if not _reads_back_as(answer, value):
            outcome = f"it reads back as {answer or 'unset'}" + (reply and f", after {reply!r}")
            raise HostError(f"it did not take `{name}{ordinal} {value}`: {outcome}")

    async def _stop(self, process: asyncio.Task[None]) -> None:
        try:
            if not process.done():
                with contextlib.suppress(HostError):
                    await self._send("quit")
                    await asyncio.wait([process], timeout=_DAEMON_TIMEOUT)
        finally:
            process.cancel()
            await asyncio.gather(process, return_exceptions=True)

    async def _ping(self) -> str:
        """Return the problem to report if the daemon does not answer; empty if it does."""
        try:
            float(await self._send(_PING))
        except (HostError, ValueError) as error:
            return f"its MPS control daemon does not answer: {error}"
        return ""

    async def _send(self, command: str) -> str:
        try:
            async with asyncio.timeout(_DAEMON_TIMEOUT):
                return await self._launcher.ask(self._front_end, f"{command}\n")
        except TimeoutError:
            raise HostError(f"{command} took more than {_DAEMON_TIMEOUT:g}s") from None

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            log.info("%s: %s", self._folder, problem or f"serving {self._order.replicas} replicas")
        self._problem = problem
        report = DaemonReport("" if problem else self._run_id, problem, self._host.clock())
        try:
            self._host.put_file(self._folder + REPORT_SUFFIX, msgspec.json.encode(report))
        except OSError as error:  # the agent takes a missing heartbeat for a failure
            log.warning("%s: cannot report: %s", self._folder, error.strerror)

    def _clean_up(self) -> None:
        """Remove the report, and the folders too if the order has changed.

        While the order stands the folders stay, since running pods have them mounted.
        """
        log.info("%s: stopped", self._folder)
        try:
            if read_order(self._host, self._folder) != self._order:
                self._launcher.discard(self._folder)
        except HostError as error:
            log.warning("%s", error)
        with contextlib.suppress(OSError):
            self._host.remove_file(self._folder + REPORT_SUFFIX)
