"""The ConfigMaps and Secrets that a policy names. They must be in gpusteward's namespace."""

import re
from collections.abc import Sequence

from gpusteward.config import formats
from gpusteward.convert.draft import Draft
from gpusteward.convert.inputs import Config

_CONFIG_MAP = re.compile(r".*\.(\w*[cC]onfig\.name|configMapName)")
_SECRET = re.compile(r".*\.(imagePullSecrets|secretName|secretEnv)")
# The vendors' own, whose configs are built in here.
_BUILT_IN = ("default-mig-parted-config", "default-vgpu-devices-config", "default-dcm-config")
_NAMES = {
    formats.MIG: "mig-config",
    formats.VGPU: "vgpu-config",
    formats.SHARING: "device-plugin-config",
    formats.PARTITIONS: "partition-config",
}


def adopt(draft: Draft, configs: Sequence[Config]) -> list[Config]:
    """Keep and return the ConfigMaps that the policy names or uses by default, and bare files."""
    kept = []
    for format in formats.FORMATS:
        target, own = f"{format.setting}.name", [each for each in configs if each.format is format]
        wanted, files = draft.get(target), [each for each in own if not each.name]
        if wanted:
            chosen = [each for each in own if each.name == wanted] or files
        else:
            chosen = [each for each in own if each.name in _BUILT_IN] or files
        # Each of the device plugin's files is a config, and so one key among others.
        chosen = chosen if format is formats.SHARING and chosen == files else chosen[:1]
        if chosen and wanted not in draft.config_maps:
            # The controller makes, and removes, a ConfigMap by the name of NVIDIA's vGPU one.
            name = wanted or chosen[0].name
            name = _NAMES[format] if not name or name in _BUILT_IN else name
            aliases = (key for key, value in draft.settings.items() if wanted and value == wanted)
            draft.settings |= dict.fromkeys(filter(_CONFIG_MAP.fullmatch, [target, *aliases]), name)
            draft.config_maps[name] = {k: v for each in chosen for k, v in each.data.items()}
            kept += chosen
    for target, name in list(draft.settings.items()):
        if _CONFIG_MAP.fullmatch(target) and name not in draft.config_maps:
            if found := next((each for each in configs if each.name == name), None):
                draft.config_maps[name] = found.data
                kept.append(found)
            elif name in _BUILT_IN:
                del draft.settings[target]
    return kept


def chores(draft: Draft, namespace: str) -> list[str]:
    missing: dict[str, set[str]] = {"ConfigMap": set(), "Secret": set()}
    for target, value in draft.settings.items():
        if _CONFIG_MAP.fullmatch(target) and value not in draft.config_maps:
            missing["ConfigMap"].add(value)
        elif _SECRET.fullmatch(target):
            missing["Secret"].update(value if isinstance(value, list) else [value])
        for variable in value if target.endswith(".env") else ():
            for kind, key in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
                if isinstance(reference := variable.get("valueFrom", {}).get(key), dict):
                    missing[kind].add(str(reference.get("name")))
    return [
        f"Copy {kind} {name} into the namespace {namespace}."
        for kind, found in missing.items()
        for name in sorted(found)
    ]
