"""Resolves the ConfigMaps and Secrets that a policy names. They must be in our namespace."""

import re
from collections.abc import Sequence

from gpusteward.convert.converter import ConfigConverter
from gpusteward.convert.draft import Draft
from gpusteward.convert.inputs import ConfigMap

_NAMES_CONFIG_MAP = re.compile(r".*\.(\w*[cC]onfig\.name|configMapName)")
_NAMES_SECRET = re.compile(r".*\.(imagePullSecrets|secretName|secretEnv)")


def keep_config_maps(
    draft: Draft, given: Sequence[ConfigMap], converters: Sequence[ConfigConverter]
) -> list[ConfigMap]:
    """Add to the draft, and return, the ConfigMaps that it names or implies, and bare files."""
    built_in = {converter.built_in_config_map for converter in converters} - {""}
    kept = []
    for converter in converters:
        kept += _keep_for_format(draft, given, converter, built_in)
    for target, name in list(draft.settings.items()):
        if _NAMES_CONFIG_MAP.fullmatch(target) and name not in draft.config_maps:
            if config_map := next((other for other in given if other.name == name), None):
                draft.config_maps[name] = config_map.data
                kept.append(config_map)
            elif name in built_in:
                del draft.settings[target]
    return kept


def _keep_for_format(
    draft: Draft, given: Sequence[ConfigMap], converter: ConfigConverter, built_in: set[str]
) -> list[ConfigMap]:
    """Make one ConfigMap of a format the policy's, and return the inputs that it is made of."""
    target = f"{converter.format.setting}.name"
    old_name = draft.get(target)
    candidates = [config_map for config_map in given if config_map.format is converter.format]
    names = {old_name} if old_name else built_in
    named = [config_map for config_map in candidates if config_map.name in names]
    files = [config_map for config_map in candidates if not config_map.name]
    # In a format with a key for each config, several files make one ConfigMap.
    chosen = named[:1] or (files[:1] if converter.format.key else files)
    if not chosen or old_name in draft.config_maps:
        return []
    name = old_name or chosen[0].name
    if not name or name in built_in:  # The controller may make, and remove, one of that name.
        name = converter.config_map_name
    aliases = (key for key, value in draft.settings.items() if old_name and value == old_name)
    draft.settings |= dict.fromkeys(filter(_NAMES_CONFIG_MAP.fullmatch, [target, *aliases]), name)
    draft.config_maps[name] = {key: text for part in chosen for key, text in part.data.items()}
    return chosen


def todo(draft: Draft, namespace: str) -> list[str]:
    """Tell the user to copy each ConfigMap and Secret that the policy names and the draft lacks."""
    missing: dict[str, set[str]] = {"ConfigMap": set(), "Secret": set()}
    for target, value in draft.settings.items():
        if _NAMES_CONFIG_MAP.fullmatch(target) and value not in draft.config_maps:
            missing["ConfigMap"].add(value)
        elif _NAMES_SECRET.fullmatch(target):
            missing["Secret"].update(value if isinstance(value, list) else [value])
        for variable in value if target.endswith(".env") else ():
            for kind, key in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
                if isinstance(reference := variable.get("valueFrom", {}).get(key), dict):
                    missing[kind].add(str(reference.get("name")))
    return [
        f"Copy {kind} {name} into the namespace {namespace}."
        for kind, names in missing.items()
        for name in sorted(names)
    ]
