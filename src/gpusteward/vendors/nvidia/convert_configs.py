"""Converts NVIDIA's MIG, vGPU and device plugin configs into GPUProfiles."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpusteward.api import operand
from gpusteward.api.profile import VGPU, Rule
from gpusteward.config.formats import Source
from gpusteward.convert.converter import ConfigConverter, InexpressibleError
from gpusteward.convert.draft import Draft
from gpusteward.convert.report import Outcome, Report, unneeded
from gpusteward.vendors.nvidia.configs import device_plugin, formats


class MigConverter(ConfigConverter):
    """Converts mig-parted's configs."""

    format = formats.MIG
    noun = "MIG"
    profile_prefix = "mig"
    config_map_name = "mig-config"
    built_in_config_map = "default-mig-parted-config"

    def rules(self, config: Sequence[Rule]) -> Sequence[Rule]:
        return config


class VgpuConverter(ConfigConverter):
    """Converts the vGPU device manager's configs."""

    format = formats.VGPU
    noun = "vGPU"
    profile_prefix = "vgpu"
    config_map_name = "vgpu-config"
    built_in_config_map = "default-vgpu-devices-config"

    def rules(self, config: Sequence[Rule]) -> Sequence[Rule]:
        if not all(rule.vgpu for rule in config):
            raise InexpressibleError("cannot ask for no vGPUs")
        return [replace(rule, mode=VGPU) for rule in config]


class SharingConverter(ConfigConverter):
    """Converts the device plugin's configs."""

    format = formats.SHARING
    noun = "sharing"
    profile_prefix = "sharing"
    config_map_name = "device-plugin-config"

    def rules(self, config: device_plugin.Config) -> Sequence[Rule]:
        if any(shared.resource != device_plugin.WHOLE_GPU for shared in config.resources):
            raise InexpressibleError("shares all of a GPU's instances alike")
        return [shared.rule for shared in config.resources]

    def omitted_fields(
        self, config: device_plugin.Config, *, kept: bool
    ) -> Iterator[tuple[str, Outcome]]:
        for note in config.settings.notes:
            path, _, reason = note.partition(" has no effect: ")
            yield path, unneeded(reason)
        if not kept and (config.settings.naming or config.settings.allocation):
            reason = "chooses no MIG strategy and no allocation policy"
            yield "flags", self.inexpressible(reason, kept=kept)

    def convert(self, draft: Draft, source: Source, *, kept: bool, profiles: bool) -> Report:
        resources = (shared for config in source.configs.values() for shared in config.resources)
        if any(shared.rule.sharing == "mps" for shared in resources):
            if kept:
                draft.set_default(f"operands.{operand.MPS_DAEMON}.enabled", True)
            else:
                draft.todo.append(f"Enable the operand {operand.MPS_DAEMON} before you use MPS.")
        return super().convert(draft, source, kept=kept, profiles=profiles)
