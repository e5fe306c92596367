"""The record that the controller keeps of a ConfigMap in its namespace."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from gpusteward.api.meta import Model
from gpusteward.controller.cache.metadata import Json
from gpusteward.text import decode_text


class _Metadata(Model, frozen=True):
    uid: str = ""
    labels: dict[str, str] = msgspec.field(default_factory=dict)


class _ConfigMap(Model, frozen=True):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    data: dict[str, str] = msgspec.field(default_factory=dict)
    binary_data: dict[str, bytes] = msgspec.field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ConfigMapRecord:
    """A ConfigMap, with every file as text."""

    uid: str
    labels: dict[str, str]
    data: dict[str, str]
    binary: Mapping[str, bytes]  # those of the files that are stored as bytes


def config_map_record(raw: Json) -> ConfigMapRecord:
    """Decode a ConfigMap.

    kubectl puts a file under binaryData if it is not UTF-8, as one saved by PowerShell is.
    """
    config_map = msgspec.json.decode(raw, type=_ConfigMap)
    metadata, binary = config_map.metadata, config_map.binary_data
    decoded = {key: decode_text(content, "replace") for key, content in binary.items()}
    return ConfigMapRecord(metadata.uid, metadata.labels, config_map.data | decoded, binary)


def config_data(raw: Json) -> dict[str, str]:
    """Return a ConfigMap's files as text."""
    return config_map_record(raw).data
