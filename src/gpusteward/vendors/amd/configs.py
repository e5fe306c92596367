"""Reads config.json of AMD's device config manager."""

from collections.abc import Iterable
from typing import Any, NamedTuple, get_args

from gpusteward.api.partition import Compute, Group, Memory, Partition
from gpusteward.config import values, vendor_files
from gpusteward.config.errors import ConfigError, InvalidConfig
from gpusteward.config.values import MAX_INDEX, MAX_RULES, indexes

KEY = "config.json"
SECTION = "gpu-config-profiles"
DEFAULT_CONFIG_MAP = "default-dcm-config"

_COMPUTE: tuple[Compute, ...] = get_args(Compute)
_MEMORY: tuple[Memory, ...] = get_args(Memory)
SERVICES = "gpuClientSystemdServices"
_MOST_UNITS = 32
_UNIT = r"(?!.*\.(?:socket|target|timer|mount)$)([a-z0-9][a-z0-9:_.@-]{0,127}?)(?:\.service)?"


class Profile(NamedTuple):
    groups: tuple[Group, ...]
    skipped: tuple[int, ...] = ()


class Profiles(NamedTuple):
    by_name: dict[str, Profile | InvalidConfig]  # as for AMD, a flaw in one spoils no other
    services: tuple[str, ...] = ()


def load(text: str) -> Profiles:
    tops = [
        values.fields(each, "", (), (SECTION, SERVICES))
        for each in vendor_files.documents(text, KEY)
    ]
    by_name: dict[str, Profile | InvalidConfig] = {}
    for name, given in vendor_files.named_configs(
        (top[SECTION] for top in tops if SECTION in top), SECTION
    ).items():
        try:
            by_name[name] = _profile(given, f"{SECTION}.{name}")
        except ConfigError as error:
            by_name[name] = InvalidConfig(str(error))
    return Profiles(by_name, _services(top[SERVICES] for top in tops if top.get(SERVICES)))


def plain(name: str) -> Profile | None:
    """Return what a name such as dpx-nps1 or CPX_NPS4 says of all GPUs."""
    first, _, second = name.replace("_", "-").partition("-")
    compute, memory = values.as_choice(first, _COMPUTE), values.as_choice(second, _MEMORY)
    return Profile((Group(Partition(compute, memory)),)) if compute and memory else None


# What AMD's operator offers when it is given no ConfigMap.
DEFAULTS = {
    "default": Profile((Group(Partition("SPX", "NPS1")),)),
    "cpx_nps1_all": Profile((Group(Partition("CPX", "NPS1")),)),
    "cpx_nps4_all": Profile((Group(Partition("CPX", "NPS4")),)),
    "dpx_nps2_all": Profile((Group(Partition("DPX", "NPS2")),)),
    "qpx_nps1_all": Profile((Group(Partition("QPX", "NPS1")),)),
    "heterogeneous_example": Profile(
        (Group(Partition("CPX", "NPS1"), 2), Group(Partition("SPX", "NPS1")))
    ),
}


def _profile(given: Any, path: str) -> Profile:
    profile = values.fields(given, path, ["profiles"], ["skippedGPUs"])
    where = f"{path}.profiles"
    listed = values.items(profile["profiles"], where, 1, MAX_RULES, "groups")
    groups = tuple(_group(*each) for each in listed)
    if len(memories := sorted({str(each.partition.memory) for each in groups})) > 1:
        raise ConfigError(f"{where} must have one memoryPartition, but has {', '.join(memories)}")
    if sum(each.count is None for each in groups) > 1:
        raise ConfigError(
            f"{where}: only one group can leave out numGPUsAssigned and take the remaining GPUs"
        )
    skipped, where = profile.get("skippedGPUs"), f"{path}.skippedGPUs"
    ids = None if skipped is None else values.fields(skipped, where, (), ["ids"]).get("ids")
    return Profile(groups, () if ids is None else indexes(ids, f"{where}.ids"))


def _group(given: Any, path: str) -> Group:
    group = values.fields(given, path, ("computePartition", "memoryPartition"), ["numGPUsAssigned"])
    partition = Partition(
        values.choice(group["computePartition"], f"{path}.computePartition", _COMPUTE),
        values.choice(group["memoryPartition"], f"{path}.memoryPartition", _MEMORY),
    )
    if "numGPUsAssigned" not in group:
        return Group(partition)
    where = f"{path}.numGPUsAssigned"
    return Group(partition, values.number(group["numGPUsAssigned"], where, 1, MAX_INDEX + 1))


def _services(sections: Iterable[Any]) -> tuple[str, ...]:
    units, path = [], f"{SERVICES}.names"
    for section in sections:
        names = values.fields(section, SERVICES, (), ["names"]).get("names")
        for given, where in values.items(
            [] if names is None else names, path, 0, _MOST_UNITS, "names"
        ):
            name = values.matching(given, where, _UNIT, "a service's name, such as gpuagent")[1]
            units.append(f"{name}.service")
    values.check_distinct(units, path)
    values.items(units, path, 0, _MOST_UNITS, "names")
    return tuple(units)
