"""Reads one value of a document as what it should be, or says where it is and what would do."""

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
    """A leading zero makes it none: 010 is eight to some programs, and ten to others."""
    match = re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0+)?", _text(given))
    return int(match[1]) if match else None


def as_flag(given: Any) -> bool | None:
    return _FLAGS.get(_text(given).lower())


def as_choice(given: Any, valid: Iterable[Word]) -> Word | None:
    return next((each for each in valid if each.lower() == _text(given).lower()), None)


def number(given: Any, path: str, least: int, most: int) -> int:
    value = as_number(given)
    if value is None or not least <= value <= most:
        raise invalid(path, given, f"a whole number from {least} to {most}")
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
    if not (match := re.fullmatch(pattern, _text(given), re.IGNORECASE | re.ASCII)):
        raise invalid(path, given, valid)
    return match


def items(given: Any, path: str, least: int, most: int, what: str) -> list[tuple[Any, str]]:
    """Return each item of a list with its path."""
    if not isinstance(given, list) or not least <= len(given) <= most:
        raise invalid(path, given, f"a list of {least} to {most} {what}")
    return [(each, f"{path}[{place}]") for place, each in enumerate(given)]


def indexes(given: Any, path: str) -> tuple[int, ...]:
    listed = items(given, path, 0, MAX_SELECTED, "GPU indexes")
    found = [number(each, where, 0, MAX_INDEX) for each, where in listed]
    check_distinct(found, path)
    return tuple(sorted(found))


def fields(
    given: Any, path: str, required: Collection[str] = (), optional: Collection[str] = ()
) -> dict[str, Any]:
    known = [*required, *optional]
    if not isinstance(given, dict):
        raise invalid(path or "it", given, f"a map with {', '.join(known)}")
    if flaws := unknown_fields(given, known, path):
        raise ConfigError(flaws[0])
    for key in required:
        if key not in given:
            raise ConfigError(f"{child_path(path, key)} is missing")
    return given


def unknown_fields(given: Iterable[str], known: Collection[str], path: str) -> list[str]:
    flaws = []
    for key in [each for each in given if each not in known][:10]:
        hint = suggestion(key, known) or f"; valid: {', '.join(known)}"
        flaws.append(f"unknown field {child_path(path, key)}{hint}")
    return flaws


def check_distinct(values: Iterable[Hashable], path: str) -> None:
    seen = set()
    for each in values:
        if each in seen:
            raise ConfigError(f"{path} has {each} twice")
        seen.add(each)


def child_path(path: str, key: str) -> str:
    return f"{path}.{key[:80]}" if path else key[:80]


def invalid(path: str, given: Any, valid: str, spellings: Collection[str] = ()) -> ConfigError:
    hint = suggestion(_text(given), spellings)
    return ConfigError(f"{path} must be {valid}, but is {describe(given)}{hint}")


def describe(given: Any) -> str:
    if isinstance(given, list | dict):
        return f"a {'list' if isinstance(given, list) else 'map'} of {len(given)}"
    return "empty" if given is None else repr(given)[:80]


def suggestion(given: str, valid: Collection[str]) -> str:
    close = close_matches(given[:80], tuple(valid))
    return f"; did you mean {close[0]}?" if close else ""


@functools.lru_cache(maxsize=64)  # many nodes may carry the same mistaken label
def close_matches(given: str, valid: tuple[str, ...]) -> tuple[str, ...]:
    spellings = {each.lower(): each for each in valid}
    return tuple(spellings[each] for each in difflib.get_close_matches(given.lower(), spellings))


def _text(given: Any) -> str:
    return "" if given is None or isinstance(given, list | dict) else str(given).strip()
