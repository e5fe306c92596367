"""Generates the default config file of vgpu-device-manager, with a config for each vGPU type."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import yaml

CONFIG_MAP = "default-vgpu-devices-config"
CONFIG_KEY = "config.yaml"

_MAX_VGPUS = 32
_COUNT_EXCEPTIONS = {(141, 8): 16}  # by GB of board and type, where fewer fit than divide
_MIN_SIZE = {"Q": 1, "C": 4}  # GB, by series


class _Family(NamedTuple):
    """Boards that offer the same vGPU sizes."""

    series: str  # the first is the default's
    sizes: tuple[int, ...]  # GB, up to the whole board
    boards: dict[str, str]  # their PCI device ids, by the name that their types begin with


_FAMILIES = (
    # The A2 shares its id with the A16, so a filter cannot tell them apart.
    _Family("QC", (1, 2, 4, 8, 16), {"T4": "1EB8", "A16": "25B6", "A2": ""}),
    _Family("QC", (1, 2, 4, 8, 16), {"V100": "1DB4", "V100X": "1DB1", "V100L": "1DB3"}),
    _Family("QC", (1, 2, 4, 8, 16, 32), {"V100D": "1DB6", "V100DX": "1DB5", "V100S": "1DF6"}),
    _Family("QC", (1, 2, 4, 8, 16, 32), {"RTX5000-Ada": "26B2"}),
    _Family(
        "QC",
        (1, 2, 3, 4, 6, 8, 12, 24),
        {"A10": "2236", "L2": "27B6", "L4": "27B8", "RTXA5000": "2231", "RTXA5500": "2233"},
    ),
    _Family(
        "QC",
        (1, 2, 3, 4, 6, 8, 12, 16, 24, 48),
        {"A40": "2235", "L20": "26BA", "L40": "26B5", "L40S": "26B9", "RTXA6000": "2230"}
        | {"RTX5880-Ada": "26B3", "RTX6000-Ada": "26B1"},
    ),
    _Family("C", (4, 6, 8, 12, 24), {"A30": "20B7 20B9"}),
    _Family("C", (4, 5, 8, 10, 20, 40), {"A100": "20F1", "A100X": "20B0", "A800": "20F6"}),
    _Family(
        "C",
        (4, 8, 10, 16, 20, 40, 80),
        {"A100D": "20B5 20B8", "A100DX": "20B2", "A800D": "20F5 20FD", "A800DX": "20F3"},
    ),
    _Family(
        "C",
        (4, 5, 8, 10, 16, 20, 40, 80),
        {"H100": "2331", "H100XM": "2330 2336", "H800": "2322", "H800XM": "2324"},
    ),
    _Family("C", (4, 6, 11, 15, 23, 47, 94), {"H100L": "2321", "H100XL": "2339", "H800L": "233A"}),
    _Family("C", (4, 6, 8, 12, 16, 24, 32, 48, 96), {"H20": "2329"}),
    _Family(
        "C", (4, 7, 8, 14, 17, 28, 35, 70, 141), {"H200": "233B", "H200X": "2335", "H20X": "232C"}
    ),
)


@functools.cache
def default_config() -> str:
    """Return the file. `A10-4Q` fills every GPU with that type, and `default` halves each board."""
    configs: dict[str, list[dict[str, object]]] = {"default": []}
    for family in _FAMILIES:
        for board, ids in family.boards.items():
            for name, count in _types(board, family):
                configs[name] = [{"devices": "all", "vgpu-devices": {name: count}}]
            half = f"{board}-{family.sizes[-2]}{family.series[0]}"
            configs["default"] += [
                {"device-filter": f"0x{id}10DE", "devices": "all", "vgpu-devices": {half: 2}}
                for id in ids.split()
            ]
    return yaml.safe_dump({"version": "v1", "vgpu-configs": configs}, sort_keys=False)


def _types(board: str, family: _Family) -> Iterator[tuple[str, int]]:
    """Yield each vGPU type of a board, and how many of it fit."""
    whole = family.sizes[-1]
    for series in family.series:
        for size in family.sizes:
            if size >= _MIN_SIZE[series]:
                count = _COUNT_EXCEPTIONS.get((whole, size), min(whole // size, _MAX_VGPUS))
                yield f"{board}-{size}{series}", count
