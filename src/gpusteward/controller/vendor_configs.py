"""What the vendors' own labels ask of a node, given the policy and its ConfigMaps. No I/O.

A flaw is only passed on, since it matters to no node that lacks that vendor's GPUs.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from gpusteward.api.change import DesiredConfig, VgpuRequest
from gpusteward.api.configs import MigRequest, PartitionRequest, SharingRequest
from gpusteward.api.meta import clip
from gpusteward.api.policy import PolicySpec
from gpusteward.config import values
from gpusteward.config.errors import InvalidConfig
from gpusteward.config.formats import MIG, PARTITIONS, SHARING, VGPU, Format, Source, Sources
from gpusteward.vendors.amd import configs
from gpusteward.vendors.nvidia.configs import mig_parted
from gpusteward.vendors.nvidia.configs.plugin_flags import Flags


@dataclass(frozen=True)
class _Choice:
    """The config of one format that a node is to have."""

    format: Format
    name: str
    labelled: bool
    source: Source | None

    def find(self) -> Any:
        """Return the config, a Flaw, or None if the source has no such name."""
        if self.source and self.source.problem:
            return InvalidConfig(self.source.problem)
        return self.source.find(self.name) if self.source else None

    def unknown(self, also: Collection[str] = ()) -> InvalidConfig:
        setting = f"the policy's {self.format.setting}"
        asker = self.format.label if self.labelled else f"{setting}.default"
        if self.source:
            kind, valid = f"config in {self.source.title}", [*self.source.configs, *also]
        else:
            kind, valid = f"config, as {setting}.name names no ConfigMap", [*also]
        return InvalidConfig(unknown(asker, self.name, kind, valid))


def apply_vendor_configs(
    purpose: DesiredConfig, labels: Mapping[str, str], policy: PolicySpec, sources: Sources
) -> tuple[DesiredConfig, tuple[str, ...]]:
    """Return the purpose with all that the vendors' configs add, and the notes on them."""

    def choice(format: Format) -> _Choice:
        label = labels.get(format.label)
        name = label or format.chosen(policy).default
        return _Choice(format, name, bool(label), sources.get(format))

    request, settings = _sharing(choice(SHARING))
    naming = {
        "nvidia": settings.naming or policy.nvidia.mig_strategy,
        "amd": policy.amd.resource_naming,
    }
    allocation = {"nvidia": settings.allocation or "auto", "intel": policy.intel.allocation_policy}
    purpose = replace(
        purpose,
        vgpu=_vgpu(choice(VGPU)),
        mig=_mig(choice(MIG)),
        partitions=_partitions(choice(PARTITIONS)),
        sharing=request,
        naming={vendor: each for vendor, each in naming.items() if each != "auto"},
        allocation={vendor: each for vendor, each in allocation.items() if each != "auto"},
    )
    notes = [f"device plugin config {request.config}: {each}" for each in settings.notes]
    return purpose, tuple(map(clip, notes))


def unknown(source: str, value: str, kind: str, valid: Collection[str]) -> str:
    """Long lists are cut, so the likeliest come first."""
    close = values.close_matches(value, tuple(valid))
    choices = ", ".join([*close, *sorted(set(valid) - set(close))]) or "none exists yet"
    return f"{source} is {value}, and there is no such {kind}; valid: {choices}"


def _vgpu(choice: _Choice) -> VgpuRequest:
    if choice.source is None:
        return VgpuRequest(choice.name, labelled=choice.labelled)
    named = _Choice(VGPU, choice.name or "default", choice.labelled, choice.source)
    found = named.find()
    found = named.unknown() if found is None else found
    if isinstance(found, InvalidConfig):
        return VgpuRequest(choice.name, problem=clip(found.message), labelled=choice.labelled)
    return VgpuRequest(named.name, found, labelled=choice.labelled)


def _mig(choice: _Choice) -> MigRequest:
    if not choice.name:
        return MigRequest()
    found = choice.find()
    if found is None and choice.name.lower().startswith(mig_parted.BUILT_IN_PREFIX):
        return MigRequest(choice.name.lower(), choice.labelled)  # only the hardware can tell
    if found is None:
        found = choice.unknown(["all-disabled", "all-enabled", "all-balanced", "all-<profile>"])
    if isinstance(found, InvalidConfig):
        return MigRequest(choice.name, choice.labelled, clip(found.message))
    return MigRequest(choice.name, choice.labelled, rules=found)


def _partitions(choice: _Choice) -> PartitionRequest:
    if not choice.name:
        return PartitionRequest()
    source = choice.source
    defaults = {} if source else configs.DEFAULTS
    found = choice.find() or defaults.get(choice.name.lower()) or configs.plain(choice.name)
    if isinstance(found, configs.Profile):
        services = source.services if source else ()
        return PartitionRequest(choice.name, choice.labelled, "", *found, services)
    if found is None:
        found = choice.unknown(
            [*defaults, "spx-nps1", "dpx-nps1", "cpx-nps4", "<compute>-<memory>"]
        )
        reason = "NonExistentProfile"
    elif source and source.problem:
        reason = "ConfigMapNotPresent" if source.missing else "InvalidJSONInConfigMap"
    else:
        reason = "InvalidProfileInfo"
    return PartitionRequest(choice.name, choice.labelled, clip(found.message), reason=reason)


def _sharing(choice: _Choice) -> tuple[SharingRequest, Flags]:
    if not choice.name:
        return SharingRequest(), Flags()
    found = choice.find() or choice.unknown()
    if isinstance(found, InvalidConfig):
        return SharingRequest(choice.name, choice.labelled, clip(found.message)), Flags()
    return SharingRequest(choice.name, choice.labelled, resources=found.resources), found.settings
