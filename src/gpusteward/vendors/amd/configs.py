"""Parses config.json of AMD's device config manager."""

from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

from gpusteward.api.layouts import ComputeMode, MemoryMode, Partition, PartitionGroup
from gpusteward.config import values, vendor_files
from gpusteward.config.errors import ConfigError, InvalidConfig
from gpusteward.config.values import MAX_INDEX, MAX_RULES, indexes

KEY = "config.json"
SECTION = "gpu-config-profiles"
DEFAULT_CONFIG_MAP = "default-dcm-config"

_COMPUTE: tuple[ComputeMode, ...] = get_args(ComputeMode)
_MEMORY: tuple[MemoryMode, ...] = get_args(MemoryMode)
SERVICES = "gpuClientSystemdServices"
_MAX_UNITS = 32
_UNIT = r"(?!.*\.(?:socket|target|timer|mount)$)([a-z0-9][a-z0-9:_.@-]{0,127}?)(?:\.service)?"


class Profile(NamedTuple):
    """Groups that take a node's GPUs in turn, and the indexes of GPUs that they pass over."""

    groups: tuple[PartitionGroup, ...]
    skipped: tuple[int, ...] = ()


class Profiles(NamedTuple):
    """A file's profiles, and the systemd units to stop while partitions change."""

    by_name: dict[str, Profile | InvalidConfig]  # as for AMD, an invalid one spoils no other
    services: tuple[str, ...] = ()


def load(text: str) -> Profiles:
    """Parse the file. Raises ConfigError, unless the error is within one profile."""
    documents = vendor_files.documents(text, KEY)
    roots = [values.fields(document, "", (), (SECTION, SERVICES)) for document in documents]
    sections = [root[SECTION] for root in roots if SECTION in root]
    by_name: dict[str, Profile | InvalidConfig] = {}
    for name, given in vendor_files.named_configs(sections, SECTION).items():
        try:
            by_name[name] = _profile(given, f"{SECTION}.{name}")
        except ConfigError as error:
            by_name[name] = InvalidConfig(str(error))
    return Profiles(by_name, _services(root[SERVICES] for root in roots if root.get(SERVICES)))


def plain(name: str) -> Profile | None:
    """Return the profile that a name such as dpx-nps1 or CPX_NPS4 spells out, if it does."""
    first, _, second = name.replace("_", "-").partition("-")
    compute, memory = values.as_choice(first, _COMPUTE), values.as_choice(second, _MEMORY)
    return Profile((PartitionGroup(Partition(compute, memory)),)) if compute and memory else None


# What AMD's operator offers when it is given no ConfigMap.
DEFAULTS = {
    "default": Profile((PartitionGroup(Partition("SPX", "NPS1")),)),
    "cpx_nps1_all": Profile((PartitionGroup(Partition("CPX", "NPS1")),)),
    "cpx_nps4_all": Profile((PartitionGroup(Partition("CPX", "NPS4")),)),
    "dpx_nps2_all": Profile((PartitionGroup(Partition("DPX", "NPS2")),)),
    "qpx_nps1_all": Profile((PartitionGroup(Partition("QPX", "NPS1")),)),
    "heterogeneous_example": Profile(
        (PartitionGroup(Partition("CPX", "NPS1"), 2), PartitionGroup(Partition("SPX", "NPS1")))
    ),
}


def _profile(given: Any, path: str) -> Profile:
    profile = values.fields(given, path, ["profiles"], ["skippedGPUs"])
    field = f"{path}.profiles"
    listed = values.items(profile["profiles"], field, 1, MAX_RULES, "groups")
    groups = tuple(_group(item, item_path) for item, item_path in listed)
    if len(memories := sorted({str(group.partition.memory) for group in groups})) > 1:
        raise ConfigError(f"{field} must have one memoryPartition, but has {', '.join(memories)}")
    if sum(group.count is None for group in groups) > 1:
        raise ConfigError(
            f"{field}: only one group can leave out numGPUsAssigned and take the remaining GPUs"
        )
    skipped, field = profile.get("skippedGPUs"), f"{path}.skippedGPUs"
    ids = None if skipped is None else values.fields(skipped, field, (), ["ids"]).get("ids")
    return Profile(groups, () if ids is None else indexes(ids, f"{field}.ids"))


def _group(given: Any, path: str) -> PartitionGroup:
    group = values.fields(given, path, ("computePartition", "memoryPartition"), ["numGPUsAssigned"])
    partition = Partition(
        values.choice(group["computePartition"], f"{path}.computePartition", _COMPUTE),
        values.choice(group["memoryPartition"], f"{path}.memoryPartition", _MEMORY),
    )
    if "numGPUsAssigned" not in group:
        return PartitionGroup(partition)
    field = f"{path}.numGPUsAssigned"
    return PartitionGroup(
        partition, values.number(group["numGPUsAssigned"], field, 1, MAX_INDEX + 1)
    )


def _services(sections: Iterable[Any]) -> tuple[str, ...]:
    units, path = [], f"{SERVICES}.names"
    for section in sections:
        names = values.fields(section, SERVICES, (), ["names"]).get("names")
        for given, field in values.items(
            [] if names is None else names, path, 0, _MAX_UNITS, "names"
        ):
            name = values.matching(given, field, _UNIT, "a service's name, such as gpuagent")[1]
            units.append(f"{name}.service")
    values.check_distinct(units, path)
    values.items(units, path, 0, _MAX_UNITS, "names")
    return tuple(units)
