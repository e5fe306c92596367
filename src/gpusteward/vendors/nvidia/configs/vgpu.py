"""Parses the config file of NVIDIA's vGPU device manager."""

from typing import Any

from gpusteward.api.profile import Rule, Selector
from gpusteward.config import values
from gpusteward.vendors.nvidia.configs import entries

SECTION = "vgpu-configs"
_MAX_TYPES, _MAX_COUNT = 16, 64  # as in the API's schema
_TYPE = r"(?=.{1,63}$)[a-z0-9]+(-[a-z0-9]+)+"


def load(text: str) -> dict[str, tuple[Rule, ...]]:
    """Return each config's rules, first match first. A rule with no `vgpu` asks for no vGPUs."""
    return entries.load(text, SECTION, ["vgpu-devices"], [], _rule)


def _rule(selector: Selector, entry: dict[str, Any], path: str) -> Rule:
    given, path = entry["vgpu-devices"], f"{path}.vgpu-devices"
    if not isinstance(given, dict) or len(given) > _MAX_TYPES:
        valid = f"at most {_MAX_TYPES} types with counts, such as {{A10-12Q: 2}}, or {{}} for none"
        raise values.invalid(path, given, valid)
    counts = []
    for key, count in given.items():
        name = values.matching(key, f"a type in {path}", _TYPE, "a name such as A10-12Q")[0]
        counts.append((name, values.number(count, f"{path}.{name}", 1, _MAX_COUNT)))
    values.check_distinct((name.upper() for name, _ in counts), path)
    return Rule(selector, vgpu=dict(counts))
