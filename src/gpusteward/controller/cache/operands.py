"""The little that the keeper remembers of DaemonSets, their pods and ConfigMaps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec import field

from gpusteward.api import names
from gpusteward.api.change import OperandUse
from gpusteward.api.meta import Model
from gpusteward.controller.cache.nodes import config_data
from gpusteward.controller.operands.agent import AGENT, Gate
from gpusteward.controller.operands.driver_spec import ORIGINAL, BuildInfo
from gpusteward.controller.operands.render import BUILD, PROVEN, REVISION, USE
from gpusteward.vendors.common.pod_templates import Object

# What `kubectl rollout restart` adds to a template. It is a request, so it is not put back.
RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"

Trouble = Literal["", "starting", "pull", "config", "crash", "restarted"]

_NEVER_MADE = "ContainerStatusUnknown"
_STUCK = (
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
        """Return a gate that follows this pod, which is an agent's."""
        main = self.containers[0]
        secrets = tuple(each.get("name", "") for each in self.image_pull_secrets)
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
    container_statuses: tuple[_ContainerStatus, ...] = ()
    init_container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Model, frozen=True):
    spec: _PodSpec
    metadata: _Metadata = field(default_factory=_Metadata)
    status: _PodStatus = _PodStatus()


class _DaemonSetSpec(Model, frozen=True):
    template: _Pod


def use_of(annotations: Mapping[str, str]) -> OperandUse | None:
    """None for a DaemonSet that is no operand of ours."""
    try:
        return msgspec.json.decode(annotations.get(USE, ""), type=OperandUse)
    except msgspec.DecodeError:
        return None


class DaemonSetRecord(Model, frozen=True):
    """Two are equal unless somebody has changed more than the status."""

    metadata: _Metadata
    spec: _DaemonSetSpec

    @property
    def use(self) -> OperandUse | None:
        return use_of(self.metadata.annotations)

    @property
    def is_build(self) -> bool:
        return BUILD in self.metadata.annotations

    @property
    def ignores_keep_label(self) -> bool:
        """Whether GPU pods depend on it, and an earlier release gave it only the deploy label."""
        use, labels = self.use, self.spec.template.spec.node_selector
        return bool(use and use.carries_pods and names.DEPLOY_PREFIX + use.name in labels)

    @property
    def build(self) -> BuildInfo:
        """What it is as a driver's build. An original has served, and so counts as proven."""
        notes, template = self.metadata.annotations, self.spec.template
        try:
            info = msgspec.json.decode(notes.get(BUILD, ""), type=BuildInfo)
        except msgspec.DecodeError:
            id = template.metadata.labels.get(BUILD, ORIGINAL)
            info = BuildInfo(id, image=template.spec.containers[0].image)
        rank = notes.get(PROVEN, "")
        proven = int(rank) if rank.isdecimal() else int(info.id == ORIGINAL)
        return msgspec.structs.replace(info, proven=proven)

    @property
    def pod(self) -> Object:
        pod: Object = msgspec.to_builtins(self.spec.template.spec)
        return pod

    @property
    def pod_annotations(self) -> dict[str, str]:
        return self.spec.template.metadata.annotations


class _ConfigMap(Model, frozen=True):
    metadata: _Metadata
    binary_data: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ConfigMapRecord:
    uid: str
    labels: dict[str, str]
    data: dict[str, str]  # every file, as text
    binary: Mapping[str, bytes]  # those of them that are stored as bytes


@dataclass(frozen=True, slots=True)
class OperandPod:
    uid: str
    component: str
    node: str
    created: str
    revision: str
    gate: Gate | None  # only of an agent that is ready
    started: bool  # one of its main containers has run
    stuck: str  # why a container cannot be made
    build: str = ORIGINAL
    ready: bool = False  # its first container is
    running_since: str = ""  # likewise
    trouble: Trouble = ""  # what keeps that container from being ready
    why: str = ""  # the same, for people
    ending: str = ""  # when its grace period runs out, if it has been told to end
    forced: bool = False  # it has no grace period to cut short
    pulled: bool = False  # the node has the images of all its main containers
    failed: bool = False


daemon_set = msgspec.json.Decoder(DaemonSetRecord).decode
_pod = msgspec.json.Decoder(_Pod).decode


def config_map(raw: msgspec.Raw) -> ConfigMapRecord:
    found = msgspec.json.decode(raw, type=_ConfigMap)
    return ConfigMapRecord(
        found.metadata.uid, found.metadata.labels, config_data(raw), found.binary_data
    )


def operand_pod(raw: msgspec.Raw) -> OperandPod:
    pod = _pod(raw)
    metadata, main = pod.metadata, pod.status.container_statuses
    component = metadata.labels.get(names.COMPONENT, "")
    causes = (_stuck(each) for each in (*pod.status.init_container_statuses, *main))
    first = next((each for each in main if each.name == pod.spec.containers[0].name), None)
    run = first.state.running if first else None
    trouble, why = _trouble(pod)
    return OperandPod(
        uid=metadata.uid,
        component=component,
        node=pod.spec.node_name,
        created=metadata.creation_timestamp or "",
        revision=metadata.annotations.get(REVISION, ""),
        gate=pod.spec.gate() if component == AGENT and main and main[0].ready else None,
        started=any(each.container_id or not each.state.waiting for each in main),
        stuck="" if metadata.deletion_timestamp else next(filter(None, causes), ""),
        build=metadata.labels.get(BUILD, ORIGINAL),
        ready=bool(first and first.ready),
        running_since=(run.started_at or metadata.creation_timestamp or "") if run else "",
        trouble=trouble,
        why=why,
        ending=metadata.deletion_timestamp or "",
        forced=metadata.deletion_grace_period_seconds == 0,
        pulled=len(main) == len(pod.spec.containers) and all(map(_has_image, main)),
        failed=pod.status.phase == "Failed",
    )


def _has_image(status: _ContainerStatus) -> bool:
    """The kubelet creates a container only after its pull. A rejected pod's are `terminated`."""
    state, after_pull = status.state, ("CreateContainerError", "RunContainerError")
    if state.waiting:
        return state.waiting.reason in after_pull
    return bool(state.running or (state.terminated and state.terminated.reason != _NEVER_MADE))


def _trouble(pod: _Pod) -> tuple[Trouble, str]:
    """Follow the containers in the order in which they start, up to the first main one."""
    found = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    statuses, main = {each.name: each for each in found}, pod.spec.containers[0]
    for container in (*pod.spec.init_containers, main):
        if (status := statuses.get(container.name)) is None:
            break
        state, reason = status.state, status.state.waiting.reason if status.state.waiting else ""
        done = container is not main and state.terminated and not state.terminated.exit_code
        if done or status.ready:
            continue
        if reason in _STUCK:
            return "config" if reason == "CreateContainerConfigError" else "pull", _stuck(status)
        failing = f"container {container.name} of image {container.image} keeps failing"
        if reason in ("CrashLoopBackOff", "RunContainerError", "CreateContainerError"):
            return "crash", failing
        # An init container that runs is waiting for something, which is no trouble.
        if status.restart_count and (state.terminated or (state.running and container is main)):
            return "restarted", failing
        if state.waiting:
            return "starting", f"image {container.image} is still being pulled, or a volume is late"
        break
    return "", ""


def _stuck(status: _ContainerStatus) -> str:
    waiting = status.state.waiting
    if waiting is None or waiting.reason not in _STUCK:
        return ""
    if waiting.reason == "CreateContainerConfigError":
        return f"a container cannot be made: {waiting.message}"
    # The kubelet alternates between two reasons, and the policy's status should not.
    return f"image {status.image} cannot be pulled"
