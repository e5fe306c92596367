"""Converts NVIDIA's ClusterPolicy, the Helm values that make one, and NVIDIADriver."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from gpusteward.api import operand
from gpusteward.api.labels import DEPLOY_PREFIX
from gpusteward.config import objects, values
from gpusteward.config.errors import ConfigError
from gpusteward.convert import pods
from gpusteward.convert.converter import Converter
from gpusteward.convert.draft import Draft
from gpusteward.convert.fields import Field
from gpusteward.convert.inputs import Inputs
from gpusteward.convert.report import CARRIED, unneeded, unsupported
from gpusteward.vendors.nvidia import convert_omitted
from gpusteward.vendors.nvidia.convert_configs import MigConverter, SharingConverter, VgpuConverter
from gpusteward.vendors.nvidia.operands import EXPORTER_NAME

# The top-level keys by which the values of the GPU operator's chart are known.
_CHART_KEYS = {
    *("driver", "toolkit", "devicePlugin", "dcgm", "dcgmExporter", "gfd", "mig", "migManager"),
    *("operator", "validator", "cdi", "nfd", "daemonsets", "hostPaths", "sandboxWorkloads"),
    *("sandboxDevicePlugin", "vgpuManager", "vgpuDeviceManager", "psa", "gds", "vfioManager"),
    *("gdrcopy", "platform", "nodeStatusExporter", "node-feature-discovery"),
    *("USER-SUPPLIED VALUES", "COMPUTED VALUES"),  # the headings that `helm get values` prints
}
_PLUGIN_CHART_KEYS = {"config", "migStrategy", "deviceListStrategy", "runtimeClassName"}
_OVERRIDES = (
    *("repository", "image", "version", "imagePullPolicy", "imagePullSecrets"),
    *("resources.requests", "resources.limits", "args", "env"),
)
_DRIVER_FIELDS = ("repoConfig.configMapName", "certConfig.name", "secretEnv")
_LICENSING_FIELDS = ("secretName", "configMapName")
_DRIVER_TYPES = {
    "gpu": operand.NVIDIA_DRIVER,
    "vgpu": operand.NVIDIA_DRIVER,
    "vgpu-host-manager": operand.VGPU_MANAGER,
}
_MIN_TOOLKIT_VERSION = (1, 19)  # that can be told not to configure the runtime
_NO_SANDBOX = unneeded("sandboxWorkloads.enabled is off")


class NvidiaConverter(Converter):
    """Reads the settings of NVIDIA's GPU operator."""

    accepts = "NVIDIA's ClusterPolicy, NVIDIADriver or Helm values"
    config_converters = (MigConverter(), VgpuConverter(), SharingConverter())
    version_hint = "The ClusterPolicy has the version that runs now."
    operand_todo: ClassVar[Mapping[str, str]] = {
        operand.TOOLKIT: (
            "While NVIDIA's own toolkit pod runs on a node, "
            f"label the node {DEPLOY_PREFIX}{operand.TOOLKIT}=false."
        ),
        operand.VGPU_DEVICE_MANAGER: (
            f"Consider disabling {operand.VGPU_DEVICE_MANAGER}: the agent makes the same vGPUs, "
            "and empties a GPU first."
        ),
    }

    def is_helm_values(self, document: Any) -> bool:
        if not isinstance(document, dict) or "kind" in document or _CHART_KEYS.isdisjoint(document):
            return False
        if document.keys() & _PLUGIN_CHART_KEYS:
            raise ConfigError("these are values of the device plugin's chart: give its ConfigMap")
        return True

    def read(self, draft: Draft, inputs: Inputs) -> None:
        drivers = inputs.default_first("NVIDIADriver")
        policies = inputs.default_first("ClusterPolicy")
        helm_values = inputs.helm_values.get("nvidia", {})
        draft.for_all_nodes |= bool(drivers or policies or helm_values)
        for driver in drivers:  # first, since they replace a ClusterPolicy's drivers
            with inputs.read_object(driver) as root:
                _read_nvidia_driver(draft, root.at("spec"))
        for policy in policies:
            if policy.document["apiVersion"].startswith("nvidia.com/"):  # Kyverno has the kind too
                with inputs.read_object(policy) as root:
                    _read_cluster_policy(draft, root.at("spec"), helm=False)
        if helm_values:
            merged = objects.merge_values({}, *helm_values.values())
            with inputs.read(" + ".join(helm_values), merged) as root:
                _read_cluster_policy(draft, root, helm=True)

    def todo(self, draft: Draft) -> Iterator[str]:
        if mode := draft.get("defaultMode"):
            yield f"Label any node whose AMD or Intel GPUs are not for the mode {mode}."


def _read_cluster_policy(draft: Draft, spec: Field, *, helm: bool) -> None:
    """Read a ClusterPolicy's spec, or with `helm` the chart's values, which have other defaults."""
    sandbox = spec.flag("sandboxWorkloads.enabled")
    for source, target in (
        ("hostPaths.rootFS", "hostPaths.rootFS"),
        ("hostPaths.driverInstallDir", "hostPaths.driverRoot"),
        ("hostPaths.kubeletRootDir", "hostPaths.kubeletRoot"),
        ("mig.strategy", "nvidia.migStrategy"),
    ):
        draft.carry(spec.at(source), target)
    if helm:
        draft.set_default("nvidia.migStrategy", "single")
    if sandbox:
        draft.carry(spec.at("sandboxWorkloads.defaultWorkload"), "defaultMode")
    spec.mark(_NO_SANDBOX, "sandboxWorkloads.defaultWorkload")

    _carry_daemonsets(draft, spec.at("daemonsets"))
    _carry_drivers(draft, spec, sandbox=sandbox)
    _carry_toolkit(draft, spec.at("toolkit"))
    _carry_exporter(draft, spec.at("dcgmExporter"))
    manager = spec.at("vgpuDeviceManager")
    _carry_operand(draft, manager, operand.VGPU_DEVICE_MANAGER, default=helm, applies=sandbox)
    for target in (f"operands.{operand.VGPU_DEVICE_MANAGER}.config", "nvidia.vgpuConfig"):
        draft.carry_fields(manager.at("config"), target, ("name", "default"))
    _carry_config(draft, spec.at("devicePlugin.config"), "nvidia.pluginConfig")
    if spec.flag("migManager.enabled", default=True):
        _carry_config(draft, spec.at("migManager.config"), "nvidia.migConfig")
    convert_omitted.mark_cluster_policy(draft, spec)


def _read_nvidia_driver(draft: Draft, spec: Field) -> None:
    driver_type = spec.at("driverType")
    name = _DRIVER_TYPES[values.choice(driver_type.value or "gpu", driver_type.path, _DRIVER_TYPES)]
    if draft.get(f"operands.{name}.enabled"):
        spec.mark(unsupported(f"the cluster has one {name}, and another NVIDIADriver sets it"))
        version = draft.get(f"operands.{name}.version")
        draft.todo.append(f"Check that {name} {version} suits every node: it is the only one.")
        return
    draft.settings[f"operands.{name}.enabled"] = True
    spec.mark(CARRIED, "driverType")
    _carry_driver(draft, spec, name)
    draft.carry_fields(spec, f"operands.{name}", ("tolerations", "priorityClassName"))
    for key in ("labels", "annotations"):
        pods.carry_map(draft, spec.at(key), f"operands.{name}.{key}")
    convert_omitted.mark_driver(spec)


def _carry_daemonsets(draft: Draft, section: Field) -> None:
    draft.carry_fields(section, "operandDefaults", ("tolerations", "priorityClassName"))
    for key in ("labels", "annotations"):
        pods.carry_map(draft, section.at(key), f"operandDefaults.{key}")
    max_unavailable = section.at("rollingUpdate.maxUnavailable")
    pods.carry_strategy(draft, section.at("updateStrategy"), max_unavailable, "operandDefaults")


def _carry_operand(
    draft: Draft,
    section: Field,
    name: str,
    *,
    default: bool,
    applies: bool = True,
    fields: Iterable[str] = _OVERRIDES,
) -> None:
    """Carry whether an operand is enabled, and its overrides, which are kept even if it is off.

    `default` is whether NVIDIA enables it. `applies` is false if it needs sandbox workloads,
    and those are off.
    """
    target = f"operands.{name}"
    if applies:
        draft.carry(section.at("enabled"), f"{target}.enabled")
        draft.set_default(f"{target}.enabled", default)
    section.mark(_NO_SANDBOX, "enabled")
    draft.carry_fields(section, target, fields)


def _carry_toolkit(draft: Draft, section: Field) -> None:
    """Carry the toolkit, which here only installs its programs and leaves the runtime alone."""
    version, env = section.at("version"), section.at("env")
    release = re.match(r"v?(\d+)\.(\d+)", str(version.value))
    if too_old := release and (int(release[1]), int(release[2])) < _MIN_TOOLKIT_VERSION:
        version.mark(unsupported("it would restart the runtime, so a newer one is taken"))
    listed = env.value if isinstance(env.value, list) else []
    runtime_variables = list(filter(_configures_runtime, listed))
    if runtime_variables:
        dropped = ", ".join(variable["name"] for variable in runtime_variables)
        env.mark(unneeded(f"{dropped} left out, as the runtime is never reconfigured"))
    if not runtime_variables or len(listed) > len(runtime_variables):
        rest = [variable for variable in listed if variable not in runtime_variables]
        draft.carry(env, f"operands.{operand.TOOLKIT}.env", rest or None)
    skipped = ("env", "version") if too_old else ("env",)
    fields = (path for path in _OVERRIDES if path not in skipped)
    _carry_operand(draft, section, operand.TOOLKIT, default=True, fields=fields)


def _configures_runtime(variable: object) -> bool:
    name = variable.get("name") if isinstance(variable, dict) else None
    return str(name).startswith(("CONTAINERD_", "CRIO_", "DOCKER_", "RUNTIME"))


def _carry_drivers(draft: Draft, spec: Field, *, sandbox: bool) -> None:
    """Carry the driver and the vGPU manager, unless an NVIDIADriver has taken the place."""
    driver = spec.at("driver")
    uses_driver_crd = driver.flag("useNvidiaDriverCRD") or driver.flag("nvidiaDriverCRD.enabled")
    _carry_upgrade_policy(draft, spec.at("driver.upgradePolicy"))
    for key, name in (("driver", operand.NVIDIA_DRIVER), ("vgpuManager", operand.VGPU_MANAGER)):
        section, is_main = spec.at(key), key == "driver"
        if uses_driver_crd and draft.settings.get(f"operands.{name}.enabled"):
            section.mark(unneeded("an NVIDIADriver takes its place"))
            continue
        if uses_driver_crd and is_main:
            draft.todo.append("NVIDIADriver objects choose the driver: convert them with this.")
        _carry_operand(draft, section, name, default=is_main, applies=is_main or sandbox)
        _carry_driver(draft, section, name)


def _carry_driver(draft: Draft, section: Field, name: str) -> None:
    """Carry what a ClusterPolicy's driver section and an NVIDIADriver have in common."""
    target = f"operands.{name}"
    draft.carry_fields(section, target, (*_OVERRIDES, *_DRIVER_FIELDS))
    draft.carry(section.at("kernelModuleConfig.name"), f"{target}.config.name")
    # NVIDIA's operator adds the OS to the tag of anybody's image.
    version = str(section["version"] or section["image"] or "")
    if "sha256:" not in version and (section["version"] or ":" in version):
        draft.set_default(f"{target}.osSuffix", True)
    _carry_upgrade_policy(draft, section.at("upgradePolicy"))
    if name != operand.NVIDIA_DRIVER:
        return
    draft.carry_fields(section, target, ("usePrecompiled", "kernelModuleType"))
    if section.flag("useOpenKernelModules") and not section["kernelModuleType"]:
        draft.carry(section.at("useOpenKernelModules"), f"{target}.kernelModuleType", "open")
    draft.carry_fields(section.at("rdma"), "nvidia.rdma", ("enabled", "useHostMofed"))
    licence = section.at("licensingConfig")
    draft.carry(licence.at("name"), f"{target}.licensingConfig.configMapName")
    if any(licence[key] for key in ("name", *_LICENSING_FIELDS)):
        draft.carry_fields(licence, f"{target}.licensingConfig", (*_LICENSING_FIELDS, "nlsEnabled"))
    licence.mark(unneeded("no licence is named"), "nlsEnabled")


def _carry_upgrade_policy(draft: Draft, policy: Field) -> None:
    """Make the policy's `disruption` of a driver's upgradePolicy."""
    pods.carry_budget(draft, policy, "maxUnavailable")
    upgrades = policy.flag("autoUpgrade", default=True)
    for key in ("podDeletion", "gpuPodDeletion", "drain"):
        eviction = policy.at(key)
        enabled = eviction.flag("enable", default=key != "drain")
        if enabled and eviction.flag("force"):
            draft.carry(eviction.at("force"), "disruption.force")
        if not eviction.flag("deleteEmptyDir"):
            eviction.mark(unneeded("disruption.localData is Wait by default"), "deleteEmptyDir")
        elif enabled and upgrades:
            draft.carry(eviction.at("deleteEmptyDir"), "disruption.localData", "Evict")
    completion = policy.at("waitForCompletion")
    draft.carry(completion.at("podSelector"), "disruption.jobs", "Wait")
    if completion["podSelector"] and completion.number("timeoutSeconds"):
        completion.mark(unsupported("a job is awaited for as long as it runs"), "timeoutSeconds")
    if not upgrades:
        reason = "a new version always rolls out; the label gpusteward.io/paused holds a node back"
        policy.mark(unsupported(reason), "autoUpgrade")


def _carry_exporter(draft: Draft, section: Field) -> None:
    target = f"operands.{EXPORTER_NAME}"
    _carry_operand(draft, section, EXPORTER_NAME, default=True)
    pods.carry_map(draft, section.at("annotations"), f"{target}.annotations")
    _carry_config(draft, section.at("config"), f"{target}.config", key="dcgm-metrics.csv")


def _carry_config(draft: Draft, config: Field, target: str, key: str = "") -> None:
    """Carry a ConfigMap's name, and make the ConfigMap if Helm would.

    The values then have its data: a map, or the text of one `key`.
    """
    draft.carry_fields(config, target, ("name",) if key else ("name", "default"))
    data = config.at("data")
    if config.flag("create") and config["name"] and data.value:
        texts = {key: data.value} if key else data.value
        if not (isinstance(texts, dict) and all(isinstance(text, str) for text in texts.values())):
            raise values.invalid(data.path, data.value, "text" if key else "a map of texts")
        draft.config_maps[str(config["name"])] = texts
        config.mark(CARRIED, "create", "data")
    config.mark(unneeded("Helm makes no ConfigMap of it"), "create", "data")
