"""Converts AMD's DeviceConfig, and the partition profiles of its device config manager."""

import itertools

from gpusteward.api.profile import PASSTHROUGH, VGPU, Mode, Rule, Selector
from gpusteward.config import values
from gpusteward.config.formats import Source
from gpusteward.convert import pods
from gpusteward.convert.converter import ConfigConverter, Converter, InexpressibleError
from gpusteward.convert.draft import Draft, NodePool
from gpusteward.convert.fields import Field
from gpusteward.convert.inputs import Inputs
from gpusteward.convert.report import CARRIED, Report, unneeded, unsupported
from gpusteward.vendors.amd import configs
from gpusteward.vendors.amd.config_format import PARTITIONS
from gpusteward.vendors.amd.operands import EXPORTER_NAME

_MODES: dict[str, Mode | None] = {
    "container": None,
    "pf-passthrough": PASSTHROUGH,
    "vf-passthrough": VGPU,
}
_UNSUPPORTED_FEATURES = {
    "driver": "the driver is the host's; keep KMM's Module, or install it there",
    "testRunner": "no test suite is run; validation.checks can run one from the host",
    "remediationWorkflow": "no Argo workflow is run; `healing` repairs GPUs",
    "draDriver": "AMD's DRA driver is not run; allocation: dra serves claims, under other classes",
}
_OMITTED = (
    ("devicePlugin.devicePluginArguments.pulse", unneeded("health is always watched")),
    ("devicePlugin.devicePluginArguments", unsupported("the agent has no such flag")),
    ("devicePlugin.nodeLabellerArguments", unneeded("all of AMD's labels are always set")),
    ("devicePlugin configManager", unneeded("the agent does this work, and tolerates every taint")),
    ("metricsExporter.prometheus", unneeded("the chart's monitoring.serviceMonitor scrapes it")),
    (
        "metricsExporter.serviceType metricsExporter.nodePort metricsExporter.serviceAnnotations",
        unsupported("the only Service is the headless one of monitoring.serviceMonitor"),
    ),
    ("metricsExporter.port", unsupported("it serves on port 5000")),
    ("metricsExporter.rbacConfig", unsupported("there is no proxy in front of it")),
    (
        "metricsExporter.selector",
        unsupported("gpusteward.io/deploy.NAME=false keeps it off a node"),
    ),
    ("metricsExporter.podResourceAPISocketPath", unneeded("it follows hostPaths.kubeletRoot")),
    ("commonConfig", unneeded("it is for the helper containers of AMD's operator")),
)


class _PartitionConverter(ConfigConverter):
    format = PARTITIONS
    noun = "partition"
    profile_prefix = "amd"
    config_map_name = "partition-config"
    built_in_config_map = configs.DEFAULT_CONFIG_MAP

    def rules(self, config: configs.Profile) -> list[Rule]:
        """Return rules that select by index the GPUs that the groups take in turn."""
        if any(group.count is None for group in config.groups[:-1]):
            raise InexpressibleError("cannot count GPUs from the end")
        rules = [Rule(Selector("amd", config.skipped))] if config.skipped else []
        free = (index for index in itertools.count() if index not in config.skipped)
        for group in config.groups:
            indexes = tuple(itertools.islice(free, group.count or 0))
            rules.append(Rule(Selector("amd", indexes), partition=group.partition))
        return rules

    def convert(self, draft: Draft, source: Source, *, kept: bool, profiles: bool) -> Report:
        report = super().convert(draft, source, kept=kept, profiles=profiles)
        if source.services and not kept:
            report[self.inexpressible("stops no services", kept=kept)] = [configs.SERVICES]
        return report


class AmdConverter(Converter):
    """Reads the settings of AMD's GPU operator."""

    accepts = "AMD's DeviceConfig"
    config_converters = (_PartitionConverter(),)
    gpu_node_labels = ("feature.node.kubernetes.io/amd-gpu", "feature.node.kubernetes.io/amd-vgpu")

    def read(self, draft: Draft, inputs: Inputs) -> None:
        for device_config in inputs.default_first("DeviceConfig"):
            with inputs.read_object(device_config) as root:
                _read_device_config(draft, root.at("spec"), device_config.name)


def _read_device_config(draft: Draft, spec: Field, name: str) -> None:
    plugin = spec.at("devicePlugin")
    draft.carry(plugin.at("devicePluginArguments.resource_naming_strategy"), "amd.resourceNaming")
    draft.carry(plugin.at("kubeletSocketPath"), "hostPaths.devicePlugins")
    if not plugin.flag("enableDevicePlugin", default=True):
        plugin.mark(unsupported("the agent always offers GPUs"), "enableDevicePlugin")
    if spec.flag("configManager.enable"):
        draft.carry(spec.at("configManager.config.name"), "amd.partitionConfig.name")
    _carry_exporter(draft, spec.at("metricsExporter"))

    driver_type = spec.at("driver.driverType")
    mode = _MODES[values.choice(driver_type.value or "container", driver_type.path, _MODES)]
    driver_type.mark(CARRIED)
    rules = [Rule(Selector("amd"), mode)] if mode else []
    draft.pools.append(NodePool("amd", name, rules, spec.at("selector").children()))
    spec.mark(unneeded("the agent binds GPUs to VFIO by their addresses"), "driver.vfioConfig")
    if spec.flag("driver.enable"):
        pods.carry_budget(draft, spec.at("driver.upgradePolicy"), "maxUnavailableNodes")
    for section, reason in _UNSUPPORTED_FEATURES.items():
        spec.mark_feature(section, "enable", unsupported(reason))
    spec.mark_by_pattern(_OMITTED)


def _carry_exporter(draft: Draft, section: Field) -> None:
    target = f"operands.{EXPORTER_NAME}"
    draft.carry(section.at("enable"), f"{target}.enabled")
    draft.carry_fields(section, target, ("image", "imagePullPolicy", "tolerations", "config.name"))
    draft.carry_fields(section.at("resource"), f"{target}.resources", ("requests", "limits"))
    secret = section.at("imageRegistrySecret.name")
    draft.carry(secret, f"{target}.imagePullSecrets", [secret.value])
    pods.carry_map(draft, section.at("podAnnotations"), f"{target}.annotations")
    upgrades = section.at("upgradePolicy")
    pods.carry_strategy(
        draft, upgrades.at("upgradeStrategy"), upgrades.at("maxUnavailable"), target
    )
    if section.number("port") == 5000:
        section.mark(CARRIED, "port")
    if section["serviceType"] == "ClusterIP":
        reason = "monitoring.serviceMonitor brings a Service"
        section.mark(unneeded(reason), "serviceType", "nodePort")
