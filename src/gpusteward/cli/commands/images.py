"""`images`: lists what a site without access to the registries must mirror."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from typing import Annotated, Any

import msgspec
import typer

from gpusteward.api.chart_values import Values
from gpusteward.api.policy import PolicySpec
from gpusteward.api.schema import Schema, structural
from gpusteward.cli import inputs, output
from gpusteward.cli.output import Format, FormatOption
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError
from gpusteward.config.objects import MAX_FILE_BYTES, is_bare, merge_values
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.config.values import suggestion, unknown_fields
from gpusteward.controller.operands.image_list import SystemNeededError, list_images
from gpusteward.controller.operands.images import validated, with_registry
from gpusteward.controller.operands.operating_systems import System, has_os_suffix, parse_system
from gpusteward.vendors.common.pod_templates import OperandError
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward.vendors.registry import BUILT_IN_OPERANDS

ChartValues = dict[str, Any]

_OS_PATTERNS = {"ubuntu": r"ubuntu\d\d\.\d\d", "debian": r"debian\d+"}  # no point release
_FLAG_HINTS = {"OS": "--os, such as ubuntu24.04", "kernel": "--kernel, such as 6.8.0-60-generic"}
_KUBECTL_HINT = "`kubectl get nodes -o wide` shows it"
_CONVERT_HINT = "a vendor's settings go through `gpusteward convert` first"


@dataclass(frozen=True)
class _Installation:
    """The settings that choose images, from the chart's values, a GPUPolicy, or both."""

    policy: PolicySpec
    image: str  # gpusteward's own; empty if no values name it
    environ: dict[str, str]  # the controller's


def images(
    files: Annotated[
        list[str],
        typer.Option(
            "--filename", "-f", help="The chart's values, or a GPUPolicy; - is standard input."
        ),
    ],
    os: Annotated[
        list[str] | None,
        typer.Option("--os", help="The nodes' OS, such as ubuntu24.04 or rhel9. Repeatable."),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(help="A kernel release of that OS, for a precompiled driver. Repeatable."),
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """List the images that an air-gapped site must mirror, one a line. Needs no cluster."""
    systems, given = _parse_systems(os or (), kernel or ()), _read_installation(files)
    for name, operand in given.policy.operands.items():
        if name not in BUILT_IN_OPERANDS and not operand.template:
            built_in = tuple(BUILT_IN_OPERANDS)
            hint = suggestion(name, built_in) or f"; built in: {', '.join(built_in)}"
            output.abort(f"operand {name} is not built in, and has no template{hint}")
    try:
        own_image = given.image and validated(given.image, " (from the chart's image values)")
        needed = list_images(given.policy, own_image, given.environ, systems)
    except SystemNeededError as error:
        output.abort(f"{error}: give {_FLAG_HINTS[error.part]} ({_KUBECTL_HINT})")
    except OperandError as error:
        output.abort(str(error))

    if not own_image:
        output.warn("gpusteward's own image is not listed: add -f with image.repository in values")
    registry = given.policy.operand_defaults.registry
    for image in needed:
        if with_registry(image.pulled_as, registry) != image.pulled_as:
            users = ", ".join(image.used_by)
            output.warn(f"{users} will pull {image.pulled_as} as written, not from {registry}")
    if format is Format.table:
        for source in dict.fromkeys(image.source for image in needed):
            print(source)
    else:
        output.emit(needed, format)


def _parse_systems(names: Sequence[str], kernels: Sequence[str]) -> list[System]:
    """Return each combination of --os and --kernel."""
    if len(names) > 1 and kernels:
        output.abort("a kernel belongs to one OS: with --kernel, run this once for each --os")
    for name in names:
        system = parse_system(name.strip(), "")
        if not re.fullmatch(_OS_PATTERNS.get(system.distribution, ".+"), system.os):
            output.abort(
                f"--os {name!r} is not known: give ID and VERSION_ID of /etc/os-release, "
                "as in ubuntu24.04 or rhel9"
            )
        if not has_os_suffix(f"-{system.os}"):
            output.warn(f"{system.distribution} is not a known OS; it is used as written")
    return [parse_system(os.strip(), kernel) for os in names or [""] for kernel in kernels or [""]]


def _read_installation(paths: Iterable[str]) -> _Installation:
    """Read the files. Later values override earlier ones, as in Helm."""
    files, layers = inputs.InputFiles(), list[ChartValues]()

    def add(content: bytes, name: str) -> None:
        documents = parse(content, MAX_FILE_BYTES)
        if not (documents and all(map(is_bare, documents))):
            inputs.load(content, files, name)
            return
        if unknown := unknown_fields(
            merge_values({}, *documents), _values_schema()["properties"], ""
        ):
            raise ConfigError(f"as values of gpusteward's chart, {unknown[0]} | {_CONVERT_HINT}")
        layers.extend(documents)

    inputs.read_each(paths, add)
    if not (layers or files.policy):
        others = f", but {', '.join(files.others[:3])}" if files.others else ""
        output.abort(
            f"the files hold no GPUPolicy and no values of the chart{others}; {_CONVERT_HINT}"
        )
    try:
        values = _image_values(merge_values({}, *layers))
        return _Installation(_policy(values, files.policy), _own_image(values), _environ(values))
    except (ConfigError, msgspec.ValidationError) as error:
        output.abort(f"in the chart's values, {error}")


@functools.cache
def _values_schema() -> Schema:
    """Return the values' schema, less what it requires only because the chart has a default."""

    def lenient(schema: Schema) -> Schema:
        fields = {key: lenient(field) for key, field in schema.get("properties", {}).items()}
        return schema | {"properties": fields, "required": ()}

    return lenient(structural(Values, VENDOR_LISTS, defaults=False))


def _image_values(values: ChartValues) -> ChartValues:
    """Check and return the values that choose images. Raises ConfigError."""
    chosen = {key: values[key] for key in ("image", "createPolicy", "policy") if key in values}
    controller = values.get("controller", {})
    if isinstance(controller, dict):
        controller = {"env": controller.get("env", [])}
    result = {}
    for key, value in (chosen | {"controller": controller}).items():
        schema = _values_schema()["properties"][key]
        result[key] = normalize(value, schema, key, [])
        if errors := schema_errors(result[key], schema, key):
            raise ConfigError(" | ".join(errors[:10]))
    return result


def _policy(values: ChartValues, given: PolicySpec | None) -> PolicySpec:
    """Return the policy that the chart creates, or else the given one. Raises ConfigError."""
    if not values.get("createPolicy", True):
        if given is None:
            raise ConfigError("createPolicy is false: give your GPUPolicy with another -f")
    elif given is None:
        return msgspec.convert(values.get("policy", {}), PolicySpec)
    elif values.get("policy"):
        raise ConfigError("policy is set, and so is a GPUPolicy: give one, or createPolicy: false")
    return given


def _own_image(values: ChartValues) -> str:
    """Return gpusteward's image, as the chart's templates spell it."""
    image = values.get("image", {})
    if not image.get("repository"):
        return ""
    version = image.get("version") or metadata.version("gpusteward")
    name = f"{image['repository'].removesuffix('/')}/{image.get('image', 'gpusteward')}"
    return name + ("@" if version.startswith("sha256:") else ":") + str(version)


def _environ(values: ChartValues) -> dict[str, str]:
    variables = values["controller"]["env"]
    for variable in variables:
        name = variable["name"]
        if name.endswith("_IMAGE") and variable.get("valueFrom"):
            raise ConfigError(f"controller.env takes {name} from the cluster: give a value")
    return {variable["name"]: variable.get("value", "") for variable in variables}
