"""NVIDIA's three config formats: their labels, and what a chosen config asks of a node."""

import dataclasses

from msgspec.structs import replace

from gpusteward.api import profile
from gpusteward.api.desired_config import DesiredConfig, MigRequest, SharingRequest, VgpuRequest
from gpusteward.api.meta import clip
from gpusteward.api.vendor_settings import (
    MIG_CONFIG_LABEL,
    PLUGIN_CONFIG_LABEL,
    VGPU_CONFIG_LABEL,
)
from gpusteward.config.errors import InvalidConfig
from gpusteward.config.formats import ConfigChoice, ConfigFormat, StateLabel
from gpusteward.vendors.nvidia.configs import device_plugin, entries, mig_parted, vgpu

VGPU_STATE_LABEL = "nvidia.com/vgpu.config.state"
MIG_STATE_LABEL = "nvidia.com/mig.config.state"

# The MIG config that NVIDIA's operator labels every capable node with, those for VMs too.
_MIG_OFF = "all-disabled"
_BUILT_IN_MIG_CONFIGS = ("all-disabled", "all-enabled", "all-balanced", "all-<profile>")


def _vgpu_request(choice: ConfigChoice) -> VgpuRequest:
    if choice.source is None:
        return VgpuRequest(choice.name, labelled=choice.labelled)
    named = dataclasses.replace(choice, name=choice.name or choice.format.usual_config)
    if (rules := named.find()) is None:
        rules = named.not_found()
    if isinstance(rules, InvalidConfig):
        return VgpuRequest(choice.name, problem=clip(rules.message), labelled=choice.labelled)
    return VgpuRequest(named.name, rules, labelled=choice.labelled)


def _mig_request(choice: ConfigChoice) -> MigRequest:
    if not choice.name:
        return MigRequest()
    if (rules := choice.find()) is None:
        if choice.name.lower().startswith(mig_parted.BUILT_IN_PREFIX):
            return MigRequest(choice.name.lower(), choice.labelled)  # only the hardware can tell
        rules = choice.not_found(_BUILT_IN_MIG_CONFIGS)
    if isinstance(rules, InvalidConfig):
        return MigRequest(choice.name, choice.labelled, clip(rules.message))
    return MigRequest(choice.name, choice.labelled, rules=rules)


def _apply_plugin_config(
    desired: DesiredConfig, choice: ConfigChoice
) -> tuple[DesiredConfig, list[str]]:
    """Apply a config's sharing, and its flags, which win over the policy's settings."""
    if not choice.name:
        return replace(desired, sharing=SharingRequest()), []
    config = choice.find() or choice.not_found()
    if isinstance(config, InvalidConfig):
        invalid = SharingRequest(choice.name, choice.labelled, clip(config.message))
        return replace(desired, sharing=invalid), []
    flags = config.settings
    desired = replace(
        desired,
        sharing=SharingRequest(choice.name, choice.labelled, resources=config.resources),
        naming=desired.naming | ({"nvidia": flags.naming} if flags.naming else {}),
        allocation=({"nvidia": flags.allocation} if flags.allocation else {}) | desired.allocation,
    )
    return desired, [f"device plugin config {choice.name}: {note}" for note in flags.notes]


VGPU = ConfigFormat(
    vendor="nvidia",
    kind="vGPU",
    mode=profile.VGPU,
    field="vgpu",
    label=VGPU_CONFIG_LABEL,
    state_label=StateLabel(VGPU_STATE_LABEL),
    setting="nvidia.vgpuConfig",
    chosen=lambda policy: policy.nvidia.vgpu_config,
    usual_config="default",
    key=entries.KEY,
    sections=(vgpu.SECTION,),
    parse=lambda text, _: (vgpu.load(text), ()),
    apply=lambda desired, choice: (replace(desired, vgpu=_vgpu_request(choice)), ()),
)
MIG = ConfigFormat(
    vendor="nvidia",
    kind="MIG",
    field="mig",
    label=MIG_CONFIG_LABEL,
    state_label=StateLabel(MIG_STATE_LABEL, rebooting="rebooting", off_config=_MIG_OFF),
    setting="nvidia.migConfig",
    chosen=lambda policy: policy.nvidia.mig_config,
    key=entries.KEY,
    sections=(mig_parted.SECTION,),
    parse=lambda text, _: (mig_parted.load(text), ()),
    apply=lambda desired, choice: (replace(desired, mig=_mig_request(choice)), ()),
)
SHARING = ConfigFormat(
    vendor="nvidia",
    kind="device plugin",
    field="sharing",
    label=PLUGIN_CONFIG_LABEL,
    setting="nvidia.pluginConfig",
    chosen=lambda policy: policy.nvidia.plugin_config,
    key="",
    sections=("sharing", "flags"),
    sections_are_optional=True,
    parse=lambda text, key: ({key: device_plugin.load(text, key)}, ()),
    apply=_apply_plugin_config,
)
