"""The pod template of an operand that a user has added to the policy. No I/O."""

from typing import Annotated

import msgspec

from gpusteward.api.meta import Model
from gpusteward.controller.operands import images
from gpusteward.vendors.common.pod_templates import ConfigMount, Object, OperandError, PodTemplate

_CONFIG = ConfigMount("config", {"mountPath": "/config"}, variable="DEFAULT_CONFIG")


class _Named(Model, frozen=True):
    name: str


class _Container(_Named, frozen=True):
    image: str = ""
    args: tuple[str, ...] = ()
    env: tuple[_Named, ...] = ()
    volume_mounts: tuple[_Named, ...] = ()


class _Volume(_Named, frozen=True):
    config_map: Object = msgspec.field(default_factory=dict)


class _Pod(Model, frozen=True):
    containers: Annotated[tuple[_Container, ...], msgspec.Meta(min_length=1)]
    init_containers: tuple[_Container, ...] = ()
    volumes: tuple[_Volume, ...] = ()
    image_pull_secrets: tuple[_Named, ...] = ()
    tolerations: tuple[Object, ...] = ()
    node_selector: dict[str, str] = msgspec.field(default_factory=dict)


class _Metadata(Model, frozen=True):
    labels: dict[str, str] = msgspec.field(default_factory=dict)
    annotations: dict[str, str] = msgspec.field(default_factory=dict)


class _Template(Model, frozen=True):
    """The parts that the renderer edits. The API server judges the rest."""

    spec: _Pod
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def custom_template(name: str, template: Object) -> PodTemplate:
    """Check the shape of a user's template, and return it with its defaults."""
    try:
        main = msgspec.convert(template, _Template).spec.containers[0]
    except msgspec.ValidationError as error:
        raise OperandError(f"template: {error}") from error
    variable = f"{name.upper().replace('-', '_')}_IMAGE"
    image = images.as_default(variable, main.image and images.validated(main.image))
    return PodTemplate(name, template, image, _CONFIG)
