"""The records that the controller keeps of its own DaemonSets and their pods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import field

from gpusteward.api.labels import COMPONENT_LABEL, DEPLOY_PREFIX
from gpusteward.api.meta import Model
from gpusteward.api.node_operands import OperandUse
from gpusteward.controller.cache.metadata import AnyCondition, Json
from gpusteward.controller.operands.agent import AGENT, Gate
from gpusteward.controller.operands.driver_spec import BuildInfo
from gpusteward.controller.operands.render import BUILD, PROVEN, REVISION, USE
from gpusteward.vendors.common.pod_templates import Object

Problem = Literal["", "starting", "pull", "config", "crash", "restarted"]

_NEVER_CREATED = "ContainerStatusUnknown"
_STUCK_REASONS = (
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
)


class _Metadata(Model, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    generation: int = 0
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    owner_references: tuple[Object, ...] = ()


class _Container(Model, frozen=True):
    name: str = ""
    image: str = ""
    args: tuple[str, ...] = ()
    env: tuple[Object, ...] = ()
    image_pull_policy: str = ""
    resources: Object = field(default_factory=dict)


class _PodSpec(Model, frozen=True):
    containers: tuple[_Container, ...]
    init_containers: tuple[_Container, ...] = ()
    volumes: tuple[Object, ...] = ()
    affinity: Object = field(default_factory=dict)
    node_selector: dict[str, str] = field(default_factory=dict)
    node_name: str = ""
    service_account_name: str = ""
    image_pull_secrets: tuple[dict[str, str], ...] = ()

    def gate(self) -> Gate:
        """Return a gate with the image and the settings of this pod, which is an agent's."""
        main = self.containers[0]
        secrets = tuple(secret.get("name", "") for secret in self.image_pull_secrets)
        return Gate(main.image, main.image_pull_policy, secrets, main.resources)


class _Waiting(Model, frozen=True):
    reason: str = ""
    message: str = ""


class _Run(Model, frozen=True):
    started_at: str | None = None
    exit_code: int = 0
    reason: str = ""


class _State(Model, frozen=True):
    waiting: _Waiting | None = None
    running: _Run | None = None
    terminated: _Run | None = None


class _ContainerStatus(Model, frozen=True):
    name: str = ""
    image: str = ""
    ready: bool = False
    restart_count: int = 0
    container_id: str = field(default="", name="containerID")
    state: _State = _State()


class _PodStatus(Model, frozen=True):
    phase: str = ""
    conditions: tuple[AnyCondition, ...] = ()
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Model, frozen=True):
    spec: _PodSpec
    metadata: _Metadata = field(default_factory=_Metadata)
    status: _PodStatus = _PodStatus()


class _DaemonSetSpec(Model, frozen=True):
    template: _Pod


def use_of(annotations: Mapping[str, str]) -> OperandUse | None:
    """Return the operand that a DaemonSet's annotations describe; None if it is no operand."""
    try:
        return msgspec.json.decode(annotations.get(USE, ""), type=OperandUse)
    except msgspec.DecodeError:
        return None


class DaemonSetRecord(Model, frozen=True):
    """A DaemonSet. Two records are equal unless more than the status has changed."""

    metadata: _Metadata
    spec: _DaemonSetSpec

    @property
    def use(self) -> OperandUse | None:
        return use_of(self.metadata.annotations)

    @property
    def ignores_keep_label(self) -> bool:
        """Whether GPU pods depend on it, and the first release gave it only the deploy label."""
        use, labels = self.use, self.spec.template.spec.node_selector
        return bool(use and use.is_needed_by_pods and DEPLOY_PREFIX + use.name in labels)

    @property
    def build_id(self) -> str:
        """The id of the driver's build that it runs; empty for any other DaemonSet."""
        return self.spec.template.metadata.labels.get(BUILD, "")

    @property
    def build(self) -> BuildInfo:
        """The driver's build that it runs, as far as its annotations still tell."""
        annotations = self.metadata.annotations
        try:
            build = msgspec.json.decode(annotations.get(BUILD, ""), type=BuildInfo)
        except msgspec.DecodeError:
            build = BuildInfo(self.build_id, image=self.spec.template.spec.containers[0].image)
        rank = annotations.get(PROVEN, "")
        return msgspec.structs.replace(build, proven=int(rank) if rank.isdecimal() else 0)

    @property
    def pod_annotations(self) -> dict[str, str]:
        return self.spec.template.metadata.annotations


@dataclass(frozen=True, slots=True)
class OperandPod:
    """A pod of an operand or of the agent, or one that pulls a driver's images."""

    uid: str
    component: str  # the operand's name, `agent`, or `pull.` and a driver's name
    node: str
    created: str
    revision: str  # the hash of the template that it was made from
    build: str  # the id of a driver's build
    gate: Gate | None  # only of an agent whose container is ready
    is_ready_agent: bool  # an agent's pod that is Ready, and is not being deleted
    started: bool  # one of its main containers has run
    stuck: str  # why a container cannot be created
    ready: bool  # its first container is ready
    running_since: str  # of that container
    problem: Problem  # what keeps that container from being ready
    why: str  # the same, for people
    ending: str  # when its grace period runs out, if it is being deleted
    forced: bool  # it has no grace period to cut short
    pulled: bool  # the node has the images of all its main containers
    failed: bool


daemon_set_record = msgspec.json.Decoder(DaemonSetRecord).decode
_decode_pod = msgspec.json.Decoder(_Pod).decode


def operand_pod(raw: Json) -> OperandPod:
    """Decode a pod."""
    pod = _decode_pod(raw)
    metadata, statuses = pod.metadata, pod.status.container_statuses
    component = metadata.labels.get(COMPONENT_LABEL, "")
    causes = map(_why_stuck, (*pod.status.init_container_statuses, *statuses))
    main = next((status for status in statuses if status.name == pod.spec.containers[0].name), None)
    run = main.state.running if main else None
    is_ready = any(
        (entry.type, entry.status) == ("Ready", "True") for entry in pod.status.conditions
    )
    problem, why = _problem(pod)
    return OperandPod(
        uid=metadata.uid,
        component=component,
        node=pod.spec.node_name,
        created=metadata.creation_timestamp or "",
        revision=metadata.annotations.get(REVISION, ""),
        build=metadata.labels.get(BUILD, ""),
        gate=pod.spec.gate() if component == AGENT and statuses and statuses[0].ready else None,
        is_ready_agent=component == AGENT and is_ready and not metadata.deletion_timestamp,
        started=any(status.container_id or not status.state.waiting for status in statuses),
        stuck="" if metadata.deletion_timestamp else next(filter(None, causes), ""),
        ready=bool(main and main.ready),
        running_since=(run.started_at or metadata.creation_timestamp or "") if run else "",
        problem=problem,
        why=why,
        ending=metadata.deletion_timestamp or "",
        forced=metadata.deletion_grace_period_seconds == 0,
        pulled=len(statuses) == len(pod.spec.containers) and all(map(_has_image, statuses)),
        failed=pod.status.phase == "Failed",
    )


def _has_image(status: _ContainerStatus) -> bool:
    """Whether a container has got past its pull, after which the kubelet creates it.

    The containers of a pod that the kubelet has rejected are `terminated`, and were never created.
    """
    state, after_pull = status.state, ("CreateContainerError", "RunContainerError")
    if state.waiting:
        return state.waiting.reason in after_pull
    return bool(state.running or (state.terminated and state.terminated.reason != _NEVER_CREATED))


def _problem(pod: _Pod) -> tuple[Problem, str]:
    """Return the first problem of the init containers or the main one, with a message."""
    all_statuses = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    statuses, main = {status.name: status for status in all_statuses}, pod.spec.containers[0]
    for container in (*pod.spec.init_containers, main):
        if (status := statuses.get(container.name)) is None:
            break
        state, reason = status.state, status.state.waiting.reason if status.state.waiting else ""
        done = container is not main and state.terminated and not state.terminated.exit_code
        if done or status.ready:
            continue
        if reason in _STUCK_REASONS:
            return "config" if reason == "CreateContainerConfigError" else "pull", _why_stuck(
                status
            )
        failing = f"container {container.name} of image {container.image} keeps failing"
        if reason in ("CrashLoopBackOff", "RunContainerError", "CreateContainerError"):
            return "crash", failing
        # An init container that runs is waiting for something, which is no problem.
        if status.restart_count and (state.terminated or (state.running and container is main)):
            return "restarted", failing
        if state.waiting:
            return "starting", f"image {container.image} is still being pulled, or a volume is late"
        break
    return "", ""


def _why_stuck(status: _ContainerStatus) -> str:
    waiting = status.state.waiting
    if waiting is None or waiting.reason not in _STUCK_REASONS:
        return ""
    if waiting.reason == "CreateContainerConfigError":
        return f"a container cannot be made: {waiting.message}"
    # The kubelet alternates between two reasons, and the policy's status should not.
    return f"image {status.image} cannot be pulled"
