"""Replaces each unique id by a random one of the same shape, wherever and however it is spelt.

The substitutes owe nothing to the originals but their order, and the table is thrown away. So no
guess can be tested against them, and two snapshots of one machine share none.
"""

import re
import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from gpusteward.snapshot.format import HEX, Call, Snapshot, pack, unpack
from gpusteward.snapshot.rules import LIBRARIES, RULES

_UUID = re.compile(r"[0-9a-f]{8}([-_])(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}", re.I)
_LONG_NUMBER = re.compile(r"(?<![0-9A-Za-z])(?:0x)?([0-9a-fA-F]{9,20})(?![0-9A-Za-z])")
_DECIMAL_IDS = [re.compile(pattern, re.M) for rules in RULES for pattern in rules.decimal_ids]
_HEX_IDS = [
    re.compile(rf"{prefix}([0-9a-f]{{9,16}})\b(?!-)", re.I)
    for rules in RULES
    for prefix in rules.hex_id_prefixes
]
_SERIAL = re.compile(r"Serial Number: *([-\w]+)", re.I)
_MIN_SERIAL_LENGTH = 6  # A shorter one says "none", and would match much else.
_BUILDER = re.compile(r"\([^\s()@]+@[^\s()]*\)")  # user@host, in a kernel module's version


def masked(snapshot: Snapshot) -> Snapshot:
    """Return a copy in which UUIDs, 64-bit ids and serial numbers are replaced."""
    plain = msgspec.to_builtins(snapshot)
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    _map_texts(plain, collect)
    substitutes = _Substitutes(
        uuids={_uuid(match[0]) for text in texts for match in _UUID.finditer(text)}
        | {int.from_bytes(data[start : start + 16]) for _, _, data, start in _raw_uuids(snapshot)},
        numbers=set(_numeric_ids(snapshot, texts)),
        serials={text for text in _serials(snapshot, texts) if len(text) >= _MIN_SERIAL_LENGTH},
    )
    result = msgspec.convert(_map_texts(plain, substitutes.apply), Snapshot)
    for call, argument, data, start in _raw_uuids(result):
        substitute = substitutes.uuids.get(int.from_bytes(data[start : start + 16]), 0)
        call.wrote[argument] = pack(data[:start] + substitute.to_bytes(16) + data[start + 16 :])
    return result


class _Substitutes:
    """A random substitute for each id. Zero means that there is no id, so it stays."""

    def __init__(self, uuids: set[int], numbers: set[int], serials: set[str]) -> None:
        self.uuids = _draw_in_order(uuids, lambda: uuid.uuid4().int)
        self._numbers = _draw_in_order(numbers, lambda: secrets.randbits(63) | 1 << 63)
        self._serials = {
            serial: "".join(secrets.choice("0123456789") for _ in serial)
            for serial in sorted(serials, key=len, reverse=True)
        }

    def apply(self, text: str) -> str:
        text = _UUID.sub(self._replace_uuid, _BUILDER.sub("(removed)", text))
        for pattern in _DECIMAL_IDS:
            text = pattern.sub(lambda match: str(self._numbers.get(int(match[0]), 0)), text)
        text = _LONG_NUMBER.sub(self._replace_number, text)
        for serial, substitute in self._serials.items():
            text = text.replace(serial, substitute)
        return text

    def _replace_uuid(self, match: re.Match[str]) -> str:
        text = str(uuid.UUID(int=self.uuids.get(_uuid(match[0]), 0))).replace("-", match[1])
        return text.upper() if match[0].isupper() else text

    def _replace_number(self, match: re.Match[str]) -> str:
        digits = match[1]
        if (number := int(digits, 16)) in self._numbers:
            return match[0].replace(digits, f"{self._numbers[number]:016x}")
        if digits.isdecimal() and int(digits) in self._numbers:
            return match[0].replace(digits, str(self._numbers[int(digits)]))
        return match[0]


def _draw_in_order(ids: set[int], draw: Callable[[], int]) -> dict[int, int]:
    """Map ids to random ones of the same order, so that whatever is sorted by them stays so."""
    originals = sorted(ids - {0})
    return dict(zip(originals, sorted(draw() for _ in originals), strict=True))


def _uuid(text: str) -> int:
    return int(re.sub("[-_]", "", text), 16)


def _calls(snapshot: Snapshot) -> Iterator[Call]:
    return (call for process in snapshot.processes for call in process.calls)


def _raw_uuids(snapshot: Snapshot) -> Iterator[tuple[Call, int, bytes, int]]:
    """Yield each call that wrote a UUID as bytes, the argument, its data, and the UUID's offset."""
    for library in LIBRARIES.values():
        for call in _calls(snapshot):
            argument, start = library.raw_uuids.get(call.name, (-1, 0))
            if argument in call.wrote:
                yield call, argument, unpack(call.wrote[argument]).ljust(start + 16, b"\0"), start


def _numeric_ids(snapshot: Snapshot, texts: Iterable[str]) -> Iterator[int]:
    """Yield the 64-bit ids that the vendors' rules find."""
    for text in (*texts, msgspec.json.encode(snapshot.agent).decode()):
        yield from (int(digits) for pattern in _DECIMAL_IDS for digits in pattern.findall(text))
        yield from (int(digits, 16) for pattern in _HEX_IDS for digits in pattern.findall(text))
    for name in (name for rules in RULES for name in rules.hex_id_files):
        for content in _file_contents(snapshot, name):
            if re.fullmatch("(0x)?[0-9a-f]+", content):
                yield int(content, 16)


def _serials(snapshot: Snapshot, texts: Iterable[str]) -> Iterator[str]:
    yield from _file_contents(snapshot, "serial_number")
    yield from (serial for text in texts for serial in _SERIAL.findall(text))
    for library in LIBRARIES.values():
        for call in _calls(snapshot):
            if re.fullmatch(library.serial_functions, call.name):
                yield _text(call.wrote.get(1, ""))


def _file_contents(snapshot: Snapshot, name: str) -> Iterator[str]:
    """Yield the text of every file with this name."""
    entries = (entry for path, entry in snapshot.files.items() if path.endswith(f"/{name}"))
    return (_text(entry.content or "").strip() for entry in entries)


def _text(data: str) -> str:
    return unpack(data).decode("latin-1")


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """Apply a change to every key and string, and to the text within binary data."""
    if isinstance(value, dict):
        return {_map_texts(key, change): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, str) and re.fullmatch(f"{HEX}([0-9a-f]{{2}})*", value):
        return pack(change(_text(value)).encode("latin-1"))
    return change(value) if isinstance(value, str) else value
