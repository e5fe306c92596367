"""Keeps a DaemonSet for each build of each driver, and says what each node gets of them."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from gpusteward.api.labels import BUILD_PREFIX
from gpusteward.api.meta import clip, timestamp_at
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.policy import Healing
from gpusteward.controller.cache.config_maps import ConfigMapRecord
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.cache.operands import DaemonSetRecord, OperandPod
from gpusteward.controller.events import Event
from gpusteward.controller.operands import image_pulls, render
from gpusteward.controller.operands.builds import (
    BuildChoice,
    BuildPlanner,
    DriverNode,
    driver_node,
    last_good_revision,
    revision_of,
    stored_build,
)
from gpusteward.controller.operands.driver_spec import BuildInfo
from gpusteward.controller.operands.pod_index import PodIndex
from gpusteward.controller.operands.stalls import Stall, StallDetector
from gpusteward.controller.operands.writer import OperandWriter
from gpusteward.vendors.common.operands import DriverSpec
from gpusteward.vendors.common.pod_templates import Object


class Listener(Protocol):
    """How the operands' reconcilers ask the manager to run the other reconcilers."""

    def enqueue_node(self, name: str) -> None: ...

    def enqueue_policy_status(self) -> None: ...

    def refresh_catalog(self) -> None: ...


class PodDeletion(NamedTuple):
    """A pod to delete, and the event that says why."""

    key: str  # namespace/name
    uid: str
    at_once: bool = False
    event: Event | None = None


class ImagePull(NamedTuple):
    """The image that a node must have before it is disrupted for a driver, until it has it."""

    image: str = ""
    error: str = ""
    pod: Object | None = None  # to be created once the node has its slot, unless it exists


@dataclass(frozen=True)
class NodeDrivers:
    """What one node gets of the drivers: its builds and their labels, and the pods to act on."""

    builds: tuple[Build, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    # Drivers that cannot be deployed yet, for want of their build's label or DaemonSet.
    held_back: frozenset[str] = frozenset()
    deletions: tuple[PodDeletion, ...] = ()  # to be made once the builds are stored
    pull: ImagePull = field(default_factory=ImagePull)
    requeue_after: float | None = None

    def with_pull_refusal(self, refusal: str) -> "NodeDrivers":
        """Add the error with which the API server has last refused the pod that pulls an image."""
        if not (refusal and self.pull.pod):
            return self
        builds = tuple(replace(build, pull_error=clip(refusal)) for build in self.builds)
        return dataclasses.replace(self, builds=builds, pull=self.pull._replace(error=refusal))


@dataclass(frozen=True)
class DesiredDriver:
    """What the policy asks of one driver."""

    spec: DriverSpec
    render: Callable[[BuildInfo], Object]  # returns a build's DaemonSet
    config: ConfigMapRecord | None = None  # of a user's own driver; each build mounts a copy


@dataclass
class _Driver:
    planner: BuildPlanner = field(default_factory=BuildPlanner)
    desired: DesiredDriver | None = None  # None: it is disabled, or its settings are invalid
    daemon_sets: Mapping[str, DaemonSetRecord] = field(default_factory=dict)  # by build id
    last_plan: object = None  # the planner's answers when the driver was last queued
    # Tried again even once no node asks for it, or a refusal would come and go with the nodes.
    unwritten: BuildInfo | None = None


class DriverReconciler:
    """The part of the OperandReconciler that handles operands with the role Driver."""

    def __init__(
        self,
        writer: OperandWriter,
        index: PodIndex,
        listener: Listener,
        enqueue_driver: Callable[[str], None],
    ) -> None:
        self._writer = writer
        self._index = index
        self._listener = listener
        self._enqueue_driver = enqueue_driver
        self._drivers: dict[str, _Driver] = {}
        self._nodes: dict[str, tuple[NodeRecord, GPUNodeRecord | None]] = {}
        self._stalls = StallDetector()

    def __contains__(self, operand: str) -> bool:
        return operand in self._drivers

    def set_drivers(
        self,
        uses: Collection[OperandUse],
        desired: Mapping[str, DesiredDriver],
        daemon_sets: Mapping[str, Mapping[str, DaemonSetRecord]],
    ) -> None:
        """Record which drivers there are, what the policy asks of them, and their DaemonSets."""
        known, self._drivers = self._drivers, {}
        for operand in (use.name for use in uses if use.role == "Driver"):
            driver = self._drivers[operand] = known.get(operand) or _Driver()
            driver.desired, driver.daemon_sets = desired.get(operand), daemon_sets.get(operand, {})
            builds = {id: daemon_set.build for id, daemon_set in driver.daemon_sets.items() if id}
            driver.planner.set_driver(driver.desired.spec if driver.desired else None, builds)
            if operand not in known:
                for name in self._nodes:
                    self._update_planner(operand, name)
            self._advance(operand)

    def set_node(self, name: str, node: NodeRecord | None, gpu_node: GPUNodeRecord | None) -> None:
        """Record a node's objects. `node` is None if it is gone, or the policy leaves it out."""
        _, old_gpu_node = self._nodes.pop(name, (None, None))
        if node:
            self._nodes[name] = node, gpu_node
        for operand in self._drivers:
            if self._update_planner(operand, name):
                self._advance(operand)
            could_roll_back = last_good_revision(operand, old_gpu_node)
            if could_roll_back and not (node and last_good_revision(operand, gpu_node)):
                self._enqueue_driver(operand)

    def pod_changed(self, old: OperandPod | None, new: OperandPod | None) -> None:
        """React to a change of any operand's pod, once the index has it."""
        self._stalls.pod_changed(old, new)
        for pod in filter(None, (old, new)):
            if pod.node and pod.component in map(image_pulls.component, self._drivers):
                self._listener.enqueue_node(pod.node)
            if pod.component in self._drivers:
                if self._update_planner(pod.component, pod.node):
                    self._advance(pod.component)
                if pod.node:
                    self._listener.enqueue_node(pod.node)
                if not self._index.has_pods(pod.component, pod.build):
                    self._enqueue_driver(pod.component)

    def revisions(self) -> dict[str, str]:
        """Return the revision of each driver whose settings are valid."""
        return {
            operand: driver.desired.spec.revision
            for operand, driver in self._drivers.items()
            if driver.desired
        }

    def revisions_on(self, name: str) -> dict[str, str]:
        """Return the revision of each driver that a node runs, or is on its way to."""
        return {
            operand: revision
            for operand, driver in self._drivers.items()
            if (node := driver.planner.node(name)) and not node.pinned
            if (revision := driver.planner.revision(name))
        }

    def progress(self) -> str:
        """Say which drivers are being rolled out, and how far each has come."""
        parts = ((operand, driver.planner.progress()) for operand, driver in self._drivers.items())
        return "; ".join(f"{operand}: {text}" for operand, text in parts if text)

    def for_node(self, name: str, healing: Healing | None, now: float) -> NodeDrivers:
        """Return what a node gets. Without `healing` there is no policy, and no pod is deleted."""
        builds, labels, held_back = [], {}, set()
        deletions: list[PodDeletion] = []
        delays: list[float] = []
        first_pull = ImagePull()
        for operand, driver in self._drivers.items():
            node = driver.planner.node(name)
            pull, spent_pull_pods = self._image_pull(operand, name, now)
            first_pull = first_pull if first_pull.image else pull
            deletions += spent_pull_pods
            if node is None:
                continue
            (record, gpu_node), choice = self._nodes[name], driver.planner.choice(name)
            label, info = BUILD_PREFIX + operand, driver.planner.builds.get(choice.build)
            if choice.build:
                labels[label] = choice.build
            if not node.deployed and not (info and record.labels.get(label) == choice.build):
                held_back.add(operand)
            if node.pinned:
                continue
            build = _spec_entry(operand, node, choice, info, gpu_node, pull)
            may_delete = healing is not None and healing.driver_restart and not node.read_only
            for key, pod in self._index.pods_of(operand, name).items():
                stall = self._stalls.check(
                    pod, build, healing or Healing(), now, may_delete=may_delete
                )
                build = _with_stall(build, pod, stall, now)
                deletions += _deletions(key, pod, stall)
                delays += filter(None, [stall.requeue_after])
            builds.append(build)
        return NodeDrivers(
            tuple(builds),
            labels,
            frozenset(held_back),
            tuple(deletions),
            first_pull,
            min(delays, default=None),
        )

    async def reconcile(
        self, operand: str, config_map: Callable[[str], ConfigMapRecord | None]
    ) -> None:
        """Write the DaemonSets of the builds that nodes need, and delete the others."""
        driver = self._drivers[operand]
        planner, desired, daemon_sets = driver.planner, driver.desired, driver.daemon_sets
        if desired is None:  # it is disabled, and leaves node by node as the budget allows
            gpu_nodes = (gpu_node for _, gpu_node in self._nodes.values())
            may_return = any(last_good_revision(operand, gpu_node) for gpu_node in gpu_nodes)
            if self._index.is_on_no_node(operand) and not may_return:
                for daemon_set in daemon_sets.values():
                    await self._writer.delete_daemon_set(daemon_set)
            return
        if not self._index.knows_all_nodes:
            return
        for id, rank in planner.proofs_to_record().items():
            await self._writer.annotate(daemon_sets[id], render.PROVEN, str(rank))
        if driver.desired is not desired:  # all was rendered anew meanwhile, and is queued again
            return
        builds = planner.builds_to_write()
        if (refused := driver.unwritten) and refused.revision == desired.spec.revision:
            builds.setdefault(refused.id, refused)
        for id, build in builds.items():
            driver.unwritten = build
            await self._writer.write_daemon_set(desired.render(build), daemon_sets.get(id))
            copy_name = render.config_copy_name(operand, build)
            if desired.config and id in daemon_sets and config_map(copy_name) is None:
                await self._writer.copy_config_map(desired.config, copy_name, daemon_sets[id])
        driver.unwritten = None
        for id, daemon_set in daemon_sets.items():
            unused = id not in planner.builds_to_keep() and not self._index.is_in_use(operand, id)
            if unused and driver.desired is desired:
                await self._writer.delete_daemon_set(daemon_set)

    def _image_pull(
        self, operand: str, name: str, now: float
    ) -> tuple[ImagePull, list[PodDeletion]]:
        """Return the image that a node's next build lacks, and the pull pods to delete."""
        driver, pull = self._drivers[operand], ImagePull()
        pods = self._index.pods_of(image_pulls.component(operand), name)
        node = driver.planner.node(name)
        next_build = _next_build(node, driver.planner.choice(name)) if node else ""
        gpu_node = self._nodes[name][1] if next_build in driver.planner.builds else None
        if gpu_node and gpu_node.status and gpu_node.status.ask:
            daemon_set = driver.daemon_sets[next_build]
            manifest = image_pulls.pull_pod(operand, daemon_set, name)
            key = "{namespace}/{name}".format(**manifest["metadata"])
            pod, image = pods.get(key), daemon_set.build.image
            if pod is None:
                pull = ImagePull(image, pod=manifest)
            elif not pod.pulled:
                rejection = f"the kubelet has rejected pod {key}, which was to pull {image}"
                pull = ImagePull(image, error=pod.stuck or rejection * pod.failed)
            retry_before = timestamp_at(now - image_pulls.RETRY_INTERVAL)
            if pod and (pod.pulled or not (pod.failed and pod.created < retry_before)):
                del pods[key]
        return pull, [PodDeletion(key, pod.uid) for key, pod in pods.items() if not pod.ending]

    def _update_planner(self, operand: str, name: str) -> bool:
        """Give a driver's planner a node's present state, and return whether that has changed."""
        planner, node = self._drivers[operand].planner, None
        if records := self._nodes.get(name):
            pods = self._index.pods_of(operand, name).values()
            node = driver_node(operand, *records, pods, planner.builds)
        return planner.set_node(name, node)

    def _advance(self, operand: str) -> None:
        """Let a driver's planner decide anew, and queue whatever that affects."""
        if not self._index.knows_all_nodes:  # half of the fleet might lack the canary
            return
        driver = self._drivers[operand]
        planner = driver.planner
        for name in planner.advance():
            self._listener.enqueue_node(name)
        plan = set(planner.builds_to_write()), planner.builds_to_keep(), planner.proofs_to_record()
        if plan != driver.last_plan:
            driver.last_plan = plan
            self._enqueue_driver(operand)
        self._listener.enqueue_policy_status()


def _next_build(node: DriverNode, choice: BuildChoice) -> str:
    """Return the id of the build that the node is about to start."""
    if choice.successor:
        return choice.successor.id
    return "" if node.deployed else choice.build


def _spec_entry(
    operand: str,
    node: DriverNode,
    choice: BuildChoice,
    info: BuildInfo | None,
    gpu_node: GPUNodeRecord | None,
    pull: ImagePull,
) -> Build:
    """Return a driver's entry for the GPUNode's `spec.builds`, but for the state of its pod."""
    successor, is_canary = choice.successor, node.last_good not in ("", node.revision)
    build = Build(
        operand,
        choice.build,
        version=info.version if info else "",
        digest=info.digest if info else "",
        successor=clip(f"{successor.image} (build {successor.id})") if successor else "",
        awaits=clip(choice.awaits),
        os=node.system.os,
        trial=(successor.id if successor else choice.build) if is_canary else "",
        revision=revision_of(info) if info else "",
        pull_error=clip(pull.error),
    )
    if (stored := stored_build(operand, gpu_node)) and stored.id == build.id:
        return replace(build, recreations=stored.recreations, recreated_at=stored.recreated_at)
    return build


def _with_stall(build: Build, pod: OperandPod, stall: Stall, now: float) -> Build:
    if pod.ready and not pod.ending:
        return replace(build, recreations=0, recreated_at="")
    if stall.attempt:
        build = replace(build, recreations=stall.attempt, recreated_at=timestamp_at(now))
    crashing = bool(stall.why) and not pod.ending and pod.problem in ("crash", "restarted")
    return replace(
        build, stalled=build.stalled or clip(stall.why), crashing=build.crashing or crashing
    )


def _deletions(key: str, pod: OperandPod, stall: Stall) -> Iterator[PodDeletion]:
    if stall.force:
        message = f"deleted pod {key} at once, since it did not terminate"
        yield PodDeletion(key, pod.uid, True, Event(True, "DriverPodDeleted", message))
    elif stall.attempt:
        message = f"deleted pod {key} to have it recreated (attempt {stall.attempt}): {stall.why}"
        yield PodDeletion(key, pod.uid, False, Event(True, "DriverPodRecreated", message))
