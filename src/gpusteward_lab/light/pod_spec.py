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
    """A container's environment variable."""

    name: str
    value: str = ""
    value_from: dict[str, dict[str, Any]] = msgspec.field(default_factory=dict)


class Container(Model, frozen=True):
    """A container of a pod's spec."""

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
        return {name: _parse_count(limits[name]) for name in limits if is_extended_resource(name)}

    @property
    def claims(self) -> list[tuple[str, str]]:
        """The pod's name for each claim, and the one request that is wanted of it, if any."""
        return [
            (claim["name"], claim.get("request", "")) for claim in self.resources.get("claims", ())
        ]


class PodMetadata(Model, frozen=True):
    """A pod's metadata."""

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
    """A pod's spec."""

    containers: tuple[Container, ...]
    node_name: str
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[dict[str, Any], ...] = ()
    restart_policy: str = "Always"
    service_account_name: str = "default"
    resource_claims: tuple[_PodClaim, ...] = ()


class _ContainerStatus(Model, frozen=True):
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
    """A pod's status."""

    phase: str = "Pending"
    container_statuses: tuple[_ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[_PodClaim, ...] = ()  # those that were made from templates
    extended_resource_claim_status: _ExtendedResourceClaim = _ExtendedResourceClaim()


class Pod(Model, frozen=True):
    """A pod that is bound to this node."""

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
        """The name of each ResourceClaim, by the pod's own name for it."""
        extended = _PodClaim("", self.status.extended_resource_claim_status.resource_claim_name)
        claims = (*self.spec.resource_claims, *self.status.resource_claim_statuses, extended)
        return {
            claim.name: claim.resource_claim_name for claim in claims if claim.resource_claim_name
        }

    def claims_of(self, container: Container) -> list[tuple[str, str]]:
        """Return a container's claims, with those for extended resources under an empty name."""
        mappings = self.status.extended_resource_claim_status.request_mappings
        matching = (mapping for mapping in mappings if mapping.container_name == container.name)
        return [*container.claims, *(("", mapping.request_name) for mapping in matching)]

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
    """Return the name of the ConfigMap that a container has mounted at a folder, if any."""
    mounted = {mount["name"] for mount in container.volume_mounts if mount["mountPath"] == folder}
    sources = (
        volume.get("configMap", {}) for volume in pod.spec.volumes if volume["name"] in mounted
    )
    return next((source.get("name") for source in sources), None)


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace each `$(NAME)` that is set, as the kubelet does in arguments and variables."""
    return _REFERENCE.sub(lambda match: env.get(match[1], match[0]) if match[1] else "$", text)


def _parse_count(quantity: str) -> int:
    """Parse a count. The API server writes round numbers with a suffix: 1000 comes back as 1k."""
    digits = quantity.rstrip("kKMi")
    return int(digits) * _SUFFIXES.get(quantity.removeprefix(digits), 1)
