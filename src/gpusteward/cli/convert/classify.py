"""Sorts the documents that `convert` is given into objects, Helm values and vendors' configs."""

import functools
import json
import pkgutil
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from gpusteward.config import formats, objects, values
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError
from gpusteward.convert.converter import ConfigConverter, Converter
from gpusteward.convert.inputs import ConfigMap, Inputs, Object
from gpusteward.vendors.config_sources import format_of, format_of_data
from gpusteward.vendors.registry import MANIFESTS

# What `helm get values` prints for a release that was given none.
_NO_VALUES = re.compile(rb"\A(USER-SUPPLIED VALUES):\s+null")


@functools.cache
def converters() -> Mapping[str, Converter]:
    """Return each vendor's converter, by the vendor's name."""
    return {
        manifest.name: pkgutil.resolve_name(manifest.converter)()
        for manifest in MANIFESTS
        if manifest.converter
    }


def config_converters() -> dict[formats.ConfigFormat, ConfigConverter]:
    """Return the converter of each config format that has one."""
    return {
        converter.format: converter
        for vendor in converters().values()
        for converter in vendor.config_converters
    }


def accepted() -> str:
    """Name all that can be converted, for a message."""
    *nouns, last = (converter.noun for converter in config_converters().values())
    settings = ", ".join(converter.accepts for converter in converters().values())
    return f"{settings}, or a {', '.join(nouns)} or {last} config"


def add_file(inputs: Inputs, content: bytes, file: str) -> None:
    """Add a file's documents to the inputs. Raises ConfigError."""
    parsed = parse(_NO_VALUES.sub(rb"\1: {}", content), objects.MAX_FILE_BYTES)
    documents = [item for document in parsed for item in objects.list_items(document)]
    if not documents:
        raise ConfigError(f"it holds nothing; give {accepted()}")
    bare: dict[formats.ConfigFormat, list[Any]] = {}
    for number, document in enumerate(documents, 1):
        if vendor := _vendor_of_helm_values(document):
            by_file = inputs.helm_values.setdefault(vendor, {})
            by_file[file] = objects.merge_values(by_file.get(file, {}), document)
        elif format := format_of(document):
            bare.setdefault(format, []).append(document)
        elif objects.is_bare(document):
            raise ConfigError(f"document {number} is none of these: {accepted()}")
        else:
            obj = Object(*objects.kind_and_name(document, f"object {number}"), document)
            if obj.kind == "ConfigMap":
                _add_config_map(inputs, obj)
            elif obj not in inputs.objects:
                inputs.objects.append(obj)
    stem = "config" if file == "standard input" else PurePath(file).stem.replace(" ", "-")
    for format, configs in bare.items():
        text = "".join(json.dumps(config, indent=2) + "\n" for config in configs)
        inputs.config_maps.append(ConfigMap("", file, {format.key or stem: text}, format))


def _vendor_of_helm_values(document: Any) -> str | None:
    vendors = converters().items()
    return next((name for name, converter in vendors if converter.is_helm_values(document)), None)


def _add_config_map(inputs: Inputs, obj: Object) -> None:
    data = obj.document.get("data") or {}
    if not (isinstance(data, dict) and all(isinstance(text, str) for text in data.values())):
        raise values.invalid(f"{obj.title}: data", data, "a map of texts")
    if any(other.name == obj.name and other.data != data for other in inputs.config_maps):
        raise ConfigError(f"{obj.title} is given twice, with different data")
    config_map = ConfigMap(obj.name, obj.title, data, format_of_data(data))
    if config_map not in inputs.config_maps:
        inputs.config_maps.append(config_map)
