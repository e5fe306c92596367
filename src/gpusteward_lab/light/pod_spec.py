"""The parts of a Pod that a light node reads, and what follows from them alone."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gpusteward.api.meta import Model
from gpusteward_lab.light.services import is_extended_resource

LOOPBACK = "127.0.0.1"
_REFERENCE = re.compile(r"\$\$|\$\(([^)]+)\)")
_SUFFIXES = {"k": 10**3, "M": 10**6, "Ki": 1 << 10, "Mi": 1 << 20}


class EnvVar(Model, frozen=True):
    name: str
    value: str = ""
    value_from: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)


class Container(Model, frozen=True):
    name: str
    image: str
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()
    resources: dict[str, Any] = msgspec.field(default_factory=dict)
    volume_mounts: tuple[dict[str, Any], ...] = ()

    @property
    def device_limits(self) -> dict[str, int]:
        limits = self.resources.get("limits", {})
        return {name: _count(limits[name]) for name in limits if is_extended_resource(name)}

    @property
    def claims(self) -> list[tuple[str, str]]:
        """Return the pod's name for each, and the request that is wanted of it, if only one is."""
        return [
            (each["name"], each.get("request", "")) for each in self.resources.get("claims", ())
        ]


class PodMetadata(Model, frozen=True):
    name: str
    namespace: str
    uid: str
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)
    deletion_timestamp: str | None = None


class _PodClaim(Model, frozen=True):
    name: str
    resource_claim_name: str = ""


class PodSpec(Model, frozen=True):
    containers: tuple[Container, ...]
    node_name: str
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()
    restart_policy: str = "Always"
    service_account_name: str = "default"
    resource_claims: tuple[_PodClaim, ...] = ()


class _Restarts(Model, frozen=True):
    name: str
    restart_count: int = 0
    state: dict[str, Any] = msgspec.field(default_factory=dict)


class _RequestMapping(Model, frozen=True):
    container_name: str
    request_name: str


class _ExtendedResourceClaim(Model, frozen=True):
    """The claim that the scheduler makes for extended resources that a DeviceClass provides."""

    resource_claim_name: str = ""
    request_mappings: tuple[_RequestMapping, ...] = ()


class PodStatus(Model, frozen=True):
    phase: str = "Pending"
    container_statuses: tuple[_Restarts, ...] = ()
    resource_claim_statuses: tuple[_PodClaim, ...] = ()  # those that were made from templates
    extended_resource_claim_status: _ExtendedResourceClaim = _ExtendedResourceClaim()


class Pod(Model, frozen=True):
    metadata: PodMetadata
    spec: PodSpec
    status: PodStatus = msgspec.field(default_factory=PodStatus)

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def claims(self) -> dict[str, str]:
        """Return the name of each ResourceClaim, by the pod's own name for it."""
        extended = _PodClaim("", self.status.extended_resource_claim_status.resource_claim_name)
        every = (*self.spec.resource_claims, *self.status.resource_claim_statuses, extended)
        return {each.name: each.resource_claim_name for each in every if each.resource_claim_name}

    def claims_of(self, container: Container) -> list[tuple[str, str]]:
        """Add its extended resources to a container's claims. The pod has no name for those."""
        mappings = self.status.extended_resource_claim_status.request_mappings
        own = (mapping for mapping in mappings if mapping.container_name == container.name)
        return [*container.claims, *(("", mapping.request_name) for mapping in own)]

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


def environment(pod: Pod, container: Container) -> dict[str, str]:
    """Resolve plain values and references to the pod's fields. Other sources are left unset."""
    metadata = pod.metadata
    fields = {
        "metadata.name": metadata.name,
        "metadata.namespace": metadata.namespace,
        "metadata.uid": metadata.uid,
        **{f"metadata.labels['{key}']": value for key, value in metadata.labels.items()},
        **{f"metadata.annotations['{key}']": value for key, value in metadata.annotations.items()},
        "spec.nodeName": pod.spec.node_name,
        "spec.serviceAccountName": pod.spec.service_account_name,
        "status.hostIP": LOOPBACK,
        "status.podIP": LOOPBACK,
    }
    env: dict[str, str] = {}
    for variable in container.env:
        if reference := variable.value_from.get("fieldRef"):
            env[variable.name] = fields.get(reference["fieldPath"], "")
        elif not variable.value_from:
            env[variable.name] = expand(variable.value, env)
    return env


def config_map_at(pod: Pod, container: Container, folder: str) -> str | None:
    mounted = {each["name"] for each in container.volume_mounts if each["mountPath"] == folder}
    sources = (each.get("configMap", {}) for each in pod.spec.volumes if each["name"] in mounted)
    return next((source.get("name") for source in sources), None)


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace each `$(NAME)` that is set, as the kubelet does in arguments and variables."""
    return _REFERENCE.sub(lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


def _count(quantity: str) -> int:
    """The API server writes round numbers with a suffix: 1000 comes back as 1k."""
    digits = quantity.rstrip("kKMi")
    return int(digits) * _SUFFIXES.get(quantity.removeprefix(digits), 1)
