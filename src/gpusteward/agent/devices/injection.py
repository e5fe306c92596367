"""Gives a container its devices: builds Allocate responses, and the files that they name. No I/O.

The kubelet replays an old Allocate response whenever a container restarts, also after a reboot or
a driver upgrade. So a response names only things that the agent keeps up to date: CDI devices, or
links in its own folder. Both are kept whichever method is in use, for the sake of older responses.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from gpusteward.agent.devices import cdi
from gpusteward.agent.devices.files import DeviceFile, File, RegularFile, Symlink
from gpusteward.agent.dra.devices import AllocatableDevice
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.api.layouts import DEVICE_PLUGIN
from gpusteward.api.profile import CONTAINER
from gpusteward.api.vendor_settings import Injection
from gpusteward.kubelet.types import AllocateResponse, PathMapping
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, Mount, Toolkit

# The kinds of item that a response may name by a link. The rest go by the host's own path.
Linked = Collection[type[DeviceNode | Mount]]


@dataclass(frozen=True)
class InjectionChoice:
    """How containers get the devices of a vendor that has a container toolkit."""

    method: Literal["cdi", "native", "envvar"]
    why: str
    refused: bool = False  # the policy asked for something else
    refreshes_cache: bool = False  # the toolkit's hook or runtime runs ldconfig for the container

    def __str__(self) -> str:
        note = "" if self.refreshes_cache else "; pods' linker caches are not refreshed"
        return f"{self.method}: {self.why}{note}"


def choose(
    wanted: Injection, toolkit: Toolkit, cdi_obstacle: str, *, groups: bool
) -> InjectionChoice:
    """Choose the injection method. `groups` says that some device node is open only to a group."""
    hook = toolkit.hook_name
    if wanted in ("native", "envvar"):
        return InjectionChoice(wanted, "as the policy asks", refreshes_cache=wanted == "envvar")
    if cdi_obstacle:
        return InjectionChoice("native", cdi_obstacle, refused=wanted == "cdi")
    if toolkit.hook_program:
        why = f"the runtime reads CDI specs, and {hook} is installed"
        return InjectionChoice("cdi", why, refreshes_cache=True)
    if wanted == "cdi":
        return InjectionChoice("cdi", f"as the policy asks, but with no {hook} to run hooks")
    if groups:
        return InjectionChoice("cdi", f"for the device nodes' groups, but with no {hook}")
    return InjectionChoice("native", f"{hook} is not installed")


def has_groups(node: NodeState) -> bool:
    """Whether any device node that containers get is open only to a group."""
    return any(
        device_node.group
        for gpu, device in _container_devices(node)
        for device_node in gpu.edits(device).nodes
    )


def linkable(runtime: str, *, links_written: bool) -> Linked:
    """Return the kinds of item that a response may name by a link under this runtime."""
    if not links_written:
        return ()
    # CRI-O refuses a privileged container a host's device node under any path but its own.
    return (Mount,) if runtime.startswith("cri-o://") else (DeviceNode, Mount)


@dataclass(frozen=True)
class Injector:
    """Knows where the node's links and CDI specs belong, and builds them and the responses."""

    root_on_node: str  # where the runtime sees the host's root
    links: Path
    cdi_dir: Path

    @property
    def nodes(self) -> Path:
        """Return the folder of the agent's own copies of device nodes."""
        return self.links.with_name("nodes")

    def specs(self) -> Iterable[Path]:
        """List the agent's CDI specs on disk."""
        return self.cdi_dir.glob("*.gpusteward.io-*.json")

    def files(self, node: NodeState, on_disk: Collection[File], runtime: str) -> list[File]:
        """Return the device nodes, links and CDI specs that the device plugin's devices need."""
        by_owner: dict[str, ContainerEdits] = {}
        for gpu, device in _container_devices(node):
            by_owner.update(_edits_by_owner(gpu, device))
        links: dict[Path, str] = {}
        copies: list[DeviceFile] = []
        for owner, edits in by_owner.items():
            for item in edits.items:
                target = self._on_node(item.source)
                if copy := self._open_copy(item):
                    copies.append(copy)
                    target = str(copy.path)
                links[self._link_path(owner, item)] = target
        if node.labels is None:  # some vendor has yet to be discovered
            return [*copies, *(Symlink(path, target) for path, target in links.items())]

        # An old response that names a missing file would stop its container from starting.
        links = {file.path: "/dev/null" for file in on_disk if isinstance(file, Symlink)} | links
        specs = self._spec_contents(_plugin_kinds(node), runtime)
        by_plugin = (gpu for gpu in node.gpus if gpu.config.allocation == DEVICE_PLUGIN)
        if not specs and not any(gpu.config.mode == CONTAINER for gpu in by_plugin):
            specs = dict.fromkeys(_specs_among(on_disk, for_claims=False), b"")
        return [
            *copies,
            *(Symlink(path, target) for path, target in links.items()),
            *(RegularFile(path, content) for path, content in specs.items()),
        ]

    def claim_files(
        self, allocatables: Iterable[AllocatableDevice], on_disk: Collection[File], runtime: str
    ) -> list[File]:
        """Return the CDI specs for claims, and an empty file for each spec that is to go."""
        stale = dict.fromkeys(_specs_among(on_disk, for_claims=True), b"")
        specs = stale | self._spec_contents(cdi.claim_kinds(allocatables), runtime)
        return [RegularFile(path, content) for path, content in specs.items()]

    def response(
        self, devices: Sequence[tuple[Gpu, Device]], choice: InjectionChoice | None, linked: Linked
    ) -> AllocateResponse:
        """Return the Allocate response that gives a container these devices."""
        env: dict[str, str] = {}
        cdi_devices: list[str] = []
        nodes: dict[str, PathMapping] = {}  # these two are by the path in the container
        mounts: dict[str, PathMapping] = {}

        def source(owner: str, item: DeviceNode | Mount) -> str:
            if type(item) in linked:
                return str(self._link_path(owner, item))
            return self._on_node(item.source)

        for gpu, device in devices:
            toolkit = gpu.discovery.toolkit
            method = choice.method if toolkit and choice else "native"
            env |= device.edits.env
            for folder in device.edits.folders:
                on_node = self._on_node(folder.source)
                mounts[folder.path] = PathMapping(folder.path, on_node, folder.read_only)
            if toolkit:
                ids = ",".join(d.id for other, d in devices if other.vendor is gpu.vendor)
                env[toolkit.list_variable] = ids if method == "envvar" else toolkit.list_nothing
                if method == "cdi":
                    cdi_devices.append(f"{toolkit.cdi_kind}={device.id}")
                    continue
                if method == "native":
                    env |= toolkit.env_without_hooks
            for owner, edits in _edits_by_owner(gpu, device):
                # Nodes go with envvar too: unlisted, a systemd reload would revoke them.
                for node in edits.nodes:
                    nodes[node.path] = PathMapping(node.path, source(owner, node))
                if method != "native":
                    continue
                for alias in (replace(n, source=n.alias) for n in edits.nodes if n.alias):
                    nodes[alias.alias] = PathMapping(alias.alias, source(owner, alias))
                for mount in edits.mounts:
                    mounts[mount.path] = PathMapping(
                        mount.path, source(owner, mount), mount.read_only
                    )
        return AllocateResponse(
            env, tuple(nodes.values()), tuple(mounts.values()), tuple(cdi_devices)
        )

    def vm_response(self, resource: str, devices: Sequence[Device]) -> AllocateResponse:
        """Return the Allocate response that gives a VM's pod these VFIO devices.

        Such a pod is never restarted, so this response is never replayed and needs no links.
        """
        nodes = {
            node.path: PathMapping(node.path, self._on_node(node.source))
            for device in devices
            for node in device.edits.nodes
        }
        env = vm_devices.environment(resource, (device.vfio for device in devices if device.vfio))
        return AllocateResponse(env, tuple(nodes.values()), permissions="mrw")

    def _open_copy(self, item: DeviceNode | Mount) -> DeviceFile | None:
        """Return a copy that any user may open of a device node that is open only to a group.

        Allocate cannot add a pod to a node's group, but the runtime copies the node's mode.
        """
        if isinstance(item, DeviceNode) and item.group and item.numbers:
            return DeviceFile(_joined(self.nodes, "{}-{}".format(*item.numbers)), item.numbers)
        return None

    def _spec_contents(self, kinds: cdi.DevicesByKind, runtime: str) -> dict[Path, bytes]:
        return {
            self.cdi_dir / f"{kind.replace('/', '-')}.json": content
            for kind, content in cdi.specs(kinds, self._on_node, runtime).items()
        }

    def _link_path(self, owner: str, item: DeviceNode | Mount) -> Path:
        return _joined(self.links, owner.replace(":", "-"), item.key)  # Docker splits at colons

    def _on_node(self, path: str) -> str:
        return self.root_on_node.rstrip("/") + path


@functools.lru_cache(maxsize=4096)  # Every pass asks for the same paths, and pathlib is slow.
def _joined(folder: Path, *names: str) -> Path:
    return folder.joinpath(*names)


def _specs_among(files: Iterable[File], *, for_claims: bool) -> list[Path]:
    paths = (file.path for file in files if isinstance(file, RegularFile))
    return [path for path in paths if path.stem.endswith(f"-{cdi.CLAIM_CLASS}") == for_claims]


def _plugin_kinds(node: NodeState) -> cdi.DevicesByKind:
    """Group the device plugin's devices by the CDI kind of their vendor's toolkit."""
    kinds: cdi.DevicesByKind = {}
    for gpu, device in _container_devices(node):
        if device.edits.nodes and (toolkit := gpu.discovery.toolkit):
            _, devices = kinds.setdefault(toolkit.cdi_kind, (gpu.discovery, {}))
            devices[device.id] = device.edits
    return kinds


def _container_devices(node: NodeState) -> list[tuple[Gpu, Device]]:
    """Return the devices that the device plugin gives to containers, monitor devices included."""
    devices = [
        (g, target.device)
        for g, target in node.all_targets()
        if g.config.allocation == DEVICE_PLUGIN
    ]
    devices += [(gpu, monitor.device) for gpu, monitor in node.monitor_devices]
    return [(gpu, device) for gpu, device in devices if device and not device.vfio]


def _edits_by_owner(gpu: Gpu, device: Device) -> tuple[tuple[str, ContainerEdits], ...]:
    """Return the vendor's common edits and the device's own, each with the name of its links."""
    return (gpu.vendor.name, gpu.discovery.common_edits), (device.id, device.edits)
