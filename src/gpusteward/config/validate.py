"""Checks a value against a CRD's schema, as the API server would. No I/O.

Only the command line does this. `jsonschema` is slow to import, so it is loaded on first use.
"""

import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpusteward.api.meta import CEL_PREDICATES, CEL_RULES
from gpusteward.api.schema import Schema
from gpusteward.config import values

if TYPE_CHECKING:
    from jsonschema import ValidationError

_TYPE_NAMES = {
    "object": "a map",
    "array": "a list",
    "string": "a string",
    "integer": "a whole number",
    "boolean": "true or false",
}
# What each pair of keywords limits, by what follows their "min" and "max".
_LIMITED = {
    "imum": "",
    "Items": "the number of items in ",
    "Length": "the length of ",
    "Properties": "the number of keys in ",
}
# The order of the errors about one value. The others follow these.
_KEYWORD_ORDER = ("type", "enum", "pattern", "additionalProperties", "required")


def normalize(
    value: Any, schema: Schema, path: str, notes: list[str], *, quote_flags: bool = False
) -> Any:
    """Return the value as the API server wants it spelt, and add a note for each difference.

    With `quote_flags`, true and false pass for text, as in a vendor chart's `env`.
    """
    recurse = functools.partial(normalize, notes=notes, quote_flags=quote_flags)
    if isinstance(value, dict):
        fields, other_fields = schema.get("properties", {}), schema.get("additionalProperties")
        return {
            key: recurse(item, fields.get(key) or other_fields or {}, f"{path}.{key}")
            for key, item in value.items()
        }
    if isinstance(value, list):
        item_schema = schema.get("items", {})
        return [recurse(item, item_schema, f"{path}[{index}]") for index, item in enumerate(value)]
    normal: Any = None
    if "enum" in schema:
        normal = values.as_choice(value, filter(None, schema["enum"]))
    elif schema.get("type") == "integer" or schema.get("x-kubernetes-int-or-string"):
        normal = values.as_number(value)
    elif schema.get("type") == "boolean":
        normal = values.as_flag(value)
    elif schema.get("type") == "string" and type(value) in ((int, bool) if quote_flags else (int,)):
        normal = json.dumps(value)
    if normal is None or normal == value:
        return value
    notes.append(f"{path} is read as {json.dumps(normal)}; for kubectl, write it so")
    return normal


def schema_errors(value: Any, schema: Schema, path: str) -> list[str]:
    """Return a sentence for each error, in the document's order. `path` names `value` in them.

    Unknown fields and nulls are errors too. Of the CEL rules, those with a predicate are checked.
    """

    def rank(error: "ValidationError") -> tuple[list[int], int]:
        keyword_rank = (*_KEYWORD_ORDER, error.validator).index(error.validator)
        return list(_positions(value, error.absolute_path)), keyword_rank

    sentences: list[str] = []
    invalid_scalars = set()  # A wrong type or spelling is all that is said of a value.
    for error in sorted(_validator()(_json_schema(schema)).iter_errors(value), key=rank):
        steps = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in error.absolute_path)
        if (error_path := path + "".join(steps)) not in invalid_scalars:
            sentences += _describe(error, error_path)
        if error.validator in ("type", "enum", "pattern"):
            invalid_scalars.add(error_path)
    return list(dict.fromkeys(sentences))


def _json_schema(schema: Schema) -> Schema:
    """Spell out in plain JSON Schema what Kubernetes implies."""
    plain = dict(schema)
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        return {"type": "object"}
    if schema.get("x-kubernetes-int-or-string"):
        plain["type"] = ["integer", "string"]
    if "pattern" in schema:  # Unlike Go's, Python's $ also matches before a last line break.
        plain["pattern"] = re.sub(r"\$$", r"\\Z", schema["pattern"])
    for keyword in plain.keys() & {"items", "additionalProperties"}:
        plain[keyword] = _json_schema(schema[keyword])
    if fields := schema.get("properties"):
        plain["properties"] = {key: _json_schema(field) for key, field in fields.items()}
        plain["additionalProperties"] = False
    return plain


@functools.cache
def _validator() -> Any:
    """Return a validator class that also checks CEL rules, on values of the right shape."""
    import jsonschema

    def check_rules(validator: Any, rules: Any, value: Any, schema: Schema) -> Iterator[Exception]:
        rules = [rule for rule in rules if rule["rule"] in CEL_PREDICATES]
        if rules and validator.evolve(schema=schema | {CEL_RULES: []}).is_valid(value):
            broken = (rule for rule in rules if not CEL_PREDICATES[rule["rule"]](value))
            yield from (jsonschema.ValidationError(rule["message"]) for rule in broken)

    extend: Any = jsonschema.validators.extend
    return extend(jsonschema.Draft4Validator, {CEL_RULES: check_rules})


def _positions(value: Any, keys: Sequence[str | int]) -> Iterator[int]:
    """Yield the position of each key of a path among its siblings."""
    for key in keys:
        yield key if isinstance(key, int) else list(value).index(key)
        value = value[key]


def _describe(error: Any, path: str) -> list[str]:
    """Word one of jsonschema's errors: the place, what is there, and what would be valid."""
    value, expected = error.instance, error.validator_value
    match keyword := error.validator:
        case "type":
            name = _TYPE_NAMES["integer" if isinstance(expected, list) else expected]
            hint = "; put it in quotes" if expected == "string" and isinstance(value, int) else ""
            return [f"{path} must be {name}, but is {values.describe(value)}{hint}"]
        case "enum":
            valid = list(filter(None, expected))
            hint = values.suggestion(str(value), valid)
            return [f"{path} is {values.describe(value)}; valid: {', '.join(valid)}{hint}"]
        case "pattern":
            pattern = re.sub(r"\\Z$", "$", expected)
            return [f"{path} is {values.describe(value)}, which does not match {pattern}"]
        case "additionalProperties":
            return values.unknown_fields(value, error.schema["properties"], path)
        case "required":
            return [f"{path}.{key} is missing" for key in expected if key not in value]
    if keyword[3:] in _LIMITED:
        bound = "least" if keyword.startswith("min") else "most"
        actual = value if isinstance(value, int) else len(value)
        return [f"{_LIMITED[keyword[3:]]}{path} must be at {bound} {expected}, but is {actual}"]
    return [f"{path}: {error.message}"]
