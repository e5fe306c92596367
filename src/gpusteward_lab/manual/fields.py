"""Generates the references of the kinds and of the chart's values from their schemas."""

import json
from collections.abc import Iterator
from typing import Any

import yaml

from gpusteward.api import schema
from gpusteward.api.chart_values import Values
from gpusteward.api.meta import GROUP, VERSION
from gpusteward.api.schema import Schema
from gpusteward_lab import checkout
from gpusteward_lab.manual.markdown import page, prose, table

_HEADINGS = ("Field", "Type", "Default", "Meaning")
_REPEAT_THRESHOLD = 3  # An object of so many fields is listed only where it first appears.


def kinds() -> str:
    """Return the page of the custom resources."""
    blocks = [
        f"All kinds are `{GROUP}/{VERSION}` and cluster-scoped. "
        "`kubectl explain` gives the same descriptions."
    ]
    for crd in schema.crds():
        root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        blocks += [f"## {crd['spec']['names']['kind']}", prose(root["description"])]
        seen: dict[str, str] = {}
        for part in ("spec", "status"):
            rows = _rows(root["properties"][part], f"{part}.", seen)
            blocks.append(table(_HEADINGS, rows))
    return page("API reference", blocks)


def values() -> str:
    """Return the page of the chart's values."""
    root = schema.structural(Values, defaults=False)
    fields = root["properties"]
    fields["policy"] = {"type": "object", "description": fields["policy"]["description"]}
    del fields["global"]
    defaults = yaml.safe_load(checkout.find("charts/gpusteward/values.yaml").read_text())
    intro = "An unknown value is an error. The fields of `policy` are [GPUPolicy's](api.md)."
    return page(
        "Chart values", [intro, table(_HEADINGS, _rows(_with_defaults(root, defaults), "", {}))]
    )


def _with_defaults(node: Schema, default: Any) -> Schema:
    """Put the defaults into a schema. No field is then required of a user."""
    if "properties" not in node:
        return node | {"default": default}
    defaults = default or {}
    fields = {
        name: _with_defaults(field, defaults.get(name))
        for name, field in node["properties"].items()
    }
    return node | {"properties": fields, "required": ()}


def _rows(node: Schema, prefix: str, seen: dict[str, str]) -> Iterator[tuple[str, ...]]:
    """Yield a row for each field, depth first. `seen` has the path of each object listed so far."""
    for name, field in node.get("properties", {}).items():
        inner, path = _innermost(field, prefix + name)
        meaning = prose(field.get("description") or inner.get("description", ""))
        first = path
        if len(inner.get("properties", ())) >= _REPEAT_THRESHOLD:
            first = seen.setdefault(json.dumps(inner["properties"], sort_keys=True), path)
        if first != path:
            meaning += f" Its fields are those of `{first}`."
        default = "required" if name in node.get("required", ()) else _default(field)
        yield f"`{prefix}{name}`", _type(field), default, meaning.strip()
        if first == path:
            yield from _rows(inner, f"{path}.", seen)


def _innermost(node: Schema, path: str) -> tuple[Schema, str]:
    """Return the schema inside any lists and maps, and its path."""
    if "items" in node:
        return _innermost(node["items"], f"{path}[]")
    if isinstance(node.get("additionalProperties"), dict):
        return _innermost(node["additionalProperties"], f"{path}.NAME")
    return node, path


def _type(node: Schema) -> str:
    if "enum" in node:
        return ", ".join(f"`{value or json.dumps(value)}`" for value in node["enum"])
    if "items" in node:
        return f"list of {_type(node['items'])}"
    if isinstance(node.get("additionalProperties"), dict):
        return f"map of {_type(node['additionalProperties'])}"
    return str(node.get("type", "integer or string"))


def _default(node: Schema) -> str:
    value = node.get("default")
    if value in (None, "", [], {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"
