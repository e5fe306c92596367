"""A cluster at one moment, and how far each node is with its desired spec. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from gpusteward.api.conditions import (
    AGENT_NOT_READY,
    AWAITING_REPORT,
    AWAITING_ROLLOUT,
    GPU_READY,
    ROLLOUT_HALTED,
    SETTLED,
    find_condition,
)
from gpusteward.api.desired_config import MigRequest, PartitionRequest, SharingRequest, VgpuRequest
from gpusteward.api.labels import APPLIED_MODE_LABEL, APPLIED_PROFILE_LABEL, STATE_LABEL
from gpusteward.api.node import GPUNode, NodeSpec, NodeStatus, State
from gpusteward.api.node_operands import Build
from gpusteward.api.policy_status import PolicyStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.api.rollout import Halt
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.node_spec import Catalog, requested_spec
from gpusteward.controller.node_status import counts_differ
from gpusteward.controller.operands.driver_spec import build_for
from gpusteward.controller.operands.operating_systems import system_of
from gpusteward.controller.rollout.settings import revision_of, settings_of, touches_purpose
from gpusteward.vendors.common.operands import DriverSpec

NO_POLICY = "there is no GPUPolicy, so no node is looked at; create one named default"
NO_CONTROLLER = "AwaitingController"  # a reason that only a command can give


class Progress(NamedTuple):
    """How far a node or a GPU is with what is asked of it."""

    state: State
    reason: str
    message: str
    since: str = ""


AWAITING_CONTROLLER = Progress("pending", NO_CONTROLLER, "waiting for the controller to take it up")
_AWAITING_REPORT = Progress("pending", AWAITING_REPORT, "waiting for the agent to report")
# These settings come from ConfigMaps or from the controller's environment, which may be unreadable.
_UNCOMPARED_SETTINGS = (
    "driver.",
    *(f"purpose.{name}" for name in ("vgpu", "mig", "partitions", "sharing", "naming")),
    "purpose.allocation",
)


@dataclass(frozen=True)
class PolicyDrivers:
    """The policy's drivers, by operand. Only `plan` reads them."""

    specs: dict[str, DriverSpec] = field(default_factory=dict)
    invalid: dict[str, str] = field(default_factory=dict)  # why the driver's settings cannot work
    unknown: dict[str, str] = field(default_factory=dict)  # why this command cannot tell


@dataclass(frozen=True)
class ClusterView:
    """The objects that a command has read from a cluster."""

    nodes: Mapping[str, NodeRecord]
    gpu_nodes: Mapping[str, GPUNode]
    catalog: Catalog  # if it has no operands, those of each GPUNode count
    namespace: str = "gpusteward"
    controller_absence: str = ""  # a warning, if no controller seems to run
    policy_status: PolicyStatus = field(default_factory=PolicyStatus)
    policy_annotations: Mapping[str, str] = field(default_factory=dict)
    drivers: PolicyDrivers = field(default_factory=PolicyDrivers)

    def relabelled(
        self, changes: Mapping[str, str | None], only: Collection[str] | None = None
    ) -> "ClusterView":
        """Return the view with these labels set, or removed if None, on some nodes or on all."""

        def changed(node: NodeRecord) -> NodeRecord:
            labels = {k: v for k, v in {**node.labels, **changes}.items() if v is not None}
            pairs = [pair for pair in node.pairs if pair.partition("=")[0] not in changes]
            pairs += (f"{key}={value}" for key, value in changes.items() if value is not None)
            return replace(node, labels=labels, pairs=tuple(pairs))

        chosen = {
            name: changed(self.nodes[name]) for name in (self.nodes if only is None else only)
        }
        return replace(self, nodes={**self.nodes, **chosen})

    def desired_spec(self, name: str) -> NodeSpec:
        """Return what the policy and the labels ask of a node, before a rollout holds any back."""
        node, spec = self.nodes[name], self.gpu_nodes[name].spec
        catalog = replace(self.catalog, operands=self.catalog.operands or spec.operands)
        if catalog.policy and not node.is_selected_by(catalog.policy):
            return spec  # the node is about to be left as it is
        desired = requested_spec(node, GPUNodeRecord(spec=spec), catalog) or spec
        builds = (self._with_successor(build, node, spec) for build in spec.builds)
        return structs.replace(desired, builds=tuple(builds))

    def progress(self, name: str) -> Progress:
        """Return how far a node is with its desired spec.

        The labels, the spec, the status and the state label each lag the one before. So the agent's
        report counts only once all four agree.
        """
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        spec, status = gpu_node.spec, gpu_node.status or NodeStatus()
        settled = find_condition(status.conditions, SETTLED)
        if lag := self._spec_lag(name) or self.status_lag(name):
            return lag
        if not (settled and status.state):
            return _AWAITING_REPORT
        if status.state != "pending" and not _is_published(node, spec, status):
            return Progress("pending", NO_CONTROLLER, "waiting for the controller to publish it")
        reason = ROLLOUT_HALTED if is_queued_behind_halt(spec) else settled.reason
        return Progress(status.state, reason, settled.message, settled.last_transition_time)

    def status_lag(self, name: str) -> Progress | None:
        """Say why a GPUNode's status does not answer its spec. None if it does."""
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        status = gpu_node.status or NodeStatus()
        ready = find_condition(node.conditions, GPU_READY)
        if ready and ready.reason == AGENT_NOT_READY:
            return Progress("pending", AGENT_NOT_READY, ready.message, ready.last_transition_time)
        reported = status.observed_generation, status.boot_id or node.boot_id
        is_current = reported == (gpu_node.metadata.generation, node.boot_id)
        return None if is_current else _AWAITING_REPORT

    def halts_blocking(self, name: str) -> list[Halt]:
        """Return the halts that keep a node from its desired spec.

        The GPUNode may still mention a halt that a new label or edit has ended.
        """
        policy, rollout = self.catalog.policy, self.gpu_nodes[name].spec.rollout
        if not (policy and (rollout.halted or rollout.rollback)):
            return []
        halts = self.policy_status.halts
        if not self.nodes[name].is_selected_by(policy):
            return [halt for halt in halts if halt.kind == "Selector"]
        desired = settings_of(revision_of(self.desired_spec(name), {}, ""))
        return [
            halt
            for halt in halts
            if halt.kind == "Revision"
            if desired.has(
                {k: v for k, v in halt.changes.items() if not k.startswith(_UNCOMPARED_SETTINGS)}
            )
        ]

    def _spec_lag(self, name: str) -> Progress | None:
        """Say why a GPUNode's spec is not as desired. None if it is, or if the status says why."""
        gpu_node = self.gpu_nodes[name]
        spec, rollout = gpu_node.spec, gpu_node.spec.rollout
        desired, halts = self.desired_spec(name), self.halts_blocking(name)
        if (rollout.halted or rollout.rollback) and not halts:
            return AWAITING_CONTROLLER
        if _comparable(desired) == _comparable(spec):
            return None
        but_for_purpose = _comparable(structs.replace(desired, purpose=spec.purpose))
        if not (but_for_purpose == _comparable(spec) and rollout.awaits):
            return AWAITING_CONTROLLER
        if any(touches_purpose(halt.changes) for halt in halts):
            return None
        if rollout.halted:  # for another setting
            waiting = Progress("pending", AWAITING_ROLLOUT, "waiting for a canary")
            return waiting if self.policy_status.trials else AWAITING_CONTROLLER
        if gpu_node.status and gpu_node.status.state == "pending":
            return None
        return Progress("pending", AWAITING_ROLLOUT, f"waiting for {rollout.awaits}")

    def _with_successor(self, build: Build, node: NodeRecord, spec: NodeSpec) -> Build:
        """Set `successor` to the image that the policy would replace this driver build by."""
        driver = self.drivers.specs.get(build.operand)
        if driver is None or build.operand not in spec.deployed:
            return build
        if driver.revision == build.revision:
            assigned = spec.rollout.drivers.get(build.operand, build.revision)
            return build if assigned == build.revision else structs.replace(build, successor="")
        successor = build_for(driver, system_of(node, build.os))
        return structs.replace(build, successor=successor.image if successor else "")


def is_queued_behind_halt(spec: NodeSpec) -> bool:
    """Whether the node gets no slot in the disruption budget until a halt is resumed."""
    waits = spec.grant.waiting_for if spec.grant and spec.grant.stage == "Queued" else ()
    return spec.rollout.halted and any(spec.rollout.awaits[:200] in wait for wait in waits)


def _comparable(spec: NodeSpec) -> object:
    """Return the requested part of a spec, less what comes from ConfigMaps.

    The user may not be allowed to read those.
    """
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


def _is_published(node: NodeRecord, spec: NodeSpec, status: NodeStatus) -> bool:
    """Whether the Node's labels and capacity show what the agent has reported."""
    if node.labels.get(STATE_LABEL) != status.state:
        return False
    if spec.observe_only:  # nothing is applied or offered
        return True
    applied = node.labels.get(APPLIED_MODE_LABEL), node.labels.get(APPLIED_PROFILE_LABEL, "")
    return status.state == "failed" or (
        applied == (status.mode or CONTAINER, spec.purpose.profile)
        and not any(counts_differ(node, resource) for resource in status.resources)
    )
