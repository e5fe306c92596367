"""The policy, profiles and ConfigMaps that a conversion is building."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpusteward.api.profile import Rule
from gpusteward.api.schema import Schema
from gpusteward.config.errors import ConfigError
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.convert.fields import Field
from gpusteward.convert.report import CARRIED, unsupported


class NodePool(NamedTuple):
    """What one of a vendor's objects asks of the GPUs of the nodes that it selects."""

    vendor: str
    name: str
    rules: Sequence[Rule]
    selector: Mapping[str, Field]


@dataclass
class Draft:
    """The result so far. A `target` is a dotted path in the policy's spec."""

    schema: Schema  # of the policy's spec
    settings: dict[str, Any] = field(default_factory=dict)  # by target
    profiles: dict[str, Sequence[Rule]] = field(default_factory=dict)
    config_maps: dict[str, Mapping[str, str]] = field(default_factory=dict)
    pools: list[NodePool] = field(default_factory=list)
    for_all_nodes: bool = False  # some input is for every node, so no pool may narrow the policy
    todo: list[str] = field(default_factory=list)  # what the user has to do by hand
    _origins: dict[str, str] = field(default_factory=dict)  # which field has set each target
    _defaults: dict[str, Any] = field(default_factory=dict)

    def carry(self, source: Field, target: str, value: Any = None) -> None:
        """Put a field's value, or `value` in its place, into the policy, and mark the field.

        The first field to set a target wins. Raises ConfigError if the policy would be invalid.
        """
        if source.value is None:
            return
        schema = functools.reduce(_child_schema, _keys(target), self.schema)
        value = _without_nulls(source.value if value is None else value)
        value = normalize(value, schema, "", [], quote_flags=True)
        if errors := schema_errors(value, schema, source.path):
            raise ConfigError(errors[0])
        if self.settings.setdefault(target, value) == value:
            self._origins.setdefault(target, f"{source.path} of {source.title}")
            source.mark(CARRIED)
        else:
            source.mark(unsupported(f"there is one {target}, and {self._origins[target]} sets it"))

    def carry_fields(self, section: Field, target: str, paths: Iterable[str]) -> None:
        """Carry the fields that have the same paths below `section` as below `target`."""
        for path in paths:
            self.carry(section.at(path), f"{target}.{path}")

    def set_default(self, target: str, value: Any) -> None:
        """Record the vendor's default, which applies unless a document sets the target."""
        self._defaults.setdefault(target, value)

    def get(self, target: str) -> Any:
        return self.settings.get(target, self._defaults.get(target))

    def add_profile(self, title: str, rules: Sequence[Rule]) -> str:
        """Add a profile under a valid and unused name like `title`, and return that name."""
        words = re.sub(r"[^a-z0-9.]+|\.(?![a-z0-9])|(?<![a-z0-9])\.", "-", title.lower())
        stem = words[:58].strip("-.")
        candidates = (stem, *(f"{stem}-{number}" for number in range(2, len(self.profiles) + 2)))
        name = next(name for name in candidates if name not in self.profiles)
        self.profiles[name] = rules
        return name

    def policy(self) -> dict[str, Any]:
        """Return the policy's spec."""
        spec: dict[str, Any] = {}
        for target, value in sorted((self._defaults | self.settings).items()):
            *sections, name = _keys(target)
            parent = spec
            for section in sections:
                parent = parent.setdefault(section, {})
            parent[name] = value
        return spec


def _keys(target: str) -> list[str]:
    """Split a target at its dots, but not within the key of a label or an annotation."""
    label_map = re.match(r"(.*?\.(labels|annotations)|nodeSelector)\.", target)
    return target.split(".", label_map[0].count(".") if label_map else -1)


def _child_schema(schema: Schema, key: str) -> Schema:
    child: Schema = schema.get("properties", {}).get(key) or schema["additionalProperties"]
    return child


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
