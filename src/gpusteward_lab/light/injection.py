"""What a container sees of the simulated host, given the device plugins' answer."""

import contextlib
import json
import os
import posixpath
from pathlib import Path

from gpusteward.host.tasks import View
from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward_lab.hardware.abi.registry import LIBRARIES
from gpusteward_lab.hardware.driver_layouts import MULTIARCH
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.kernel import caps, mig
from gpusteward_lab.hardware.machine import Machine

_LOADER_PATH = (MULTIARCH, "/lib/x86_64-linux-gnu", "/usr/lib", "/lib")  # as in Debian


class CreateError(Exception):
    """The runtime cannot create a container."""


def with_cdi(answer: ContainerAllocateResponse, folder: Path) -> ContainerAllocateResponse:
    """Return the answer with the edits of its CDI devices in their place. No hook is run."""
    specs = []
    for path in folder.glob("*.json") if answer.cdi_devices else ():
        with contextlib.suppress(FileNotFoundError):
            specs.append(json.loads(path.read_bytes()))
    edits_by_name = {
        f"{spec['kind']}={device['name']}": (
            spec.get("containerEdits", {}),
            device["containerEdits"],
        )
        for spec in specs
        for device in spec["devices"]
    }
    if unknown := [
        device.name for device in answer.cdi_devices if device.name not in edits_by_name
    ]:
        raise CreateError(f"unresolvable CDI devices {', '.join(unknown)}")
    edited = ContainerAllocateResponse(
        envs=answer.envs, devices=answer.devices, mounts=answer.mounts
    )
    for edits in (edits for device in answer.cdi_devices for edits in edits_by_name[device.name]):
        edited.envs.update(dict(entry.split("=", 1) for entry in edits.get("env", ())))
        for node in edits.get("deviceNodes", ()):
            edited.devices.add(container_path=node["path"], host_path=node["hostPath"])
        for mount in edits.get("mounts", ()):
            edited.mounts.add(container_path=mount["containerPath"], host_path=mount["hostPath"])
    return edited


def mounted_files(answer: ContainerAllocateResponse, real: Path) -> dict[str, Path]:
    """Return the files that the agent has written for a container, by their paths in it."""
    sources = {mount.container_path: Path(mount.host_path) for mount in answer.mounts}
    return {
        path: source
        for path, source in sources.items()
        if source.is_relative_to(real) and not source.is_symlink() and source.is_file()
    }


def container_view(
    machine: Machine, answer: ContainerAllocateResponse, env: dict[str, str], real: Path
) -> View:
    """Return the device nodes, libraries, variables and folders that a container has.

    Paths below `real` are real files, such as the agent's links. All others are simulated.
    """
    nodes, libraries = _nvidia_runtime(machine, answer.envs.get("NVIDIA_VISIBLE_DEVICES", "void"))
    for device in answer.devices:
        nodes[device.container_path] = _host_path(machine, device.host_path, real)
    folders, written = {}, mounted_files(answer, real)
    for mount in answer.mounts:
        if mount.container_path in written:
            continue
        source = _host_path(machine, mount.host_path, real)
        folder, name = posixpath.split(mount.container_path)
        if folder in _LOADER_PATH:
            libraries[name] = source
        elif isinstance(machine.tree.lookup(source)[1], Folder):
            folders[mount.container_path] = source
    return View(nodes, libraries, {**answer.envs, **env}, folders)


def _host_path(machine: Machine, host_path: str, real: Path) -> str:
    """Resolve a path of the answer to a file of the simulated host. Raises CreateError."""
    path = host_path
    try:
        if Path(path).is_relative_to(real):
            path = os.readlink(path)
        return machine.tree.lookup(path)[0]
    except OSError as error:
        raise CreateError(f"cannot give the container {host_path}: {error}") from error


def _nvidia_runtime(machine: Machine, visible: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return the nodes and libraries that NVIDIA's runtime adds for NVIDIA_VISIBLE_DEVICES."""
    if visible in ("", "void"):
        return {}, {}
    gpus = machine.boot.driven_by("nvidia")
    names = ["nvidiactl", "nvidia-uvm"]
    for entry in visible.split(","):
        chosen = [gpu for gpu in gpus if entry in ("all", gpu.uuid, str(gpu.nvml_index))]
        mig_devices = (device for gpu in gpus for device in mig.devices(gpu))
        for device in (device for device in mig_devices if device.uuid == entry):
            chosen.append(device.gpu)
            names += [f"{caps.NODE_PREFIX}{minor}" for minor in device.minors]
        if not chosen and entry != "none":
            raise CreateError(f"NVIDIA_VISIBLE_DEVICES names an unknown device: {entry}")
        names += [f"nvidia{gpu.minor}" for gpu in chosen]
    root = machine.boot.nvidia_root
    return (
        {f"/dev/{name}": f"{root}/dev/{name}" for name in names},
        {soname: f"{root}{machine.spec.layout.libraries}/{soname}" for soname in LIBRARIES},
    )
