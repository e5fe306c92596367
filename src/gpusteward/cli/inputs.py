"""Reads the files given with -f: GPUProfiles, a GPUPolicy, ConfigMaps and vendors' config files."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from gpusteward.config.formats import unknown_name
from gpusteward.config.objects import MAX_FILE_BYTES, kind_and_name, list_items
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.config.values import unknown_fields
from gpusteward.kube.kinds import CONFIG_MAP, GPU_NODE, GPU_POLICY, GPU_PROFILE
from gpusteward.vendors.config_sources import format_of, format_of_data
from gpusteward.vendors.names import VENDOR_LISTS

T = TypeVar("T")

_NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_COMMON_FIELDS = ("apiVersion", "kind", "metadata")
_METADATA_FIELDS = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "uid"),
    *("generateName", "generation", "resourceVersion", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)


class ConfigMap(NamedTuple):
    """A ConfigMap from a file. Its namespace is empty if the file gives none."""

    namespace: str
    data: formats.Data


@dataclass
class InputFiles:
    """What a command's files hold."""

    profiles: dict[str, tuple[Rule, ...]] = field(default_factory=dict)
    policy: PolicySpec | None = None
    config_maps: dict[str, ConfigMap] = field(default_factory=dict)
    others: list[str] = field(default_factory=list)  # objects of other kinds, as "Kind name"
    # The vendors' config files that are not wrapped in a ConfigMap.
    bare: dict[formats.ConfigFormat, formats.Source] = field(default_factory=dict)
    respelled: list[str] = field(default_factory=list)  # what kubectl would not take as it is

    def config_map_data(self, name: str, namespace: str) -> formats.Data | None:
        """Return the data of the ConfigMap of this name, unless it is for another namespace."""
        config_map = self.config_maps.get(name)
        return config_map.data if config_map and config_map.namespace in ("", namespace) else None

    def vendor_configs(self) -> list[tuple[formats.ConfigFormat, formats.Source]]:
        """Return every vendor's config file, bare or in a ConfigMap."""
        wrapped = [
            (format, formats.read(format, f"ConfigMap {name}", config_map.data))
            for name, config_map in self.config_maps.items()
            if (format := format_of_data(config_map.data))
        ]
        return [*self.bare.items(), *wrapped]


def read(paths: Iterable[str]) -> InputFiles:
    """Read and check these files. Ends the command on bad input."""
    files = InputFiles()
    read_each(paths, lambda content, name: load(content, files, name))
    return files


def read_each(paths: Iterable[str], consume: Callable[[bytes, str], object]) -> None:
    """Pass each file's content and name to `consume`. The path `-` is standard input.

    A file that cannot be read, or a ConfigError from `consume`, ends the command as bad input.
    """
    paths = list(paths)
    if paths.count("-") > 1:
        output.abort("standard input can be read only once; give - a single time")
    for path in paths:
        name = "standard input" if path == "-" else path
        try:
            with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            consume(content, name)
        except OSError as error:
            output.abort(f"cannot read {name}: {error.strerror}")
        except ConfigError as error:
            output.abort(f"{name}: {error}")


def load(content: bytes, files: InputFiles, filename: str = "config") -> InputFiles:
    """Add one file's objects to `files`. Raises ConfigError."""
    documents = [
        item for document in parse(content, MAX_FILE_BYTES) for item in list_items(document)
    ]
    if not documents:
        raise ConfigError("it holds no object")
    bare: dict[formats.ConfigFormat, list[Any]] = {}
    for number, document in enumerate(documents, 1):
        if format := format_of(document):
            bare.setdefault(format, []).append(document)
            continue
        kind, name = kind_and_name(document, f"object {number}")
        try:
            _add_object(files, kind, name, document)
        except ConfigError as error:
            raise ConfigError(f"{kind} {name}: {error}") from None
    for format, of_format in bare.items():
        _add_bare(files, format, of_format, filename)
    return files


def labels_for_configs(names: Sequence[str], files: InputFiles) -> dict[str, str]:
    """Return the node labels that would ask for the configs of these names. Raises ConfigError."""
    labels: dict[str, str] = {}
    sources = files.vendor_configs() if names else []
    for name in names:
        if not sources:
            raise ConfigError("--config needs a vendor's file, given with -f; or use --label")
        defining = {format for format, source in sources if source.find(name) is not None}
        possible = defining or {format for format, _ in sources}  # it may be a built-in name
        if len(possible) > 1 and not defining:
            valid = [config for _, source in sources for config in source.configs]
            raise ConfigError(unknown_name("--config", name, "config in these files", valid))
        if len(possible) > 1:
            flags = " or ".join(sorted(f"--label {format.label}={name}" for format in possible))
            raise ConfigError(f"several files have a config {name}; use {flags}")
        label = possible.pop().label
        if labels.setdefault(label, name) != name:
            raise ConfigError(f"--config {labels[label]} and {name} are both for {label}")
    return labels


def sources_for_labels(labels: Mapping[str, str | None], files: InputFiles) -> formats.Sources:
    """Return the config file that each of these labels chooses from. Raises ConfigError."""
    sources: dict[formats.ConfigFormat, formats.Source] = {}
    for format, source in files.vendor_configs():
        if labels.get(format.label) and sources.setdefault(format, source) is not source:
            raise ConfigError(
                f"{sources[format].title} and {source.title} are both for {format.label}; give one"
            )
    return sources


def _add_bare(
    files: InputFiles, format: formats.ConfigFormat, documents: list[Any], filename: str
) -> None:
    # A device plugin config has no name of its own, and goes by its file's.
    key = format.key or Path(filename).stem.replace(" ", "-")
    source = formats.read(format, filename, {key: "\n".join(map(json.dumps, documents))})
    if flaw := next(source.flaws(), None):
        raise ConfigError(flaw.removeprefix(f"{filename}: "))
    if other := files.bare.get(format):
        raise ConfigError(f"{other.title} is a file for {format.label} too; give one")
    files.bare[format] = source


def _add_object(files: InputFiles, kind: str, name: str, document: dict[str, Any]) -> None:
    our_kinds = (GPU_PROFILE.name, GPU_POLICY.name)
    if kind in our_kinds and document["apiVersion"] != API_VERSION:
        raise ConfigError(f"apiVersion must be {API_VERSION}, but is {document['apiVersion']}")
    if kind == GPU_PROFILE.name:
        if not _NAME.fullmatch(name):
            raise ConfigError("metadata.name must be up to 63 lower-case letters, digits, - and .")
        _reject_duplicate(name in files.profiles)
        files.profiles[name] = _parse_spec(document, ProfileSpec, files).gpus
    elif kind == GPU_POLICY.name:
        if name != POLICY_NAME:
            raise ConfigError(f"metadata.name must be {POLICY_NAME}")
        _reject_duplicate(files.policy is not None)
        files.policy = _parse_spec(document, PolicySpec, files)
    elif kind == CONFIG_MAP.name:
        _reject_duplicate(name in files.config_maps)
        files.config_maps[name] = _parse_config_map(name, document)
    elif document["apiVersion"].startswith(GROUP) and kind != GPU_NODE.name:
        raise ConfigError(f"there is no such kind; valid: {', '.join(our_kinds)}")
    elif kind.lower() == CONFIG_MAP.name.lower():
        raise ConfigError(f"there is no such kind; did you mean {CONFIG_MAP.name}?")
    else:
        files.others.append(f"{kind} {name}")


def _parse_spec(document: dict[str, Any], model: type[T], files: InputFiles) -> T:
    """Check an object as the API server would, and note in `files` what had to be respelled."""
    schema, notes = structural(model, VENDOR_LISTS, defaults=False), list[str]()
    spec = normalize(document.get("spec", {}), schema, "spec", notes)
    files.respelled += (f"{document['kind']} {document['metadata']['name']}: {n}" for n in notes)
    _reject_errors(
        *unknown_fields(document, (*_COMMON_FIELDS, "spec", "status"), ""),
        *unknown_fields(document["metadata"], _METADATA_FIELDS, "metadata"),
        *schema_errors(spec, schema, "spec"),
    )
    try:
        return msgspec.convert(spec, model)
    except msgspec.ValidationError as error:
        raise ConfigError(str(error).replace("`$", "`spec")) from None


def _parse_config_map(name: str, document: dict[str, Any]) -> ConfigMap:
    """Check a ConfigMap, and any vendor's config in it."""
    data = document.get("data") or {}
    _reject_errors(
        *unknown_fields(document, (*_COMMON_FIELDS, "data", "binaryData", "immutable"), ""),
        *schema_errors(data, structural(dict[str, str], VENDOR_LISTS, defaults=False), "data"),
    )
    title, format = f"ConfigMap {name}", format_of_data(data)
    if format and (flaw := next(formats.read(format, title, data).flaws(), None)):
        raise ConfigError(flaw.removeprefix(title).lstrip(",: "))
    return ConfigMap(str(document["metadata"].get("namespace") or ""), data)


def _reject_duplicate(is_duplicate: bool) -> None:
    if is_duplicate:
        raise ConfigError("it is given twice")


def _reject_errors(*errors: str) -> None:
    if errors:
        raise ConfigError(" | ".join(errors[:10]))
