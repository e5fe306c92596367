"""Generates the references of the kinds and of the chart's values from their schemas."""

import json
from collections.abc import Collection, Iterator
from typing import Any

import yaml

from gpusteward.api import schema
from gpusteward.api.chart_values import Values
from gpusteward.api.crds import crds
from gpusteward.api.meta import GROUP, VERSION
from gpusteward.api.schema import Schema
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward_lab import checkout
from gpusteward_lab.manual.markdown import page, prose, table

_HEADINGS = ("Field", "Type", "Default", "Meaning")
_REPEAT_THRESHOLD = 3  # So many fields that an earlier object has too are not listed again.

Listed = dict[str, Schema]  # the fields of each object that a page has listed, by its path


def kinds() -> str:
    """Return the page of the custom resources."""
    blocks = [
        f"All kinds are `{GROUP}/{VERSION}` and cluster-scoped. "
        "`kubectl explain` gives the same descriptions."
    ]
    listed: Listed = {}
    for crd in crds(VENDOR_LISTS):
        kind = crd["spec"]["names"]["kind"]
        root = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        spec, status = (
            list(_rows(root["properties"][part]["properties"], f"{part}.", listed, kind))
            for part in ("spec", "status")
        )
        # Users write no status, so its defaults are of no use to them.
        without_defaults = [(*row[:2], row[3]) for row in [_HEADINGS, *status]]
        blocks += [f"## {kind}", prose(root["description"]), table(_HEADINGS, spec)]
        blocks.append(table(without_defaults[0], without_defaults[1:]))
    return page("API reference", blocks)


def values() -> str:
    """Return the page of the chart's values."""
    root = schema.structural(Values, VENDOR_LISTS, defaults=False)
    fields = root["properties"]
    fields["policy"] = {"type": "object", "description": fields["policy"]["description"]}
    del fields["global"]
    defaults = yaml.safe_load(checkout.find("charts/gpusteward/values.yaml").read_text())
    intro = "An unknown value is an error. The fields of `policy` are [GPUPolicy's](api.md)."
    rows = _rows(_with_defaults(root, defaults)["properties"], "", {}, "the chart")
    return page("Chart values", [intro, table(_HEADINGS, rows)])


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


def _rows(
    fields: Schema, prefix: str, listed: Listed, kind: str, required: Collection[str] = ()
) -> Iterator[tuple[str, ...]]:
    """Yield a row for each field, depth first. Fields that are already listed are referred to."""
    for name, field in fields.items():
        inner, path = _innermost(field, prefix + name)
        children = inner.get("properties", {})
        sentences = [prose(field.get("description") or inner.get("description", ""))]
        source, repeated = _repeated(children, listed)
        if repeated:
            is_whole = len(repeated) == len(listed[source])
            which = "the fields" if is_whole else _code_list(repeated)
            sentences.append(f"It has {which} of {source.removeprefix(f'{kind} ')}.")
        new = {key: child for key, child in children.items() if key not in repeated}
        if new:
            listed[f"{kind} `{path}`"] = children
        default = "required" if name in required else _default(field)
        yield f"`{prefix}{name}`", _type(field), default, " ".join(sentences).strip()
        yield from _rows(new, f"{path}.", listed, kind, inner.get("required", ()))


def _repeated(fields: Schema, listed: Listed) -> tuple[str, list[str]]:
    """Return the listed object that has most of these fields too, and the names of those."""
    shared = (
        (source, [name for name, field in fields.items() if earlier.get(name) == field])
        for source, earlier in listed.items()
    )
    source, names = max(shared, key=lambda match: len(match[1]), default=("", []))
    return (source, names) if len(names) >= _REPEAT_THRESHOLD else ("", [])


def _code_list(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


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
