"""The little that the controller keeps of each object. A whole Node is many times larger."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from gpusteward.api import names
from gpusteward.api.change import DisruptionRequest
from gpusteward.api.health import GpuEvent, MaintenanceRequest, Repairs, StrandedPod
from gpusteward.api.meta import Condition, Metadata, Model
from gpusteward.api.node import NodeSpec, ResourceStatus, State
from gpusteward.api.operand import BUILD_PREFIX
from gpusteward.api.partition import PartitionStatus
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import CONTAINER, Mode
from gpusteward.api.rollout import Offering
from gpusteward.kube.api import FIELD_MANAGER

NODE_CONDITIONS = (names.GPU_READY, names.GPU_DEGRADED)

OS_ID = "feature.node.kubernetes.io/system-os_release.ID"
OS_VERSION = "feature.node.kubernetes.io/system-os_release.VERSION_ID"

_NAMED_LABELS = names.STATE_LABELS | names.REQUEST_LABELS | {names.CANARY, OS_ID, OS_VERSION}

# They call themselves Linux, and run no DaemonSet's pod.
_VIRTUAL_NODE_LABELS = ("eks.amazonaws.com/compute-type=fargate", "type=virtual-kubelet")

_ORDERS = (names.DRAIN, names.RELEASE, names.REVALIDATE)
_NO_ORDERS = MaintenanceRequest()

Json = bytes | msgspec.Raw


@dataclass(frozen=True, slots=True)
class NodeRecord:
    name: str
    uid: str = ""
    # Every heartbeat changes the version, and none of them is news.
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
    absent_in_boot: str | None = None
    annotations: Mapping[str, str] = field(default_factory=dict)  # those we set for the agent
    orders: MaintenanceRequest = _NO_ORDERS
    taints: tuple[dict[str, Any], ...] = ()
    conditions: tuple[Condition, ...] = ()
    counts: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # capacity, allocatable
    allocatable: tuple[tuple[str, str], ...] = ()  # of cpu, memory and pods
    stays_selected: bool = False  # it has left the selector, and that is halted

    @property
    def is_virtual(self) -> bool:
        return any(label in self.pairs for label in _VIRTUAL_NODE_LABELS)

    @property
    def draws_agent(self) -> bool:
        """Whether the agent's DaemonSet wants a pod here."""
        return self.labels.get(names.PRESENT) in ("true", names.UNSEEN)

    def is_selected_by(self, policy: PolicySpec) -> bool:
        if self.stays_selected or not (policy.node_selector or policy.node_selector_expressions):
            return True  # spares a large fleet the splitting
        return policy.selects(dict(pair.split("=", 1) for pair in self.pairs))

    def has_taint(self, key: str) -> bool:
        return any(taint.get("key") == key for taint in self.taints)


class _Manager(Model, frozen=True):
    manager: str = ""
    operation: str = ""
    fields_v1: msgspec.Raw = msgspec.Raw(b"{}")


class _Owner(Model, frozen=True):
    uid: str
    controller: bool = False


class ObjectMeta(Metadata, frozen=True):
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    owner_references: tuple[_Owner, ...] = ()
    managed_fields: tuple[_Manager, ...] = ()
    deletion_timestamp: str = ""


class _NodeInfo(Model, frozen=True):
    boot_id: str = msgspec.field(default="", name="bootID")
    container_runtime_version: str = ""
    os_image: str = ""
    kernel_version: str = ""


class AnyCondition(Model, frozen=True):
    """Others may write a status that `Condition` would refuse."""

    type: str
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: str | None = None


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
    node = msgspec.json.decode(raw, type=_Node)
    metadata, status = node.metadata, node.status
    applied = [
        msgspec.json.decode(each.fields_v1).get("f:metadata", {})
        for each in metadata.managed_fields
        if (each.manager, each.operation) == (FIELD_MANAGER, "Apply")
    ]
    orders = [metadata.annotations.get(key, "") for key in _ORDERS]
    return NodeRecord(
        name=metadata.name,
        uid=metadata.uid,
        version=metadata.resource_version,
        linux=metadata.labels.get("kubernetes.io/os") == "linux",
        ready=next((held.status for held in status.conditions if held.type == "Ready"), "True"),
        boot_id=status.node_info.boot_id,
        runtime=status.node_info.container_runtime_version,
        os_image=sys.intern(status.node_info.os_image),
        kernel=sys.intern(status.node_info.kernel_version),
        labels={
            sys.intern(key): sys.intern(value)  # a fleet repeats the same few
            for key, value in metadata.labels.items()
            if key in _NAMED_LABELS
            or key.startswith((names.DEPLOY_PREFIX, names.KEEP_PREFIX, BUILD_PREFIX))
            or names.is_descriptive(key)
        },
        owned=frozenset(
            sys.intern(key[2:])
            for each in applied
            for key in each.get("f:labels", {})
            if key != "."
        ),
        pairs=tuple(sys.intern("=".join(each)) for each in metadata.labels.items()),
        absent_in_boot=metadata.annotations.get(names.ABSENT_IN_BOOT),
        annotations={
            key: value
            for key, value in metadata.annotations.items()
            if key in names.AGENT_ANNOTATIONS
            and any(f"f:{key}" in each.get("f:annotations", {}) for each in applied)
        },
        orders=MaintenanceRequest.parse(*orders) if any(orders) else _NO_ORDERS,
        taints=node.spec.taints,
        conditions=tuple(
            Condition(
                each.type,
                "True"
                if each.status == "True"
                else "False"
                if each.status == "False"
                else "Unknown",
                each.reason,
                each.message,
                each.last_transition_time or "",
            )
            for each in status.conditions
            if each.type in NODE_CONDITIONS
        ),
        counts={
            name: (count, status.allocatable.get(name, "0"))
            for name, count in status.capacity.items()
            if names.is_gpu_resource(name)
        },
        allocatable=tuple(
            (name, sys.intern(status.allocatable[name]))
            for name in ("cpu", "memory", "pods")
            if name in status.allocatable
        ),
    )


class _GPU(Model, frozen=True):
    address: str = ""
    vendor: str = ""
    index: int = 0
    mode: Mode | None = None
    left_alone: str = ""
    partition: PartitionStatus | None = None
    repairs: Repairs | None = None


class _Driver(Model, frozen=True):
    digest: str = ""


class _Step(Model, frozen=True):
    action: str = ""
    disruptive: bool = False
    gpus: tuple[str, ...] = ()
    operands: tuple[str, ...] = ()


class Report(Model, frozen=True):
    """A GPUNode's status in outline. An agent wrote it, so it is not to be trusted."""

    boot_id: str = msgspec.field(default="", name="bootID")
    observed_generation: int = 0
    state: State | None = None
    mode: Mode | None = None
    ask: DisruptionRequest | None = None
    orphans: tuple[str, ...] = ()
    stranded: tuple[StrandedPod, ...] = ()
    offering: Offering = Offering()
    claimable: int = 0
    operands: tuple[str, ...] | None = None
    resources: tuple[ResourceStatus, ...] = ()
    labels: dict[str, str] | None = None
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    conditions: tuple[Condition, ...] = ()
    gpus: tuple[_GPU, ...] = ()
    drivers: tuple[_Driver, ...] = ()
    steps: tuple[_Step, ...] = ()

    @property
    def offers(self) -> bool:
        return bool(self.claimable) or any(resource.allocatable for resource in self.resources)

    def has(self, vendor: str) -> bool:
        return any(gpu.vendor == vendor for gpu in self.gpus)

    def has_none_for_containers(self, vendor: str) -> bool:
        """Whether every GPU of the vendor is known to be for VMs, or is left alone."""
        own = [gpu for gpu in self.gpus if gpu.vendor == vendor]
        return bool(own) and all(
            gpu.mode != CONTAINER and (gpu.mode or gpu.left_alone) for gpu in own
        )


class _OwnedMetadata(Model, frozen=True):
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: str = ""
    owner_references: tuple[_Owner, ...] = ()


class GPUNodeRecord(Model, frozen=True):
    metadata: _OwnedMetadata = _OwnedMetadata()
    spec: NodeSpec = NodeSpec()
    status: Report | None = None

    def belongs_to(self, node: NodeRecord) -> bool:
        return any(owner.uid == node.uid for owner in self.metadata.owner_references)

    def is_answered(self, node: NodeRecord) -> bool:
        """Whether the status is about this request, and from this boot."""
        wanted = self.metadata.generation, node.boot_id
        return bool(
            self.status and (self.status.observed_generation, self.status.boot_id) == wanted
        )


class _ConfigMap(Model, frozen=True):
    data: dict[str, str] = msgspec.field(default_factory=dict)
    binary_data: dict[str, bytes] = msgspec.field(default_factory=dict)


def config_data(raw: Json) -> dict[str, str]:
    """kubectl puts a file under binaryData if it is not UTF-8, as one saved by PowerShell is."""
    found = msgspec.json.decode(raw, type=_ConfigMap)
    return found.data | {
        key: content.decode(json.detect_encoding(content), "replace")
        for key, content in found.binary_data.items()
    }
