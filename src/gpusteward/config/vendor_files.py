"""Finds a vendor's configs in a file: bare or in a ConfigMap, in one document or in several."""

from collections.abc import Iterable, Mapping
from typing import Any

from gpusteward.api.desired_config import MAX_CONFIG_NAME
from gpusteward.config import values
from gpusteward.config.documents import parse
from gpusteward.config.errors import ConfigError


def file_key(data: Mapping[str, Any], usual_key: str) -> str:
    """Return the key of a ConfigMap that holds the file: the usual key, or else the only one.

    `kubectl create configmap --from-file` names the key after the file, whatever that is.
    """
    if usual_key not in data and len(data) != 1:
        hint = f"; its keys are {', '.join(sorted(data))}" if data else ""
        raise ConfigError(f"it has no key {usual_key}{hint}")
    return usual_key if usual_key in data else next(iter(data))


def documents(text: str, key: str) -> list[Any]:
    """Return the vendor's own documents. Of a ConfigMap, those are the ones under `key`."""
    unwrapped = []
    for document in parse(text):
        if isinstance(document, dict) and document.get("kind") == "ConfigMap":
            data = document.get("data")
            if not isinstance(data, dict):
                raise values.invalid("data", data, f"a map with {key}")
            name = file_key(data, key)
            if not isinstance(data[name], str):
                raise values.invalid(f"data.{name}", data[name], "the file's text, after a |")
            unwrapped += parse(data[name])
        else:
            unwrapped.append(document)
    return unwrapped


def named_configs(sections: Iterable[Any], path: str) -> dict[str, Any]:
    """Join the maps from names to configs that a file's documents have at `path`."""
    configs: dict[str, Any] = {}
    for section in sections:
        if not isinstance(section, dict) or not section:
            raise values.invalid(path, section, "a map from names to configs")
        for name, config in section.items():
            if name in configs:
                raise ConfigError(f"{values.child_path(path, name)} is given twice")
            if not 0 < len(name) <= MAX_CONFIG_NAME:
                valid = f"1 to {MAX_CONFIG_NAME} characters long"
                raise values.invalid(f"a name in {path}", name, valid)
            configs[name] = config
    if not configs:
        raise ConfigError(f"{path} is missing")
    return configs
