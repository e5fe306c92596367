"""Parses the config file of NVIDIA's mig-parted and MIG manager."""

import re
from typing import Any

from gpusteward.api.layouts import Mig
from gpusteward.api.profile import Rule, Selector
from gpusteward.config import values
from gpusteward.config.errors import ConfigError
from gpusteward.vendors.nvidia.configs import entries

SECTION = "mig-configs"
BUILT_IN_PREFIX = "all-"
_MAX_PROFILES, _MAX_COUNT = 8, 8  # as in the API's schema
_SUFFIXES = ("", "+me", "+me.all", "+gfx", "-me")
_SIZE = re.compile(r"([1-9]c\.)?[1-9]g\.[1-9][0-9]{0,3}gb")


def load(text: str) -> dict[str, tuple[Rule, ...]]:
    """Return each config's rules, first match first."""
    return entries.load(text, SECTION, ["mig-enabled"], ["mig-devices"], _rule)


def is_resource(name: str) -> bool:
    """Whether this could be a MIG instance's resource name under the mixed strategy."""
    suffixes = "|".join(re.escape(suffix.replace("+", ".")) for suffix in _SUFFIXES)
    return re.fullmatch(rf"nvidia\.com/mig-{_SIZE.pattern}({suffixes})", name) is not None


def _rule(selector: Selector, entry: dict[str, Any], path: str) -> Rule:
    enabled = values.flag(entry["mig-enabled"], f"{path}.mig-enabled")
    given, path = entry.get("mig-devices"), f"{path}.mig-devices"
    if given is None and not enabled:
        given = {}
    if not isinstance(given, dict):
        valid = "profiles with counts, such as {3g.40gb: 2}, or {} for none"
        raise values.invalid(path, given, valid)
    counts = [
        (_profile(name, path), values.number(count, values.child_path(path, name), 0, _MAX_COUNT))
        for name, count in given.items()
    ]
    values.check_distinct((name for name, _ in counts), path)
    devices = {name: count for name, count in counts if count}
    if len(devices) > _MAX_PROFILES:
        raise values.invalid(path, devices, f"at most {_MAX_PROFILES} profiles")
    if devices and not enabled:
        raise ConfigError(f"{path} must be empty, since mig-enabled is false")
    return Rule(selector, mig=Mig(enabled, devices))


def _profile(given: str, path: str) -> str:
    """Return a MIG profile's name in lower case, or raise with the likeliest right spelling."""
    name = given.strip().lower()
    if (size := _SIZE.match(name)) and name[size.end() :] in _SUFFIXES:
        return name
    parts = re.search(r"([1-9]c\.)?([1-9])g\W?([0-9]{1,4})", name[:80])
    spellings = (
        [f"{parts[1] or ''}{parts[2]}g.{parts[3]}gb{suffix}" for suffix in _SUFFIXES]
        if parts
        else []
    )
    if (dotted := name.replace("gb.", "gb+")) in spellings:  # as labels and resources spell it
        spellings = [dotted]
    valid = "a name such as 3g.40gb, 1g.10gb+me or 1c.3g.40gb"
    raise values.invalid(f"a profile in {path}", given, valid, spellings)
