"""The types with which a vendor describes its built-in operands to the controller."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from gpusteward.api.meta import Model
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import EnvVar, OperandConfig
from gpusteward.api.policy import HostPaths, PolicySpec
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    DefaultImage,
    Object,
    OperandError,
    PodTemplate,
    under_root,
)


@dataclass(frozen=True)
class HostMount:
    """A hostPath volume and its mount in the main container."""

    name: str
    source: str  # under rootFS. It may name a field of the policy's hostPaths, as {.driver_root}
    target: str = ""  # default: the same as `source`
    type: str = "DirectoryOrCreate"
    propagation: str = "None"
    read_only: bool = False
    of_kubelet: bool = False  # The kubelet's folders do not move with rootFS.

    def volume(self, paths: HostPaths) -> Object:
        path = self.source.format(paths)
        path = path if self.of_kubelet else under_root(paths.root_fs, path)
        return {"name": self.name, "hostPath": {"path": path, "type": self.type}}

    def volume_mount(self) -> Object:
        return {
            "name": self.name,
            "mountPath": self.target or self.source,
            "mountPropagation": self.propagation,
            "readOnly": self.read_only,
        }


POD_RESOURCES_MOUNT = HostMount(
    "pod-resources",
    "{.pod_resources}",
    "/var/lib/kubelet/pod-resources",
    read_only=True,
    of_kubelet=True,
)


@dataclass(frozen=True)
class DriverPodContext:
    """What a vendor needs, besides the DriverSpec, to complete the pod of one build."""

    distribution: str  # such as ubuntu; empty if it is not known
    paths: HostPaths
    gate: Object  # an init container that runs `gpusteward gate`
    config_maps: Mapping[str, Mapping[str, str]]  # the data of the spec's `mounted_config_maps`
    official_image: bool  # the image is among the manifests' `os_tagged_images`


class DriverSpec(Model, frozen=True):
    """The settings of a driver operand whose change needs a new driver on the nodes.

    It holds only what the administrator has said, and nothing that gpusteward adds, so its hash
    is the same in every release. The hash covers the fields' names: renaming a field would replace
    the driver on every node. A new field needs a default, which is left out of the hash.

    A vendor's subclass adds the settings of its own drivers, and what they do to the pod.
    """

    image: str  # before any suffix
    suffixed: bool = False  # the tag gets the node's OS, and its kernel if precompiled
    precompiled: bool = False
    args: tuple[str, ...] = ()
    env: tuple[EnvVar, ...] = ()
    files: dict[str, str] = msgspec.field(default_factory=dict)  # what it reads of its ConfigMap
    repositories: str = ""  # the name of a ConfigMap
    certificates: str = ""  # likewise
    secret_env: str = ""  # the name of a Secret
    template: Object | None = None  # only of an operand that is not built in
    config: OperandConfig | None = None  # likewise

    @property
    def revision(self) -> str:
        return short_hash(self)

    @property
    def tag(self) -> str:
        return image_tag(self.image)

    @property
    def needs_os(self) -> bool:
        """Whether a build can be made only for a node whose operating system is known."""
        return bool(self.suffixed or self.mounted_config_maps)

    @property
    def mounted_config_maps(self) -> list[str]:
        return [name for name in (self.repositories, self.certificates) if name]

    @property
    def driver_version(self) -> str:
        """The driver's version or its first parts, if the image's tag tells."""
        return ""

    def vendor_env(self) -> list[Object]:
        """Return the variables that follow from the settings. The policy's `env` wins over them."""
        return []

    def extend_pod(self, template: Object, context: DriverPodContext) -> None:
        """Add the volumes and containers that the settings call for to a build's pod template."""


@dataclass(frozen=True)
class BuiltInOperand:
    """An operand that the policy can enable by name: what the vendor's image expects to find."""

    use: OperandUse
    image: DefaultImage
    container: Object  # fields of the main container
    mounts: tuple[HostMount, ...]
    pod: Object  # fields of the pod's spec
    config: ConfigMount | None = None
    metrics_port: int = 0
    driver_root: str = ""  # where a driver publishes its root, if its image leaves no choice
    # For a driver: adds the vendor's own settings, given the operand's name and the policy.
    driver_spec: Callable[[DriverSpec, str, PolicySpec], DriverSpec] | None = None

    def pod_template(self, paths: HostPaths) -> PodTemplate:
        """Raises OperandError if the operand cannot work with these paths."""
        name = self.use.name
        if self.driver_root not in ("", paths.driver_root.rstrip("/")):
            raise OperandError(f"hostPaths.driverRoot must be {self.driver_root} for this driver")
        container = {
            "name": name,
            "securityContext": {"privileged": True, "seLinuxOptions": {"level": "s0"}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [mount.volume_mount() for mount in self.mounts],
        } | self.container
        annotations = {}
        if port := self.metrics_port:
            container["ports"] = [{"name": "metrics", "containerPort": port}]
            annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}
        pod = self.pod | {
            "containers": [container],
            "volumes": [mount.volume(paths) for mount in self.mounts],
        }
        template = {"metadata": {"annotations": annotations}, "spec": pod}
        return PodTemplate(name, template, self.image, self.config)


def image_tag(reference: str) -> str:
    return reference.partition("@")[0].rpartition("/")[2].partition(":")[2]


def short_hash(value: object) -> str:
    """Hash a value's JSON. These hashes are stored, so the encoding must never change."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]
