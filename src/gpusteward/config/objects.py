"""Helpers for Kubernetes objects and Helm values, as they stand in files."""

from collections.abc import Iterator
from typing import Any

from gpusteward.config.errors import ConfigError

MAX_FILE_BYTES = 16 << 20


def list_items(document: Any) -> Iterator[Any]:
    """Yield the items of a List object or of a JSON array, or else the document itself."""
    if isinstance(document, dict) and str(document.get("kind")).endswith("List"):
        document = document.get("items") or []
    yield from document if isinstance(document, list) else [document]


def is_bare(document: Any) -> bool:
    """Whether a document is a map with no sign of being a Kubernetes object."""
    return isinstance(document, dict) and not document.keys() & {"apiVersion", "kind", "metadata"}


def kind_and_name(document: Any, where: str) -> tuple[str, str]:
    """Return an object's kind and name. Raises ConfigError, in which `where` names it."""
    if not isinstance(document, dict):
        raise ConfigError(f"{where} must be a map: a Kubernetes object, or a vendor's config")
    metadata = document.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    parts = {
        "apiVersion": document.get("apiVersion"),
        "kind": document.get("kind"),
        "metadata.name": name,
    }
    for key, value in parts.items():
        if not (value and isinstance(value, str)):
            raise ConfigError(f"{where} needs {key}, as a string")
    return document["kind"], str(name)


def merge_values(base: dict[str, Any], *layers: dict[str, Any]) -> dict[str, Any]:
    """Merge layers of values as Helm does: maps merge, all else replaces, and null removes."""
    result = dict(base)
    for key, value in (item for layer in layers for item in layer.items()):
        existing = result.pop(key, None)
        if isinstance(value, dict):
            result[key] = merge_values(existing if isinstance(existing, dict) else {}, value)
        elif value is not None:
            result[key] = value
    return result
