"""The stand-in for virt-launcher in process. It mirrors images/programs/vm.c, output included."""

import ctypes
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath

from gpusteward.host.tasks import Native, View
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.process import Process
from gpusteward_lab.light.program import Exit, SetReady, idle

_BUSES = {"PCI_RESOURCE_": "pci", "MDEV_PCI_RESOURCE_": "mdev"}
_METADATA = "/var/run/kubernetes.io/dra-device-attributes"
_METADATA_VERSION = "metadata.resource.k8s.io/v1alpha1"
_CLAIM_FOLDERS = {"claim": "resourceclaims", "template": "resourceclaimtemplates"}
# A mediated device has its parent's PCI address too, so its UUID is tried first.
_ADDRESS_ATTRIBUTES = {"mdevUUID": "mdev", "resource.kubernetes.io/pciBusID": "pci"}
_GET_API_VERSION, _GROUP_GET_STATUS = 0x3B64, 0x3B67
_VIABLE = 1

_Assignment = tuple[str, str, str]  # a variable or an argument, a bus, and devices joined by commas


class _VmFailedError(Exception):
    pass


class _GroupStatus(ctypes.Structure):
    _fields_ = (("argsz", ctypes.c_uint32), ("flags", ctypes.c_uint32))


async def vm(
    machine: Machine,
    view: View,
    args: Sequence[str],
    set_ready: SetReady,
    files: Mapping[str, Path] | None = None,
) -> Exit:
    """Open the devices that the container was given, and with `hold` keep them until stopped."""
    process = Process(machine, view, "vm", "/kubepods/vm")
    with ExitStack() as stack:
        stack.callback(process.kill)
        try:
            claimed = [_from_claim(arg, files or {}) for arg in args if arg != "hold"]
            assignments = [*claimed, *_from_variables(view)]
            groups = _groups(SimulatedHost(machine), assignments)
            nodes = _open_vfio(process, view, groups, stack)
        except (_VmFailedError, OSError) as error:
            return 1, f"VM FAILED: {error}\n"
        if "hold" in args:
            await idle(set_ready)
    sources = " ".join(f"{source}={devices}" for source, _, devices in assignments)
    return 0, f"VM started with {sources} through {' '.join(nodes)}\n"


def _from_variables(view: View) -> Iterator[_Assignment]:
    """Yield the devices that a device plugin has named in variables."""
    for name, value in view.env.items():
        yield from ((name, bus, value) for key, bus in _BUSES.items() if name.startswith(key))


def _from_claim(argument: str, files: Mapping[str, Path]) -> _Assignment:
    """Return a claim's device, from its metadata file, by the rules of KubeVirt 1.9."""
    kind, _, reference = argument.partition("=")
    if kind not in _CLAIM_FOLDERS or "/" not in reference:
        raise _VmFailedError("an argument is hold, claim=NAME/REQUEST or template=NAME/REQUEST")
    pattern = f"{_METADATA}/{_CLAIM_FOLDERS[kind]}/{reference}/*-metadata.json"
    paths = [path for path in files if PurePosixPath(path).match(pattern)]
    if len(paths) != 1:
        raise _VmFailedError(f"{len(paths)} files match {pattern}")
    metadata = json.loads(files[paths[0]].read_bytes())
    if metadata.get("apiVersion") != _METADATA_VERSION:
        raise _VmFailedError(f"{paths[0]} is not of {_METADATA_VERSION}")
    name = reference.partition("/")[2]
    requests = {request["name"]: request["devices"] for request in metadata["requests"]}
    devices = requests.get(name, [])
    if len(devices) != 1:
        raise _VmFailedError(f"{paths[0]} has {len(devices)} devices for its request")
    for attribute, bus in _ADDRESS_ATTRIBUTES.items():
        if address := devices[0]["attributes"].get(attribute, {}).get("string"):
            return argument, bus, address
    raise _VmFailedError(f"{paths[0]} has no mdevUUID or pciBusID")


def _groups(host: SimulatedHost, assignments: Sequence[_Assignment]) -> list[str]:
    """Return the VFIO nodes of the devices' IOMMU groups."""
    groups = []
    for _, bus, devices in assignments:
        for device in filter(None, devices.split(",")):
            if not (group := host.link_name(f"/sys/bus/{bus}/devices/{device}/iommu_group")):
                raise _VmFailedError(f"{device} has no IOMMU group")
            groups.append(f"/dev/vfio/{group}")
    if not groups:
        raise _VmFailedError("no PCI_RESOURCE_* or MDEV_PCI_RESOURCE_* variable names a device")
    return list(dict.fromkeys(groups))


def _open_vfio(native: Native, view: View, groups: list[str], stack: ExitStack) -> list[str]:
    """Open the nodes as QEMU would, and return their paths."""
    stack.enter_context(native.open("/dev/vfio/vfio")).ioctl(_GET_API_VERSION, _GroupStatus())
    for path in groups:
        status = _GroupStatus(ctypes.sizeof(_GroupStatus))
        stack.enter_context(native.open(path)).ioctl(_GROUP_GET_STATUS, status)
        if not status.flags & _VIABLE:
            raise _VmFailedError(f"{path}: the group is not viable")
    iommufd = sorted(p for p in view.nodes if p.startswith(("/dev/iommu", "/dev/vfio/devices/")))
    for path in iommufd:
        with native.open(path):
            pass
    return ["/dev/vfio/vfio", *groups, *iommufd]
