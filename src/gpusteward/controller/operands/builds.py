"""Chooses the build of one driver for each node, and the DaemonSets that this takes. No I/O.

The staged rollout (`controller.rollout`) says which revision a node is to run. This module finds
that revision's build for the node's system. Nodes that are alike are decided for together, so that
the cost of a change does not grow with the fleet.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import GPU_READY, find_condition
from gpusteward.api.labels import BUILD_PREFIX, STATE_LABEL
from gpusteward.api.node_operands import Build
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.cache.operands import OperandPod
from gpusteward.controller.node_spec import Role, is_paused, role
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.driver_spec import BuildInfo, build_for
from gpusteward.controller.operands.operating_systems import System, system_of
from gpusteward.vendors.common.operands import DriverSpec

_UNKNOWN_OS = (
    "its operating system to be known: set the labels system-os_release.ID and .VERSION_ID "
    "under feature.node.kubernetes.io, as Node Feature Discovery does"
)


@dataclass(frozen=True, slots=True)
class DriverNode:
    """All that decides the build of a node that runs the driver, or is about to."""

    system: System
    build: str = ""  # the id of the build that it runs, or was last told that it would get
    deployed: bool = False  # it has the driver's label or pod, so its build must stay as it is
    loaded: bool = False  # it is not deployed, but pods use that build's modules
    pinned: bool = False  # an administrator has labelled it, and its agent has no say
    revision: str = ""  # the one that the rollout has given it, if any yet
    last_good: str = ""  # the revision that it may have to return to
    read_only: bool = False
    proves_build: bool = False  # it shows success, with GPUs proven on this build


@dataclass(frozen=True, slots=True)
class BuildChoice:
    """The build that a node has now, and the one that is to replace it."""

    build: str  # empty if there is none for the node
    successor: BuildInfo | None = None
    awaits: str = ""


def driver_node(
    operand: str,
    node: NodeRecord,
    gpu_node: GPUNodeRecord | None,
    pods: Collection[OperandPod],
    builds: Mapping[str, BuildInfo],
) -> DriverNode | None:
    """Return a node's state for one driver; None if it has no use for it, as with a host driver."""
    if role(node, gpu_node) is not Role.MANAGED:
        return None
    stored = stored_build(operand, gpu_node)
    spec, report = (
        (gpu_node or GPUNodeRecord()).spec,
        (gpu_node and gpu_node.status) or AgentReport(),
    )
    labelled, listed = operand in node_labels.labelled(node), operand in (report.operands or ())
    deployed = labelled or bool(pods) or (listed and operand in spec.deployed)
    # Between two builds the agent lists neither, but it has a step left, or a disruption request.
    planned = any(operand in step.operands for step in report.steps)
    between = stored is not None and (report.ask is not None or report.operands is None)
    in_spec = any(use.name == operand for use in spec.operands)
    allowed = in_spec or not node_labels.opt_out(node, operand)
    if not (labelled or (allowed and (deployed or listed or planned or between))):
        return None

    stored = stored or Build(operand)
    label, build = node.labels.get(BUILD_PREFIX + operand), stored.id
    if deployed and not (label and build and operand in spec.deployed):
        build = label or next((pod.build for pod in pods), build)
    loaded = "" if deployed else _loaded_build(stored, report, builds)
    build = loaded or build
    gpu_ready = find_condition(report.conditions, GPU_READY)
    works = (
        report.state == node.labels.get(STATE_LABEL) == "success"
        and any(pod.ready and pod.build == build and not pod.ending for pod in pods)
        and (gpu_ready is not None and gpu_ready.holds)
    )
    answered = gpu_node is not None and gpu_node.is_answered(node) and stored.id == build
    return DriverNode(
        system_of(node, stored.os or (builds[build].os if build in builds else "")),
        build,
        deployed=deployed,
        loaded=bool(loaded),
        pinned=node_labels.is_pinned(node, operand),
        revision=spec.rollout.drivers.get(operand, ""),
        last_good=last_good_revision(operand, gpu_node),
        read_only=is_paused(node) or spec.observe_only,
        proves_build=answered and works and not spec.rollout.last_good,
    )


def stored_build(operand: str, gpu_node: GPUNodeRecord | None) -> Build | None:
    """Return a driver's entry in the GPUNode's spec."""
    builds = gpu_node.spec.builds if gpu_node else ()
    return next((build for build in builds if build.operand == operand), None)


def last_good_revision(operand: str, gpu_node: GPUNodeRecord | None) -> str:
    """Return the revision of a driver that a canary would be rolled back to."""
    last_good = gpu_node.spec.rollout.last_good if gpu_node else None
    return last_good.revision.drivers.get(operand, "") if last_good else ""


def revision_of(build: BuildInfo) -> str:
    """Return a build's revision, or its id if its DaemonSet has lost the annotation."""
    return build.revision or build.id


def _loaded_build(stored: Build, report: AgentReport, builds: Mapping[str, BuildInfo]) -> str:
    """Return the build whose modules are still loaded and in use, although its pod is gone.

    Any other build would have to wait for the GPUs to be drained, with no driver pod meanwhile.
    """
    digests = {driver.digest for driver in report.drivers if driver.digest}
    loaded = next((id for id, build in builds.items() if build.digest in digests), "")
    in_use = report.ask is not None and not report.ask.begun
    return loaded if in_use or (stored.id == loaded and not stored.successor) else ""


class BuildPlanner:
    """Holds the state of every node for one driver, and decides their builds."""

    def __init__(self) -> None:
        self.builds: Mapping[str, BuildInfo] = {}  # those that have a DaemonSet, by id
        self._spec: DriverSpec | None = None  # None: no new build is made
        self._revision = ""
        self._targets: dict[System, BuildInfo | None] = {}
        self._nodes: dict[str, DriverNode] = {}
        self._groups: dict[DriverNode, dict[str, None]] = {}  # the names of nodes that are alike
        # A node cannot start a build before its DaemonSet exists, so the DaemonSet's arrival
        # concerns the node even when the choice is the same.
        self._choices: dict[DriverNode, tuple[BuildChoice, BuildInfo | None]] = {}
        self._new_proofs: set[str] = set()  # builds that have worked, and are not annotated yet

    def set_driver(self, spec: DriverSpec | None, builds: Mapping[str, BuildInfo]) -> None:
        """Record what the policy asks for, and the builds that have a DaemonSet."""
        if spec != self._spec:
            self._spec, self._revision = spec, spec.revision if spec else ""
            self._targets = {}
        self.builds = builds

    def set_node(self, name: str, node: DriverNode | None) -> bool:
        """Record a node's state, and return whether it has changed."""
        if (before := self._nodes.get(name)) == node:
            return False
        if before:
            del self._nodes[name], self._groups[before][name]
            if not self._groups[before]:
                del self._groups[before]
        if node:
            self._nodes[name] = node
            self._groups.setdefault(node, {})[name] = None
        return True

    def node(self, name: str) -> DriverNode | None:
        return self._nodes.get(name)

    def advance(self) -> set[str]:
        """Decide anew, and return the names of the nodes that must be reconciled."""
        proofs = self._new_proofs | {node.build for node in self._groups if node.proves_build}
        self._new_proofs = {id for id in proofs if id in self.builds and not self.builds[id].proven}
        before, self._choices = self._choices, {}
        for node in self._groups:
            choice = self._choose(node)
            self._choices[node] = choice, self.builds.get(choice.build)
        changed = (node for node, choice in self._choices.items() if before.get(node) != choice)
        return {name for node in changed for name in self._groups[node]}

    def choice(self, name: str) -> BuildChoice:
        return self._choose(self._nodes[name])

    def revision(self, name: str) -> str:
        """Return the revision that a node runs, or is on its way to."""
        node = self._nodes[name]
        destination = self._destination(node)
        return revision_of(destination) if destination else node.revision or self._revision

    def builds_to_write(self) -> dict[str, BuildInfo]:
        """Return the builds of the present revision that nodes have or need."""
        builds = {}
        for node in self._groups:
            if current := self._current(node):
                builds[current.id] = current
            if not (current and node.deployed) and (target := self._target(node)):
                builds[target.id] = target
        return builds

    def builds_to_keep(self) -> set[str]:
        """Return the ids of the builds whose DaemonSets must stay."""
        ids = {node.build for node in self._groups} | self.builds_to_write().keys()
        for node in self._groups:
            builds = [self._destination(node), self._existing(node, node.last_good)]
            if not self._is_proven(self._target(node)):
                builds.append(self._last_proven(node))
            ids |= {build.id for build in builds if build}
        return ids

    def proofs_to_record(self) -> dict[str, int]:
        """Return the new value of `proven` for each build that needs one.

        A revision that the policy has gone back to becomes the last proven one again.
        """
        others = (build for build in self.builds.values() if build.revision != self._revision)
        newest = max((build.proven for build in others), default=0)
        outranked = (
            build.id
            for build in self.builds.values()
            if build.revision == self._revision and 0 < build.proven <= newest
        )
        return dict.fromkeys(sorted({*self._new_proofs, *outranked}), newest + 1)

    def progress(self) -> str:
        """Say how far the rollout has come; nothing once every node runs the present revision."""
        groups = [(node, len(alike)) for node, alike in self._groups.items() if not node.pinned]
        outdated = sum(size for node, size in groups if node.deployed and not self._current(node))
        total = sum(size for _, size in groups)
        return f"{outdated} of {total} nodes run an older build" if self._spec and outdated else ""

    def _choose(self, node: DriverNode) -> BuildChoice:
        if node.loaded:
            return BuildChoice(node.build)
        destination = self._destination(node)
        starts_anew = not node.deployed or (node.pinned and node.build not in self.builds)
        if destination is None:
            awaits = _UNKNOWN_OS if self._spec else ""
            return BuildChoice("" if starts_anew else node.build, awaits=awaits)
        if starts_anew:
            return BuildChoice(destination.id)
        # If the DaemonSet is refused, the policy's status says so.
        if node.pinned or destination.id == node.build or destination.id not in self.builds:
            return BuildChoice(node.build)
        return BuildChoice(node.build, destination)

    def _destination(self, node: DriverNode) -> BuildInfo | None:
        """Return the build that the node is to run."""
        target, running = self._target(node), self.builds.get(node.build)
        revision = node.revision or (revision_of(running) if running and node.deployed else "")
        if self._spec and revision == self._revision:
            return (self._current(node) if node.deployed else None) or target
        if existing := self._existing(node, revision):
            return existing
        # The node is new, or has booted into a system that its revision was never built for.
        if not self._spec:
            fitting = (build for build in self.builds.values() if build.fits(node.system))
            best = max(fitting, key=lambda build: (build is running, build.proven), default=None)
            return running if node.deployed else best
        return target if self._is_proven(target) else self._last_proven(node) or target

    def _target(self, node: DriverNode) -> BuildInfo | None:
        """Return the build of the present revision for the node's system."""
        if self._spec and node.system not in self._targets:
            self._targets[node.system] = build_for(self._spec, node.system)
        return self._targets.get(node.system)

    def _current(self, node: DriverNode) -> BuildInfo | None:
        """Return the node's build if that is of the present revision, and right for its system."""
        target, running = self._target(node), self.builds.get(node.build)
        if target and target.id == node.build:
            return running or target
        if running and running.revision == self._revision and running.fits(node.system):
            return running
        return None

    def _existing(self, node: DriverNode, revision: str) -> BuildInfo | None:
        """Return the build of a revision that suits the node, if it has a DaemonSet."""
        builds = (build for build in self._suitable(node) if revision_of(build) == revision)
        return max(builds, key=lambda build: build.id == node.build, default=None)

    def _last_proven(self, node: DriverNode) -> BuildInfo | None:
        """Return the most recently proven build of an earlier revision that suits the node."""
        earlier = (
            build
            for build in self._suitable(node)
            if build.proven and build.revision != self._revision
        )
        return max(earlier, key=lambda build: build.proven, default=None)

    def _suitable(self, node: DriverNode) -> Iterator[BuildInfo]:
        for build in self.builds.values():
            if build.fits(node.system) and (build.id == node.build or build.os == node.system.os):
                yield build

    def _is_proven(self, build: BuildInfo | None) -> bool:
        existing = self.builds.get(build.id) if build else None
        return bool(existing and existing.proven)
