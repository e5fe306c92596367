"""CDI specs: for the device plugin's answers, and for claims. No I/O."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec

from gpusteward.agent.dra.devices import AllocatableDevice
from gpusteward.vendors.types import ContainerEdits, Discovery, Mount

OnNode = Callable[[str], str]  # turns a path on the host into the one that the runtime sees

CLAIM_CLASS = "claim"


def spec(
    kind: str,
    discovery: Discovery,
    devices: Mapping[str, ContainerEdits],
    on_node: OnNode,
    runtime: str,
) -> bytes:
    nodes = (
        node for access in (discovery.common_edits, *devices.values()) for node in access.nodes
    )
    groups = any(node.group for node in nodes) and takes_cdi_groups(runtime)
    common = _edits(discovery.common_edits, on_node, groups=groups)
    if toolkit := discovery.toolkit:
        common["env"] = [f"{toolkit.list_variable}={toolkit.list_nothing}"]
        if toolkit.hook_program:
            path = on_node(toolkit.hook_program)
            common["hooks"] = [
                {"hookName": "createContainer", "path": path, "args": [toolkit.hook_name, *words]}
                for words in toolkit.hooks
            ]
        else:
            common["env"] += (f"{name}={value}" for name, value in toolkit.env_without_hooks)
    own = [
        {"name": name, "containerEdits": _edits(access, on_node, groups=groups)}
        for name, access in devices.items()
    ]
    # hostPath came in 0.5.0, and additionalGids in 0.7.0. A runtime refuses a newer version.
    version = "0.7.0" if groups else "0.5.0"
    content = {"cdiVersion": version, "kind": kind, "containerEdits": common, "devices": own}
    return msgspec.json.format(msgspec.json.encode(content))


def claim_specs(
    allocatables: Iterable[AllocatableDevice], on_node: OnNode, runtime: str
) -> dict[str, bytes]:
    """Return them by kind. Only proven devices are in them.

    The kubelet restarts a container without a word to us, and the runtime then refuses it a
    device that has left its spec.
    """
    kinds: dict[str, tuple[Discovery, dict[str, ContainerEdits]]] = {}
    for allocatable in allocatables:
        if allocatable.device and allocatable.usable:
            discovery = Discovery() if allocatable.device.vfio else allocatable.gpu.discovery
            kinds.setdefault(_kind(allocatable), (discovery, {}))[1][allocatable.name] = (
                allocatable.device.edits
            )
    return {kind: spec(kind, *each, on_node, runtime) for kind, each in kinds.items()}


def claim_device(allocatable: AllocatableDevice) -> str:
    return f"{_kind(allocatable)}={allocatable.name}"


def _kind(allocatable: AllocatableDevice) -> str:
    owner = "vm" if allocatable.device and allocatable.device.vfio else allocatable.gpu.vendor.name
    return f"{owner}.gpusteward.io/{CLAIM_CLASS}"


def _edits(access: ContainerEdits, on_node: OnNode, *, groups: bool) -> dict[str, Any]:
    nodes = [
        {"path": path, "hostPath": on_node(node.source)}
        | ({"gid": node.group} if groups and node.group else {})
        for node in access.nodes
        for path in filter(None, (node.path, node.alias))
    ]
    gids = sorted({node.group for node in access.nodes if groups and node.group})
    mounts = [
        {"containerPath": each.path, "hostPath": on_node(each.source), "options": _options(each)}
        for each in access.mounts
    ]
    optional = {"mounts": mounts, "additionalGids": gids}
    return {"deviceNodes": nodes} | {key: value for key, value in optional.items() if value}


def _options(mount: Mount) -> list[str]:
    nodev = [] if mount.path.startswith("/dev/") else ["nodev"]
    return ["ro" if mount.read_only else "noexec", "nosuid", *nodev, "rbind", "rprivate"]


def takes_cdi_groups(runtime: str) -> bool:
    """Whether it reads CDI 0.7.0, as containerd does from 1.7.16 and CRI-O from 1.30."""
    match = re.match(r"(containerd|cri-o)://v?(\d+)\.(\d+)\.(\d+)", runtime)
    if not match:
        return False
    first = (1, 7, 16) if match[1] == "containerd" else (1, 30, 0)
    return tuple(map(int, match.groups()[1:])) >= first
