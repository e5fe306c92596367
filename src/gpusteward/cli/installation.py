"""What files say of an installation: the chart's values, a GPUPolicy, or both."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import msgspec

from gpusteward.api.chart import Values
from gpusteward.api.policy import PolicySpec
from gpusteward.api.schema import Schema, structural
from gpusteward.cli import inputs, output
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError
from gpusteward.config.objects import MAX_FILE_BYTES, is_bare, merge_values
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.config.values import unknown_fields

Object = dict[str, Any]

_CONVERT = "a vendor's settings go through `gpusteward convert` first"


@dataclass(frozen=True)
class Installation:
    policy: PolicySpec
    image: str  # the chart's; empty if no values name it
    environ: dict[str, str]  # the controller's


def read(paths: Iterable[str]) -> Installation:
    """Later values override earlier ones, as in Helm. Ends the command on bad input."""
    objects, layers = inputs.InputFiles(), list[Object]()

    def take(content: bytes, name: str) -> None:
        documents = parse(content, MAX_FILE_BYTES)
        if documents and all(map(is_bare, documents)):
            layers.extend(documents)
            _check_names(merge_values({}, *documents))
        else:
            inputs.load(content, objects, name)

    inputs.read_each(paths, take)
    if not (layers or objects.policy):
        found = f", but {', '.join(objects.others[:3])}" if objects.others else ""
        output.abort(f"the files hold no GPUPolicy and no values of the chart{found}; {_CONVERT}")
    try:
        values = _conformed(merge_values({}, *layers))
        return Installation(_policy(values, objects.policy), _image(values), _environ(values))
    except (ConfigError, msgspec.ValidationError) as error:
        output.abort(f"in the chart's values, {error}")


@functools.cache
def _schema() -> Schema:
    """The values' schema, less what it requires only because the chart has a default for it."""

    def lenient(schema: Schema) -> Schema:
        fields = {key: lenient(each) for key, each in schema.get("properties", {}).items()}
        return schema | {"properties": fields, "required": ()}

    return lenient(structural(Values, defaults=False))


def _check_names(values: Object) -> None:
    if unknown := unknown_fields(values, _schema()["properties"], ""):
        raise ConfigError(f"as values of gpusteward's chart, {unknown[0]} | {_CONVERT}")


def _conformed(values: Object) -> Object:
    """Return the values that choose images."""
    chosen = {key: values[key] for key in ("image", "createPolicy", "policy") if key in values}
    controller = values.get("controller", {})
    if isinstance(controller, dict):
        controller = {"env": controller.get("env", [])}
    result = {}
    for key, value in (chosen | {"controller": controller}).items():
        schema = _schema()["properties"][key]
        result[key] = normalize(value, schema, key, [])
        if found := schema_errors(result[key], schema, key):
            raise ConfigError(" | ".join(found[:10]))
    return result


def _policy(values: Object, given: PolicySpec | None) -> PolicySpec:
    if not values.get("createPolicy", True):
        if given is None:
            raise ConfigError("createPolicy is false: give your GPUPolicy with another -f")
    elif given is None:
        return msgspec.convert(values.get("policy", {}), PolicySpec)
    elif values.get("policy"):
        raise ConfigError("policy is set, and so is a GPUPolicy: give one, or createPolicy: false")
    return given


def _image(values: Object) -> str:
    """As the chart's templates spell it."""
    image = values.get("image", {})
    if not image.get("repository"):
        return ""
    version = image.get("version") or metadata.version("gpusteward")
    name = f"{image['repository'].removesuffix('/')}/{image.get('image', 'gpusteward')}"
    return name + ("@" if version.startswith("sha256:") else ":") + str(version)


def _environ(values: Object) -> dict[str, str]:
    variables = values["controller"]["env"]
    for each in variables:
        if each["name"].endswith("_IMAGE") and each.get("valueFrom"):
            raise ConfigError(f"controller.env takes {each['name']} from the cluster: give a value")
    return {each["name"]: each.get("value", "") for each in variables}
