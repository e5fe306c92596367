"""Reads the pods that use GPUs, and says which ones the policy protects from eviction. No I/O."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from gpusteward.api.meta import Model, parse_timestamp
from gpusteward.api.policy import Disruption
from gpusteward.controller.cache.metadata import AnyCondition, Json, ObjectMeta
from gpusteward.vendors.names import is_gpu_resource

TERMINATING = "it is terminating"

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
        return any((entry.type, entry.status) == (type, "True") for entry in self.conditions)


class _Pod(Model, frozen=True):
    metadata: ObjectMeta
    spec: _Spec = _Spec()
    status: _Status = _Status()


@dataclass(frozen=True)
class GpuPod:
    """What decides whether a pod with a GPU or a claim is evicted or awaited."""

    key: str  # namespace/name
    uid: str
    admitted: bool = True  # by the kubelet
    ending: str = ""  # when its grace period runs out, if it is being deleted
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


class Eviction(NamedTuple):
    """A pod that is to be ended now."""

    pod: GpuPod
    why: str  # ends the event's message
    force: bool = False  # delete it, whatever protects it


def gpu_pod(raw: Json, now: float) -> GpuPod | None:
    """Decode a pod. Return None if it has ended, or has neither a GPU nor a claim."""
    pod = msgspec.json.decode(raw, type=_Pod)
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    containers = spec.containers + spec.init_containers
    has_claims = bool(spec.resource_claims or status.extended_resource_claim_status)
    if status.phase in ("Succeeded", "Failed") or not (has_claims or _gpu_resources(containers)):
        return None
    with_gpus = {
        container.name
        for container in containers
        if container.resources.claims or _gpu_resources((container,))
    }
    statuses = status.container_statuses + status.init_container_statuses
    users = [container for container in statuses if container.name in with_gpus]
    running = any(container.state.running is not None for container in users)
    waits = {container.state.waiting.reason for container in users if container.state.waiting}
    empty_dirs = (volume.empty_dir for volume in spec.volumes if volume.empty_dir is not None)
    return GpuPod(
        key=f"{metadata.namespace}/{metadata.name}",
        uid=metadata.uid,
        admitted=bool(status.start_time),
        ending=metadata.deletion_timestamp,
        replaced=any(owner.controller for owner in metadata.owner_references),
        static=_MIRROR in metadata.annotations,
        vm=_VM_LABEL in metadata.labels.items(),
        do_not_disrupt=_is_marked(metadata.annotations.get(_DO_NOT_DISRUPT, ""), status, now),
        initialising_on=_gpu_resources(() if status.holds("Initialized") else spec.init_containers),
        awaits_claims=has_claims and not status.holds("PodReadyToStartContainers"),
        shares_claims=any(claim.get("resourceClaimName") for claim in spec.resource_claims),
        job=spec.restart_policy != "Always",
        local_data=any(not empty_dir.medium for empty_dir in empty_dirs),
        running=running,
        has_run=running
        or any(user.state.terminated or user.last_state.terminated for user in users),
        refused=not (running or waits.isdisjoint(_REFUSED)),
    )


def _is_marked(value: str, status: _Status, now: float) -> bool:
    """Read do-not-disrupt as Karpenter does: `true`, or a duration from the pod's start."""
    if not re.fullmatch(rf"\+?({_DURATION_PART})+", value):
        return value == "true"
    parts = re.findall(_DURATION_PART, value)
    duration = sum(float(count) * _UNIT_SECONDS[unit] for count, unit in parts)
    if not (duration and status.start_time):
        return duration > 0
    return now < parse_timestamp(status.start_time) + duration


def protection(pod: GpuPod, rules: Disruption, *, can_work: bool = True) -> str:
    """Say why a pod is awaited, naming the setting behind that; nothing if it is to be evicted.

    Waiting for a pod to finish its work is pointless unless it `can_work` on its GPU.
    """
    if pod.ending:
        return TERMINATING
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
    """Whether a pod is a job or has local data, and so is awaited with no timeout.

    A VM's pod only looks like a job.
    """
    keeps_data = pod.local_data and rules.local_data == "Wait"
    job = pod.job and "Wait" in (rules.jobs, rules.gpu_pods)
    return (job or keeps_data) and not (pod.vm or pod.static or pod.ending)


def uid_of_rejected_pod(raw: Json) -> str:
    """Return a failed pod's uid if the kubelet refused it a GPU and a controller replaces it."""
    pod = msgspec.json.decode(raw, type=_Pod)
    resources = _gpu_resources(pod.spec.containers + pod.spec.init_containers)
    rejections = {"UnexpectedAdmissionError", *(f"OutOf{name}" for name in resources)}
    replaced = any(owner.controller for owner in pod.metadata.owner_references)
    rejected = resources and pod.status.reason in rejections
    return pod.metadata.uid if rejected and replaced and not pod.metadata.deletion_timestamp else ""


def _gpu_resources(containers: tuple[_Container, ...]) -> frozenset[str]:
    limits = (name for container in containers for name in container.resources.limits)
    return frozenset(filter(is_gpu_resource, limits))
