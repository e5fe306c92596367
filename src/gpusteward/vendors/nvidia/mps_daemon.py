"""The operand's side of MPS: keeps the driver's control daemon running for each order."""

import asyncio
import contextlib
import logging
import re
import secrets
import time

import msgspec

from gpusteward.api.names import SHARING_FOLDER
from gpusteward.host.base import Host, HostError
from gpusteward.host.launch import Command, Launcher
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.nvidia import mps
from gpusteward.vendors.nvidia.mps import Order, Report

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5
HEARTBEAT_INTERVAL = 2.0
_PATIENCE = 5.0  # with a command, and with a daemon that is starting or told to quit
_LONGEST_RETRY = 10.0  # less than mps.SILENCE
_LOGS = "/tmp/nvidia-log"
_FOLDERS = {"pipe": 0o755, "shm": 0o1777, "log": 0o1777}  # a server runs as its clients' user
_ARE_YOU_THERE = "get_default_active_thread_percentage"
# The five lines that the daemon logs for each such question.
_ROUTINE = re.compile(
    rf"\] (Accepting connection\.+|NEW UI|Cmd:{_ARE_YOU_THERE}|[\d.]+|UI closed)$"
)
_STARTING = "its MPS control daemon is starting"


async def supervise(host: Host, launcher: Launcher, *, multi_user: bool) -> None:
    running: dict[str, tuple[Order, asyncio.Task[None]]] = {}
    async with asyncio.TaskGroup() as group:
        while True:
            stems = {f"{SHARING_FOLDER}/{name}" for name in host.names(SHARING_FOLDER)}
            orders = {
                stem: order
                for stem in (each.removesuffix(mps.ORDER) for each in stems)
                if (order := mps.standing_order(host, stem)) and not order.withdrawn
            }
            for stem, (order, task) in list(running.items()):
                if task.done():
                    del running[stem]
                elif orders.get(stem) != order and not task.cancelling():
                    task.cancel()
            for stem in orders.keys() - running.keys():
                daemon = _Daemon(host, launcher, stem, orders[stem], multi_user)
                running[stem] = orders[stem], group.create_task(daemon.keep())
            await asyncio.sleep(POLL_INTERVAL)


def _agrees(answer: str, value: str) -> bool:
    """The daemon cuts a size down to whole units of its own choice: 2000M reads as 1G."""
    units = {"": 1, "M": 1 << 20, "G": 1 << 30}
    read, wanted = (re.fullmatch(r"(\d+)(?:\.0+)?([MG]?)", text) for text in (answer, value))
    if not (read and wanted):
        return False
    return int(read[1]) == int(wanted[1]) * units[wanted[2]] // units[read[2]] > 0


class _Daemon:
    def __init__(
        self, host: Host, launcher: Launcher, stem: str, order: Order, multi_user: bool
    ) -> None:
        self._host, self._launcher, self._stem, self._order = host, launcher, stem, order
        view = msgspec.structs.replace(
            order.view,
            folders=order.view.folders | {_LOGS: f"{stem}/log"},
            env=order.view.env | {"CUDA_MPS_LOG_DIRECTORY": _LOGS},
        )
        flags = ("-f", "-M") if multi_user else ("-f",)
        self._daemon = Command((mps.CONTROL, *flags), order.programs, view, _ROUTINE)
        self._front_end = Command((mps.CONTROL,), order.programs, view)
        self._run = ""
        self._problem: str | None = None

    async def keep(self) -> None:
        failures = 0
        try:
            self._report(_STARTING)
            while True:
                try:
                    await self._run_once()
                except HostError as error:
                    failures = failures + 1 if self._problem else 1
                    self._report(f"its MPS control daemon is down: {error}")
                await asyncio.sleep(RetryPolicy(POLL_INTERVAL, _LONGEST_RETRY).delay(failures))
        finally:
            self._leave()

    async def _run_once(self) -> None:
        self._launcher.provide(self._stem, _FOLDERS)
        self._run = secrets.token_hex(4)
        process = asyncio.create_task(self._launcher.serve(self._daemon))
        try:
            await self._set_up(process)
            while not process.done():
                # One that is slow is left alone: its clients work on without it.
                self._report(await self._complaint())
                await asyncio.wait([process], timeout=HEARTBEAT_INTERVAL)
        finally:
            await self._end(process)
        process.result()
        raise HostError("it was told to quit")

    async def _set_up(self, process: asyncio.Task[None]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while complaint := await self._complaint():
            if process.done():
                return
            if time.monotonic() > deadline:
                raise HostError(complaint)
            await asyncio.wait([process], timeout=POLL_INTERVAL / 5)
        for setting in self._order.settings:
            await self._apply(setting)
        # A server keeps the limits that it began with, and a running pod can start one at any time.
        if self._order.settings and await self._ask("get_server_list"):
            raise HostError("a client started its server before the limits were read back")

    async def _apply(self, setting: str) -> None:
        """Make a setting and read it back: the front end exits with 0 whatever the daemon did."""
        name, *device, value = setting.split()
        ordinal = f" {mps.ORDINAL}" if device else ""  # a stored order may name the GPU by UUID
        said = await self._ask(f"{name}{ordinal} {value}")
        answer = await self._ask(f"get{name.removeprefix('set')}{ordinal}")
        if not _agrees(answer, value):
            outcome = f"it reads back as {answer or 'unset'}" + (said and f", after {said!r}")
            raise HostError(f"it did not take `{name}{ordinal} {value}`: {outcome}")

    async def _end(self, process: asyncio.Task[None]) -> None:
        try:
            if not process.done():
                with contextlib.suppress(HostError):
                    await self._ask("quit")
                    await asyncio.wait([process], timeout=_PATIENCE)
        finally:
            process.cancel()
            await asyncio.gather(process, return_exceptions=True)

    async def _complaint(self) -> str:
        try:
            float(await self._ask(_ARE_YOU_THERE))
        except (HostError, ValueError) as error:
            return f"its MPS control daemon does not answer: {error}"
        return ""

    async def _ask(self, command: str) -> str:
        try:
            async with asyncio.timeout(_PATIENCE):
                return await self._launcher.ask(self._front_end, f"{command}\n")
        except TimeoutError:
            raise HostError(f"{command} took more than {_PATIENCE:g}s") from None

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            log.info("%s: %s", self._stem, problem or f"serving {self._order.replicas} replicas")
        self._problem = problem
        report = Report("" if problem else self._run, problem, time.monotonic())
        try:
            self._host.put_file(self._stem + mps.REPORT, msgspec.json.encode(report))
        except OSError as error:  # the agent takes the silence for a failure
            log.warning("%s: cannot report: %s", self._stem, error.strerror)

    def _leave(self) -> None:
        """While the order stands the folders stay, since running pods have them mounted."""
        log.info("%s: stopped", self._stem)
        try:
            if mps.standing_order(self._host, self._stem) != self._order:
                self._launcher.discard(self._stem)
        except HostError as error:
            log.warning("%s", error)
        with contextlib.suppress(OSError):
            self._host.remove_file(self._stem + mps.REPORT)
