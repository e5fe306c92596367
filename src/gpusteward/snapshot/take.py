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
from gpusteward.snapshot.extra_files import sweep
from gpusteward.snapshot.format import Entry, Snapshot, pack
from gpusteward.snapshot.mask import masked
from gpusteward.snapshot.record import RecordingHost
from gpusteward.vendors.types import HostContext


async def take_snapshot(
    context: HostContext, state_file: Path | None = None, cross_check: dict[str, Any] | None = None
) -> Snapshot:
    """`state_file` is the agent's, as this process sees it. `cross_check` is masked too."""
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
    def part(name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            snapshot.gaps.append(f"{name} could not be read: {error.strerror}")
        except Exception as error:  # A bug of ours is as good a reason to take one as any.
            snapshot.gaps.append(f"{name} could not be read: {error!r}")

    # First, since a hung driver can keep the rest waiting while the agent repairs it.
    with part("the agent's state"), contextlib.suppress(FileNotFoundError):
        if state_file:
            snapshot.agent = dict(redact.agent_state(json.loads(state_file.read_bytes())))
    with part("some files"):
        sweep(host, context.driver_root)
    with part("some of what `inspect` shows"):
        await examine(HostContext(host, context.driver_root), probe=False)
    with part("the processes on the GPUs"):
        nodes = [each for each in list(host.entries.values()) if each and each.type == "char"]
        snapshot.files = processes.entries(host, {each.device for each in nodes})
    snapshot.files = dict(sorted((snapshot.files | _files(host, context.driver_root)).items()))
    with part("the kernel's log"):
        described = (path for path in snapshot.files if path.endswith("/revision"))
        addresses = {path.split("/")[-2] for path in described}
        snapshot.kernel_log = redact.kernel_log(host.kernel_log(-1), addresses)

    snapshot.programs, snapshot.processes = host.programs, host.processes
    snapshot.gaps += [f"reading {path} blocks" for path in host.blocked]
    if denied := [path for path, each in snapshot.files.items() if each.error == "EACCES"]:
        snapshot.gaps.append(f"not permitted to read {len(denied)} files, such as {denied[0]}")
    return masked(snapshot)


def _files(host: RecordingHost, driver_root: str) -> dict[str, Entry]:
    contents = dict(host.contents)  # A read that was given up on may yet return.
    ids = (data for path, data in contents.items() if path.endswith("/device"))
    devices = {each.decode(errors="replace").strip().removeprefix("0x") for each in ids}
    mounted_at = host.locate(driver_root) or driver_root
    files = {path: entry for path, entry in list(host.entries.items()) if entry}
    for path, data in contents.items():
        if (kept := redact.content(path, data, devices, mounted_at)) is not None:
            files[path] = replace(files[path], content=pack(kept))
    return files
