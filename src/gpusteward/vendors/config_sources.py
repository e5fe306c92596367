"""Reads the ConfigMaps of all vendors' config formats, and tells which format a file is in."""

from collections.abc import Callable
from typing import Any

from gpusteward.api.policy import PolicySpec
from gpusteward.config import formats, objects, values, vendor_files
from gpusteward.config.errors import ConfigError
from gpusteward.config.formats import ConfigFormat, Data, Source, Sources
from gpusteward.vendors.registry import CONFIG_FORMATS


def read_sources(policy: PolicySpec | None, config_map: Callable[[str], Data | None]) -> Sources:
    """Read the ConfigMaps that a policy uses. `config_map` gives None for one that is missing."""
    sources = {}
    for format in CONFIG_FORMATS:
        if not (policy and (name := format.config_map(policy))):
            continue
        if (data := config_map(name)) is not None:
            sources[format] = formats.read(format, f"ConfigMap {name}", data)
        elif format.chosen(policy).name:
            problem = f"ConfigMap {name} (the policy's {format.setting}.name) does not exist"
            sources[format] = Source(f"ConfigMap {name}", problem=problem, missing=True)
    return sources


def format_of(document: Any, *, loosely: bool = True) -> ConfigFormat | None:
    """Tell a bare file by its sections, even misspelt ones, so that its own parser refuses it.

    Unless `loosely`, a misspelt section counts only in a file that has a version.
    """
    if not objects.is_bare(document):
        return None
    known = {section: format for format in CONFIG_FORMATS for section in format.sections}
    keys = list(document)[:10]
    likely = [key for key in keys if key in known]
    if loosely or document.get("version") == "v1":
        likely += [match for key in keys for match in values.close_matches(key[:80], tuple(known))]
    if not likely and keys == ["version"]:
        return next((format for format in CONFIG_FORMATS if format.sections_are_optional), None)
    return known[likely[0]] if likely else None


def format_of_data(data: Data) -> ConfigFormat | None:
    """Tell a ConfigMap's format. Text that cannot be parsed is told by the sections it mentions."""
    unversioned = {format.key for format in CONFIG_FORMATS if not format.versioned}
    candidates = []
    for key, text in data.items():
        try:
            documents = vendor_files.documents(text, key)
            candidates += [
                format_of(document, loosely=key in unversioned) for document in documents
            ]
        except ConfigError:
            candidates += [format for format in CONFIG_FORMATS if format.sections[0] in text]
    return next(filter(None, candidates), None)
