"""Which build of one driver each node has, and which DaemonSets that takes. No I/O.

The staged rollout says which revision a node is to run. This finds that revision's build for the
node's system. Nodes that are alike are decided for together, which keeps the cost of a change from
growing with the fleet.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from gpusteward.controller.operands.driver_spec import ORIGINAL, BuildInfo, DriverSpec, build_for
from gpusteward.controller.operands.operating_systems import System

_UNKNOWN_OS = (
    "its operating system to be known: set the labels system-os_release.ID and .VERSION_ID "
    "under feature.node.kubernetes.io, as Node Feature Discovery does"
)


@dataclass(frozen=True, slots=True)
class DriverNode:
    """A node that runs the driver, or is about to."""

    system: System
    build: str = ""  # that it runs, or was last told that it would get
    deployed: bool = False  # so its build must stay as it is
    loaded: bool = False  # it is not deployed, but pods use that build's modules
    foreign: bool = False  # an administrator has labelled it, and its agent has no say
    revision: str = ""  # that the rollout has given it; empty if none has been yet
    last_good: str = ""  # the revision that it may have to return to
    read_only: bool = False
    unpulled: bool = False  # its pod has never had its image
    proves: bool = False  # it shows success, with GPUs proven on this build


@dataclass(frozen=True, slots=True)
class BuildChoice:
    build: str  # empty if there is none for the node
    successor: BuildInfo | None = None
    awaits: str = ""


def revision_of(build: BuildInfo) -> str:
    """An original whose settings are not known has no revision, and goes by its id."""
    return build.revision or build.id


class BuildPlanner:
    def __init__(self) -> None:
        self.builds: Mapping[str, BuildInfo] = {}  # those that have a DaemonSet
        self._recipe: DriverSpec | None = None  # None: no build is made
        self._revision = ""
        self._targets: dict[System, BuildInfo | None] = {}
        self._members: dict[str, DriverNode] = {}
        self._groups: dict[DriverNode, dict[str, None]] = {}
        # A node cannot start a build before its DaemonSet is there, so that is news to it even
        # when the decision is the same.
        self._decided: dict[DriverNode, tuple[BuildChoice, BuildInfo | None]] = {}
        self._proofs: set[str] = set()  # seen, and not on their DaemonSets yet

    def aim(self, recipe: DriverSpec | None, builds: Mapping[str, BuildInfo]) -> None:
        if recipe != self._recipe:
            self._recipe, self._revision = recipe, recipe.revision if recipe else ""
            self._targets = {}
        self.builds = builds

    def note(self, node: str, member: DriverNode | None) -> bool:
        """Return whether this is news."""
        if (before := self._members.get(node)) == member:
            return False
        if before:
            del self._members[node], self._groups[before][node]
            if not self._groups[before]:
                del self._groups[before]
        if member:
            self._members[node] = member
            self._groups.setdefault(member, {})[node] = None
        return True

    def member(self, node: str) -> DriverNode | None:
        return self._members.get(node)

    def advance(self) -> set[str]:
        """Take in what `aim` and `note` were told. Return the nodes that this has news for."""
        self._proofs |= {member.build for member in self._groups if member.proves}
        self._proofs = {id for id in self._proofs if id in self.builds and not self._proven(id)}
        decisions = {member: self._decide(member) for member in self._groups}
        before = self._decided
        self._decided = {key: (it, self.builds.get(it.build)) for key, it in decisions.items()}
        changed = (key for key, decided in self._decided.items() if before.get(key) != decided)
        return {node for member in changed for node in self._groups[member]}

    def decision(self, node: str) -> BuildChoice:
        return self._decide(self._members[node])

    def revision(self, node: str) -> str:
        """Return the revision that a node runs, or is on its way to."""
        member = self._members[node]
        destination = self._destination(member)
        return revision_of(destination) if destination else member.revision or self._revision

    def wanted(self) -> dict[str, BuildInfo]:
        """Return the builds of the present revision that nodes have or need."""
        wanted = {}
        for member in self._groups:
            current = self._current(member)
            if current:
                wanted[current.id] = current
            if not (current and member.deployed) and (target := self._target(member)):
                wanted[target.id] = target
        return wanted

    def needed(self) -> set[str]:
        """Return the builds whose DaemonSets must stay."""
        needed = {member.build for member in self._groups} | self.wanted().keys()
        for member in self._groups:
            kept = [self._destination(member), self._older(member, member.last_good)]
            if not self._proven(self._target(member)):
                kept.append(self._last_proven(member))
            needed |= {build.id for build in kept if build}
        return needed

    def proofs(self) -> dict[str, int]:
        """Return the proofs to record. A revision that is gone back to is the last proven again."""
        others = (build for build in self.builds.values() if build.revision != self._revision)
        newest = max((build.proven for build in others), default=0)
        outranked = (
            build.id
            for build in self.builds.values()
            if build.revision == self._revision and 0 < build.proven <= newest
        )
        return dict.fromkeys(sorted({*self._proofs, *outranked}), newest + 1)

    def progress(self) -> str:
        """Say how far it has come; nothing once every node runs the present revision."""
        groups = [(it, len(nodes)) for it, nodes in self._groups.items() if not it.foreign]
        left = sum(size for member, size in groups if member.deployed and not self._current(member))
        total = sum(size for _, size in groups)
        return f"{left} of {total} nodes run an older build" if self._recipe and left else ""

    def _decide(self, member: DriverNode) -> BuildChoice:
        if member.loaded:
            return BuildChoice(member.build)
        destination = self._destination(member)
        if not member.deployed or (member.foreign and member.build not in self.builds):
            if destination is None:
                return BuildChoice("", awaits=_UNKNOWN_OS if self._recipe else "")
            return BuildChoice(destination.id)
        if destination is None:
            return BuildChoice(member.build, awaits=_UNKNOWN_OS if self._recipe else "")
        # If the DaemonSet is refused, the policy's status says so.
        if member.foreign or destination.id == member.build or destination.id not in self.builds:
            return BuildChoice(member.build)
        return BuildChoice(member.build, destination)

    def _destination(self, member: DriverNode) -> BuildInfo | None:
        """Return the build that the node is to run."""
        target, held = self._target(member), self.builds.get(member.build)
        revision = member.revision or (revision_of(held) if held and member.deployed else "")
        if self._recipe and revision == self._revision:
            return (self._current(member) if member.deployed else None) or target
        if older := self._older(member, revision):
            return older
        # It is new, or has booted into a system that its revision was never built for.
        if not self._recipe:
            fitting = (build for build in self.builds.values() if build.fits(member.system))
            best = max(fitting, key=lambda build: (build is held, build.proven), default=None)
            return held if member.deployed else best
        return target if self._proven(target) else self._last_proven(member) or target

    def _target(self, member: DriverNode) -> BuildInfo | None:
        if self._recipe and member.system not in self._targets:
            self._targets[member.system] = build_for(self._recipe, member.system)
        return self._targets.get(member.system)

    def _current(self, member: DriverNode) -> BuildInfo | None:
        """Return the node's build if that is of the present revision, and right for its system."""
        target, held = self._target(member), self.builds.get(member.build)
        if target and target.id == member.build:
            return held or target
        if not (held and held.revision == self._revision and held.fits(member.system)):
            return None
        # The original has the tag as written, which may only exist with a suffix.
        return None if member.unpulled and target and target.image != held.image else held

    def _older(self, member: DriverNode, revision: str) -> BuildInfo | None:
        """Return the DaemonSet that there is of a revision for the node, if any."""
        fitting = (
            build
            for build in self.builds.values()
            if revision_of(build) == revision and build.fits(member.system)
            if build.id in (member.build, ORIGINAL) or build.os == member.system.os
        )
        return max(fitting, key=lambda build: build.id == member.build, default=None)

    def _last_proven(self, member: DriverNode) -> BuildInfo | None:
        def is_for_it(build: BuildInfo) -> bool:
            if build.id != ORIGINAL:
                return build.os == member.system.os or build.id == member.build
            peers = (peer for peer in self._groups if peer.system.os == member.system.os)
            return any(peer.build == ORIGINAL or peer.last_good for peer in peers)

        older = (
            build
            for build in self.builds.values()
            if build.proven and build.revision != self._revision
            if build.fits(member.system) and is_for_it(build)
        )
        return max(older, key=lambda build: build.proven, default=None)

    def _proven(self, build: BuildInfo | str | None) -> bool:
        found = self.builds.get(build.id if isinstance(build, BuildInfo) else build or "")
        return bool(found and found.proven)
