"""The four formats: how a node names a config of each, and what a ConfigMap of each offers."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpusteward.api import names
from gpusteward.api.policy import PolicySpec, VendorConfig
from gpusteward.config import objects, values, vendor_files
from gpusteward.config.errors import ConfigError, InvalidConfig
from gpusteward.vendors.amd import configs as partitions
from gpusteward.vendors.nvidia.configs import device_plugin, entries, mig_parted, vgpu

Data = Mapping[str, str]  # a ConfigMap's


@dataclass(frozen=True)
class Format:
    label: str
    setting: str  # in the policy
    chosen: Callable[[PolicySpec], VendorConfig]
    key: str  # in the ConfigMap. Empty: each key is a config
    sections: tuple[str, ...]  # at the top of a file, by which it is known
    usual_config_map: str = ""  # used if it exists and the policy names none

    def config_map(self, policy: PolicySpec | None) -> str:
        return (self.chosen(policy).name or self.usual_config_map) if policy else ""


VGPU = Format(
    names.VGPU_CONFIG,
    "nvidia.vgpuConfig",
    lambda policy: policy.nvidia.vgpu_config,
    entries.KEY,
    (vgpu.SECTION,),
)
MIG = Format(
    names.MIG_CONFIG,
    "nvidia.migConfig",
    lambda policy: policy.nvidia.mig_config,
    entries.KEY,
    (mig_parted.SECTION,),
)
PARTITIONS = Format(
    names.PARTITION_CONFIG,
    "amd.partitionConfig",
    lambda policy: policy.amd.partition_config,
    partitions.KEY,
    (partitions.SECTION, partitions.SERVICES),
    partitions.DEFAULT_CONFIG_MAP,
)
SHARING = Format(
    names.PLUGIN_CONFIG,
    "nvidia.pluginConfig",
    lambda policy: policy.nvidia.plugin_config,
    "",
    ("sharing", "flags"),
)
FORMATS = (VGPU, MIG, PARTITIONS, SHARING)


@dataclass(frozen=True)
class Source:
    """The configs of one ConfigMap or file."""

    title: str
    configs: Mapping[str, Any] = field(default_factory=dict)  # each as its format reads, or a Flaw
    services: tuple[str, ...] = ()
    problem: str = ""  # why none of them can be used
    missing: bool = False

    def find(self, name: str) -> Any:
        """Another letter case will do, where only one config can be meant."""
        if name in self.configs:
            return self.configs[name]
        alike = [each for each in self.configs if each.lower() == name.lower()]
        return self.configs[alike[0]] if len(alike) == 1 else None

    def flaws(self) -> Iterator[str]:
        yield from filter(None, [self.problem])
        yield from (
            each.message for each in self.configs.values() if isinstance(each, InvalidConfig)
        )


Sources = Mapping[Format, Source]


def sources(policy: PolicySpec | None, config_map: Callable[[str], Data | None]) -> Sources:
    """Read the ConfigMaps that a policy uses. `config_map` gives None for one that is missing."""
    found = {}
    for format in FORMATS:
        if not (policy and (name := format.config_map(policy))):
            continue
        if (data := config_map(name)) is not None:
            found[format] = read(format, f"ConfigMap {name}", data)
        elif format.chosen(policy).name:
            problem = f"ConfigMap {name} (the policy's {format.setting}.name) does not exist"
            found[format] = Source(f"ConfigMap {name}", problem=problem, missing=True)
    return found


def format_of(document: Any, *, loosely: bool = True) -> Format | None:
    """Tell a bare file by its sections, even misspelt ones, so that its own reader refuses it."""
    if not objects.is_bare(document):
        return None
    known = {section: format for format in FORMATS for section in format.sections}
    keys = list(document)[:10]
    likely = [key for key in keys if key in known]
    if loosely or document.get("version") == "v1":
        likely += [each for key in keys for each in values.close_matches(key[:80], tuple(known))]
    return known[likely[0]] if likely else SHARING if keys == ["version"] else None


def format_of_data(data: Data) -> Format | None:
    """Text that cannot be parsed is told by the sections that it mentions."""
    found = []
    for key, text in data.items():
        try:
            found += [
                format_of(each, loosely=key == partitions.KEY)
                for each in vendor_files.documents(text, key)
            ]
        except ConfigError:
            found += [each for each in FORMATS if each.sections[0] in text]
    return next(filter(None, found), None)


def read(format: Format, title: str, data: Data) -> Source:
    return _read(format, title, tuple(sorted(data.items())))


# Any object's change has the catalog put together again, and few are a change to these.
@functools.lru_cache(maxsize=2 * len(FORMATS))
def _read(format: Format, title: str, items: tuple[tuple[str, str], ...]) -> Source:
    if format is SHARING:
        return Source(title, {key: _plugin_config(title, key, text) for key, text in items})
    where, data = title, dict(items)
    try:
        key = vendor_files.file_key(data, format.key)
        where = _place(title, key)
        if format is not PARTITIONS:
            return Source(title, (mig_parted if format is MIG else vgpu).load(data[key]))
        profiles, services = partitions.load(data[key])
    except ConfigError as error:
        return Source(title, problem=f"{where}: {error}")
    for name, each in profiles.items():
        if isinstance(each, InvalidConfig):
            profiles[name] = InvalidConfig(f"{where}: {each.message}")
    return Source(title, profiles, services)


def _plugin_config(title: str, key: str, text: str) -> device_plugin.Config | InvalidConfig:
    try:
        return device_plugin.load(text, key)
    except ConfigError as error:
        return InvalidConfig(f"{_place(title, key)}: {error}")


def _place(title: str, key: str) -> str:
    return f"{title}, key {key}" if title.startswith("ConfigMap ") else title
