"""Reads the files that discovery does not, for whoever opens the snapshot later."""

import contextlib
from collections.abc import Iterator
from fnmatch import fnmatchcase

from gpusteward.host import pci, vfio
from gpusteward.snapshot.record import RecordingHost
from gpusteward.snapshot.rules import RULES
from gpusteward.vendors.driver_registry import DRIVERS

_MODULE_FILES = "version srcversion initstate refcnt holders/*"
# The kernel answers these from memory.
_FUNCTION_FILES = """vendor device class revision subsystem_vendor subsystem_device modalias
    numa_node boot_vga driver iommu_group power/runtime_status"""


def read_extra_files(host: RecordingHost, driver_root: str) -> None:
    """Read all that the rules name, so that `host` records it."""
    for rules in RULES:
        _read(host, "", rules.host_files)
        for root in ("", driver_root.rstrip("/")):
            _read(host, f"{root}/dev", rules.device_nodes)
        for module in _glob(host, "/sys/module", rules.modules):
            _read(host, module, _MODULE_FILES)
    for gpu in _gpus(host):
        topology = vfio.iommu_topology(host, gpu)
        nearby = (function.address for function in (*topology.companions, *topology.neighbours))
        for address in {*gpu.route[1:], gpu.address, *nearby}:
            _read(host, f"{pci.DEVICES}/{address}", _FUNCTION_FILES)
        _read(host, gpu.path, " ".join(rules.gpu_files for rules in RULES))
        if gpu.reachable and not pci.is_asleep(host, gpu.path):
            _read(host, gpu.path, " ".join(rules.waking_gpu_files for rules in RULES))


def _gpus(host: RecordingHost) -> Iterator[pci.Function]:
    """Yield every display and accelerator, their VFs, and the switches between them."""
    classes = {number for driver in DRIVERS.values() for number in driver.pci_classes}
    classes |= {number for rules in RULES for number in rules.pci_classes}
    for address in host.names(pci.DEVICES):
        class_code = host.number(f"{pci.DEVICES}/{address}/class", 16)
        if class_code is None or class_code >> 8 in classes:
            yield pci.read_function(host, address)


def _read(host: RecordingHost, folder: str, patterns: str) -> None:
    """Read the files that match. Of other matches, such as device nodes, the type is recorded."""
    for path in _glob(host, folder, patterns):
        with contextlib.suppress(OSError):
            host.read_bytes(path)


def _glob(host: RecordingHost, folder: str, patterns: str) -> Iterator[str]:
    for pattern in patterns.split():
        paths = [folder]
        for part in pattern.strip("/").split("/"):
            paths = [f"{path}/{name}" for path in paths for name in _names(host, path, part)]
        yield from paths


def _names(host: RecordingHost, folder: str, pattern: str) -> list[str]:
    if "*" not in pattern:
        return [pattern]
    real_path = host.locate(folder)  # The live host is asked, so that no other name is recorded.
    names = host.live.names(real_path) if real_path else []
    return [name for name in names if fnmatchcase(name, pattern)]
