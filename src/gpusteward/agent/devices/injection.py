"""How a container is given its devices. No I/O.

The kubelet replays an old Allocate answer whenever a container restarts, also after a reboot or
a driver upgrade. So an answer names only things that the agent keeps up to date: CDI devices, or
links in its own folder. Both are kept whichever method is in use, for the sake of older answers.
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
from gpusteward.vendors.types import ContainerEdits, Device, DeviceNode, Discovery, Mount, Toolkit


@dataclass(frozen=True)
class InjectionChoice:
    method: Literal["cdi", "native", "envvar"]
    why: str
    refused: bool = False  # the policy asked for something else
    refreshes_cache: bool = False  # NVIDIA's hook or runtime runs ldconfig for the container

    def __str__(self) -> str:
        note = "" if self.refreshes_cache else "; pods' linker caches are not refreshed"
        return f"{self.method}: {self.why}{note}"


def choose(
    wanted: Injection, toolkit: Toolkit, cdi_obstacle: str, *, groups: bool
) -> InjectionChoice:
    """`groups` says that some device node is open only to a group."""
    if wanted in ("native", "envvar"):
        return InjectionChoice(wanted, "as the policy asks", refreshes_cache=wanted == "envvar")
    if cdi_obstacle:
        return InjectionChoice("native", cdi_obstacle, refused=wanted == "cdi")
    if toolkit.hook_program:
        why = f"the runtime reads CDI specs, and {toolkit.hook_name} is installed"
        return InjectionChoice("cdi", why, refreshes_cache=True)
    if wanted == "cdi":
        return InjectionChoice(
            "cdi", f"as the policy asks, but with no {toolkit.hook_name} to run hooks"
        )
    if groups:
        return InjectionChoice(
            "cdi", f"for the device nodes' groups, but with no {toolkit.hook_name}"
        )
    return InjectionChoice("native", f"{toolkit.hook_name} is not installed")


def has_groups(node_state: NodeState) -> bool:
    accesses = (gpu.edits(device) for gpu, device in _for_containers(node_state))
    return any(node.group for access in accesses for node in access.nodes)


Linked = Collection[type[DeviceNode | Mount]]


def linkable(runtime: str, *, links_written: bool) -> Linked:
    """Return what an answer may name by a link. The rest goes by the host's own path."""
    if not links_written:
        return ()
    # CRI-O refuses a privileged container a host's device node under any path but its own.
    return (Mount,) if runtime.startswith("cri-o://") else (DeviceNode, Mount)


@dataclass(frozen=True)
class Injector:
    root_on_node: str
    links: Path
    cdi_dir: Path

    @property
    def nodes(self) -> Path:
        return self.links.with_name("nodes")

    def files(self, node_state: NodeState, on_disk: Collection[File], runtime: str) -> list[File]:
        parts = dict(part for each in _for_containers(node_state) for part in _parts(*each))
        links: dict[Path, str] = {}
        nodes: list[DeviceFile] = []
        for owner, access in parts.items():
            for item in access.items:
                target = self._on_node(item.source)
                if node := self._open_node(item):
                    nodes.append(node)
                    target = str(node.path)
                links[self._link_path(owner, item)] = target
        if node_state.labels is None:  # more is yet to be found
            return [*nodes, *(Symlink(path, target) for path, target in links.items())]
        # An old answer that names a missing file would stop its container from starting.
        retired = {each.path: "/dev/null" for each in on_disk if isinstance(each, Symlink)}
        specs = self._cdi_specs(node_state, runtime)
        served = (gpu for gpu in node_state.gpus if gpu.config.allocation == DEVICE_PLUGIN)
        if not specs and not any(gpu.config.mode == CONTAINER for gpu in served):
            specs = [RegularFile(path, b"") for path in _specs_among(on_disk, for_claims=False)]
        return [
            *nodes,
            *(Symlink(path, target) for path, target in (retired | links).items()),
            *specs,
        ]

    def _open_node(self, item: DeviceNode | Mount) -> DeviceFile | None:
        """Allocate cannot add a pod to a node's group, but the runtime copies the node's mode."""
        if isinstance(item, DeviceNode) and item.group and item.numbers:
            return DeviceFile(_joined(self.nodes, "{}-{}".format(*item.numbers)), item.numbers)
        return None

    def claim_files(
        self, allocatables: Iterable[AllocatableDevice], on_disk: Collection[File], runtime: str
    ) -> list[File]:
        stale = dict.fromkeys(_specs_among(on_disk, for_claims=True), b"")
        specs = cdi.claim_specs(allocatables, self._on_node, runtime)
        wanted = stale | {self._spec_path(kind): content for kind, content in specs.items()}
        return [RegularFile(path, content) for path, content in wanted.items()]

    def specs(self) -> Iterable[Path]:
        return self.cdi_dir.glob("*.gpusteward.io-*.json")

    def _spec_path(self, kind: str) -> Path:
        return self.cdi_dir / f"{kind.replace('/', '-')}.json"

    def response(
        self, picks: Sequence[tuple[Gpu, Device]], choice: InjectionChoice | None, linked: Linked
    ) -> AllocateResponse:
        env: dict[str, str] = {}
        cdi_devices: list[str] = []
        nodes: dict[str, PathMapping] = {}
        mounts: dict[str, PathMapping] = {}

        def source(owner: str, item: DeviceNode | Mount) -> str:
            if type(item) in linked:
                return str(self._link_path(owner, item))
            return self._on_node(item.source)

        def alias(owner: str, node: DeviceNode) -> PathMapping:
            return PathMapping(node.alias, source(owner, replace(node, source=node.alias)))

        for gpu, device in picks:
            toolkit = gpu.discovery.toolkit
            method = choice.method if toolkit and choice else "native"
            env |= device.edits.env
            mounts |= {
                each.path: PathMapping(each.path, self._on_node(each.source), each.read_only)
                for each in device.edits.folders
            }
            if toolkit:
                ids = ",".join(each.id for other, each in picks if other.vendor is gpu.vendor)
                env[toolkit.list_variable] = ids if method == "envvar" else toolkit.list_nothing
                if method == "cdi":
                    cdi_devices.append(f"{toolkit.cdi_kind}={device.id}")
                    continue
                if method == "native":
                    env |= toolkit.env_without_hooks
            for owner, access in _parts(gpu, device):
                # Nodes go with envvar too: unlisted, a systemd reload would revoke them.
                nodes |= {
                    each.path: PathMapping(each.path, source(owner, each)) for each in access.nodes
                }
                if method == "native":
                    nodes |= {node.alias: alias(owner, node) for node in access.nodes if node.alias}
                    mounts |= {
                        each.path: PathMapping(each.path, source(owner, each), each.read_only)
                        for each in access.mounts
                    }
        return AllocateResponse(
            env, tuple(nodes.values()), tuple(mounts.values()), tuple(cdi_devices)
        )

    def vm_response(self, resource: str, devices: Sequence[Device]) -> AllocateResponse:
        """A VM's pod is never restarted, so this answer is never replayed and needs no links."""
        nodes = {
            node.path: PathMapping(node.path, self._on_node(node.source))
            for device in devices
            for node in device.edits.nodes
        }
        env = vm_devices.environment(resource, (each.vfio for each in devices if each.vfio))
        return AllocateResponse(env, tuple(nodes.values()), permissions="mrw")

    def _link_path(self, owner: str, item: DeviceNode | Mount) -> Path:
        return _joined(self.links, owner.replace(":", "-"), item.key)  # Docker splits at colons

    def _on_node(self, path: str) -> str:
        return self.root_on_node.rstrip("/") + path

    def _cdi_specs(self, node_state: NodeState, runtime: str) -> list[RegularFile]:
        kinds: dict[str, tuple[Discovery, dict[str, ContainerEdits]]] = {}
        for gpu, device in _for_containers(node_state):
            if device.edits.nodes and (toolkit := gpu.discovery.toolkit):
                kinds.setdefault(toolkit.cdi_kind, (gpu.discovery, {}))[1][device.id] = device.edits
        return [
            RegularFile(self._spec_path(kind), cdi.spec(kind, *each, self._on_node, runtime))
            for kind, each in kinds.items()
        ]


@functools.lru_cache(maxsize=4096)  # Every pass asks for the same ones, and pathlib is slow.
def _joined(folder: Path, *names: str) -> Path:
    return folder.joinpath(*names)


def _specs_among(files: Iterable[File], *, for_claims: bool) -> list[Path]:
    paths = (each.path for each in files if isinstance(each, RegularFile))
    return [path for path in paths if path.stem.endswith(f"-{cdi.CLAIM_CLASS}") == for_claims]


def _for_containers(node_state: NodeState) -> list[tuple[Gpu, Device]]:
    own = (
        (gpu, each)
        for gpu, each in node_state.all_targets()
        if gpu.config.allocation == DEVICE_PLUGIN
    )
    devices = ((gpu, target.device) for gpu, target in own)
    overviews = ((gpu, each.device) for gpu, each in node_state.monitor_devices)
    return [(gpu, each) for gpu, each in (*devices, *overviews) if each and not each.vfio]


def _parts(gpu: Gpu, device: Device) -> tuple[tuple[str, ContainerEdits], ...]:
    return (gpu.vendor.name, gpu.discovery.common_edits), (device.id, device.edits)
