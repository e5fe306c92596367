"""Checks a value against a CRD's schema, as the API server would. No I/O."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from gpusteward.api.layout import DRA, PLUGIN
from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.api.schema import Schema
from gpusteward.config import values

_TYPES: Mapping[str, tuple[type, str]] = {
    "object": (dict, "a map"),
    "array": (list, "a list"),
    "string": (str, "a string"),
    "integer": (int, "a whole number"),
    "boolean": (bool, "true or false"),
}
_FOR_CONTAINERS = {"mig", "partition", "replicas", "resourceName"}
# A GPUProfile's CEL rules, by their messages.
RULES: Mapping[str, Callable[[Any], bool]] = {
    "exclude cannot be combined with mode or vgpu": lambda rule: (
        not (rule.get("exclude") and rule.keys() & {"mode", "vgpu"})
    ),
    "vgpu needs mode vm-vgpu": lambda rule: "vgpu" not in rule or rule.get("mode", VGPU) == VGPU,
    "exclude cannot be combined with a layout or with sharing": lambda rule: (
        not (rule.get("exclude") and rule.keys() & {*_FOR_CONTAINERS, "sriov"})
    ),
    "mig, partition, replicas and resourceName need mode container": lambda rule: (
        rule.get("mode", CONTAINER) == CONTAINER or not rule.keys() & _FOR_CONTAINERS
    ),
    "mig, partition and sriov are for different vendors: give each its own rule": lambda rule: (
        len(rule.keys() & {"mig", "partition", "sriov"}) < 2
    ),
    "mig.devices needs mig.enabled": lambda rule: (
        not rule.get("mig", {}).get("devices") or rule["mig"].get("enabled", True)
    ),
    "sharing, failRequestsGreaterThanOne and distinctReplicas need replicas > 1": lambda rule: (
        rule.get("replicas", 1) > 1
        or not (
            rule.keys() & {"sharing", "failRequestsGreaterThanOne"} or rule.get("distinctReplicas")
        )
    ),
    "mig.onDemand needs mig.enabled and allocation dra, and takes no mig.devices": lambda rule: (
        not (mig := rule.get("mig", {})).get("onDemand")
        or (
            mig.get("enabled", True) and not mig.get("devices") and rule.get("allocation") != PLUGIN
        )
    ),
    "replicas and resourceName need the device plugin; with dra, share a claim": lambda rule: (
        not (rule.get("allocation") == DRA or rule.get("mig", {}).get("onDemand"))
        or (rule.get("replicas", 1) == 1 and "resourceName" not in rule)
    ),
}


def normalize(
    value: Any, schema: Schema, path: str, notes: list[str], *, quote_flags: bool = False
) -> Any:
    """Return the value as the API server wants it spelt, and note each place where that differs.

    With `quote_flags`, true and false pass for text, as in a vendor chart's `env`.
    """
    again = partial(normalize, notes=notes, quote_flags=quote_flags)
    if isinstance(value, dict):
        fields, rest = schema.get("properties", {}), schema.get("additionalProperties")
        return {
            key: again(item, fields.get(key) or rest or {}, f"{path}.{key}")
            for key, item in value.items()
        }
    if isinstance(value, list):
        inner = schema.get("items", {})
        return [again(each, inner, f"{path}[{at}]") for at, each in enumerate(value)]
    spelt: Any = None
    if "enum" in schema:
        spelt = values.as_choice(value, filter(None, schema["enum"]))
    elif schema.get("type") == "integer" or schema.get("x-kubernetes-int-or-string"):
        spelt = values.as_number(value)
    elif schema.get("type") == "boolean":
        spelt = values.as_flag(value)
    elif schema.get("type") == "string" and type(value) in ((int, bool) if quote_flags else (int,)):
        spelt = json.dumps(value)
    if spelt is None or spelt == value:
        return value
    notes.append(f"{path} is read as {json.dumps(spelt)}; for kubectl, write it so")
    return spelt


def schema_errors(value: Any, schema: Schema, path: str) -> list[str]:
    """Return a sentence for each flaw. Unknown fields and empty values are flaws too."""
    return list(_shape_flaws(value, schema, path)) or [
        f"{path}: {rule['message']}"
        for rule in schema.get("x-kubernetes-validations", ())
        if rule["message"] in RULES and not RULES[rule["message"]](value)
    ]


def _shape_flaws(value: Any, schema: Schema, path: str) -> Iterator[str]:
    either = "string" if isinstance(value, str) else "integer"
    expected, words = _TYPES[schema.get("type", either)]
    if type(value) is not expected:
        hint = "; put it in quotes" if expected is str and isinstance(value, int) else ""
        yield f"{path} must be {words}, but is {values.describe(value)}{hint}"
    elif isinstance(value, dict):
        yield from _map_flaws(value, schema, path)
    elif isinstance(value, list):
        yield from _out_of_range(len(value), schema, "Items", f"the number of items in {path}")
        for place, item in enumerate(value[: schema.get("maxItems")]):
            yield from schema_errors(item, schema["items"], f"{path}[{place}]")
    elif isinstance(value, str):
        yield from _text_flaws(value, schema, path)
    elif isinstance(value, int):
        yield from _out_of_range(value, schema, "imum", path)


def _map_flaws(value: Mapping[Any, Any], schema: Schema, path: str) -> Iterator[str]:
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        return
    fields = schema.get("properties", {})
    if fields:
        yield from values.unknown_fields(value, fields, path)
    yield from (
        f"{path}.{key} is missing" for key in schema.get("required", ()) if key not in value
    )
    yield from _out_of_range(len(value), schema, "Properties", f"the number of keys in {path}")
    for key, item in value.items():
        if inner := fields.get(key) or schema.get("additionalProperties"):
            yield from schema_errors(item, inner, f"{path}.{key}")


def _text_flaws(value: str, schema: Schema, path: str) -> Iterator[str]:
    if value not in schema.get("enum", [value]):
        valid = list(filter(None, schema["enum"]))
        hint = values.suggestion(value, valid)
        yield f"{path} is {values.describe(value)}; valid: {', '.join(valid)}{hint}"
    # Unlike Go's, Python's $ also matches before a last line break.
    elif "pattern" in schema and not re.search(re.sub(r"\$$", r"\\Z", schema["pattern"]), value):
        yield f"{path} is {values.describe(value)}, which does not match {schema['pattern']}"
    else:
        yield from _out_of_range(len(value), schema, "Length", f"the length of {path}")


def _out_of_range(number: int, schema: Schema, keyword: str, what: str) -> Iterator[str]:
    if number < (least := schema.get(f"min{keyword}", number)):
        yield f"{what} must be at least {least}, but is {number}"
    if number > (most := schema.get(f"max{keyword}", number)):
        yield f"{what} must be at most {most}, but is {number}"
