"""The records that the controller keeps of Nodes and GPUNodes. A whole Node is far larger."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import GPU_DEGRADED, GPU_READY, Condition
from gpusteward.api.health import MaintenanceRequest
from gpusteward.api.labels import (
    ABSENT_IN_BOOT_ANNOTATION,
    BUILD_PREFIX,
    CANARY_LABEL,
    DEPLOY_PREFIX,
    DRAIN_ANNOTATION,
    KEEP_PREFIX,
    PRESENT_LABEL,
    PRESENT_UNKNOWN,
    RELEASE_ANNOTATION,
    REVALIDATE_ANNOTATION,
)
from gpusteward.api.meta import Model
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.cache.metadata import AnyCondition, Json, ObjectMeta, OwnerReference
from gpusteward.kube.api import FIELD_MANAGER
from gpusteward.vendors.names import (
    AGENT_ANNOTATIONS,
    REQUEST_LABELS,
    STATE_LABELS,
    is_gpu_resource,
    is_hardware_label,
)

NODE_CONDITIONS = (GPU_READY, GPU_DEGRADED)

OS_ID = "feature.node.kubernetes.io/system-os_release.ID"
OS_VERSION = "feature.node.kubernetes.io/system-os_release.VERSION_ID"

_NAMED_LABELS = STATE_LABELS | REQUEST_LABELS | {CANARY_LABEL, OS_ID, OS_VERSION}

# They call themselves Linux, and run no DaemonSet's pod.
_VIRTUAL_NODE_LABELS = ("eks.amazonaws.com/compute-type=fargate", "type=virtual-kubelet")

_MAINTENANCE_ANNOTATIONS = (DRAIN_ANNOTATION, RELEASE_ANNOTATION, REVALIDATE_ANNOTATION)
_NO_MAINTENANCE = MaintenanceRequest()


@dataclass(frozen=True, slots=True)
class NodeRecord:
    """A Node. Two records are equal unless something has changed that needs a reconcile."""

    name: str
    uid: str = ""
    # The resourceVersion. Every heartbeat changes it.
    version: str = field(default="", compare=False)
    linux: bool = True
    ready: str = "True"  # its Ready condition; Unknown once its kubelet has fallen silent
    boot_id: str = ""
    runtime: str = ""
    os_image: str = ""
    kernel: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)  # only those that we might read or set
    owned: frozenset[str] = frozenset()  # the labels that we did set
    # Every label, as key=value, for the policy's selector. A tuple of shared strings is small.
    pairs: tuple[str, ...] = ()
    absent_in_boot: str | None = None  # the boot in which the agent found no GPU
    annotations: Mapping[str, str] = field(default_factory=dict)  # those we set for the agent
    orders: MaintenanceRequest = _NO_MAINTENANCE  # as in `spec.orders`
    taints: tuple[dict[str, Any], ...] = ()
    conditions: tuple[Condition, ...] = ()
    counts: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # capacity, allocatable
    allocatable: tuple[tuple[str, str], ...] = ()  # of cpu, memory and pods
    stays_selected: bool = False  # it has left the selector, and that is halted

    @property
    def is_virtual(self) -> bool:
        return any(label in self.pairs for label in _VIRTUAL_NODE_LABELS)

    @property
    def wants_agent(self) -> bool:
        """Whether the agent's DaemonSet wants a pod here."""
        return self.labels.get(PRESENT_LABEL) in ("true", PRESENT_UNKNOWN)

    def is_selected_by(self, policy: PolicySpec) -> bool:
        if self.stays_selected or not (policy.node_selector or policy.node_selector_expressions):
            return True  # spares a large fleet the splitting
        return policy.selects(dict(pair.split("=", 1) for pair in self.pairs))

    def may_set(self, label: str) -> bool:
        """Whether a label is ours to set: we have set it, or nobody has."""
        return label in self.owned or label not in self.labels

    @property
    def own_labels(self) -> dict[str, str]:
        return {key: value for key, value in self.labels.items() if key in self.owned}

    def has_taint(self, key: str) -> bool:
        return any(taint.get("key") == key for taint in self.taints)


class _NodeInfo(Model, frozen=True):
    boot_id: str = msgspec.field(default="", name="bootID")
    container_runtime_version: str = ""
    os_image: str = ""
    kernel_version: str = ""


class _NodeStatus(Model, frozen=True):
    node_info: _NodeInfo = _NodeInfo()
    conditions: tuple[AnyCondition, ...] = ()
    capacity: dict[str, str] = msgspec.field(default_factory=dict)
    allocatable: dict[str, str] = msgspec.field(default_factory=dict)


class _NodeSpec(Model, frozen=True):
    taints: tuple[dict[str, Any], ...] = ()


class _Node(Model, frozen=True):
    metadata: ObjectMeta
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


def node_record(raw: Json) -> NodeRecord:
    """Decode a Node."""
    node = msgspec.json.decode(raw, type=_Node)
    metadata, status = node.metadata, node.status
    applied = [
        msgspec.json.decode(entry.fields_v1).get("f:metadata", {})
        for entry in metadata.managed_fields
        if (entry.manager, entry.operation) == (FIELD_MANAGER, "Apply")
    ]
    maintenance = [metadata.annotations.get(key, "") for key in _MAINTENANCE_ANNOTATIONS]
    return NodeRecord(
        name=metadata.name,
        uid=metadata.uid,
        version=metadata.resource_version,
        linux=metadata.labels.get("kubernetes.io/os") == "linux",
        ready=next((entry.status for entry in status.conditions if entry.type == "Ready"), "True"),
        boot_id=status.node_info.boot_id,
        runtime=status.node_info.container_runtime_version,
        os_image=sys.intern(status.node_info.os_image),
        kernel=sys.intern(status.node_info.kernel_version),
        labels={
            sys.intern(key): sys.intern(value)  # a fleet repeats the same few
            for key, value in metadata.labels.items()
            if key in _NAMED_LABELS
            or key.startswith((DEPLOY_PREFIX, KEEP_PREFIX, BUILD_PREFIX))
            or is_hardware_label(key)
        },
        owned=frozenset(
            sys.intern(key.removeprefix("f:"))
            for fields in applied
            for key in fields.get("f:labels", {})
            if key != "."
        ),
        pairs=tuple(sys.intern("=".join(label)) for label in metadata.labels.items()),
        absent_in_boot=metadata.annotations.get(ABSENT_IN_BOOT_ANNOTATION),
        annotations={
            key: value
            for key, value in metadata.annotations.items()
            if key in AGENT_ANNOTATIONS
            and any(f"f:{key}" in fields.get("f:annotations", {}) for fields in applied)
        },
        orders=MaintenanceRequest.parse(*maintenance) if any(maintenance) else _NO_MAINTENANCE,
        taints=node.spec.taints,
        conditions=tuple(
            _condition(entry) for entry in status.conditions if entry.type in NODE_CONDITIONS
        ),
        counts={
            name: (count, status.allocatable.get(name, "0"))
            for name, count in status.capacity.items()
            if is_gpu_resource(name)
        },
        allocatable=tuple(
            (name, sys.intern(status.allocatable[name]))
            for name in ("cpu", "memory", "pods")
            if name in status.allocatable
        ),
    )


def _condition(entry: AnyCondition) -> Condition:
    known: dict[str, Literal["True", "False", "Unknown"]] = {"True": "True", "False": "False"}
    status, since = known.get(entry.status, "Unknown"), entry.last_transition_time or ""
    return Condition(entry.type, status, entry.reason, entry.message, since)


class _GPUNodeMetadata(Model, frozen=True):
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    owner_references: tuple[OwnerReference, ...] = ()


class GPUNodeRecord(Model, frozen=True):
    """A GPUNode, with its whole spec and a part of its status."""

    metadata: _GPUNodeMetadata = _GPUNodeMetadata()
    spec: NodeSpec = NodeSpec()
    status: AgentReport | None = None

    def belongs_to(self, node: NodeRecord) -> bool:
        """Whether this Node owns it, rather than an earlier Node of the same name."""
        return any(owner.uid == node.uid for owner in self.metadata.owner_references)

    def is_answered(self, node: NodeRecord) -> bool:
        """Whether the status is about the present spec, and from the node's present boot."""
        wanted = self.metadata.generation, node.boot_id
        return bool(
            self.status and (self.status.observed_generation, self.status.boot_id) == wanted
        )
