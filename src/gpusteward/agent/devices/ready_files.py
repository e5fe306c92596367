"""Keeps the files on the host that tell operands when a driver is ready, and where."""

import contextlib
import posixpath

from gpusteward.agent.model import NodeState
from gpusteward.api.paths import DRIVER_LIBRARIES_FOLDER, DRIVER_READY_FOLDER
from gpusteward.api.profile import PASSTHROUGH
from gpusteward.host.base import Host
from gpusteward.vendors.driver_registry import DRIVERS


def write(host: Host, node: NodeState, *, wanted: bool) -> str:
    """Write the files of the drivers that are ready, and remove all others. Return any error.

    Unless the files are `wanted`, all are removed.
    """
    texts: dict[str, str | None] = {}  # by path; None removes the file
    links: dict[str, str] = {}
    for name, installation in node.installations.items():
        vendor = DRIVERS[name]
        ready_file = f"{DRIVER_READY_FOLDER}/{name}"
        vendor_files = (
            vendor.driver_manager.ready_file_paths if vendor.driver_manager is not None else ()
        )
        texts |= dict.fromkeys((*vendor_files, ready_file))
        link = f"{DRIVER_LIBRARIES_FOLDER}/{name}"
        if wanted and installation.ready and installation.libraries:
            links[link] = installation.libraries
        else:
            texts[link] = None
        managed = [gpu for gpu in node.gpus if gpu.vendor is vendor and gpu.config.mode]
        # For an operand of passthrough, VFIO is the driver.
        on_vfio = all(gpu.config.in_service and gpu.driver_mode == PASSTHROUGH for gpu in managed)
        if wanted and (installation.ready or (managed and on_vfio)):
            texts |= {**installation.ready_files, ready_file: ""}
    try:
        for path, folder in links.items():  # first, since the files let operands start
            _link(host, path, folder)
        for path, text in texts.items():
            if text is None and host.find(path):
                host.remove_file(path)
            elif text is not None and host.text(path) != text.strip():
                host.put_file(path, text.encode())
    except OSError as error:
        return f"operands may not start, as {path} cannot be written: {error.strerror}"
    return ""


def _link(host: Host, path: str, folder: str) -> None:
    """Link to a folder by a relative path, which holds wherever an operand mounts the host."""
    target = posixpath.relpath(host.locate(folder) or folder, posixpath.dirname(path))
    with contextlib.suppress(OSError):
        if host.read_link(path) == target:
            return
    host.make_link(path, target)
