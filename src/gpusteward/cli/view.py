"""A cluster at one moment, and how far each node is with its present request. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from gpusteward.api import names
from gpusteward.api.change import Build, VgpuRequest
from gpusteward.api.configs import MigRequest, PartitionRequest, SharingRequest
from gpusteward.api.meta import find_condition
from gpusteward.api.names import NO_AGENT, NO_REPORT
from gpusteward.api.node import GPUNode, NodeSpec, NodeStatus, State
from gpusteward.api.policy_status import PolicyStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.api.rollout import Halt
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, requested_spec
from gpusteward.controller.node_status import counts_differ
from gpusteward.controller.operands.driver_spec import DriverSpec, build_for
from gpusteward.controller.operands.operating_systems import system_of
from gpusteward.controller.rollout.settings import revision_of, settings_of, touches_purpose

NO_POLICY = "there is no GPUPolicy, so no node is looked at; create one named default"
# Only a command can see the first of these reasons. The controller gives the other two as well.
NO_CONTROLLER = "AwaitingController"


class Progress(NamedTuple):
    state: State
    reason: str
    message: str
    since: str = ""


_UNREPORTED = Progress("pending", NO_REPORT, "waiting for the agent to report")
_NOT_TAKEN_UP = Progress("pending", NO_CONTROLLER, "waiting for the controller to take it up")
# These settings come from ConfigMaps or from the controller's environment, which may be unreadable.
_UNCOMPARED = (
    "driver.",
    *(f"purpose.{name}" for name in ("vgpu", "mig", "partitions", "sharing", "naming")),
    "purpose.allocation",
)


@dataclass(frozen=True)
class Drivers:
    """The policy's drivers, by operand. Only `plan` reads them."""

    recipes: dict[str, DriverSpec] = field(default_factory=dict)
    invalid: dict[str, str] = field(default_factory=dict)  # why its settings cannot work
    unknown: dict[str, str] = field(default_factory=dict)  # why this command cannot tell


@dataclass(frozen=True)
class ClusterView:
    nodes: Mapping[str, NodeRecord]
    gpu_nodes: Mapping[str, GPUNode]
    catalog: Catalog  # if it has no operands, each GPUNode's own count
    namespace: str = "gpusteward"
    controller_absence: str = ""
    status: PolicyStatus = field(default_factory=PolicyStatus)
    annotations: Mapping[str, str] = field(default_factory=dict)  # the policy's
    drivers: Drivers = field(default_factory=Drivers)

    def relabelled(
        self, changes: Mapping[str, str | None], only: Collection[str] | None = None
    ) -> "ClusterView":
        def changed(node: NodeRecord) -> NodeRecord:
            labels = {k: v for k, v in {**node.labels, **changes}.items() if v is not None}
            pairs = [pair for pair in node.pairs if pair.partition("=")[0] not in changes]
            pairs += (f"{key}={value}" for key, value in changes.items() if value is not None)
            return replace(node, labels=labels, pairs=tuple(pairs))

        chosen = self.nodes if only is None else only
        return replace(self, nodes={**self.nodes, **{n: changed(self.nodes[n]) for n in chosen}})

    def request(self, name: str) -> NodeSpec:
        """Return what the policy and the labels ask of a node, before any of it is held back."""
        node, spec = self.nodes[name], self.gpu_nodes[name].spec
        catalog = replace(self.catalog, operands=self.catalog.operands or spec.operands)
        if catalog.policy and not node.is_selected_by(catalog.policy):
            return spec  # it is about to be left as it is
        request = requested_spec(node, GPUNodeRecord(spec=spec), catalog) or spec
        builds = (self._with_successor(build, node, spec) for build in spec.builds)
        return structs.replace(request, builds=tuple(builds))

    def halts_holding(self, name: str) -> list[Halt]:
        """Return the halts that keep a node from its present request.

        Its GPUNode may still tell of one that a new label or edit has ended.
        """
        policy, rollout = self.catalog.policy, self.gpu_nodes[name].spec.rollout
        if not (policy and (rollout.halted or rollout.rollback)):
            return []
        if not self.nodes[name].is_selected_by(policy):
            return [halt for halt in self.status.halts if halt.kind == "Selector"]
        wanted = settings_of(revision_of(self.request(name), {}, ""))
        return [
            halt
            for halt in self.status.halts
            if halt.kind == "Revision"
            if wanted.has({k: v for k, v in halt.changes.items() if not k.startswith(_UNCOMPARED)})
        ]

    def _with_successor(self, build: Build, node: NodeRecord, spec: NodeSpec) -> Build:
        """Name the build that the policy's driver would replace this by, if it is another."""
        recipe = self.drivers.recipes.get(build.operand)
        if recipe is None or build.operand not in spec.deployed:
            return build
        if recipe.revision == build.revision:
            assigned = spec.rollout.drivers.get(build.operand, build.revision)
            return build if assigned == build.revision else structs.replace(build, successor="")
        target = build_for(recipe, system_of(node, build.os))
        return structs.replace(build, successor=target.image if target else "")

    def silence(self, name: str) -> Progress | None:
        """Say why the status is no answer to the spec, unless it is one."""
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        status = gpu_node.status or NodeStatus()
        ready = find_condition(node.conditions, names.GPU_READY)
        if ready and ready.reason == NO_AGENT:
            return Progress("pending", NO_AGENT, ready.message, ready.last_transition_time)
        answers = status.observed_generation, status.boot_id or node.boot_id
        return None if answers == (gpu_node.metadata.generation, node.boot_id) else _UNREPORTED

    def standing(self, name: str) -> Progress:
        """Labels, spec, status and state label each lag the one before, so trust none alone."""
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        status = gpu_node.status or NodeStatus()
        settled = find_condition(status.conditions, names.SETTLED)
        spec = gpu_node.spec
        if lag := self._lag(name):
            return lag
        if silence := self.silence(name):
            return silence
        if not (settled and status.state):
            return _UNREPORTED
        if status.state != "pending" and not _is_shown(node, gpu_node.spec, status):
            return Progress("pending", NO_CONTROLLER, "waiting for the controller to publish it")
        reason = names.ROLLOUT_HALTED if is_queued_behind_halt(spec) else settled.reason
        return Progress(status.state, reason, settled.message, settled.last_transition_time)

    def _lag(self, name: str) -> Progress | None:
        """Say why the spec is not the present request, unless the agent's status tells that."""
        gpu_node, request, halts = (
            self.gpu_nodes[name],
            self.request(name),
            self.halts_holding(name),
        )
        spec, rollout = gpu_node.spec, gpu_node.spec.rollout
        if (rollout.halted or rollout.rollback) and not halts:
            return _NOT_TAKEN_UP
        if _gist(request) == _gist(spec):
            return None
        only_purpose = _gist(structs.replace(request, purpose=spec.purpose)) == _gist(spec)
        if not (only_purpose and rollout.awaits):
            return _NOT_TAKEN_UP
        if any(touches_purpose(halt.changes) for halt in halts):
            return None
        if rollout.halted:  # for another setting
            waiting = Progress("pending", names.AWAITING_ROLLOUT, "waiting for a canary")
            return waiting if self.status.trials else _NOT_TAKEN_UP
        if gpu_node.status and gpu_node.status.state == "pending":
            return None
        return Progress("pending", names.AWAITING_ROLLOUT, f"waiting for {rollout.awaits}")


def is_queued_behind_halt(spec: NodeSpec) -> bool:
    """Whether the node's ask gets no place in the budget until a halt is resumed."""
    waits = spec.grant.waiting_for if spec.grant and spec.grant.stage == "Queued" else ()
    return spec.rollout.halted and any(spec.rollout.awaits[:200] in wait for wait in waits)


def _gist(spec: NodeSpec) -> object:
    """Leave out what comes from ConfigMaps, which the user may not be allowed to read."""
    full = spec.purpose
    purpose = structs.replace(
        full,
        vgpu=VgpuRequest(full.vgpu.config),
        mig=MigRequest(full.mig.config.lower()),
        partitions=PartitionRequest(full.partitions.config),
        sharing=SharingRequest(full.sharing.config),
        naming={} if full.sharing.config else full.naming,
        allocation={} if full.sharing.config else full.allocation,
    )
    return purpose, spec.refusal, spec.paused, spec.orders


def _is_shown(node: NodeRecord, spec: NodeSpec, status: NodeStatus) -> bool:
    if node.labels.get(names.STATE) != status.state:
        return False
    if spec.observe_only:  # nothing is applied or offered
        return True
    applied = node.labels.get(names.APPLIED_MODE), node.labels.get(names.APPLIED_PROFILE, "")
    return status.state == "failed" or (
        applied == (status.mode or CONTAINER, spec.purpose.profile)
        and not any(counts_differ(node, each) for each in status.resources)
    )
