"""Seeded damage to text and to documents, for the fuzz tests."""

import copy
import os
import re

from typer.testing import CliRunner

from gpusteward.cli.app import build

SEEDS = range(int(os.environ.get("GPUSTEWARD_FUZZ_SEEDS", "8")))

ESCAPE = "\x1b]0;owned\x07"  # sets a terminal's title
NUMBERS = ("0", "1", "-1", "255", "65536", str(1 << 31), str(1 << 64), "9" * 400, "0x", "²", "٣")
WORDS = (
    *NUMBERS,
    *("", " ", "\n", "\0", "nan", "1e999", "true", "all", "*", "(", "%s", "{0}", "é" * 300),
    *("..", "../..", "/", "a/b", "$(id)", "[/bold]", ESCAPE, "\u202e"),
)
VALUES = (*WORDS, None, True, 0, -1, 1 << 31, 1 << 64, 0.5, [], {}, [None], [[]], [{}], {"": None})


def text(random, content):
    """Return the text with one word or line wrong, or cut short."""
    lines = content.splitlines(keepends=True) or [""]
    words = list(re.finditer(r"\w+", content))
    numbers = list(re.finditer(r"\d+", content))
    place = random.randrange(len(lines))
    match random.randrange(6):
        case 0:
            return content[: random.randrange(len(content) + 1)]
        case 1:
            return "".join(lines[:place] + lines[place : place + 1] * 2 + lines[place + 1 :])
        case 2:
            return "".join(lines[:place] + lines[place + 1 :])
        case 3 if numbers:
            match, new = random.choice(numbers), random.choice(NUMBERS)
        case 4 if words:
            match, new = random.choice(words), random.choice(WORDS)
        case _:
            return random.choice(WORDS)
    return content[: match.start()] + new + content[match.end() :]


def document(random, original, changes):
    """Return a copy with some values replaced, removed, renamed or repeated."""
    result = copy.deepcopy(original)
    places = list(_places(result))
    for parent, key in random.sample(places, min(changes, len(places))):
        value, kind = parent[key], random.randrange(6)
        if kind == 0 and isinstance(parent, dict):
            del parent[key]
        elif kind == 1 and isinstance(parent, dict):
            parent[text(random, key)] = parent.pop(key)
        elif kind == 1:
            parent.append(copy.deepcopy(value))
        elif kind < 4 and isinstance(value, str):
            parent[key] = text(random, value)
        elif kind < 4 and isinstance(value, int):
            parent[key] = random.choice((0, -1, value + 1, 1 << 31, 1 << 64))
        else:
            parent[key] = copy.deepcopy(random.choice(VALUES))
    return result


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def survived(*args, codes=(0, 1, 2)):
    """Run a command, which must end as documented and pass no code to the terminal."""
    result = CliRunner().invoke(build(), list(map(str, args)), catch_exceptions=False, color=True)
    assert result.exit_code in codes, result.output
    assert not re.search("[\0\x07\x1b\u202e]", result.output)
    assert result.exit_code != 2 or "error: " in result.stderr
    return result
