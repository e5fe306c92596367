"""Makes a GPUProfile of each MIG, vGPU, sharing or partition config."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpusteward.api import operand
from gpusteward.api.profile import VGPU, Rule, Selector
from gpusteward.config import formats
from gpusteward.convert.draft import Draft
from gpusteward.convert.report import CARRIED, Fate, unneeded, unsupported
from gpusteward.vendors.amd import configs
from gpusteward.vendors.nvidia.configs import device_plugin

_PREFIXES = {
    formats.MIG: "mig",
    formats.VGPU: "vgpu",
    formats.SHARING: "sharing",
    formats.PARTITIONS: "amd",
}


class _InexpressibleError(Exception):
    pass


def read(
    draft: Draft, format: formats.Format, source: formats.Source, *, kept: bool, profiles: bool
) -> dict[Fate, list[str]]:
    """`kept`: the policy names its ConfigMap, through which all of it works."""
    account: dict[Fate, list[str]] = {}

    def beyond_profiles(reason: str) -> Fate:
        if kept:
            return unneeded(f"it works through {format.label}, as a profile {reason}")
        return unsupported(f"a profile {reason}; it works in a ConfigMap in {format.setting}")

    for name, config in source.configs.items():
        fate = CARRIED
        try:
            if profiles or not kept:
                draft.add_profile(f"{_PREFIXES[format]}-{name}", _rules(format, config))
        except _InexpressibleError as error:
            fate = beyond_profiles(str(error))
        account.setdefault(fate, []).append(name)
        for note in config.settings.notes if format is formats.SHARING else ():
            field, _, instead = note.partition(" has no effect: ")
            account.setdefault(unneeded(instead), []).append(f"{name}: {field}")
        if format is formats.SHARING and not kept and any(config.settings[:2]):
            fate = beyond_profiles("chooses no MIG strategy and no allocation policy")
            account.setdefault(fate, []).append(f"{name}: flags")
    if format is formats.SHARING and any(map(_uses_mps, source.configs.values())):
        if kept:
            draft.assume(f"operands.{operand.MPS_DAEMON}.enabled", True)
        else:
            draft.chores.append(f"Enable the operand {operand.MPS_DAEMON} before you use MPS.")
    if source.services and not kept:
        account[beyond_profiles("stops no services")] = [configs.SERVICES]
    return account


def _uses_mps(config: device_plugin.Config) -> bool:
    return any(each.rule.sharing == "mps" for each in config.resources)


def _rules(format: formats.Format, config: Any) -> Sequence[Rule]:
    if isinstance(config, device_plugin.Config):
        if any(each.resource != device_plugin.WHOLE_GPU for each in config.resources):
            raise _InexpressibleError("shares all of a GPU's instances alike")
        return [each.rule for each in config.resources]
    if isinstance(config, configs.Profile):
        return list(_partitions(config))
    if format is formats.VGPU:
        if not all(each.vgpu for each in config):
            raise _InexpressibleError("cannot ask for no vGPUs")
        return [replace(each, mode=VGPU) for each in config]
    return list(config)


def _partitions(profile: configs.Profile) -> Iterator[Rule]:
    if any(each.count is None for each in profile.groups[:-1]):
        raise _InexpressibleError("cannot count GPUs from the end")
    if profile.skipped:
        yield Rule(Selector("amd", profile.skipped))
    free = (index for index in itertools.count() if index not in profile.skipped)
    for group in profile.groups:
        indexes = tuple(itertools.islice(free, group.count or 0))
        yield Rule(Selector("amd", indexes), partition=group.partition)
