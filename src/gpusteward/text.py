"""Decodes text that comes from outside, and makes it safe to print."""

import json


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32, whichever the first bytes show.

    PowerShell writes UTF-16 to files and pipes. `errors` is as for `bytes.decode`.
    """
    return content.decode(json.detect_encoding(content), errors)


def printable(text: str) -> str:
    """Replace each control character with a space, so that none forges a line or a colour."""
    return "".join(character if character.isprintable() else " " for character in text)
