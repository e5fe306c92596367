"""Parses what NVIDIA's MIG and vGPU files share: named lists of entries that select GPUs."""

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
    """Return each config's rules, first match first. Raises ConfigError.

    `required` and `optional` are the format's own fields of an entry, which `rule` reads.
    """
    documents = vendor_files.documents(text, KEY)
    roots = [values.fields(document, "", ("version", section)) for document in documents]
    for root in roots:
        values.choice(root["version"], "version", ["v1"])
    configs = {}
    sections = [root[section] for root in roots]
    for name, entries in vendor_files.named_configs(sections, section).items():
        rules = []
        for given, path in values.items(entries, f"{section}.{name}", 1, MAX_RULES, "entries"):
            entry = values.fields(given, path, ("devices", *required), ("device-filter", *optional))
            entry_rule = rule(_selector(entry, path), entry, path)
            if entry["devices"] != []:  # which selects no GPU there, and would select all here
                rules.append(entry_rule)
        # NVIDIA applies every entry in turn, so the last that matches is the one that stays.
        configs[name] = tuple(reversed(rules))
    return configs


def _selector(entry: dict[str, Any], path: str) -> Selector:
    devices, devices_path = entry["devices"], f"{path}.devices"
    all_gpus = values.as_choice(devices, ["all"])
    if not all_gpus and not isinstance(devices, list):
        raise values.invalid(devices_path, devices, "all, or a list of GPU indexes such as [0, 1]")
    return Selector(
        vendor="nvidia",
        index=() if all_gpus else indexes(devices, devices_path),
        device_id=_device_ids(entry.get("device-filter"), f"{path}.device-filter"),
    )


def _device_ids(given: Any, path: str) -> tuple[str, ...]:
    if given in (None, ""):
        return ()
    is_list = isinstance(given, list)
    listed = values.items(given, path, 0, MAX_SELECTED, "ids") if is_list else [(given, path)]
    return tuple(dict.fromkeys(_device_id(item, item_path) for item, item_path in listed))


def _device_id(given: Any, path: str) -> str:
    """Return the PCI device id of a device-filter, without NVIDIA's vendor id."""
    if type(given) is int and given & 0xFFFF == 0x10DE:  # a converter took it for a number
        given = f"0x{given:08X}"
    valid = "a PCI device id followed by 10DE, such as 0x20B010DE"
    return values.matching(given, path, "0x([0-9a-f]{4})10de", valid)[1].lower()
