"""`gpusteward gate`: the init container that holds an operand back until a driver is ready."""

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpusteward.api.paths import DRIVER_READY_FOLDER

_POLL_INTERVAL = 0.2
_MELLANOX_VENDOR_ID = "0x15b3"
# The file that shows that the network's driver is ready, by where that driver runs.
_NETWORK_READY_FILES = {
    "host": "sys/module/mlx5_core",
    "container": "run/mellanox/drivers/.driver-ready",
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "gpusteward gate", description="Wait until the agent says that a GPU driver is ready."
    )
    add = parser.add_argument
    add("--folder", default=DRIVER_READY_FOLDER, help="where the agent keeps its files")
    add(
        "--network",
        choices=_NETWORK_READY_FILES,
        help="wait for the network's driver there instead",
    )
    add("--root", default="/", type=Path, help="with --network, where the host's files are")
    add("vendors", nargs="*", help="any of these vendors' drivers will do (default: anyone's)")
    options = parser.parse_args(argv)
    # A container's first process ignores a signal that it has no handler for.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: sys.exit(128 + received))

    if options.network:
        _await_network_driver(options.root, _NETWORK_READY_FILES[options.network])
    else:
        _await_gpu_driver(options.folder, options.vendors)


def _await_gpu_driver(folder: str, vendors: Sequence[str]) -> None:
    """Wait for the agent's ready file of one of these vendors, or of any if none is named."""
    awaited = f"the {' or '.join(vendors)} driver" if vendors else "a GPU driver"
    last_cause = ""
    while True:
        try:
            ready = _ready_vendors(folder, vendors)
            cause = "`gpusteward explain NODE` says why it is not ready"
        except OSError as error:
            ready, cause = [], f"cannot read {folder}: {error.strerror}"
        if ready:
            print(f"the {ready[0]} driver is ready")
            return
        if cause != last_cause:
            last_cause = cause
            print(f"waiting for {awaited}; {cause}", flush=True)
        time.sleep(_POLL_INTERVAL)


def _await_network_driver(root: Path, ready_file: str) -> None:
    """Wait for the RDMA network driver.

    Like NVIDIA's driver container, this does without RDMA on a node that has no card for it.
    """
    vendor_files = root.glob("sys/bus/pci/devices/*/vendor")
    if not any(file.read_text().strip() == _MELLANOX_VENDOR_ID for file in vendor_files):
        print("there is no Mellanox network card, and so no driver to wait for")
        return
    if not (root / ready_file).exists():
        print(f"waiting for the network's driver: there is no /{ready_file} yet", flush=True)
    while not (root / ready_file).exists():
        time.sleep(_POLL_INTERVAL)
    print("the network's driver is ready")


def _ready_vendors(folder: str, vendors: Sequence[str]) -> list[str]:
    try:
        files = os.listdir(folder)
    except FileNotFoundError:  # the agent has not come that far
        return []
    # A name with a dot is a file that is still being written.
    return sorted(name for name in files if (name in vendors if vendors else "." not in name))
