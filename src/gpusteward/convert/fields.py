"""Walks one of the user's documents, and records the outcome of each field."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from gpusteward.config import values
from gpusteward.convert.report import CARRIED, SWITCHED_OFF, Outcome, Report, unsupported

Keys = tuple[str, ...]

_UNKNOWN = unsupported("gpusteward knows no such field")
# In these, an empty value is a value.
_LABEL_MAPS = ("labels", "annotations", "podAnnotations", "nodeSelector", "selector")


@dataclass(frozen=True)
class Field:
    """A place in a document: a value, a section or the whole. It need not exist.

    All fields of a document share `outcomes`, in which the first mark of each value stands.
    """

    title: str  # of the document
    document: Any
    keys: Keys = ()
    outcomes: dict[Keys, Outcome] = field(default_factory=dict)

    @property
    def value(self) -> Any:
        """The value, or None if it is absent or empty, which is how the vendors write "not set"."""
        value = self.document
        for key in self.keys:
            value = value.get(key) if isinstance(value, dict) else None
        return _none_if_empty(value, self.keys)

    @property
    def path(self) -> str:
        return ".".join(self.keys)

    def child(self, key: str) -> "Field":
        """Return the field under a key, which may have dots. Raises ConfigError if not a map."""
        self._check_map()
        return replace(self, keys=(*self.keys, key))

    def at(self, path: str) -> "Field":
        """Return the field at a dotted path below this one."""
        key, dot, rest = path.partition(".")
        return self.child(key).at(rest) if dot else self.child(key)

    def __getitem__(self, path: str) -> Any:
        return self.at(path).value

    def children(self) -> dict[str, "Field"]:
        self._check_map()
        return {key: self.child(key) for key in self.value or ()}

    def flag(self, path: str, default: bool = False) -> bool:
        inner = self.at(path)
        return default if inner.value is None else values.flag(inner.value, inner.path)

    def number(self, path: str) -> int | None:
        inner = self.at(path)
        return None if inner.value is None else values.number(inner.value, inner.path, 0, 1 << 31)

    def mark(self, outcome: Outcome, *paths: str) -> None:
        """Give an outcome to each value here, or under these paths, that has none yet."""
        for section in map(self.at, paths) if paths else [self]:
            for keys, _ in _leaves(section.value, section.keys):
                self.outcomes.setdefault(keys, outcome)

    def mark_feature(self, path: str, switch: str, outcome: Outcome) -> None:
        """Mark a section with the outcome if its `switch` is on, and otherwise as switched off."""
        self.mark(outcome if self.at(path).flag(switch) else SWITCHED_OFF, path)

    def mark_by_pattern(self, table: Iterable[tuple[str, Outcome]]) -> None:
        """Mark each remaining value by the first row that has a glob for its path or its section.

        A row's globs stand between spaces. An unsupported setting that is false loses nothing.
        """
        rows = [(glob, outcome) for globs, outcome in table for glob in globs.split()]
        for keys, value in _leaves(self.value, self.keys):
            path = ".".join(keys[len(self.keys) :])
            for glob, outcome in rows:
                if fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*"):
                    harmless = value is False and outcome.verdict == "not supported"
                    self.outcomes.setdefault(keys, SWITCHED_OFF if harmless else outcome)
                    break

    def report(self) -> Report:
        """Return the fields of each outcome. A section that is left out whole is named once."""
        self.mark(_UNKNOWN)
        report: Report = {}
        for keys, _ in _leaves(self.value, self.keys):
            outcome = self.outcomes[keys]
            sections = (keys[:end] for end in range(1, len(keys) + 1))
            uniform = (section for section in sections if self._all_have(section, outcome))
            name = ".".join(keys if outcome is CARRIED else next(uniform, keys))
            if name not in report.setdefault(outcome, []):
                report[outcome].append(name)
        return report

    def _all_have(self, section: Keys, outcome: Outcome) -> bool:
        leaves = _leaves(replace(self, keys=section).value, section)
        return all(self.outcomes[keys] == outcome for keys, _ in leaves)

    def _check_map(self) -> None:
        if self.value is not None and not isinstance(self.value, dict):
            raise values.invalid(self.path, self.value, "a map")


def _none_if_empty(value: Any, keys: Keys) -> Any:
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not None} or None
    is_label = len(keys) > 1 and keys[-2] in _LABEL_MAPS
    return None if value == [] or (value == "" and not is_label) else value


def _leaves(value: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """Yield each value that is set and is no map, with its keys. A list counts as one value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*keys, key))
    elif _none_if_empty(value, keys) is not None:
        yield keys, value
