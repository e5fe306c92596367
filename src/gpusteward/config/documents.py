"""Parses YAML or JSON, as people save it, into plain values.

Only null, true, false and plain decimal numbers get a type. Every other scalar stays text, since
YAML 1.1 would make numbers of 0x20B010DE, 010 and 0000:01:00.0. `values` converts that text
where a number or a flag is expected.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import yaml

from gpusteward.config.errors import ConfigError
from gpusteward.config.values import child_path
from gpusteward.text import decode_text

MAX_BYTES = 1 << 20  # what a ConfigMap can hold
MAX_DEPTH = 64
MAX_VALUES = 100_000
_TEXT_PER_VALUE = 256  # a longer text counts as several values, or its aliases would be free
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"it has more than {MAX_VALUES:,} values, with aliases expanded"

_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NO_TAG, _STR = "", "tag:yaml.org,2002:str"
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "bool", "null", "map", "seq")}
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)')
_BETWEEN_DOCUMENTS = re.compile(r"(?:\s|^---$)*+", re.MULTILINE)
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def parse(content: bytes | str, max_bytes: int = MAX_BYTES) -> list[Any]:
    """Return the documents that are not empty. Raises ConfigError."""
    if len(content) > max_bytes:
        raise ConfigError(f"it is larger than {max_bytes >> 20} MiB")
    try:
        text = decode_text(content) if isinstance(content, bytes) else content
        # Files that were joined with cat have a byte order mark each.
        documents = _documents(re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")))
    except UnicodeError as error:
        raise ConfigError(f"it is not UTF-8 or UTF-16 text ({error}); save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    return [document for document in documents if document is not None]


def _documents(text: str) -> list[Any]:
    try:  # JSON first, since YAML allows no tabs
        return list(map(_Constructor().value, map(_json_node, _json_documents(text))))
    except json.JSONDecodeError as error:
        json_error = f"line {error.lineno}: {error.msg}"
    try:
        return list(map(_Constructor().value, yaml.compose_all(text, _Loader)))
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):  # libyaml reads ahead, up to a limit of its own
            raise ConfigError(_TOO_DEEP) from None
        cause = json_error if re.match(r'\s*\{\s*"', text) else _describe_yaml_error(error, text)
        raise ConfigError(f"it is neither YAML nor JSON: {cause}") from None


def _describe_yaml_error(error: yaml.YAMLError, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return " ".join(str(error).split())
    last = error.problem_mark.line + 1
    message = f"line {last}: {error.problem}"
    # These characters look like spaces, and may trip the parser only on the next line.
    for number, line in list(enumerate(text.split("\n", last)[:last], 1))[max(last - 2, 0) :]:
        if "\xa0" in line or re.match(r" *\t", line):
            character = "a no-break space" if "\xa0" in line else "a tab"
            return f"{message}; line {number} has {character}, so use plain spaces"
    return message


def _json_documents(text: str) -> Iterator[Any]:
    """Yield each value of a JSON stream with comments. An object is a tuple of all its pairs."""
    text = _STRING_OR_COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=_unquoted, parse_float=str)
    end = 0
    while (gap := _BETWEEN_DOCUMENTS.match(text, end)) and gap.end() < len(text):
        if text[gap.end()] not in "{[":
            raise json.JSONDecodeError("neither an object nor a list", text, gap.end())
        document, end = decoder.raw_decode(text, gap.end())
        yield document


def _json_node(value: Any) -> yaml.Node:
    """Wrap a JSON value as a YAML node, lazily, so that one constructor checks both."""
    if isinstance(value, tuple):
        return yaml.MappingNode(_NO_TAG, (map(_json_node, pair) for pair in value))
    if isinstance(value, list):
        return yaml.SequenceNode(_NO_TAG, map(_json_node, value))
    if isinstance(value, str):
        value.encode()  # an escape can spell half a surrogate pair, which nothing could store
        return yaml.ScalarNode(_STR, value)
    return yaml.ScalarNode(_NO_TAG, json.dumps(value))


class _Composer(yaml.composer.Composer):
    """PyYAML's composer, to precede libyaml's, which cannot be stopped in a huge file."""


class _Loader(_Composer, _SafeLoader):  # type: ignore[misc]
    """Composes nodes that carry only the tags that were written, and str if they are quoted."""

    def __init__(self, text: str) -> None:
        _SafeLoader.__init__(self, text)
        self._anchored: dict[str, yaml.Node] = {}  # whole nodes only, so that none holds itself
        self._counter = itertools.count(1)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if next(self._counter) > MAX_VALUES:
            raise _error_at(event, _TOO_MANY)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchored:
                raise _error_at(event, f"*{event.anchor} refers to no anchor that ends above it")
            return self._anchored[self.get_event().anchor]
        self.anchors = {}  # YAML allows an anchor to be redefined, and PyYAML would refuse that
        node: Any = super().compose_node(parent, index)
        quoted = isinstance(event, yaml.ScalarEvent) and not event.implicit[0]
        node.tag = event.tag or (_STR if quoted else _NO_TAG)
        if event.anchor:
            self._anchored[event.anchor] = node
        return node


class _Constructor:
    """Builds the values of one file, and stops as soon as its aliases expand beyond the limits."""

    def __init__(self) -> None:
        self._count = 0

    def value(self, node: yaml.Node, path: str = "", depth: int = 1) -> Any:
        if node.tag and node.tag not in _TAGS:
            message = f"{path or 'it'} has the tag {node.tag}, which means nothing here"
            raise _error_at(node, message)
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._count += 1 + len(text) // _TEXT_PER_VALUE
        if depth > MAX_DEPTH or self._count > MAX_VALUES:
            raise _error_at(node, _TOO_DEEP if depth > MAX_DEPTH else _TOO_MANY)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.value(item, f"{path}[{index}]", depth + 1) for index, item in items]
        return text if node.tag == _STR else _unquoted(text)

    def _mapping(self, node: yaml.MappingNode, path: str, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: list[Any] = []
        for key_node, value_node in node.value:
            if isinstance(self.value(key_node, path, depth), list | dict):
                raise _error_at(key_node, f"a key in {path or 'it'} is not a name")
            key, key_path = key_node.value, child_path(path, key_node.value)
            if key in mapping:
                hint = "; merge several maps with <<: [*a, *b]" if key == "<<" else ""
                raise _error_at(key_node, f"{key_path} is given twice{hint}")
            mapping[key] = value = self.value(value_node, key_path, depth)
            if key == "<<":
                merged = value if isinstance(value, list) else [value]
                if not all(isinstance(base, dict) for base in merged):
                    raise _error_at(key_node, f"{key_path} must be a map or a list of maps")
        mapping.pop("<<", None)
        for base in merged:
            mapping |= {key: value for key, value in base.items() if key not in mapping}
        return mapping


def _unquoted(text: str) -> Any:
    """Return the value of a scalar that has no quotes."""
    if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text):
        return int(text)
    return _KEYWORDS.get(text.lower(), text)


def _error_at(place: yaml.Node | yaml.Event, message: str) -> ConfigError:
    line = f"line {place.start_mark.line + 1}: " if place.start_mark else ""
    return ConfigError(line + message)
