"""The files that `plan -f` and `apply -f` take: profiles, a policy, the vendors' configs."""

import json
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from gpusteward.api.meta import API_VERSION, GROUP
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.profile import ProfileSpec, Rule
from gpusteward.api.schema import structural
from gpusteward.cli import output
from gpusteward.config import formats
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError
from gpusteward.config.objects import MAX_FILE_BYTES, kind_and_name, list_items
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.config.values import unknown_fields
from gpusteward.kube.kinds import CONFIG_MAP, GPU_NODE, GPU_POLICY, GPU_PROFILE

T = TypeVar("T")

_NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_TOP = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "uid"),
    *("generateName", "generation", "resourceVersion", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


class ConfigMap(NamedTuple):
    namespace: str
    data: formats.Data


@dataclass
class InputFiles:
    profiles: dict[str, tuple[Rule, ...]] = field(default_factory=dict)
    policy: PolicySpec | None = None
    config_maps: dict[str, ConfigMap] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # as "Kind name"
    bare: dict[formats.Format, formats.Source] = field(default_factory=dict)
    respelled: list[str] = field(default_factory=list)  # what kubectl would not take as it is


def read(paths: Iterable[str]) -> InputFiles:
    found = InputFiles()
    read_each(paths, lambda content, name: load(content, found, name))
    return found


def read_each(paths: Iterable[str], take: Callable[[bytes, str], object]) -> None:
    """Read these files, `-` being standard input, or end the command as bad input."""
    paths = list(paths)
    if paths.count("-") > 1:
        output.abort("standard input can be read only once; give - a single time")
    for path in paths:
        name = "standard input" if path == "-" else path
        try:
            with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            take(content, name)
        except OSError as error:
            output.abort(f"cannot read {name}: {error.strerror}")
        except ConfigError as error:
            output.abort(f"{name}: {error}")


def load(content: bytes, found: InputFiles, file: str = "config") -> InputFiles:
    """Add a file's objects to `found`. Raises ConfigError."""
    objects = [each for document in parse(content, MAX_FILE_BYTES) for each in list_items(document)]
    if not objects:
        raise ConfigError("it holds no object")
    bare: dict[formats.Format, list[Any]] = {}
    for place, each in enumerate(objects, 1):
        if format := formats.format_of(each):
            bare.setdefault(format, []).append(each)
            continue
        kind, name = kind_and_name(each, f"object {place}")
        try:
            _add(found, kind, name, each)
        except ConfigError as error:
            raise ConfigError(f"{kind} {name}: {error}") from None
    for format, documents in bare.items():
        _add_bare(found, format, documents, file)
    return found


def _add_bare(found: InputFiles, format: formats.Format, documents: list[Any], file: str) -> None:
    """A device plugin config has no name of its own, and goes by its file's."""
    data = {format.key or Path(file).stem.replace(" ", "-"): "\n".join(map(json.dumps, documents))}
    source = formats.read(format, file, data)
    if flaw := next(source.flaws(), None):
        raise ConfigError(flaw.removeprefix(f"{file}: "))
    if other := found.bare.get(format):
        raise ConfigError(f"{other.title} is a file for {format.label} too; give one")
    found.bare[format] = source


def _add(found: InputFiles, kind: str, name: str, given: dict[str, Any]) -> None:
    ours = (GPU_PROFILE.name, GPU_POLICY.name)
    if kind in ours and given["apiVersion"] != API_VERSION:
        raise ConfigError(f"apiVersion must be {API_VERSION}, but is {given['apiVersion']}")
    if kind == GPU_PROFILE.name:
        if not _NAME.fullmatch(name):
            raise ConfigError("metadata.name must be up to 63 lower-case letters, digits, - and .")
        _check_first(name in found.profiles)
        found.profiles[name] = _spec(given, ProfileSpec, found).gpus
    elif kind == GPU_POLICY.name:
        if name != POLICY_NAME:
            raise ConfigError(f"metadata.name must be {POLICY_NAME}")
        _check_first(found.policy is not None)
        found.policy = _spec(given, PolicySpec, found)
    elif kind == CONFIG_MAP.name:
        _check_first(name in found.config_maps)
        found.config_maps[name] = _config_map(given)
        _check_configs(name, found.config_maps[name].data)
    elif given["apiVersion"].startswith(GROUP) and kind != GPU_NODE.name:
        raise ConfigError(f"there is no such kind; valid: {', '.join(ours)}")
    elif kind.lower() == CONFIG_MAP.name.lower():
        raise ConfigError(f"there is no such kind; did you mean {CONFIG_MAP.name}?")
    else:
        found.others.append(f"{kind} {name}")


def _check_first(repeated: bool) -> None:
    if repeated:
        raise ConfigError("it is given twice")


def _spec(given: dict[str, Any], model: type[T], found: InputFiles) -> T:
    schema, notes = structural(model, defaults=False), list[str]()
    spec = normalize(given.get("spec", {}), schema, "spec", notes)
    found.respelled += [f"{given['kind']} {given['metadata']['name']}: {each}" for each in notes]
    _refuse_any(
        *unknown_fields(given, _TOP, ""),
        *unknown_fields(given["metadata"], _METADATA, "metadata"),
        *schema_errors(spec, schema, "spec"),
    )
    try:
        return msgspec.convert(spec, model)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("`$", "`spec")) from None


def _config_map(given: dict[str, Any]) -> ConfigMap:
    data = given.get("data") or {}
    _refuse_any(
        *unknown_fields(given, (*_TOP[:3], "data", "binaryData", "immutable"), ""),
        *schema_errors(data, structural(dict[str, str], defaults=False), "data"),
    )
    return ConfigMap(str(given["metadata"].get("namespace") or ""), data)


def _check_configs(name: str, data: formats.Data) -> None:
    title, format = f"ConfigMap {name}", formats.format_of_data(data)
    if format and (flaw := next(formats.read(format, title, data).flaws(), None)):
        raise ConfigError(flaw.removeprefix(title).lstrip(",: "))


def _refuse_any(*sentences: str) -> None:
    if sentences:
        raise ConfigError(" | ".join(sentences[:10]))
