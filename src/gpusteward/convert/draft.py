"""The objects that are being put together."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import Rule
from gpusteward.api.schema import Schema, structural
from gpusteward.config.errors import ConfigError
from gpusteward.config.validate import normalize, schema_errors
from gpusteward.convert.report import CARRIED, Sheet, unsupported


class Pool(NamedTuple):
    """What one of a vendor's objects asks of the GPUs of the nodes that it selects."""

    vendor: str
    name: str
    rules: Sequence[Rule]
    selector: Mapping[str, Sheet]


@dataclass
class Draft:
    settings: dict[str, Any] = field(default_factory=dict)  # by their paths in the policy
    profiles: dict[str, Sequence[Rule]] = field(default_factory=dict)
    config_maps: dict[str, Mapping[str, str]] = field(default_factory=dict)
    pools: list[Pool] = field(default_factory=list)
    chores: list[str] = field(default_factory=list)
    _origins: dict[str, str] = field(default_factory=dict)
    _assumed: dict[str, Any] = field(default_factory=dict)

    def carry(self, source: Sheet, target: str, value: Any = None) -> None:
        """Put a field, or a value that stands for it, into the policy. Raises ConfigError."""
        if source.value is None:
            return
        schema = functools.reduce(_inner, target.split(".", _depth(target)), _schema())
        given = _without_nulls(source.value if value is None else value)
        value = normalize(given, schema, "", [], quote_flags=True)
        if found := schema_errors(value, schema, source.where):
            raise ConfigError(found[0])
        if self.settings.setdefault(target, value) == value:
            self._origins.setdefault(target, f"{source.where} of {source.title}")
            source.settle(CARRIED)
        else:
            source.settle(
                unsupported(f"there is one {target}, and {self._origins[target]} sets it")
            )

    def carry_each(self, source: Sheet, target: str, fields: Iterable[str]) -> None:
        for each in fields:
            self.carry(source.at(each), f"{target}.{each}")

    def assume(self, target: str, value: Any) -> None:
        """Note what the vendor does where no document says otherwise."""
        self._assumed.setdefault(target, value)

    def get(self, target: str) -> Any:
        return self.settings.get(target, self._assumed.get(target))

    def add_profile(self, wanted: str, rules: Sequence[Rule]) -> str:
        """Return the name that it has been given."""
        words = re.sub(r"[^a-z0-9.]+|\.(?![a-z0-9])|(?<![a-z0-9])\.", "-", wanted.lower())
        stem = words[:58].strip("-.")
        names = (stem, *(f"{stem}-{number}" for number in range(2, len(self.profiles) + 2)))
        name = next(each for each in names if each not in self.profiles)
        self.profiles[name] = rules
        return name

    def policy(self) -> dict[str, Any]:
        spec: dict[str, Any] = {}
        for target, value in sorted((self._assumed | self.settings).items()):
            *sections, name = target.split(".", _depth(target))
            functools.reduce(lambda d, key: d.setdefault(key, {}), sections, spec)[name] = value
        return spec


def _depth(target: str) -> int:
    """The key of a label or an annotation may have dots of its own."""
    section = re.match(r"(.*?\.(labels|annotations)|nodeSelector)\.", target)
    return section[0].count(".") if section else -1


@functools.cache
def _schema() -> Schema:
    return structural(PolicySpec, defaults=False)


def _inner(schema: Schema, key: str) -> Schema:
    found: Schema = schema.get("properties", {}).get(key) or schema["additionalProperties"]
    return found


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
