"""`gpusteward gate`: the init container that holds an operand back until a driver is ready."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpusteward.api import names

_POLL = 0.2
_MELLANOX = "0x15b3"
_NETWORK_SIGNS = {"host": "sys/module/mlx5_core", "container": "run/mellanox/drivers/.driver-ready"}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "gpusteward gate", description="Wait until the agent says that a GPU driver is ready."
    )
    add = parser.add_argument
    add("--folder", default=names.DRIVER_READY_FOLDER, help="where the agent keeps its files")
    add("--network", choices=_NETWORK_SIGNS, help="wait for the network's driver there instead")
    add("--root", default="/", type=Path, help="with --network, where the host's files are")
    add("vendors", nargs="*", help="any of these vendors' drivers will do (default: anyone's)")
    options = parser.parse_args(argv)
    # A container's first process ignores a signal that it has no handler for.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    if options.network:
        _await_network(options.root, options.network)
        return
    awaited = f"the {' or '.join(options.vendors)} driver" if options.vendors else "a GPU driver"
    said = ""
    while True:
        try:
            ready = _ready(options.folder, options.vendors)
            cause = "`gpusteward explain NODE` says why it is not ready"
        except OSError as error:
            ready, cause = [], f"cannot read {options.folder}: {error.strerror}"
        if ready:
            print(f"the {ready[0]} driver is ready")
            return
        if cause != said:
            said = cause
            print(f"waiting for {awaited}; {cause}", flush=True)
        time.sleep(_POLL)


def _await_network(root: Path, place: str) -> None:
    """Like NVIDIA's driver container, do without RDMA on a node that has no card for it."""
    vendors = root.glob("sys/bus/pci/devices/*/vendor")
    if not any(each.read_text().strip() == _MELLANOX for each in vendors):
        print("there is no Mellanox network card, and so no driver to wait for")
        return
    sign = _NETWORK_SIGNS[place]
    if not (root / sign).exists():
        print(f"waiting for the network's driver: there is no /{sign} yet", flush=True)
    while not (root / sign).exists():
        time.sleep(_POLL)
    print("the network's driver is ready")


def _ready(folder: str, vendors: Sequence[str]) -> list[str]:
    try:
        found = os.listdir(folder)
    except FileNotFoundError:  # the agent has not come that far
        return []
    # A name with a dot is a file that is still being written.
    return sorted(name for name in found if (name in vendors if vendors else "." not in name))
