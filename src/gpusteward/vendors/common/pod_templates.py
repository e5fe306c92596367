"""What an operand's DaemonSet is made from, and helpers for writing Kubernetes objects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpusteward.api.labels import APP_LABEL, COMPONENT_LABEL
from gpusteward.api.operand import OperandConfig
from gpusteward.api.policy import PolicySpec
from gpusteward.api.vendor_settings import VendorConfig

Object = dict[str, Any]  # a Kubernetes object or a part of one, as JSON

PRODUCT_LABELS = {APP_LABEL: "gpusteward"}


class OperandError(Exception):
    """The settings cannot make a DaemonSet. The message says which setting, and why."""


@dataclass(frozen=True)
class DefaultImage:
    """The image to use where the policy names none. Without a version there is no default."""

    variable: str  # in the controller's environment; if set, it wins over the other fields
    repository: str = ""
    image: str = ""
    version: str = ""


@dataclass(frozen=True)
class ConfigMount:
    """How an operand's ConfigMap reaches its main container.

    The policy's `config.default` chooses an entry. The entry is either a name that the container
    reads from `variable`, or a key of the ConfigMap that the container sees as `file`.
    """

    volume: str
    mount: Object
    variable: str = ""
    file: str = ""
    extra_files: tuple[str, ...] = ()  # further keys that a driver reads, if they exist
    env: dict[str, str] = field(default_factory=dict)  # set along with the volume
    key: str = ""  # with `variable`, the key that holds the named entries
    # Where the operand's own `config` says nothing: another setting of the policy, then a constant.
    shared_setting: Callable[[PolicySpec], VendorConfig] | None = None
    fallback: OperandConfig = field(default_factory=OperandConfig)
    # Returns the text of `key` for the ConfigMap in `fallback`, which the controller then keeps.
    generate: Callable[[], str] | None = None

    def key_for(self, config: OperandConfig) -> str:
        """Return the key that the ConfigMap must have."""
        return (config.default or self.file) if self.file else self.key


@dataclass(frozen=True)
class PodTemplate:
    """A DaemonSet's pod template and defaults, before the policy's overrides are applied."""

    name: str
    template: Object  # its first container is the main one
    image: DefaultImage
    config: ConfigMount | None = None
    fixed_args: tuple[str, ...] = ()  # these stay in front of the policy's args
    max_unavailable: int | str = 1


def object_name(component: str) -> str:
    return f"gpusteward-{component}"


def selector_labels(component: str) -> dict[str, str]:
    return PRODUCT_LABELS | {COMPONENT_LABEL: component}


def under_root(root: str, path: str) -> str:
    """Return an absolute path as it is seen below `root`."""
    return root.rstrip("/") + path or "/"


def field_env(variable: str, field_path: str) -> Object:
    """Return an environment variable that takes its value from a field of the pod."""
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": field_path}}}


def env_vars(values: Mapping[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]
