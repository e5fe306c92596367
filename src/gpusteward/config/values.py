"""Converts and checks single values of a parsed document.

The `as_` functions return None for a value that does not fit. The others that take a `path` raise
a ConfigError that names the path, the value and what would be valid.
"""

import difflib
import functools
import re
from collections.abc import Collection, Hashable, Iterable
from typing import Any, TypeVar

from gpusteward.config.errors import ConfigError

Word = TypeVar("Word", bound=str)

# The limits of the API's schema, which a rule must meet to be stored.
MAX_RULES, MAX_SELECTED, MAX_INDEX = 64, 256, 255

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def as_number(given: Any) -> int | None:
    """Read a whole number. One with a leading zero is none: 010 is eight to some programs."""
    match = re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0+)?", _text(given))
    return int(match[1]) if match else None


def as_flag(given: Any) -> bool | None:
    """Read true, yes or on, or one of their opposites, in any letter case."""
    return _FLAGS.get(_text(given).lower())


def as_choice(given: Any, valid: Iterable[Word]) -> Word | None:
    """Return the valid word that is given, in any letter case."""
    return next((word for word in valid if word.lower() == _text(given).lower()), None)


def number(given: Any, path: str, minimum: int, maximum: int) -> int:
    value = as_number(given)
    if value is None or not minimum <= value <= maximum:
        raise invalid(path, given, f"a whole number from {minimum} to {maximum}")
    return value


def flag(given: Any, path: str) -> bool:
    if (value := as_flag(given)) is None:
        raise invalid(path, given, "true or false")
    return value


def choice(given: Any, path: str, valid: Collection[Word]) -> Word:
    if (value := as_choice(given, valid)) is None:
        raise invalid(path, given, f"one of {', '.join(valid)}", valid)
    return value


def matching(given: Any, path: str, pattern: str, valid: str) -> re.Match[str]:
    """Match a whole value, in any letter case. `valid` describes the pattern to the user."""
    if not (match := re.fullmatch(pattern, _text(given), re.IGNORECASE | re.ASCII)):
        raise invalid(path, given, valid)
    return match


def items(given: Any, path: str, minimum: int, maximum: int, what: str) -> list[tuple[Any, str]]:
    """Return each item of a list with its path. `what` names the items to the user."""
    if not isinstance(given, list) or not minimum <= len(given) <= maximum:
        raise invalid(path, given, f"a list of {minimum} to {maximum} {what}")
    return [(item, f"{path}[{index}]") for index, item in enumerate(given)]


def indexes(given: Any, path: str) -> tuple[int, ...]:
    """Return a list of distinct GPU indexes, sorted."""
    listed = items(given, path, 0, MAX_SELECTED, "GPU indexes")
    numbers = [number(item, item_path, 0, MAX_INDEX) for item, item_path in listed]
    check_distinct(numbers, path)
    return tuple(sorted(numbers))


def fields(
    given: Any, path: str, required: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    """Return a map that has all required keys, and no unknown ones."""
    known = [*required, *optional]
    if not isinstance(given, dict):
        raise invalid(path or "it", given, f"a map with {', '.join(known)}")
    if errors := unknown_fields(given, known, path):
        raise ConfigError(errors[0])
    for key in required:
        if key not in given:
            raise ConfigError(f"{child_path(path, key)} is missing")
    return given


def unknown_fields(given: Iterable[str], known: Collection[str], path: str) -> list[str]:
    """Return a sentence for each of the first ten keys that are not known. It does not raise."""
    errors = []
    for key in [key for key in given if key not in known][:10]:
        hint = suggestion(key, known) or f"; valid: {', '.join(known)}"
        errors.append(f"unknown field {child_path(path, key)}{hint}")
    return errors


def check_distinct(values: Iterable[Hashable], path: str) -> None:
    seen = set()
    for value in values:
        if value in seen:
            raise ConfigError(f"{path} has {value} twice")
        seen.add(value)


def child_path(path: str, key: str) -> str:
    """Join a path and a key, which is cut short for messages."""
    return f"{path}.{key[:80]}" if path else key[:80]


def invalid(path: str, given: Any, valid: str, spellings: Collection[str] = ()) -> ConfigError:
    """Return the error for a value that is not `valid`, suggesting the closest of `spellings`."""
    hint = suggestion(_text(given), spellings)
    return ConfigError(f"{path} must be {valid}, but is {describe(given)}{hint}")


def describe(given: Any) -> str:
    """Return a value, or its kind and size, in a few words for a message."""
    if isinstance(given, list | dict):
        return f"a {'list' if isinstance(given, list) else 'map'} of {len(given)}"
    return "empty" if given is None else repr(given)[:80]


def suggestion(given: str, valid: Collection[str]) -> str:
    """Return "; did you mean ...?", or nothing if no valid word is close."""
    close = close_matches(given[:80], tuple(valid))
    return f"; did you mean {close[0]}?" if close else ""


@functools.lru_cache(maxsize=64)  # many nodes may carry the same mistaken label
def close_matches(given: str, valid: tuple[str, ...]) -> tuple[str, ...]:
    """Return the valid words that are most like the given one, ignoring letter case."""
    spellings = {word.lower(): word for word in valid}
    return tuple(spellings[word] for word in difflib.get_close_matches(given.lower(), spellings))


def _text(given: Any) -> str:
    return "" if given is None or isinstance(given, list | dict) else str(given).strip()
