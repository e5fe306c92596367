"""Turns the typed models into the schemas that Kubernetes and Helm enforce."""

from typing import Any

import msgspec

from gpusteward.api.meta import PRESERVE_UNKNOWN_FIELDS
from gpusteward.api.placeholders import VendorLists

Schema = dict[str, Any]

_NULL = {"type": "null"}


def structural(model: Any, vendors: VendorLists, *, defaults: bool) -> Schema:
    """Return a model's schema without references and unions, which a CRD may not hold.

    With `defaults`, the API server fills in the model's defaults.
    """
    (root,), components = msgspec.json.schema_components([model], ref_template="{name}")

    def convert(original: Schema) -> Schema:
        node = dict(original)
        is_optional = _NULL in node.get("anyOf", ())
        if "anyOf" in node:
            node = _merge_union([choice for choice in node.pop("anyOf") if choice != _NULL]) | node
        if "$ref" in node:
            node = components[node.pop("$ref")] | node
        node.pop("title", None)
        if node.get(PRESERVE_UNKNOWN_FIELDS):  # its fields go unchecked
            node.pop("properties", None)
        if "enum" in node:
            node |= {"type": "string", "enum": [word for word in node["enum"] if word is not None]}
        if not node.get("required"):
            node.pop("required", None)
        # An empty struct is a default worth having: the server then fills in its fields.
        empty: tuple[Any, ...] = (None, "", [], (), None if "properties" in node else {})
        if not defaults or node.get("default") in empty:
            node.pop("default", None)
        if "properties" in node:
            node["properties"] = {key: convert(field) for key, field in node["properties"].items()}
            if defaults and "required" not in node and not is_optional:
                node["default"] = {}  # so that the defaults inside apply
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = convert(node[key])
        return node

    schema: Schema = vendors.fill(convert(root))
    return schema


def _merge_union(choices: list[Schema]) -> Schema:
    """Return one schema for a union of enums, or of a number and a string."""
    if all("enum" in choice for choice in choices):
        return {"enum": [word for choice in choices for word in choice["enum"]]}
    if choices == [{"type": "integer"}, {"type": "string"}]:
        return {"x-kubernetes-int-or-string": True}
    (only,) = choices
    return only


def closed(schema: Schema) -> Schema:
    """Return plain JSON Schema that refuses unknown keys, which Helm would drop in silence."""
    plain = {key: value for key, value in schema.items() if not key.startswith("x-")}
    if "properties" in plain:
        plain["properties"] = {key: closed(field) for key, field in plain["properties"].items()}
        plain["additionalProperties"] = False
    for key in ("items", "additionalProperties"):
        if isinstance(plain.get(key), dict):
            plain[key] = closed(plain[key])
    return plain
