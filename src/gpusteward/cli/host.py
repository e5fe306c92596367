"""Opens the local host, or a snapshot of a host, for the commands that need no cluster."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from gpusteward.api.policy import HostPaths
from gpusteward.cli import output
from gpusteward.host.local import LocalHost
from gpusteward.snapshot.format import Snapshot, SnapshotError, load
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.registry import MANIFESTS
from gpusteward.vendors.types import HostContext

Root = Annotated[Path, typer.Option(help="Where the host's /sys, /proc and /dev are.")]
DriverRoot = Annotated[str, typer.Option(help="A driver container's root, under --root.")]
SnapshotFile = Annotated[
    Path | None, typer.Option("--snapshot", help="Look at the host in this file instead.")
]
DRIVER_ROOT = HostPaths().driver_root


def open_host(root: Path, driver_root: str) -> HostContext:
    """Return the host whose files are under `root`, or end the command if there is none."""
    host = LocalHost(root)
    if root.is_file():
        output.abort(f"{root} is a file; `inspect` and `apply --dry-run` take one as --snapshot")
    devices = (driver.control_device for driver in DRIVERS.values() if driver.control_device)
    if not (host.names("/sys") or any(map(host.find, devices))):  # a sandbox may have no /sys
        output.abort(
            f"{root} is not the root of a running Linux host: {root / 'sys'} holds nothing"
        )
    if not driver_root.startswith("/"):
        output.abort(f"--driver-root must be an absolute path, not {driver_root!r}")
    _log_only_errors()
    return HostContext(host, driver_root)


def open_snapshot(file: Path, root: Path, driver_root: str) -> Snapshot:
    """Load a snapshot. Ends the command if that fails, or if a root was given too."""
    if (root, driver_root) != (Path("/"), DRIVER_ROOT):
        output.abort("a snapshot has roots of its own: leave out --root and --driver-root")
    _log_only_errors()
    try:
        return load(file)
    except SnapshotError as error:
        output.abort(str(error))


def any_vendor() -> str:
    """Name every supported vendor, as in `A, B or C`."""
    *titles, last = (manifest.title or manifest.name for manifest in MANIFESTS)
    return f"{', '.join(titles)} or {last}"


def _log_only_errors() -> None:
    logging.getLogger("gpusteward").setLevel(logging.ERROR)  # the result holds the warnings
