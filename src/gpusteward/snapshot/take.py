"""Takes a snapshot. A part that fails is named in it, and costs none of the others."""

import contextlib
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpusteward.agent.standalone import examine
from gpusteward.api.meta import timestamp
from gpusteward.snapshot import processes, redact
from gpusteward.snapshot.extra_files import read_extra_files
from gpusteward.snapshot.format import Entry, Snapshot, pack
from gpusteward.snapshot.mask import masked
from gpusteward.snapshot.record import RecordingHost
from gpusteward.vendors.types import HostContext


async def take_snapshot(
    context: HostContext, state_file: Path | None = None, cross_check: dict[str, Any] | None = None
) -> Snapshot:
    """Read a host, and return a redacted and masked snapshot of it.

    `state_file` is the agent's, as this process sees it. `cross_check` is a report to include.
    """
    host = RecordingHost(context.host)
    snapshot = Snapshot(
        taken_at=timestamp(),
        taken_by=metadata.version("gpusteward"),
        architecture=platform.machine(),
        clock=host.clock(),
        driver_root=context.driver_root,
        cross_check=cross_check,
        files={},
    )

    @contextlib.contextmanager
    def gap_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            snapshot.gaps.append(f"{name} could not be read: {error.strerror}")
        except Exception as error:  # A bug of ours is as good a reason to take one as any.
            snapshot.gaps.append(f"{name} could not be read: {error!r}")

    # First, since a hung driver can keep the rest waiting while the agent repairs it.
    with gap_on_failure("the agent's state"), contextlib.suppress(FileNotFoundError):
        if state_file:
            snapshot.agent = dict(redact.agent_state(json.loads(state_file.read_bytes())))
    with gap_on_failure("some files"):
        read_extra_files(host, context.driver_root)
    with gap_on_failure("some of what `inspect` shows"):
        await examine(HostContext(host, context.driver_root), probe=False)
    with gap_on_failure("the processes on the GPUs"):
        nodes = [entry for entry in list(host.entries.values()) if entry and entry.type == "char"]
        snapshot.files = processes.entries(host, {node.device for node in nodes})
    snapshot.files = dict(
        sorted((snapshot.files | _redacted_files(host, context.driver_root)).items())
    )
    with gap_on_failure("the kernel's log"):
        described = (path for path in snapshot.files if path.endswith("/revision"))
        addresses = {path.split("/")[-2] for path in described}
        snapshot.kernel_log = redact.kernel_log(host.kernel_log(-1), addresses)

    snapshot.programs, snapshot.processes = host.programs, host.processes
    snapshot.gaps += [f"reading {path} blocks" for path in host.blocked]
    if denied := [path for path, entry in snapshot.files.items() if entry.error == "EACCES"]:
        snapshot.gaps.append(f"not permitted to read {len(denied)} files, such as {denied[0]}")
    return masked(snapshot)


def _redacted_files(host: RecordingHost, driver_root: str) -> dict[str, Entry]:
    """Return the recorded entries, with as much of their contents as may leave the machine."""
    contents = dict(host.contents)  # A read that was given up on may yet return.
    ids = (data for path, data in contents.items() if path.endswith("/device"))
    devices = {data.decode(errors="replace").strip().removeprefix("0x") for data in ids}
    mounted_at = host.locate(driver_root) or driver_root
    files = {path: entry for path, entry in list(host.entries.items()) if entry}
    for path, data in contents.items():
        if (kept := redact.content(path, data, devices, mounted_at)) is not None:
            files[path] = replace(files[path], content=pack(kept))
    return files
