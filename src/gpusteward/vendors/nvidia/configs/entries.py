"""What NVIDIA's MIG and vGPU files share: named lists of entries, each of which selects GPUs."""

from collections.abc import Callable, Collection
from typing import Any

from gpusteward.api.profile import Rule, Selector
from gpusteward.config import values, vendor_files
from gpusteward.config.values import MAX_RULES, MAX_SELECTED, indexes

KEY = "config.yaml"


def load(
    text: str,
    section: str,
    required: Collection[str],
    optional: Collection[str],
    rule: Callable[[Selector, dict[str, Any], str], Rule],
) -> dict[str, tuple[Rule, ...]]:
    """Return each config's rules, first match first."""
    tops = [
        values.fields(each, "", ("version", section)) for each in vendor_files.documents(text, KEY)
    ]
    for top in tops:
        values.choice(top["version"], "version", ["v1"])
    configs = {}
    for name, entries in vendor_files.named_configs(
        (top[section] for top in tops), section
    ).items():
        rules = []
        for given, path in values.items(entries, f"{section}.{name}", 1, MAX_RULES, "entries"):
            entry = values.fields(given, path, ("devices", *required), ("device-filter", *optional))
            made = rule(_selector(entry, path), entry, path)
            if entry["devices"] != []:  # which selects no GPU there, and would select all here
                rules.append(made)
        # NVIDIA applies every entry in turn, so the last that matches is the one that stays.
        configs[name] = tuple(reversed(rules))
    return configs


def _selector(entry: dict[str, Any], path: str) -> Selector:
    devices, where = entry["devices"], f"{path}.devices"
    every = values.as_choice(devices, ["all"])
    if not every and not isinstance(devices, list):
        raise values.invalid(where, devices, "all, or a list of GPU indexes such as [0, 1]")
    return Selector(
        vendor="nvidia",
        index=() if every else indexes(devices, where),
        device_id=_device_ids(entry.get("device-filter"), f"{path}.device-filter"),
    )


def _device_ids(given: Any, path: str) -> tuple[str, ...]:
    if given in (None, ""):
        return ()
    several = isinstance(given, list)
    listed = values.items(given, path, 0, MAX_SELECTED, "ids") if several else [(given, path)]
    return tuple(dict.fromkeys(_device_id(*each) for each in listed))


def _device_id(given: Any, path: str) -> str:
    if type(given) is int and given & 0xFFFF == 0x10DE:  # a converter took it for a number
        given = f"0x{given:08X}"
    valid = "a PCI device id followed by 10DE, such as 0x20B010DE"
    return values.matching(given, path, "0x([0-9a-f]{4})10de", valid)[1].lower()
