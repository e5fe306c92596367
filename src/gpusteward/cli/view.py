"""A cluster at one moment, and how far each node is with its present request. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from msgspec import structs

from gpusteward.api import names
from gpusteward.api.change import VgpuRequest
from gpusteward.api.configs import MigRequest, PartitionRequest, SharingRequest
from gpusteward.api.meta import find_condition
from gpusteward.api.names import NO_AGENT, NO_REPORT
from gpusteward.api.node import GPUNode, NodeSpec, NodeStatus, State
from gpusteward.api.profile import CONTAINER
from gpusteward.controller.publish import differs
from gpusteward.controller.records import GPUNodeRecord, NodeRecord
from gpusteward.controller.resolve import Catalog, resolve

NO_POLICY = "there is no GPUPolicy, so no node is looked at; create one named default"
# Only a command can see the first of these reasons. The controller gives the other two as well.
NO_CONTROLLER = "AwaitingController"


class Standing(NamedTuple):
    state: State
    reason: str
    message: str
    since: str = ""


_UNREPORTED = Standing("pending", NO_REPORT, "waiting for the agent to report")


@dataclass(frozen=True)
class View:
    nodes: Mapping[str, NodeRecord]
    gpu_nodes: Mapping[str, GPUNode]
    catalog: Catalog  # without operands, which each GPUNode has
    namespace: str = "gpusteward"
    controller_absence: str = ""

    def relabelled(self, changes: Mapping[str, str | None]) -> "View":
        def changed(node: NodeRecord) -> NodeRecord:
            labels = {**node.labels, **changes}
            return replace(node, labels={k: v for k, v in labels.items() if v is not None})

        return replace(self, nodes={name: changed(node) for name, node in self.nodes.items()})

    def request(self, name: str) -> NodeSpec:
        """Return what the controller asks of a node, or will once it has seen its labels."""
        spec = self.gpu_nodes[name].spec
        catalog = replace(self.catalog, operands=spec.operands)
        if catalog.policy and not self.nodes[name].is_selected_by(catalog.policy):
            return spec  # it is about to be left as it is
        return resolve(self.nodes[name], GPUNodeRecord(spec=spec), catalog) or spec

    def silence(self, name: str) -> Standing | None:
        """Say why the status is no answer to the spec, unless it is one."""
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        status = gpu_node.status or NodeStatus()
        ready = find_condition(node.conditions, names.GPU_READY)
        if ready and ready.reason == NO_AGENT:
            return Standing("pending", NO_AGENT, ready.message, ready.last_transition_time)
        answers = status.observed_generation, status.boot_id or node.boot_id
        return None if answers == (gpu_node.metadata.generation, node.boot_id) else _UNREPORTED

    def standing(self, name: str) -> Standing:
        """Labels, spec, status and state label each lag the one before, so trust none alone."""
        node, gpu_node = self.nodes[name], self.gpu_nodes[name]
        status = gpu_node.status or NodeStatus()
        settled = find_condition(status.conditions, names.SETTLED)
        if _gist(self.request(name)) != _gist(gpu_node.spec):
            return Standing("pending", NO_CONTROLLER, "waiting for the controller to take it up")
        if silence := self.silence(name):
            return silence
        if not (settled and status.state):
            return _UNREPORTED
        if status.state != "pending" and not _is_shown(node, gpu_node.spec, status):
            return Standing("pending", NO_CONTROLLER, "waiting for the controller to publish it")
        return Standing(status.state, settled.reason, settled.message, settled.last_transition_time)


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
    applied = node.labels.get(names.APPLIED_MODE), node.labels.get(names.APPLIED_PROFILE, "")
    return status.state == "failed" or (
        applied == (status.mode or CONTAINER, spec.purpose.profile)
        and not any(differs(node, each) for each in status.resources)
    )
