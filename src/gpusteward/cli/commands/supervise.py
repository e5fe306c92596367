"""`gpusteward supervise`: the operand that runs the daemons which GPUs are shared through."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from gpusteward import service
from gpusteward.host.base import Host
from gpusteward.host.launch import Launcher, LocalLauncher
from gpusteward.host.local import LocalHost
from gpusteward.vendors.driver_registry import DRIVERS

_SHARING_DAEMONS = {
    vendor.name: vendor.sharing_daemon for vendor in DRIVERS.values() if vendor.sharing_daemon
}


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "gpusteward supervise", description="Run the sharing daemons that the agent orders."
    )
    add = parser.add_argument
    add("vendor", choices=_SHARING_DAEMONS)
    add("--root", type=Path, default=Path("/"), help="where the host's root is mounted")
    add("--multi-user", action="store_true", help="let clients of several users run at once")
    return parser.parse_args(argv)


async def serve(options: argparse.Namespace, host: Host, launcher: Launcher) -> None:
    """Run the chosen vendor's daemons until cancelled."""
    await _SHARING_DAEMONS[options.vendor].supervise(host, launcher, multi_user=options.multi_user)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    service.run(serve(options, LocalHost(options.root), LocalLauncher(options.root)), "info")
