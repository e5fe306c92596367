"""What the controller reads of a node's GPU pods, and which of them it may evict. No I/O."""

import re
import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from gpusteward.api import names
from gpusteward.api.meta import Model
from gpusteward.api.policy import Disruption
from gpusteward.controller.cache.nodes import AnyCondition, Json, ObjectMeta

_VM_LABEL = ("kubevirt.io", "virt-launcher")
_DO_NOT_DISRUPT = "karpenter.sh/do-not-disrupt"
# Go's durations, such as 1h30m or 0.5h. Go takes either of Unicode's two letters for micro.
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "ns": 1e-9}
_UNIT_SECONDS |= dict.fromkeys(("us", "\u00b5s", "\u03bcs"), 1e-6)
_DURATION_PART = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ms|{'|'.join(_UNIT_SECONDS)})"
_MIRROR = "kubernetes.io/config.mirror"


# What the kubelet shows when a device plugin's PreStartContainer fails.
_REFUSED = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


class _Resources(Model, frozen=True):
    limits: dict[str, Any] = msgspec.field(default_factory=dict)
    claims: tuple[dict[str, Any], ...] = ()


class _EmptyDir(Model, frozen=True):
    medium: str = ""


class _Volume(Model, frozen=True):
    empty_dir: _EmptyDir | None = None


class _Waiting(Model, frozen=True):
    reason: str = ""


class _State(Model, frozen=True):
    waiting: _Waiting | None = None
    running: dict[str, Any] | None = None
    terminated: dict[str, Any] | None = None


class _ContainerStatus(Model, frozen=True):
    name: str = ""
    state: _State = _State()
    last_state: _State = _State()


class _Container(Model, frozen=True):
    name: str = ""
    resources: _Resources = _Resources()


class _Spec(Model, frozen=True):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()
    init_containers: tuple[_Container, ...] = ()
    resource_claims: tuple[dict[str, Any], ...] = ()
    restart_policy: str = "Always"
    volumes: tuple[_Volume, ...] = ()


class _Status(Model, frozen=True):
    phase: str = ""
    reason: str = ""
    start_time: str | None = None
    conditions: tuple[AnyCondition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()
    # The claim that the scheduler has made for extended resources. The spec does not name it.
    extended_resource_claim_status: dict[str, Any] | None = None

    def holds(self, type: str) -> bool:
        return any((each.type, each.status) == (type, "True") for each in self.conditions)


class _Pod(Model, frozen=True):
    metadata: ObjectMeta
    spec: _Spec = _Spec()
    status: _Status = _Status()


@dataclass(frozen=True)
class GpuPod:
    key: str  # namespace/name
    uid: str
    admitted: bool = True
    ending: str = ""  # when its grace period runs out, if it has been told to end
    replaced: bool = True  # a controller makes another
    static: bool = False
    vm: bool = False
    do_not_disrupt: bool = False
    initialising_on: frozenset[str] = frozenset()  # the resources that its init containers have
    awaits_claims: bool = False  # it has claims, and the kubelet has not got past them
    shares_claims: bool = False  # one is not its own, so its successor would get the same devices
    job: bool = False  # it runs to completion
    local_data: bool = False  # it has an emptyDir on disk
    # These three are about its containers that have GPUs.
    running: bool = False
    has_run: bool = False
    refused: bool = False  # one cannot be created, and none runs


def gpu_pod(raw: Json) -> GpuPod | None:
    """Return None for a pod that has ended, or that has neither a GPU nor a claim."""
    pod = msgspec.json.decode(raw, type=_Pod)
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    has_claims = bool(spec.resource_claims or status.extended_resource_claim_status)
    may_have_gpus = has_claims or _gpus(spec.containers + spec.init_containers)
    if status.phase in ("Succeeded", "Failed") or not may_have_gpus:
        return None
    containers = spec.containers + spec.init_containers
    with_gpus = {c.name for c in containers if c.resources.claims or _gpus((c,))}
    statuses = status.container_statuses + status.init_container_statuses
    own = [container for container in statuses if container.name in with_gpus]
    running = any(container.state.running is not None for container in own)
    waits = {container.state.waiting.reason for container in own if container.state.waiting}
    return GpuPod(
        key=f"{metadata.namespace}/{metadata.name}",
        uid=metadata.uid,
        admitted=bool(status.start_time),
        ending=metadata.deletion_timestamp,
        replaced=any(owner.controller for owner in metadata.owner_references),
        static=_MIRROR in metadata.annotations,
        vm=_VM_LABEL in metadata.labels.items(),
        do_not_disrupt=_is_protected(metadata.annotations.get(_DO_NOT_DISRUPT, ""), status),
        initialising_on=_gpus(() if status.holds("Initialized") else spec.init_containers),
        awaits_claims=has_claims and not status.holds("PodReadyToStartContainers"),
        shares_claims=any(each.get("resourceClaimName") for each in spec.resource_claims),
        job=spec.restart_policy != "Always",
        local_data=any(v.empty_dir is not None and not v.empty_dir.medium for v in spec.volumes),
        running=running,
        has_run=running or any(c.state.terminated or c.last_state.terminated for c in own),
        refused=not (running or waits.isdisjoint(_REFUSED)),
    )


def _is_protected(mark: str, status: _Status) -> bool:
    """Read the annotation as Karpenter does: `true`, or a duration from the pod's start."""
    if not re.fullmatch(rf"\+?({_DURATION_PART})+", mark):
        return mark == "true"
    parts = re.findall(_DURATION_PART, mark)
    lasts = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts)
    if not (lasts and status.start_time):
        return lasts > 0
    return time.time() < datetime.fromisoformat(status.start_time).timestamp() + lasts


def protection(pod: GpuPod, rules: Disruption, *, can_work: bool = True) -> str:
    """Say why a pod is awaited, and so what would change that; nothing if it is evicted.

    Waiting for a pod to finish its work is pointless unless it `can_work` on its GPU.
    """
    if pod.ending:
        return "it is terminating"
    if pod.static:
        return "it is a static pod, which only its node's manifest can remove"
    if pod.do_not_disrupt and rules.do_not_disrupt == "Wait":
        return f"it is marked {_DO_NOT_DISRUPT}, and disruption.doNotDisrupt is Wait"
    if pod.vm:
        return "it is a VM, and disruption.vms is Wait" if rules.vms == "Wait" else ""
    if can_work and rules.gpu_pods == "Wait":
        return "disruption.gpuPods is Wait"
    if not (pod.replaced or rules.force):
        return "it has no controller, and disruption.force is false"
    if can_work and pod.job and rules.jobs == "Wait":
        return "it runs to completion, and disruption.jobs is Wait"
    if can_work and pod.local_data and rules.local_data == "Wait":
        return "it has an emptyDir on disk, and disruption.localData is Wait"
    return ""


def is_work(pod: GpuPod, rules: Disruption) -> bool:
    """Whether a pod that is awaited is so with no timeout. A VM's pod only looks like a job."""
    keeps_data = pod.local_data and rules.local_data == "Wait"
    job = pod.job and "Wait" in (rules.jobs, rules.gpu_pods)
    return (job or keeps_data) and not (pod.vm or pod.static or pod.ending)


def node_of_ready_pod(raw: Json) -> str:
    """Return the node that a pod is ready on; nothing if it is not ready, or is stopping."""
    pod = msgspec.json.decode(raw, type=_Pod)
    ready = pod.status.holds("Ready") and not pod.metadata.deletion_timestamp
    return pod.spec.node_name if ready else ""


def uid_of_rejected_pod(raw: Json) -> str:
    """Return a failed pod's uid if the kubelet refused it a GPU and a controller replaces it."""
    pod = msgspec.json.decode(raw, type=_Pod)
    wanted = _gpus(pod.spec.containers + pod.spec.init_containers)
    rejections = {"UnexpectedAdmissionError", *(f"OutOf{name}" for name in wanted)}
    replaced = any(owner.controller for owner in pod.metadata.owner_references)
    rejected = wanted and pod.status.reason in rejections
    return pod.metadata.uid if rejected and replaced and not pod.metadata.deletion_timestamp else ""


def _gpus(containers: tuple[_Container, ...]) -> frozenset[str]:
    wanted = (name for each in containers for name in each.resources.limits)
    return frozenset(filter(names.is_gpu_resource, wanted))
