"""Builds the CDI specs for the device plugin's devices and for claims. No I/O."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from gpusteward.agent.dra.devices import AllocatableDevice
from gpusteward.vendors.types import ContainerEdits, Discovery, Mount

OnNode = Callable[[str], str]  # turns a path on the host into the path that the runtime sees
# By CDI kind, the discovery that has the common edits, and each device's edits by its name.
DevicesByKind = dict[str, tuple[Discovery, dict[str, ContainerEdits]]]
CLAIM_CLASS = "claim"


def spec(
    kind: str,
    discovery: Discovery,
    devices: Mapping[str, ContainerEdits],
    on_node: OnNode,
    runtime: str,
) -> bytes:
    """Return the JSON of one kind's spec, in the newest CDI version that it needs and may use."""
    nodes = (node for edits in (discovery.common_edits, *devices.values()) for node in edits.nodes)
    groups = any(node.group for node in nodes) and takes_cdi_groups(runtime)
    common = _edits_json(discovery.common_edits, on_node, groups=groups)
    if toolkit := discovery.toolkit:
        common["env"] = [f"{toolkit.list_variable}={toolkit.list_nothing}"]
        if toolkit.hook_program:
            path = on_node(toolkit.hook_program)
            common["hooks"] = [
                {"hookName": "createContainer", "path": path, "args": [toolkit.hook_name, *args]}
                for args in toolkit.hooks
            ]
        else:
            common["env"] += (f"{name}={value}" for name, value in toolkit.env_without_hooks)
    entries = [
        {"name": name, "containerEdits": _edits_json(edits, on_node, groups=groups)}
        for name, edits in devices.items()
    ]
    # hostPath came in 0.5.0, and additionalGids in 0.7.0. A runtime refuses a newer version.
    version = "0.7.0" if groups else "0.5.0"
    content = {"cdiVersion": version, "kind": kind, "containerEdits": common, "devices": entries}
    return msgspec.json.format(msgspec.json.encode(content))


def specs(kinds: DevicesByKind, on_node: OnNode, runtime: str) -> dict[str, bytes]:
    """Return the spec of each kind."""
    return {
        kind: spec(kind, discovery, devices, on_node, runtime)
        for kind, (discovery, devices) in kinds.items()
    }


def claim_kinds(allocatables: Iterable[AllocatableDevice]) -> DevicesByKind:
    """Group the proven devices for claims by their CDI kind.

    The kubelet restarts a container without calling the plugin. The runtime then refuses the
    container a device that has left its spec.
    """
    kinds: DevicesByKind = {}
    for allocatable in allocatables:
        if (device := allocatable.device) and allocatable.usable:
            discovery = Discovery() if device.vfio else allocatable.gpu.discovery
            _, devices = kinds.setdefault(_claim_kind(allocatable), (discovery, {}))
            devices[allocatable.name] = device.edits
    return kinds


def claim_device(allocatable: AllocatableDevice) -> str:
    """Return the qualified CDI name under which a claim gets a device."""
    return f"{_claim_kind(allocatable)}={allocatable.name}"


def takes_cdi_groups(runtime: str) -> bool:
    """Whether a runtime reads CDI 0.7.0, as containerd does from 1.7.16 and CRI-O from 1.30."""
    match = re.match(r"(containerd|cri-o)://v?(\d+)\.(\d+)\.(\d+)", runtime)
    if not match:
        return False
    first = (1, 7, 16) if match[1] == "containerd" else (1, 30, 0)
    return tuple(map(int, match.groups()[1:])) >= first


def _claim_kind(allocatable: AllocatableDevice) -> str:
    owner = "vm" if allocatable.is_for_vm else allocatable.gpu.vendor.name
    return f"{owner}.gpusteward.io/{CLAIM_CLASS}"


def _edits_json(edits: ContainerEdits, on_node: OnNode, *, groups: bool) -> dict[str, Any]:
    nodes = [
        {"path": path, "hostPath": on_node(node.source)}
        | ({"gid": node.group} if groups and node.group else {})
        for node in edits.nodes
        for path in filter(None, (node.path, node.alias))
    ]
    gids = sorted({node.group for node in edits.nodes if groups and node.group})
    mounts = [
        {"containerPath": mount.path, "hostPath": on_node(mount.source), "options": _options(mount)}
        for mount in edits.mounts
    ]
    optional = {"mounts": mounts, "additionalGids": gids}
    return {"deviceNodes": nodes} | {key: value for key, value in optional.items() if value}


def _options(mount: Mount) -> list[str]:
    nodev = [] if mount.path.startswith("/dev/") else ["nodev"]
    return ["ro" if mount.read_only else "noexec", "nosuid", *nodev, "rbind", "rprivate"]
