"""Keeps each driver's builds: their DaemonSets, the rollout between them, and their pods."""

import dataclasses
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.api.change import Build, OperandUse
from gpusteward.api.meta import clip, timestamp
from gpusteward.api.operand import BUILD_PREFIX
from gpusteward.api.policy import Healing
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.cache.operands import ConfigMapRecord, DaemonSetRecord, OperandPod
from gpusteward.controller.events import Event
from gpusteward.controller.operands import image_pulls, original, render, stalls
from gpusteward.controller.operands.builds import BuildChoice, BuildPlanner, DriverNode, revision_of
from gpusteward.controller.operands.driver_spec import ORIGINAL, BuildInfo, DriverSpec, original_of
from gpusteward.controller.operands.members import last_good_revision, member_of, stored_build
from gpusteward.controller.operands.node_labels import PULL_RETRY, Deletion, Placement
from gpusteward.controller.operands.pod_index import PodIndex
from gpusteward.controller.operands.writer import Writer
from gpusteward.vendors.common.pod_templates import Object


@dataclass(frozen=True)
class DesiredDriver:
    """What the policy wants of one driver."""

    recipe: DriverSpec
    render: Callable[[BuildInfo], Object]
    plain: Object  # its pod's spec as it was rendered before there were builds
    config: ConfigMapRecord | None = None  # of a user's own driver; each build mounts a copy


@dataclass
class _Driver:
    rollout: BuildPlanner = field(default_factory=BuildPlanner)
    aim: DesiredDriver | None = None
    found: Mapping[str, DaemonSetRecord] = field(default_factory=dict)  # by build
    work: object = None  # what its DaemonSets depend on, besides the two above
    # Tried again even once no node asks for it, or a refusal would come and go with the nodes.
    unwritten: BuildInfo | None = None


@dataclass(frozen=True, slots=True)
class _Node:
    node: NodeRecord
    gpu_node: GPUNodeRecord | None


@dataclass(frozen=True)
class _Pull:
    image: str = ""  # empty: nothing is left to pull
    error: str = ""
    pod: Object | None = None  # if it has yet to be created


class DriverReconciler:
    def __init__(
        self,
        writer: Writer,
        census: PodIndex,
        node_changed: Callable[[str], None],
        driver_changed: Callable[[str], None],
        status_changed: Callable[[], None],
    ) -> None:
        self._writer = writer
        self._census = census
        self._node_changed = node_changed
        self._driver_changed = driver_changed
        self._status_changed = status_changed
        self._drivers: dict[str, _Driver] = {}
        self._nodes: dict[str, _Node] = {}
        # By a pod's uid. A new leader starts these clocks again, which only delays a recreation.
        self._troubles: dict[str, tuple[str, float]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._drivers

    def plan(
        self,
        uses: Collection[OperandUse],
        aims: Mapping[str, DesiredDriver],
        found: Mapping[str, Mapping[str, DaemonSetRecord]],
    ) -> None:
        known, self._drivers = self._drivers, {}
        for name in (use.name for use in uses if use.role == "Driver"):
            driver = self._drivers[name] = known.get(name) or _Driver()
            driver.aim, driver.found = aims.get(name), found.get(name, {})
            builds = {id: each.build for id, each in driver.found.items()}
            # Until the original keeps off labelled nodes, a build would be a second pod there.
            unfenced = ORIGINAL in builds and not driver.found[ORIGINAL].is_build
            driver.rollout.aim(driver.aim.recipe if driver.aim and not unfenced else None, builds)
            if name not in known:
                for node in self._nodes:
                    self._enrol(name, node)
            self._advance(name)

    def note(self, name: str, node: NodeRecord | None, gpu_node: GPUNodeRecord | None) -> None:
        before = self._nodes.pop(name, None)
        if node:
            self._nodes[name] = _Node(node, gpu_node)
        for operand in self._drivers:
            if self._enrol(operand, name):
                self._advance(operand)
            was_kept = before and last_good_revision(operand, before.gpu_node)
            if was_kept and not (node and last_good_revision(operand, gpu_node)):
                self._driver_changed(operand)

    def revisions(self) -> dict[str, str]:
        """Return the revision of each driver's settings, if they can be rendered."""
        return {name: it.aim.recipe.revision for name, it in self._drivers.items() if it.aim}

    def revisions_on(self, node: str) -> dict[str, str]:
        """Return the revision of each driver that a node runs, or is on its way to."""
        return {
            name: revision
            for name, driver in self._drivers.items()
            if (member := driver.rollout.member(node)) and not member.foreign
            if (revision := driver.rollout.revision(node))
        }

    def pod_changed(self, old: OperandPod | None, new: OperandPod | None) -> None:
        if old and not (new and new.uid == old.uid and new.trouble and not new.ready):
            self._troubles.pop(old.uid, None)
        for pod in filter(None, (old, new)):
            if pod.node and pod.component in map(image_pulls.component, self._drivers):
                self._node_changed(pod.node)
            if pod.component in self._drivers:
                if self._enrol(pod.component, pod.node):
                    self._advance(pod.component)
                if pod.node:
                    self._node_changed(pod.node)
                if not self._census.has_pods(pod.component, pod.build):
                    self._driver_changed(pod.component)

    def progress(self) -> str:
        """Say which rollouts are under way, and how far they have come."""
        parts = ((name, each.rollout.progress()) for name, each in self._drivers.items())
        return "; ".join(f"{name}: {text}" for name, text in parts if text)

    def placement(self, name: str, healing: Healing | None) -> Placement:
        """Without `healing` there is no policy, and no pod is touched."""
        builds, labels, held_back = [], {}, set()
        deletions: list[Deletion] = []
        delays: list[float] = []
        pull = _Pull()
        for operand, driver in self._drivers.items():
            member = driver.rollout.member(name)
            own_pull, outdated = self._pull(operand, name, member)
            pull, deletions = pull if pull.image else own_pull, deletions + outdated
            if member is None:
                continue
            decision, key = driver.rollout.decision(name), BUILD_PREFIX + operand
            node, info = self._nodes[name], driver.rollout.builds.get(decision.build)
            if decision.build not in ("", ORIGINAL):
                labels[key] = decision.build
            if not member.deployed and not (info and node.node.labels.get(key) == labels.get(key)):
                held_back.add(operand)
            if member.foreign:
                continue
            destination = decision.successor.id if decision.successor else decision.build
            build = Build(
                operand,
                decision.build,
                version=info.version if info else "",
                digest=info.digest if info else "",
                successor=_described(decision.successor),
                awaits=clip(decision.awaits),
                os=member.system.os,
                trial=destination if member.last_good not in ("", member.revision) else "",
                revision=revision_of(info) if info else "",
                pull_error=clip(own_pull.error),
            )
            if (stored := stored_build(operand, node.gpu_node)) and stored.id == build.id:
                build = replace(
                    build, recreations=stored.recreations, recreated_at=stored.recreated_at
                )
            act = healing is not None and healing.driver_restart and not member.read_only
            for key, pod in self._census.pods_of(operand, name).items():
                stall = self._judge(pod, build, healing or Healing(), act=act)
                build = _with_stall(build, pod, stall)
                deletions += _deletions(key, pod, stall)
                delays += filter(None, [stall.look_again_in])
            builds.append(build)
        return Placement(
            tuple(builds),
            labels,
            frozenset(held_back),
            tuple(deletions),
            min(delays, default=None),
            pulling=pull.image,
            pull_error=pull.error,
            pull_pods=(pull.pod,) if pull.pod else (),
        )

    def _pull(
        self, operand: str, name: str, member: DriverNode | None
    ) -> tuple[_Pull, list[Deletion]]:
        """Return what the node's next build still lacks, and the pull pods that are done with."""
        driver, pods = (
            self._drivers[operand],
            self._census.pods_of(image_pulls.component(operand), name),
        )
        coming = _coming(member, driver.rollout.decision(name)) if member else ""
        gpu_node = self._nodes[name].gpu_node if member else None
        asks = bool(gpu_node and gpu_node.status and gpu_node.status.ask)
        pull = _Pull()
        if asks and (daemon_set := driver.found.get(coming)):
            wanted = image_pulls.pull_pod(operand, daemon_set, name)
            key = "{namespace}/{name}".format(**wanted["metadata"])
            pod, image = pods.get(key), daemon_set.build.image
            if pod is None:
                pull = _Pull(image, pod=wanted)
            elif not pod.pulled:
                rejection = f"the kubelet has rejected pod {key}, which was to pull {image}"
                pull = _Pull(image, error=pod.stuck or rejection * pod.failed)
            retry = pod and pod.failed and pod.created < timestamp(later_by=-PULL_RETRY)
            if pod and (pod.pulled or not retry):
                del pods[key]
        return pull, [Deletion(key, pod.uid, False) for key, pod in pods.items() if not pod.ending]

    async def converge(
        self, name: str, config_map: Callable[[str], ConfigMapRecord | None]
    ) -> None:
        driver = self._drivers[name]
        rollout, aim, found = driver.rollout, driver.aim, driver.found
        if aim is None:  # it is retired, and leaves node by node as the budget allows
            may_return = any(last_good_revision(name, it.gpu_node) for it in self._nodes.values())
            for each in found.values() if self._census.nowhere(name) and not may_return else ():
                await self._writer.remove_daemon_set(each)
            return
        if (first := found.get(ORIGINAL)) and not first.is_build:
            same = original.is_same_driver(first.pod, aim.plain, aim.recipe)
            info = original_of(aim.recipe) if same else first.build
            affinity = original.fenced(first.pod.get("affinity", {}), name)
            await self._writer.adopt(first, render.build_notes(info), affinity)
            return
        if not self._census.nodes_known:
            return
        for id, rank in rollout.proofs().items():
            await self._writer.annotate(found[id], render.PROVEN, str(rank))
        if driver.aim is not aim:  # all has been planned anew meanwhile, and is queued again
            return
        wanted = rollout.wanted()
        if (refused := driver.unwritten) and refused.revision == aim.recipe.revision:
            wanted.setdefault(refused.id, refused)
        for id, info in wanted.items():
            driver.unwritten = info
            await self._writer.keep_daemon_set(aim.render(info), found.get(id))
            copy_name = render.config_copy_name(name, info)
            if aim.config and id in found and config_map(copy_name) is None:
                await self._writer.copy_config(aim.config, copy_name, found[id])
        driver.unwritten = None
        for id, each in found.items():
            unused = id not in rollout.needed() and not self._census.is_in_use(name, id)
            if unused and driver.aim is aim:
                await self._writer.remove_daemon_set(each)

    def _enrol(self, operand: str, name: str) -> bool:
        rollout, member = self._drivers[operand].rollout, None
        if known := self._nodes.get(name):
            pods = self._census.pods_of(operand, name).values()
            member = member_of(operand, known.node, known.gpu_node, pods, rollout.builds)
        return rollout.note(name, member)

    def _advance(self, name: str) -> None:
        if not self._census.nodes_known:  # half of the fleet might lack the canary
            return
        driver = self._drivers[name]
        for node in driver.rollout.advance():
            self._node_changed(node)
        work = driver.rollout.wanted().keys(), driver.rollout.needed(), driver.rollout.proofs()
        if work != driver.work:
            driver.work = work
            self._driver_changed(name)
        self._status_changed()

    def _judge(self, pod: OperandPod, build: Build, healing: Healing, *, act: bool) -> stalls.Stall:
        now = time.time()
        trouble, since = self._troubles.get(pod.uid, ("", now))
        if pod.trouble == "restarted":  # as it is after every reboot, too
            pod = dataclasses.replace(pod, trouble="crash" if trouble == "crash" else "")
        # Between two failures of a pull, the kubelet may show the container as being created.
        if not trouble or trouble == "starting" != pod.trouble:
            since = now
        if not trouble or pod.trouble != "starting":
            trouble = pod.trouble
        if pod.trouble and not pod.ready:
            self._troubles[pod.uid] = trouble, since
        else:
            self._troubles.pop(pod.uid, None)
        return stalls.judge(pod, now - since, build, healing, now, act=act)


def _coming(member: DriverNode, decision: BuildChoice) -> str:
    """Return the build that the node is about to start."""
    if decision.successor:
        return decision.successor.id
    return "" if member.deployed else decision.build


def _described(build: BuildInfo | None) -> str:
    return clip(f"{build.image} (build {build.id})") if build else ""


def _with_stall(build: Build, pod: OperandPod, stall: stalls.Stall) -> Build:
    if pod.ready and not pod.ending:
        return replace(build, recreations=0, recreated_at="")
    if stall.attempt:
        build = replace(build, recreations=stall.attempt, recreated_at=timestamp())
    crashing = bool(stall.why) and not pod.ending and pod.trouble in ("crash", "restarted")
    return replace(
        build, stalled=build.stalled or clip(stall.why), crashing=build.crashing or crashing
    )


def _deletions(key: str, pod: OperandPod, stall: stalls.Stall) -> Iterator[Deletion]:
    if stall.force:
        message = f"deleted pod {key} at once, since it did not terminate"
        yield Deletion(key, pod.uid, True, Event(True, "DriverPodDeleted", message))
    elif stall.attempt:
        message = f"deleted pod {key} to have it recreated (attempt {stall.attempt}): {stall.why}"
        yield Deletion(key, pod.uid, False, Event(True, "DriverPodRecreated", message))
