"""Reads YAML or JSON, as people save it, into plain values.

Only null, true, false and plain decimal numbers get a type. All else keeps its spelling, since
YAML 1.1 would make numbers of 0x20B010DE, 010 and 0000:01:00.0. Whoever expects a value reads it.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from gpusteward.config.errors import ConfigError

MAX_BYTES = 1 << 20  # what a ConfigMap can hold
MAX_DEPTH = 64
MAX_VALUES = 100_000
_TEXT_PER_VALUE = 256  # a longer text counts as several values, or its aliases would be free

_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TAGS = {f"tag:yaml.org,2002:{each}" for each in ("str", "int", "bool", "null", "map", "seq")}
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)')
_BLANK = re.compile(r"(?:\s|^---$)*+", re.MULTILINE)


def parse(content: bytes | str, largest: int = MAX_BYTES) -> list[Any]:
    """Return the documents that are not empty. Raises ConfigError."""
    if len(content) > largest:
        raise ConfigError(f"it is larger than {largest >> 20} MiB")
    try:
        if isinstance(content, bytes):
            content = content.decode(json.detect_encoding(content))
        # Files that were joined with cat have a byte order mark each.
        documents = _documents(re.sub(r"\r\n?", "\n", content.replace("\ufeff", "")))
    except UnicodeError as error:
        raise ConfigError(f"it is not UTF-8 or UTF-16 text ({error}); save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    return [each for each in documents if each is not None]


def _documents(text: str) -> list[Any]:
    try:
        return _Builder().documents(_json_events(text))  # first, since YAML allows no tabs
    except json.JSONDecodeError as error:
        as_json = f"line {error.lineno}: {error.msg}"
    try:
        return _Builder().documents(yaml.parse(text, _LOADER))
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, up to a limit of its own
            raise ConfigError(_TOO_DEEP) from None
        why = as_json if re.match(r'\s*\{\s*"', text) else _yaml_flaw(error, text)
        raise ConfigError(f"it is neither YAML nor JSON: {why}") from None


def _yaml_flaw(error: yaml.YAMLError, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return " ".join(str(error).split())
    line = error.problem_mark.line
    # These look like spaces, and may trip the parser only on the next line.
    for place, nearby in list(enumerate(text.split("\n", line + 1), 1))[
        max(line - 1, 0) : line + 1
    ]:
        if "\xa0" in nearby or re.match(r" *\t", nearby):
            what = "a no-break space" if "\xa0" in nearby else "a tab"
            return f"line {line + 1}: {error.problem}; line {place} has {what}, so use plain spaces"
    return f"line {line + 1}: {error.problem}"


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with its repeated keys still in it."""


class _Number(str):
    """A JSON number, as it was written."""


def _json_events(text: str) -> Iterator[yaml.Event]:
    """Tell JSON as YAML's parser would, so that one set of checks serves both."""
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    decoder = json.JSONDecoder(object_pairs_hook=_Pairs, parse_int=_Number, parse_float=_Number)
    end = 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        if text[blank.end()] not in "{[":
            raise json.JSONDecodeError("neither an object nor a list", text, blank.end())
        value, end = decoder.raw_decode(text, blank.end())
        yield from _events_of(value)


def _events_of(value: Any) -> Iterator[yaml.Event]:
    if isinstance(value, _Pairs):
        yield yaml.MappingStartEvent(None, None, True)
        for key, item in value:
            yield from _events_of(key)
            yield from _events_of(item)
        yield yaml.MappingEndEvent()
    elif isinstance(value, list):
        yield yaml.SequenceStartEvent(None, None, True)
        for item in value:
            yield from _events_of(item)
        yield yaml.SequenceEndEvent()
    else:
        text = str(value) if isinstance(value, str) else json.dumps(value)
        text.encode()  # an escape can spell half a surrogate pair, which nothing could store
        yield yaml.ScalarEvent(None, None, (type(value) is not str, False), text)


@dataclass(frozen=True)
class _Anchored:
    value: Any
    size: int
    height: int


class _Builder:
    """Counts as it goes, so that a file is refused before the work that it would cause."""

    def __init__(self) -> None:
        self._anchors: dict[str, _Anchored] = {}
        self._size = 0
        self._deepest = 0

    def documents(self, events: Iterator[Any]) -> list[Any]:
        return [
            self._value(event, events, "", 1)
            for event in events
            if isinstance(event, yaml.NodeEvent)
        ]

    def _value(self, event: Any, events: Iterator[Any], path: str, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if not (anchored := self._anchors.get(event.anchor or "")):
                raise _flaw(event, f"*{event.anchor} refers to no anchor that ends above it")
            self._count(event, anchored.size, depth + anchored.height)
            return anchored.value
        if event.tag and event.tag not in _TAGS:
            raise _flaw(event, f"{path or 'it'} has the tag {event.tag}, which means nothing here")
        size, deepest, self._deepest = self._size, self._deepest, depth
        self._count(event, 1 + len(getattr(event, "value", "")) // _TEXT_PER_VALUE, depth)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._map(events, path, depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(events), yaml.SequenceEndEvent):
                value.append(self._value(item, events, f"{path}[{len(value)}]", depth + 1))
        else:
            value = _scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, self._size - size, self._deepest - depth)
        self._deepest = max(self._deepest, deepest)
        return value

    def _map(self, events: Iterator[Any], path: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(events), yaml.MappingEndEvent):
            key = self._value(event, events, path, depth)
            if isinstance(key, list | dict):
                raise _flaw(event, f"a key in {path or 'it'} is not a name")
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(key)
            inner = f"{path}.{key[:80]}" if path else key[:80]
            if key in own:
                hint = "; merge several maps with <<: [*a, *b]" * (key == "<<")
                raise _flaw(event, f"{inner} is given twice{hint}")
            own[key] = self._value(next(events), events, inner, depth)
            if key == "<<" and not all(isinstance(each, dict) for each in _listed(own[key])):
                raise _flaw(event, f"{inner} must be a map or a list of maps")
        for merged in _listed(own.pop("<<", [])):
            own |= {key: value for key, value in merged.items() if key not in own}
        return own

    def _count(self, event: Any, size: int, depth: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise _flaw(event, _TOO_DEEP)
        if self._size > MAX_VALUES:
            raise _flaw(event, f"it has more than {MAX_VALUES:,} values, with aliases expanded")


def _scalar(event: yaml.ScalarEvent) -> Any:
    text = event.value
    if event.tag.endswith(":str") if event.tag else not event.implicit[0]:
        return text
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    return _WORDS.get(text.lower(), text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flaw(event: Any, message: str) -> ConfigError:
    line = f"line {event.start_mark.line + 1}: " if event.start_mark else ""
    return ConfigError(line + message)
