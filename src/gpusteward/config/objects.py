"""Kubernetes objects and Helm values, as they stand in files."""

from collections.abc import Iterator
from typing import Any

from gpusteward.config.errors import ConfigError

MAX_FILE_BYTES = 16 << 20


def list_items(document: Any) -> Iterator[Any]:
    if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
        document = document.get("items") or []
    yield from document if isinstance(document, list) else [document]


def is_bare(document: Any) -> bool:
    """Whether it is a map with no sign of being a Kubernetes object."""
    return isinstance(document, dict) and not document.keys() & {"apiVersion", "kind", "metadata"}


def kind_and_name(given: Any, where: str) -> tuple[str, str]:
    """Return an object's kind and name."""
    if not isinstance(given, dict):
        raise ConfigError(f"{where} must be a map: a Kubernetes object, or a vendor's config")
    metadata = given.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    parts = {
        "apiVersion": given.get("apiVersion"),
        "kind": given.get("kind"),
        "metadata.name": name,
    }
    for key, value in parts.items():
        if not (value and isinstance(value, str)):
            raise ConfigError(f"{where} needs {key}, as a string")
    return given["kind"], str(name)


def merge_values(base: dict[str, Any], *layers: dict[str, Any]) -> dict[str, Any]:
    """As Helm joins values: maps merge, all else replaces, and null removes."""
    result = dict(base)
    for key, value in (item for layer in layers for item in layer.items()):
        below = result.pop(key, None)
        if isinstance(value, dict):
            result[key] = merge_values(below if isinstance(below, dict) else {}, value)
        elif value is not None:
            result[key] = value
    return result
