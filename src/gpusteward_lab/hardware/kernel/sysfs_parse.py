"""Parses what is written to a sysfs attribute, as the kernel's helpers do."""

import errno
import re

from gpusteward_lab.hardware.file_tree import os_error


def line(text: str) -> str:
    return text.removesuffix("\n")


def number(text: str) -> int:
    """Parse a number as kstrtoul does when it is given no base."""
    for pattern, base in (("0[xX][0-9a-fA-F]+", 16), ("0[0-7]*", 8), ("[1-9][0-9]*", 10)):
        if re.fullmatch(rf"\+?{pattern}\n?", text):
            return int(text, base)
    raise os_error(errno.EINVAL)


def boolean(text: str) -> bool:
    """Parse a boolean as kstrtobool does."""
    if not (match := re.match("([yt1]|on)|[nf0]|of", text, re.IGNORECASE)):
        raise os_error(errno.EINVAL)
    return bool(match[1])
