"""A host that answers from a snapshot. Nothing here reaches the machine that reads it."""

import platform
import posixpath
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpusteward.host.base import NO_ENV, Env, HostError
from gpusteward.host.tasks import Request, Result, Task, TaskError, TaskTimeoutError, View
from gpusteward.snapshot import native_calls
from gpusteward.snapshot.format import Entry, Process, Snapshot, named_error, unpack
from gpusteward.snapshot.tree_host import TreeHost
from gpusteward.vendors.types import HostContext


class ReplayHost(TreeHost):
    """Replays a snapshot. A file, program or library feature that it does not hold is absent."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # Libraries are looked for in the folder of the architecture that we run on.
        saved_triplet = f"{snapshot.architecture}-linux-gnu"
        our_triplet = f"{platform.machine()}-linux-gnu"
        self._files = snapshot.files
        if snapshot.architecture and saved_triplet != our_triplet:
            self._files = {
                path.replace(saved_triplet, our_triplet): replace(
                    entry, target=entry.target.replace(saved_triplet, our_triplet)
                )
                for path, entry in snapshot.files.items()
            }
        self._names: dict[str, list[str]] = {}
        for folder, name in map(posixpath.split, self._files.keys() - {"/"}):
            self._names.setdefault(folder, []).append(name)

    def entry(self, path: str) -> Entry | None:
        return self._files.get(path)

    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        entry = self.walk(path)[1]
        if entry.content is None:
            raise named_error(
                "EISDIR" if entry.type == "folder" else entry.error or "ENODATA", path
            )
        content = unpack(entry.content)
        return content if limit < 0 else content[:limit]

    def list_dir(self, path: str) -> list[str]:
        real_path, entry = self.walk(path)
        if entry.type != "folder" or entry.error:
            raise named_error(entry.error if entry.type == "folder" else "ENOTDIR", path)
        return sorted(self._names.get(real_path, ()))

    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        return [message for message in self.snapshot.kernel_log if message[0] > after]

    def clock(self) -> float:
        return self.snapshot.clock

    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        for program in self.snapshot.programs:
            if (program.argv, program.root) == (list(argv), root):
                if program.error:
                    raise HostError(program.error)
                return program.output
        raise HostError(f"the snapshot does not tell what `{' '.join(argv)}` would do")

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        """Answer as the saved process whose devices are most like those of the view."""
        nodes, about = set(view.nodes), msgspec.json.decode(msgspec.json.encode(request))

        def similarity(process: Process) -> tuple[int, bool]:
            return -len(nodes ^ set(process.nodes)), process.about == about

        related = [
            saved for saved in self.snapshot.processes if nodes & set(saved.nodes) or not nodes
        ]
        if not related:
            raise TaskError("the snapshot has no answer from this device")
        return play(max(related, key=similarity), task, request)


def play(process: Process, task: Task[Request, Result], request: Request) -> Result:
    """Run a task against a process's saved calls. Raises TaskError."""
    if process.end != "finished":
        raise (TaskTimeoutError if process.end == "hung" else TaskError)(process.message)
    try:
        with native_calls.Player(process.calls) as native:
            return task(native, request)
    except Exception as error:  # which would have ended a real child process
        raise TaskError(f"{type(error).__name__}: {error}") from error


def replay_context(snapshot: Snapshot) -> HostContext:
    """Return the context in which discovery sees the saved host."""
    return HostContext(ReplayHost(snapshot), snapshot.driver_root)
