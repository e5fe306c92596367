"""The product's `Host`, implemented over a simulated machine in the same process."""

import asyncio
import functools
import os
import threading
import typing
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec

from gpusteward.host.base import NO_ENV, Env, Host, HostError, ProgramFailedError, Stat
from gpusteward.host.kmsg import parse as parse_record
from gpusteward.host.tasks import (
    Native,
    ProgramResult,
    Request,
    Result,
    Task,
    TaskError,
    TaskTimeoutError,
    View,
)
from gpusteward_lab.hardware import kmsg
from gpusteward_lab.hardware.file_tree import CharDevice, Link, mode_of
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.process import Process
from gpusteward_lab.hardware.programs import dynamic_loader, nvidia_smi_query
from gpusteward_lab.hardware.programs.dispatch import run_program

T = TypeVar("T")
_PATH = "/usr/sbin:/usr/bin"


class SimulatedHost(Host):
    """A `Host` whose tasks and programs run in threads, as processes of the machine."""

    isolates = True  # whether its tasks may have a mount namespace

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def clock(self) -> float:
        return self.machine.clock()

    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        content = self.machine.tree.read(path)
        return content if limit < 0 else content[:limit]

    def list_dir(self, path: str) -> list[str]:
        return self.machine.list_dir(path)

    def read_link(self, path: str) -> str:
        return self.machine.tree.read_link(path)

    def lstat(self, path: str) -> Stat:
        tree = self.machine.tree
        real_path, node = tree.lookup(path, follow=False)
        device = os.makedev(node.major, node.minor) if isinstance(node, CharDevice) else 0
        group = node.group if isinstance(node, CharDevice) else 0
        return Stat(mode_of(node), tree.inode(real_path), device, group)

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        request_type, result_type = _wire_types(task)
        sent = msgspec.json.encode(request)

        def main(native: Native) -> bytes:
            return msgspec.json.encode(task(native, msgspec.json.decode(sent, type=request_type)))

        answer = await self._run_in(view, main, deadline)
        return typing.cast(Result, msgspec.json.decode(answer, type=result_type))

    async def execute_in(self, view: View, argv: Sequence[str], deadline: float) -> ProgramResult:
        if not (self.find(argv[0]) and argv[0].endswith("/nvidia-smi")):
            raise TaskError(f"the lab cannot run {argv[0]} in a view")

        def main(native: Native) -> ProgramResult:
            return ProgramResult(*nvidia_smi_query.nvidia_smi(native, argv[1:]), native.isolated)

        return await self._run_in(view, main, deadline)

    async def _run_in(self, view: View, main: Callable[[Native], T], deadline: float) -> T:
        try:
            async with asyncio.timeout(deadline):
                return await run_process(self.machine, view, main, isolated=self.isolates)
        except TimeoutError:
            raise TaskTimeoutError(f"no answer within {deadline:g} s") from None

    def write(self, path: str, text: str) -> None:
        self.machine.write(path, text.encode())

    def put_file(self, path: str, content: bytes) -> None:
        self.machine.put_file(path, content)

    def remove_file(self, path: str) -> None:
        self.machine.put_file(path, None)

    def make_node(self, path: str, numbers: tuple[int, int], mode: int) -> None:
        self.machine.put_node(path, CharDevice(*numbers, mode))

    def make_link(self, path: str, target: str) -> None:
        self.machine.put_node(path, Link(target))

    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        with self.machine.lock:
            self.machine.tree.read(kmsg.PATH)  # which fails if a test has taken it away
            ring = self.machine.boot.log
            records = [ring.record(n) for n in range(max(after + 1, ring.first), ring.next)]
        return [message for record in records if (message := parse_record(record))]

    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        name, command = argv[0], " ".join(argv)
        folders = env.get("PATH", _PATH).split(":")
        places = [name] if "/" in name else [f"{folder}/{name}" for folder in folders]
        if not any(self.locate(place, root) for place in places):
            where = "on the host" if root == "/" else f"in {root}"
            raise HostError(f"{name} is not installed {where}")
        ended = threading.Event()
        try:
            async with asyncio.timeout(deadline):
                status, output = dynamic_loader.failure(self, name, root, env) or await _in_thread(
                    lambda: run_program(self.machine, argv, root, lambda: not ended.is_set())
                )
        except TimeoutError:
            raise HostError(f"`{command}` did not finish within {deadline:g}s") from None
        finally:
            ended.set()
            self.machine.reap()  # which also wakes a program that is blocked
        if status:
            last_line = output.strip().rpartition("\n")[2]
            message = f"`{command}` failed: {last_line or f'exit status {status}'}"
            raise ProgramFailedError(message, output)
        return output


@functools.cache
def _wire_types(task: Task[Any, Any]) -> tuple[Any, Any]:
    """Return the types of a task's request and result."""
    hints = typing.get_type_hints(task)
    result_type = hints.pop("return")
    *_, request_type = hints.values()
    return request_type, result_type


async def run_process(
    machine: Machine,
    view: View,
    main: Callable[[Native], T],
    *,
    name: str = "python3",
    cgroup: str = "/",
    isolated: bool = True,
) -> T:
    """Run `main` as a process of the machine. A crash raises TaskError; cancelling kills it."""
    if not isolated:
        nodes = {p: p for p, node in machine.tree.walk("/dev") if isinstance(node, CharDevice)}
        view = msgspec.structs.replace(view, nodes=nodes, folders={})
    process = Process(machine, view, name, cgroup)
    process.isolated = isolated

    def work() -> T:
        try:
            return process.run(main)
        except BaseException as error:  # Even SystemExit ends only the simulated process.
            raise TaskError(f"{type(error).__name__}: {error}") from error

    try:
        return await _in_thread(work)
    finally:
        process.kill()


async def _in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that nothing joins, since simulated hardware may block it for ever."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(outcome)
