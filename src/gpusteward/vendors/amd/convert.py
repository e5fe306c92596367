"""AMD's DeviceConfig."""

from gpusteward.api import operand
from gpusteward.api.profile import PASSTHROUGH, VGPU, Mode, Rule, Selector
from gpusteward.config import values
from gpusteward.convert import pods
from gpusteward.convert.draft import Draft, Pool
from gpusteward.convert.report import CARRIED, Sheet, unneeded, unsupported

_MODES: dict[str, Mode | None] = {
    "container": None,
    "pf-passthrough": PASSTHROUGH,
    "vf-passthrough": VGPU,
}
_FEATURES = {
    "driver": "the driver is the host's; keep KMM's Module, or install it there",
    "testRunner": "no test suite is run; validation.checks can run one from the host",
    "remediationWorkflow": "no Argo workflow is run; `healing` repairs GPUs",
    "draDriver": "AMD's DRA driver is not run; allocation: dra serves claims, under other classes",
}
_REST = (
    (
        "devicePlugin.devicePluginArguments.pulse",
        unneeded("health is always watched"),
    ),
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


def read(draft: Draft, spec: Sheet, name: str) -> None:
    plugin = spec.at("devicePlugin")
    draft.carry(plugin.at("devicePluginArguments.resource_naming_strategy"), "amd.resourceNaming")
    draft.carry(plugin.at("kubeletSocketPath"), "hostPaths.devicePlugins")
    if not plugin.flag("enableDevicePlugin", default=True):
        plugin.settle(unsupported("the agent always offers GPUs"), "enableDevicePlugin")
    if spec.flag("configManager.enable"):
        draft.carry(spec.at("configManager.config.name"), "amd.partitionConfig.name")
    _exporter(draft, spec.at("metricsExporter"))

    kind = spec.at("driver.driverType")
    mode = _MODES[values.choice(kind.value or "container", kind.where, _MODES)]
    kind.settle(CARRIED)
    rules = [Rule(Selector("amd"), mode)] if mode else []
    draft.pools.append(Pool("amd", name, rules, dict(spec.at("selector").entries())))
    spec.settle(unneeded("the agent binds GPUs to VFIO by their addresses"), "driver.vfioConfig")
    if spec.flag("driver.enable"):
        pods.carry_budget(draft, spec.at("driver.upgradePolicy"), "maxUnavailableNodes")
    for section, reason in _FEATURES.items():
        spec.feature(section, "enable", unsupported(reason))
    spec.explain(_REST)


def _exporter(draft: Draft, section: Sheet) -> None:
    target = f"operands.{operand.AMD_EXPORTER}"
    draft.carry(section.at("enable"), f"{target}.enabled")
    draft.carry_each(section, target, ("image", "imagePullPolicy", "tolerations", "config.name"))
    draft.carry_each(section.at("resource"), f"{target}.resources", ("requests", "limits"))
    secret = section.at("imageRegistrySecret.name")
    draft.carry(secret, f"{target}.imagePullSecrets", [secret.value])
    pods.carry_map(draft, section.at("podAnnotations"), f"{target}.annotations")
    kind, most = (section.at(f"upgradePolicy.{e}") for e in ("upgradeStrategy", "maxUnavailable"))
    pods.carry_strategy(draft, kind, most, target)
    if section.number("port") == 5000:
        section.settle(CARRIED, "port")
    if section["serviceType"] == "ClusterIP":
        section.settle(
            unneeded("monitoring.serviceMonitor brings a Service"), "serviceType", "nodePort"
        )
