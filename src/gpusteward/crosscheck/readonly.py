"""A view of the live host that cannot change it."""

from collections.abc import Sequence

from gpusteward.host.base import NO_ENV, Env, Host, HostError, Stat
from gpusteward.host.tasks import Request, Result, Task, View
from gpusteward.snapshot.record import READ_ONLY_COMMANDS
from gpusteward.snapshot.tree_host import ReadOnlyHost


class LiveReadOnlyHost(ReadOnlyHost):
    """Passes reads and harmless programs on to the live host, and refuses every write.

    Discovery makes MIG's device nodes where it may. Here it is refused, as a plain user would be.
    """

    def __init__(self, live: Host) -> None:
        self._live = live

    def read_bytes(self, path: str, limit: int = -1) -> bytes:
        return self._live.read_bytes(path, limit)

    def list_dir(self, path: str) -> list[str]:
        return self._live.list_dir(path)

    def read_link(self, path: str) -> str:
        return self._live.read_link(path)

    def lstat(self, path: str) -> Stat:
        return self._live.lstat(path)

    def kernel_log(self, after: int) -> list[tuple[int, str]]:
        return self._live.kernel_log(after)

    async def run(
        self, task: Task[Request, Result], request: Request, view: View, deadline: float
    ) -> Result:
        return await self._live.run(task, request, view, deadline)

    async def execute(
        self, argv: Sequence[str], *, root: str = "/", env: Env = NO_ENV, deadline: float
    ) -> str:
        if list(argv[:2]) not in READ_ONLY_COMMANDS:
            raise HostError(f"a cross-check does not run {argv[0]}")
        return await self._live.execute(argv, root=root, env=env, deadline=deadline)
