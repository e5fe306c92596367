"""The little Markdown that the references need."""

import re
from collections.abc import Iterable, Sequence

NOTICE = "<!-- Generated from the code by `make generate`. -->"


def prose(text: str) -> str:
    """Escape the characters of a description that would be read as markup, except in code."""
    parts = " ".join(text.split()).split("`")
    parts[::2] = [re.sub(r"([*<>\[\]$])", r"\\\1", part) for part in parts[::2]]
    return "`".join(parts)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (headings, ["---"] * len(headings), *rows)
    return "\n".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def page(title: str, blocks: Iterable[str]) -> str:
    """Join blocks into a page, under its title and the notice that it is generated."""
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"
