"""The policy's settings for operands: the vendors' containers, and any that a user adds."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import field

from gpusteward.api import placeholders
from gpusteward.api.labels import APP_LABEL, COMPONENT_LABEL
from gpusteward.api.meta import PRESERVE_UNKNOWN_FIELDS, Model, doc, rule, schema
from gpusteward.api.node_operands import OperandRole
from gpusteward.api.profile import Mode, VendorName

# The built-in operands that the schema has rules of their own for. The manifests list them all.
NVIDIA_DRIVER = "nvidia-driver"
VGPU_MANAGER = "nvidia-vgpu-manager"
TOOLKIT = "nvidia-container-toolkit"
VGPU_DEVICE_MANAGER = "vgpu-device-manager"
MPS_DAEMON = "nvidia-mps-control-daemon"


# An object that is passed on unchecked. The API server checks it once it is in a DaemonSet.
_AnyObject = Annotated[dict[str, Any], schema(**{PRESERVE_UNKNOWN_FIELDS: True})]
_Name = Annotated[str, schema(minLength=1, maxLength=253)]
_ShortText = Annotated[str, schema(maxLength=512)]


class EnvVar(Model, frozen=True):
    """As in a container."""

    name: _Name
    value: str = ""
    value_from: _AnyObject | None = None


class Resources(Model, frozen=True):
    """As in a container."""

    requests: _AnyObject = field(default_factory=dict)
    limits: _AnyObject = field(default_factory=dict)


class Toleration(Model, frozen=True):
    """As in a pod."""

    key: str = ""
    operator: Literal["Equal", "Exists"] | None = None
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None


class RollingUpdate(Model, frozen=True):
    """How fast pods are replaced."""

    max_unavailable: Annotated[int | str, doc("Nodes at a time: a number or a percentage.")]


class UpdateStrategy(Model, frozen=True):
    """As in a DaemonSet."""

    type: Literal["RollingUpdate", "OnDelete"] = "RollingUpdate"
    rolling_update: RollingUpdate | None = None


class OperandConfig(Model, frozen=True):
    """The operand's own configuration."""

    name: Annotated[_ShortText, doc("A ConfigMap in gpusteward's namespace.")] = ""
    default: Annotated[_ShortText, doc("The entry to use where a node asks for none.")] = ""


class Licensing(Model, frozen=True):
    """The licence of a vGPU guest's driver: gridd.conf, and client_configuration_token.tok."""

    secret_name: Annotated[_ShortText, doc("A Secret in gpusteward's namespace.")] = ""
    config_map_name: Annotated[_ShortText, doc("A ConfigMap there, if no Secret is named.")] = ""
    nls_enabled: Annotated[bool, doc("Mount the token too.")] = True


class RepoConfig(Model, frozen=True):
    """Package repositories for compiling the driver."""

    config_map_name: Annotated[_ShortText, doc("A ConfigMap with a key for each file.")] = ""


class CertConfig(Model, frozen=True):
    """Certificates for reaching the package repositories."""

    name: Annotated[_ShortText, doc("A ConfigMap with a key for each file.")] = ""


class PodSettings(Model, frozen=True):
    """What can be set for one operand, or for all."""

    image_pull_secrets: Annotated[
        tuple[_Name, ...], doc("Names of Secrets, added to those that the pod has.")
    ] = ()
    tolerations: Annotated[
        tuple[Toleration, ...],
        doc("Added to those that the pod needs. An operand's replace the policy-wide ones."),
    ] = ()
    labels: Annotated[
        dict[str, str],
        doc("Added to the pods."),
        rule(
            f"!('{APP_LABEL}' in self) && !('{COMPONENT_LABEL}' in self)",
            f"{APP_LABEL} and {COMPONENT_LABEL} are gpusteward's to set",
        ),
    ] = field(default_factory=dict)
    annotations: Annotated[dict[str, str], doc("Added to the pods.")] = field(default_factory=dict)
    priority_class_name: Annotated[_ShortText, doc("Default: system-node-critical.")] = ""
    update_strategy: Annotated[
        UpdateStrategy | None,
        doc("How pods are replaced. A driver's never are."),
        rule(
            "!has(self.rollingUpdate) || self.type == 'RollingUpdate'",
            "rollingUpdate needs the type RollingUpdate",
        ),
    ] = None


class OperandDefaults(PodSettings, frozen=True):
    """Settings for every operand and the agent. Their own come first."""

    registry: Annotated[
        str,
        doc("Takes the place of every image's host, unless an operand names its own repository."),
        schema(maxLength=255),
        rule(
            "self.matches('^([A-Za-z0-9][A-Za-z0-9.-]*(:[0-9]+)?(/[a-z0-9][a-z0-9._-]*)*/?)?$')",
            "must be a host and an optional path, such as mirror.example.com:5000/gpu",
        ),
    ] = ""


class Overrides(PodSettings, frozen=True):
    """Changes to the agent's DaemonSet, on top of the chart's values."""

    repository: Annotated[_ShortText, doc("The registry and path. It needs a version.")] = ""
    image: Annotated[_ShortText, doc("The image's name or, on its own, a whole reference.")] = ""
    version: Annotated[_ShortText, doc("A tag or a sha256: digest. See also osSuffix.")] = ""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    resources: Annotated[Resources | None, doc("For every container but the gate.")] = None
    args: Annotated[
        tuple[str, ...], doc("Replace the main container's. The agent's replace flag by flag.")
    ] = ()
    env: Annotated[tuple[EnvVar, ...], doc("Set on the main container, by name.")] = ()
    config: OperandConfig | None = None


class Operand(Overrides, frozen=True):
    """One operand. The last four fields are only for one that is not built in."""

    enabled: Annotated[bool, doc("Whether it runs.")] = False
    os_suffix: Annotated[
        bool | None,
        doc(
            "Add each node's OS to a driver's tag, after its kernel if precompiled. Default: with "
            "usePrecompiled or NVIDIA's own image, unless the tag names an OS."
        ),
    ] = None
    use_precompiled: Annotated[
        bool | None, doc("The image has the modules for one kernel, and compiles nothing.")
    ] = None
    kernel_module_type: Annotated[
        Literal["auto", "open", "proprietary"] | None, doc("Which of NVIDIA's modules to load.")
    ] = None
    licensing_config: Licensing | None = None
    repo_config: RepoConfig | None = None
    cert_config: CertConfig | None = None
    secret_env: Annotated[
        _ShortText | None, doc("A Secret whose keys become the driver container's variables.")
    ] = None
    template: Annotated[
        _AnyObject | None, doc("A pod template. Its first container is the main one.")
    ] = None
    role: Annotated[
        OperandRole | None,
        doc(
            "A Driver is stopped only once the node's GPUs are free. A DriverClient, the default, "
            "waits for the driver and is paused while a change needs a GPU free."
        ),
    ] = None
    vendors: Annotated[tuple[VendorName, ...], doc("Whose GPUs it is for. Empty: anyone's.")] = ()
    modes: Annotated[tuple[Mode, ...], doc("The modes that it belongs to. Empty: all.")] = ()


def _for_every_operand(test: str, message: str) -> msgspec.Meta:
    """Declare a CEL rule that every operand must meet. `test` has it as `it`, under `name`."""
    return rule("self.all(name, " + test.replace("it.", "self[name].") + ")", message)


_IS_BUILT_IN = f"name in {placeholders.BUILT_IN_OPERANDS_CEL}"
_IS_DRIVER = f"name in {placeholders.BUILT_IN_DRIVERS_CEL} || has(it.role) && it.role == 'Driver'"

Operands = Annotated[
    dict[str, Operand],
    doc(f"By name. Built in, and off until enabled: {placeholders.BUILT_IN_OPERANDS}."),
    schema(maxProperties=32),
    _for_every_operand(
        "name.matches('^[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?$')"
        " && !(name in ['agent', 'controller'])",
        "a name is up to 40 lower-case letters, digits and '-', and not agent or controller",
    ),
    _for_every_operand(
        f"{_IS_BUILT_IN} || has(it.template)",
        f"an operand needs a template unless it is one of {placeholders.BUILT_IN_OPERANDS}",
    ),
    _for_every_operand(
        f"!({_IS_BUILT_IN})"
        " || !(has(it.template) || has(it.role) || has(it.vendors) || has(it.modes))",
        "a built-in operand takes no template, role, vendors or modes",
    ),
    _for_every_operand(
        f"!({_IS_DRIVER}) || !has(it.updateStrategy) || it.updateStrategy.type == 'OnDelete'",
        "a driver's updateStrategy is always OnDelete, since stopping it disrupts the node",
    ),
    _for_every_operand(f"{_IS_DRIVER} || !has(it.osSuffix)", "only a driver takes osSuffix"),
    _for_every_operand(
        f"name == '{NVIDIA_DRIVER}' || !(has(it.usePrecompiled)"
        " || has(it.kernelModuleType) || has(it.licensingConfig))",
        f"only {NVIDIA_DRIVER} takes usePrecompiled, kernelModuleType and licensingConfig",
    ),
    _for_every_operand(
        f"name in {[NVIDIA_DRIVER, VGPU_MANAGER]}"
        " || !(has(it.repoConfig) || has(it.certConfig) || has(it.secretEnv))",
        f"only {NVIDIA_DRIVER} and {VGPU_MANAGER} take repoConfig, certConfig and secretEnv",
    ),
    _for_every_operand(
        f"name != '{TOOLKIT}' || !has(it.config)", f"{TOOLKIT} reads no ConfigMap; use env"
    ),
    _for_every_operand(
        f"name != '{MPS_DAEMON}' || !has(it.config)",
        f"{MPS_DAEMON} reads no ConfigMap; a profile or nvidia.pluginConfig sets the replicas",
    ),
    _for_every_operand(
        f"!({_IS_BUILT_IN}) || name == '{VGPU_DEVICE_MANAGER}' || !has(it.config)"
        " || !has(it.config.default) || it.config.default == ''"
        " || has(it.config.name) && it.config.name != ''",
        "config.default is a key of the ConfigMap in config.name, which is not set",
    ),
]
AgentOverrides = Annotated[
    Overrides, rule("!has(self.config)", "the agent reads no ConfigMap; the policy configures it")
]
