"""NVIDIA's ClusterPolicy, the Helm values that make one, and NVIDIADriver."""

import re
from collections.abc import Iterable

from gpusteward.api import operand
from gpusteward.config import values
from gpusteward.convert import pods
from gpusteward.convert.draft import Draft
from gpusteward.convert.report import CARRIED, Sheet, unneeded, unsupported
from gpusteward.vendors.nvidia import convert_omitted

_OVERRIDES = (
    *("repository", "image", "version", "imagePullPolicy", "imagePullSecrets"),
    *("resources.requests", "resources.limits", "args", "env"),
)
_OF_A_DRIVER = ("repoConfig.configMapName", "certConfig.name", "secretEnv")
_LICENCE = ("secretName", "configMapName")
_DRIVER_TYPES = {
    "gpu": operand.NVIDIA_DRIVER,
    "vgpu": operand.NVIDIA_DRIVER,
    "vgpu-host-manager": operand.VGPU_MANAGER,
}
_FIRST_TOOLKIT = (1, 19)  # that can be told not to configure the runtime
_NO_SANDBOX = unneeded("sandboxWorkloads.enabled is off")


def read_policy(draft: Draft, spec: Sheet, *, helm: bool) -> None:
    """Read NVIDIADrivers first, since they replace a ClusterPolicy's drivers."""
    sandbox = spec.flag("sandboxWorkloads.enabled")
    for source, target in (
        ("hostPaths.rootFS", "hostPaths.rootFS"),
        ("hostPaths.driverInstallDir", "hostPaths.driverRoot"),
        ("hostPaths.kubeletRootDir", "hostPaths.kubeletRoot"),
        ("mig.strategy", "nvidia.migStrategy"),
    ):
        draft.carry(spec.at(source), target)
    if helm:
        draft.assume("nvidia.migStrategy", "single")
    if sandbox:
        draft.carry(spec.at("sandboxWorkloads.defaultWorkload"), "defaultMode")
    spec.settle(_NO_SANDBOX, "sandboxWorkloads.defaultWorkload")

    _for_all_pods(draft, spec.at("daemonsets"))
    _drivers(draft, spec, sandbox=sandbox)
    _toolkit(draft, spec.at("toolkit"))
    _exporter(draft, spec.at("dcgmExporter"))
    manager = spec.at("vgpuDeviceManager")
    _operand(draft, manager, operand.VGPU_DEVICE_MANAGER, default=helm, gate=sandbox)
    for target in (f"operands.{operand.VGPU_DEVICE_MANAGER}.config", "nvidia.vgpuConfig"):
        draft.carry_each(manager.at("config"), target, ("name", "default"))
    _config(draft, spec.at("devicePlugin.config"), "nvidia.pluginConfig")
    if spec.flag("migManager.enabled", default=True):
        _config(draft, spec.at("migManager.config"), "nvidia.migConfig")
    convert_omitted.explain(draft, spec)


def read_driver(draft: Draft, spec: Sheet) -> None:
    kind = spec.at("driverType")
    name = _DRIVER_TYPES[values.choice(kind.value or "gpu", kind.where, _DRIVER_TYPES)]
    if draft.get(f"operands.{name}.enabled"):
        spec.settle(unsupported(f"the cluster has one {name}, and another NVIDIADriver sets it"))
        version = draft.get(f"operands.{name}.version")
        draft.chores.append(f"Check that {name} {version} suits every node: it is the only one.")
        return
    draft.settings[f"operands.{name}.enabled"] = True
    spec.settle(CARRIED, "driverType")
    _driver(draft, spec, name)
    draft.carry_each(spec, f"operands.{name}", ("tolerations", "priorityClassName"))
    for each in ("labels", "annotations"):
        pods.carry_map(draft, spec.at(each), f"operands.{name}.{each}")
    convert_omitted.explain_driver(spec)


def _for_all_pods(draft: Draft, section: Sheet) -> None:
    draft.carry_each(section, "operandDefaults", ("tolerations", "priorityClassName"))
    for each in ("labels", "annotations"):
        pods.carry_map(draft, section.at(each), f"operandDefaults.{each}")
    kind, most = section.at("updateStrategy"), section.at("rollingUpdate.maxUnavailable")
    pods.carry_strategy(draft, kind, most, "operandDefaults")


def _operand(
    draft: Draft,
    section: Sheet,
    name: str,
    *,
    default: bool,
    gate: bool = True,
    fields: Iterable[str] = _OVERRIDES,
) -> None:
    """The overrides of one that is off are kept too, for the day that it is turned on."""
    target = f"operands.{name}"
    if gate:
        draft.carry(section.at("enabled"), f"{target}.enabled")
        draft.assume(f"{target}.enabled", default)
    section.settle(_NO_SANDBOX, "enabled")
    draft.carry_each(section, target, fields)


def _toolkit(draft: Draft, section: Sheet) -> None:
    """Here it only installs its programs, and leaves the runtime alone."""
    version, env = section.at("version"), section.at("env")
    release = re.match(r"v?(\d+)\.(\d+)", str(version.value))
    if too_old := release and (int(release[1]), int(release[2])) < _FIRST_TOOLKIT:
        version.settle(unsupported("it would restart the runtime, so a newer one is taken"))
    listed = env.value if isinstance(env.value, list) else []
    of_runtime = [each for each in listed if _is_for_the_runtime(each)]
    if of_runtime:
        names = ", ".join(each["name"] for each in of_runtime)
        env.settle(unneeded(f"{names} left out, as the runtime is never reconfigured"))
    if not of_runtime or len(listed) > len(of_runtime):
        rest = [each for each in listed if each not in of_runtime]
        draft.carry(env, f"operands.{operand.TOOLKIT}.env", rest or None)
    skipped = ("env", "version") if too_old else ("env",)
    fields = (each for each in _OVERRIDES if each not in skipped)
    _operand(draft, section, operand.TOOLKIT, default=True, fields=fields)


def _is_for_the_runtime(variable: object) -> bool:
    name = variable.get("name") if isinstance(variable, dict) else None
    return str(name).startswith(("CONTAINERD_", "CRIO_", "DOCKER_", "RUNTIME"))


def _drivers(draft: Draft, spec: Sheet, *, sandbox: bool) -> None:
    pooled = spec.flag("driver.useNvidiaDriverCRD") or spec.flag("driver.nvidiaDriverCRD.enabled")
    _upgrades(draft, spec.at("driver.upgradePolicy"))
    for key, name in (("driver", operand.NVIDIA_DRIVER), ("vgpuManager", operand.VGPU_MANAGER)):
        section, is_main = spec.at(key), key == "driver"
        if pooled and draft.settings.get(f"operands.{name}.enabled"):
            section.settle(unneeded("an NVIDIADriver takes its place"))
            continue
        if pooled and is_main:
            draft.chores.append("NVIDIADriver objects choose the driver: convert them with this.")
        _operand(draft, section, name, default=is_main, gate=is_main or sandbox)
        _driver(draft, section, name)


def _driver(draft: Draft, section: Sheet, name: str) -> None:
    target = f"operands.{name}"
    draft.carry_each(section, target, (*_OVERRIDES, *_OF_A_DRIVER))
    draft.carry(section.at("kernelModuleConfig.name"), f"{target}.config.name")
    # NVIDIA's operator adds the OS to the tag of anybody's image.
    version = str(section["version"] or section["image"] or "")
    if "sha256:" not in version and (section["version"] or ":" in version):
        draft.assume(f"{target}.osSuffix", True)
    _upgrades(draft, section.at("upgradePolicy"))
    if name != operand.NVIDIA_DRIVER:
        return
    draft.carry_each(section, target, ("usePrecompiled", "kernelModuleType"))
    if section.flag("useOpenKernelModules") and not section["kernelModuleType"]:
        draft.carry(section.at("useOpenKernelModules"), f"{target}.kernelModuleType", "open")
    draft.carry_each(section.at("rdma"), "nvidia.rdma", ("enabled", "useHostMofed"))
    licence = section.at("licensingConfig")
    draft.carry(licence.at("name"), f"{target}.licensingConfig.configMapName")
    if any(licence[each] for each in ("name", *_LICENCE)):
        draft.carry_each(licence, f"{target}.licensingConfig", (*_LICENCE, "nlsEnabled"))
    licence.settle(unneeded("no licence is named"), "nlsEnabled")


def _upgrades(draft: Draft, policy: Sheet) -> None:
    pods.carry_budget(draft, policy, "maxUnavailable")
    upgrades = policy.flag("autoUpgrade", default=True)
    for each in ("podDeletion", "gpuPodDeletion", "drain"):
        eviction = policy.at(each)
        enabled = eviction.flag("enable", default=each != "drain")
        if enabled and eviction.flag("force"):
            draft.carry(eviction.at("force"), "disruption.force")
        if not eviction.flag("deleteEmptyDir"):
            eviction.settle(unneeded("disruption.localData is Wait by default"), "deleteEmptyDir")
        elif enabled and upgrades:
            draft.carry(eviction.at("deleteEmptyDir"), "disruption.localData", "Evict")
    completion = policy.at("waitForCompletion")
    draft.carry(completion.at("podSelector"), "disruption.jobs", "Wait")
    if completion["podSelector"] and completion.number("timeoutSeconds"):
        completion.settle(unsupported("a job is awaited for as long as it runs"), "timeoutSeconds")
    if not upgrades:
        reason = "a new version always rolls out; the label gpusteward.io/paused holds a node back"
        policy.settle(unsupported(reason), "autoUpgrade")


def _exporter(draft: Draft, section: Sheet) -> None:
    target = f"operands.{operand.DCGM_EXPORTER}"
    _operand(draft, section, operand.DCGM_EXPORTER, default=True)
    pods.carry_map(draft, section.at("annotations"), f"{target}.annotations")
    _config(draft, section.at("config"), f"{target}.config", key="dcgm-metrics.csv")


def _config(draft: Draft, config: Sheet, target: str, key: str = "") -> None:
    """Helm makes the ConfigMap, if the values have its data: a map, or the text of one `key`."""
    draft.carry_each(config, target, ("name",) if key else ("name", "default"))
    data = config.at("data")
    if config.flag("create") and config["name"] and data.value:
        texts = {key: data.value} if key else data.value
        if not (isinstance(texts, dict) and all(isinstance(e, str) for e in texts.values())):
            raise values.invalid(data.where, data.value, "text" if key else "a map of texts")
        draft.config_maps[str(config["name"])] = texts
        config.settle(CARRIED, "create", "data")
    config.settle(unneeded("Helm makes no ConfigMap of it"), "create", "data")
