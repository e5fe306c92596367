"""What a DaemonSet is made from, before the policy's overrides."""

from dataclasses import dataclass, field
from typing import Any

from gpusteward.api import names
from gpusteward.api.operand import Config

Object = dict[str, Any]

APP_LABEL = {names.APP: "gpusteward"}


class OperandError(Exception):
    """The settings cannot make a DaemonSet. The message says which, and why."""


@dataclass(frozen=True)
class DefaultImage:
    """The image to use where the policy names none. Without a version there is none."""

    variable: str  # of the controller's environment; it comes before the rest
    repository: str = ""
    image: str = ""
    version: str = ""


@dataclass(frozen=True)
class ConfigMount:
    """Where the main container looks for its ConfigMap, and how it learns the default entry."""

    volume: str
    mount: Object
    variable: str = ""  # The entry is a name, given in this variable;
    file: str = ""  # or it is a key of the ConfigMap, shown as this file.
    env: dict[str, str] = field(default_factory=dict)  # set along with the volume
    key: str = ""  # that holds the named entries
    fallback: Config = field(default_factory=Config)

    def key_for(self, config: Config) -> str:
        return (config.default or self.file) if self.file else self.key


@dataclass(frozen=True)
class PodTemplate:
    name: str
    template: Object  # of a pod, whose first container is the main one
    image: DefaultImage
    config: ConfigMount | None = None
    fixed_args: tuple[str, ...] = ()  # these stay in front of the policy's args
    max_unavailable: int | str = 1


def object_name(name: str) -> str:
    return f"gpusteward-{name}"


def selector_labels(name: str) -> dict[str, str]:
    return APP_LABEL | {names.COMPONENT: name}


def under_root(root: str, path: str) -> str:
    return root.rstrip("/") + path or "/"


def field_env(variable: str, path: str) -> Object:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def env_vars(values: dict[str, str]) -> list[Object]:
    return [{"name": name, "value": value} for name, value in values.items()]
