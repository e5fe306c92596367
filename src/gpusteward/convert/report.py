"""One of the user's documents, with an account of what has become of each of its fields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from gpusteward.config import values

Path = tuple[str, ...]


class Fate(NamedTuple):
    verdict: Literal["not supported", "not needed", "carried over"]
    reason: str = ""


def unsupported(reason: str) -> Fate:
    return Fate("not supported", reason)


def unneeded(reason: str) -> Fate:
    return Fate("not needed", reason)


CARRIED = Fate("carried over")
OFF = unneeded("switched off")
_UNKNOWN = unsupported("gpusteward knows no such field")
# In these, an empty value is a value.
_OF_LABELS = ("labels", "annotations", "podAnnotations", "nodeSelector", "selector")


@dataclass(frozen=True)
class Sheet:
    """A view of a document from `root` down. All views of it share one account."""

    title: str
    document: Any
    root: Path = ()
    fates: dict[Path, Fate] = field(default_factory=dict)

    def at(self, path: str) -> "Sheet":
        return self.under(*path.split("."))

    def under(self, *keys: str) -> "Sheet":
        """Raises ConfigError."""
        if keys and self.value is not None and not isinstance(self.value, dict):
            raise values.invalid(self.where, self.value, "a map")
        if not keys:
            return self
        return replace(self, root=(*self.root, keys[0])).under(*keys[1:])

    @property
    def value(self) -> Any:
        """None if it is absent or empty, which is how the vendors write "not set"."""
        found = self.document
        for key in self.root:
            found = found.get(key) if isinstance(found, dict) else None
        return _pruned(found, self.root)

    @property
    def where(self) -> str:
        return ".".join(self.root)

    def __getitem__(self, path: str) -> Any:
        return self.at(path).value

    def entries(self) -> Iterator[tuple[str, "Sheet"]]:
        self.under("")  # which refuses all but a map
        return ((key, self.under(key)) for key in self.value or ())

    def flag(self, path: str, default: bool = False) -> bool:
        inner = self.at(path)
        return default if inner.value is None else values.flag(inner.value, inner.where)

    def number(self, path: str) -> int | None:
        inner = self.at(path)
        return None if inner.value is None else values.number(inner.value, inner.where, 0, 1 << 31)

    def settle(self, fate: Fate, *paths: str) -> None:
        """Give this fate to each field here, or under these paths, that has none yet."""
        for inner in map(self.at, paths) if paths else [self]:
            for path, _ in _leaves(inner.value, inner.root):
                self.fates.setdefault(path, fate)

    def feature(self, path: str, switch: str, fate: Fate) -> None:
        """Settle a section that only counts while its switch is on."""
        self.settle(fate if self.at(path).flag(switch) else OFF, path)

    def explain(self, table: Iterable[tuple[str, Fate]]) -> None:
        """Settle the fields that are left by the first row that has a pattern for them."""
        rows = [(each, fate) for patterns, fate in table for each in patterns.split()]
        for path, value in _leaves(self.value, self.root):
            name = ".".join(path[len(self.root) :])
            fates = (f for p, f in rows if fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*"))
            if fate := next(fates, None):
                harmless = value is False and fate.verdict == "not supported"
                self.fates.setdefault(path, OFF if harmless else fate)

    def account(self) -> dict[Fate, list[str]]:
        """Return the fields of each fate. A section whose fields share one is named once."""
        self.settle(_UNKNOWN)
        found: dict[Fate, list[str]] = {}
        for path in dict(_leaves(self.value, self.root)):
            fate = self.fates[path]
            alike = (path[:end] for end in range(1, len(path) + 1) if self._all(path[:end], fate))
            name = ".".join(path if fate is CARRIED else next(alike, path))
            if name not in found.setdefault(fate, []):
                found[fate].append(name)
        return found

    def _all(self, section: Path, fate: Fate) -> bool:
        inner = replace(self, root=section)
        return all(self.fates[path] == fate for path, _ in _leaves(inner.value, section))


def _pruned(value: Any, path: Path) -> Any:
    if isinstance(value, dict):
        inner = {key: each for key, each in value.items() if each is not None}
        return inner or None
    is_label = len(path) > 1 and path[-2] in _OF_LABELS
    return None if value == [] or (value == "" and not is_label) else value


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """A list counts as one field."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _leaves(each, (*path, key))
    elif _pruned(value, path) is not None:
        yield path, value
