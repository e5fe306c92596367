"""A Host for discovery under `observeOnly`, which refuses whatever would change the node."""

import errno
import os
from collections.abc import Sequence
from typing import Any, NoReturn, cast

from gpusteward.host.base import Host, HostError

_AGENT_RECORDS = "/run/gpusteward/"  # such as the error counts that a discovery compares with
_READ_ONLY_COMMANDS = (["modprobe", "--show-depends"], ["modinfo", "-F"])


def read_only(host: Host) -> Host:
    """Wrap a host so that only the agent's own records can be written."""
    return cast(Host, _ReadOnlyHost(host))


class _ReadOnlyHost:
    def __init__(self, host: Host) -> None:
        self._host = host

    def __getattr__(self, name: str) -> Any:
        return getattr(self._host, name)

    def write(self, path: str, *_: object) -> NoReturn:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)

    make_node = make_link = write

    async def set(self, path: str, text: str) -> None:
        raise HostError(f"{path} is not written, as the policy has observeOnly")

    def put_file(self, path: str, content: bytes) -> None:
        if not path.startswith(_AGENT_RECORDS):
            self.write(path)
        self._host.put_file(path, content)

    def remove_file(self, path: str) -> None:
        if not path.startswith(_AGENT_RECORDS):
            self.write(path)
        self._host.remove_file(path)

    async def execute(self, argv: Sequence[str], **options: Any) -> str:
        if list(argv[:2]) not in _READ_ONLY_COMMANDS:
            raise HostError(f"{argv[0]} is not run, as the policy has observeOnly")
        return await self._host.execute(argv, **options)
