"""Turns the policy into DaemonSets. No I/O.

Every DaemonSet is a blueprint with the same overrides applied, be it a built-in operand, a user's
or the agent. Each is rendered on its own, so that one's bad settings never reach another.
"""

import copy
import hashlib
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gpusteward.api import names
from gpusteward.api.change import OperandUse
from gpusteward.api.operand import BUILD_PREFIX, Config, OperandDefaults, Overrides, UpdateStrategy
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import fittings, images, node_affinity, original
from gpusteward.controller.operands.agent import AGENT, AgentSettings, Gate, agent_template
from gpusteward.controller.operands.builtin import BUILT_INS
from gpusteward.controller.operands.custom import custom_blueprint
from gpusteward.controller.operands.driver_spec import ORIGINAL, BuildInfo, ConfigMaps, DriverSpec
from gpusteward.controller.operands.operating_systems import System
from gpusteward.kube.kinds import DAEMON_SET
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    Object,
    PodTemplate,
    env_vars,
    object_name,
    selector_labels,
)

# On a DaemonSet: its OperandUse, which outlives its entry in the policy.
USE = "gpusteward.io/operand"
# On a pod: tells whether it was made from the present template.
REVISION = "gpusteward.io/revision"
# On a driver's DaemonSet, its BuildInfo; as a label on the pods, the build's id.
BUILD = "gpusteward.io/build"
# On a driver's DaemonSet, once a node has proven its GPUs on it.
PROVEN = "gpusteward.io/proven"
# On a driver's DaemonSet: a digest of its template's own nodeSelector and node affinity.
SELECTION = "gpusteward.io/selection"


def build_name(operand: str, id: str) -> str:
    return object_name(operand if id == ORIGINAL else f"{operand}-{id}")


def config_copy_name(operand: str, info: BuildInfo) -> str:
    """Name a build's own copy of its ConfigMap, which no later edit reaches."""
    return f"{object_name(operand)}-config-{info.digest}"


def build_notes(info: BuildInfo) -> dict[str, str]:
    return {BUILD: msgspec.json.encode(msgspec.structs.replace(info, proven=0)).decode()}


def enabled_operands(policy: PolicySpec) -> dict[str, OperandUse]:
    return {
        name: BUILT_INS[name].use
        if name in BUILT_INS
        else OperandUse(name, each.role or "DriverClient", each.vendors, each.modes)
        for name, each in policy.operands.items()
        if each.enabled
    }


def config_of(name: str, policy: PolicySpec) -> Config:
    """Return the ConfigMap and the default entry that an operand is given."""
    layers: list[Any] = [policy.operands[name].config]
    if built_in := BUILT_INS.get(name):
        # Whoever makes the vGPUs reads the same file.
        layers += [policy.nvidia.vgpu_config] if built_in.use.creates_vgpus else []
        layers += [built_in.config.fallback] if built_in.config else []
    return Config(
        next((each.name for each in layers if each and each.name), ""),
        next((each.default for each in layers if each and each.default), ""),
    )


def config_source(name: str, policy: PolicySpec) -> tuple[str, str]:
    """Return the ConfigMap that an operand mounts, and the key that it needs if that is known."""
    config = config_of(name, policy)
    slot = BUILT_INS[name].config if name in BUILT_INS else None
    return config.name, slot.key_for(config) if slot else ""


@dataclass(frozen=True)
class Renderer:
    """Its methods raise OperandError for settings that cannot work."""

    policy: PolicySpec
    environ: Mapping[str, str]

    def agent(self, settings: AgentSettings, log_level: str) -> Object:
        blueprint = agent_template(settings, self.policy.host_paths, log_level)
        template = self._template(blueprint, self.policy.agent)
        return _daemon_set(AGENT, template, self._strategy(blueprint, self.policy.agent), {})

    def operand(self, use: OperandUse, gate: Gate) -> Object:
        template, strategy = self._operand(use, gate, config_of(use.name, self.policy))
        return _daemon_set(use.name, template, strategy, _use_note(use))

    def build(
        self,
        use: OperandUse,
        gate: Gate,
        recipe: DriverSpec,
        config_maps: ConfigMaps,
        info: BuildInfo,
    ) -> Object:
        """Return the DaemonSet of one of a driver's builds."""
        name, built_in = use.name, use.name in BUILT_INS
        config = recipe.config or Config()  # NVIDIA's drivers get theirs among the fittings
        if config.name:
            config = Config(config_copy_name(name, info), config.default)
        template, strategy = self._operand(use, gate, config)
        pod = template["spec"]
        main = pod["containers"][0]
        main["image"] = info.image
        env = [*fittings.environment(recipe), *msgspec.to_builtins(recipe.env)]
        # A container that finds the module loaded under its own digest leaves it loaded.
        _set_by_name(main, "env", [*env, *env_vars({"DRIVER_CONFIG_DIGEST": info.digest})])
        if built_in:
            fittings.fit(template, recipe, System(info.os), self.policy, gate, config_maps)
        if recipe.network:
            _extend(pod, "imagePullSecrets", ({"name": each} for each in gate.pull_secrets))
        own = {}
        if info.id == ORIGINAL:
            pod["affinity"] = original.fenced(pod.get("affinity", {}), name)
        else:
            own = {BUILD: info.id}
            pod["nodeSelector"][BUILD_PREFIX + name] = info.id
            template["metadata"]["labels"] |= own
        notes = _use_note(use) | build_notes(info)
        notes[SELECTION] = node_affinity.own_selection(self.policy.operands[name].template)
        made = _daemon_set(name, template, strategy, notes)
        made["metadata"]["name"] = build_name(name, info.id)
        made["spec"]["selector"]["matchLabels"] |= own
        return made

    def _operand(self, use: OperandUse, gate: Gate, config: Config) -> tuple[Object, Object]:
        name, given, paths = use.name, self.policy.operands[use.name], self.policy.host_paths
        if name in BUILT_INS:
            blueprint = BUILT_INS[name].blueprint(paths)
        else:
            blueprint = custom_blueprint(name, given.template or {})
        if use.runs_daemons:
            blueprint = _in_own_image(blueprint, gate)
        template = self._template(blueprint, given)
        pod = template["spec"]
        pod.setdefault("priorityClassName", "system-node-critical")
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | {names.DEPLOY_PREFIX + name: "true"}
        if use.carries_pods:
            del pod["nodeSelector"][names.DEPLOY_PREFIX + name]
            pod["affinity"] = node_affinity.deployed_or_kept(pod.get("affinity") or {}, name)
        taints = (names.CHANGING_TAINT, self.policy.validation.taint_key, "nvidia.com/gpu")
        _extend(pod, "tolerations", ({"key": key, "operator": "Exists"} for key in taints))
        if blueprint.config:
            _configure(pod, blueprint.config, config, given)
        if use.role == "DriverClient":
            pod["initContainers"] = [gate.container(use.vendors), *pod.get("initContainers", ())]
            _extend(pod, "volumes", [gate.volume(paths)])
            _extend(pod, "imagePullSecrets", ({"name": each} for each in gate.pull_secrets))
        # Replacing the daemons' pod ends their clients, so only its own setting can ask for that.
        stays = use.role == "Driver" or (use.runs_daemons and not given.update_strategy)
        return template, {"type": "OnDelete"} if stays else self._strategy(blueprint, given)

    def _template(self, blueprint: PodTemplate, given: Overrides) -> Object:
        defaults = self.policy.operand_defaults
        template = copy.deepcopy(blueprint.template)
        metadata, pod = template.setdefault("metadata", {}), template["spec"]
        metadata["labels"] = metadata.get("labels", {}) | defaults.labels | given.labels
        metadata["labels"] |= selector_labels(blueprint.name)
        metadata["annotations"] = (
            metadata.get("annotations", {}) | defaults.annotations | given.annotations
        )
        if priority := given.priority_class_name or defaults.priority_class_name:
            pod["priorityClassName"] = priority
        _extend(pod, "tolerations", msgspec.to_builtins(given.tolerations or defaults.tolerations))
        secrets = (*defaults.image_pull_secrets, *given.image_pull_secrets)
        _extend(pod, "imagePullSecrets", ({"name": each} for each in secrets))
        self._containers(pod, blueprint, given, defaults)
        return template

    def _containers(
        self, pod: Object, blueprint: PodTemplate, given: Overrides, defaults: OperandDefaults
    ) -> None:
        main, *others = pod["containers"] + pod.get("initContainers", [])
        main["image"] = images.resolve(given, blueprint.image, defaults.registry, self.environ)
        for each in others:
            each["image"] = images.with_registry(
                images.validated(each.get("image", "")), defaults.registry
            )
        main["imagePullPolicy"] = given.image_pull_policy or main.get(
            "imagePullPolicy", "IfNotPresent"
        )
        if args := [*blueprint.fixed_args, *(given.args or main.get("args", ()))]:
            main["args"] = args
        _set_by_name(main, "env", msgspec.to_builtins(given.env))
        if given.resources is not None:
            for each in (main, *others):
                each["resources"] = msgspec.to_builtins(given.resources)

    def _strategy(self, blueprint: PodTemplate, given: Overrides) -> Object:
        defaults = self.policy.operand_defaults
        strategy = given.update_strategy or defaults.update_strategy or UpdateStrategy()
        if strategy.type == "OnDelete":
            return {"type": "OnDelete"}
        pace = strategy.rolling_update or blueprint
        return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": pace.max_unavailable}}


def with_unavailable_nodes(daemon_set: Object, nodes: int, unable: int) -> Object:
    """Raise maxUnavailable by the number of nodes that cannot run the DaemonSet's pod.

    Kubernetes counts each of them as unavailable, so a few would stop a rolling update for good.
    The other nodes keep their pace, and no pod is restarted for this change.
    """
    strategy = daemon_set["spec"]["updateStrategy"]
    pace = strategy.get("rollingUpdate", {}).get("maxUnavailable")
    if share := re.fullmatch(r"([1-9][0-9]?|100)%", str(pace)):
        pace = max(1, math.ceil((nodes - unable) * int(share[1]) / 100))
    if not (unable and isinstance(pace, int) and pace > 0):  # the API server judges a bad pace
        return daemon_set
    strategy = strategy | {"rollingUpdate": {"maxUnavailable": pace + unable}}
    return daemon_set | {"spec": daemon_set["spec"] | {"updateStrategy": strategy}}


def _use_note(use: OperandUse) -> dict[str, str]:
    return {USE: msgspec.json.encode(use).decode()}


def _in_own_image(blueprint: PodTemplate, gate: Gate) -> PodTemplate:
    template = copy.deepcopy(blueprint.template)
    template["spec"]["containers"][0]["imagePullPolicy"] = gate.pull_policy
    _extend(template["spec"], "imagePullSecrets", ({"name": each} for each in gate.pull_secrets))
    image = images.as_default(blueprint.image.variable, gate.image)
    return replace(blueprint, template=template, image=image)


def _configure(pod: Object, slot: ConfigMount, config: Config, given: Overrides) -> None:
    main = pod["containers"][0]
    if config.name:
        volume: Object = next(
            (each for each in pod.get("volumes", ()) if each["name"] == slot.volume), {}
        )
        source = volume.get("configMap", {}) | {"name": config.name}
        if slot.file:
            source["items"] = [{"key": slot.key_for(config), "path": slot.file}]
        if not volume:
            _extend(main, "volumeMounts", [{"name": slot.volume, "readOnly": True} | slot.mount])
        _set_by_name(pod, "volumes", [{"name": slot.volume, "configMap": source}])
        _set_by_name(main, "env", [*env_vars(slot.env), *msgspec.to_builtins(given.env)])
    if slot.variable and config.default:  # over an env entry of that name, as NVIDIA's does
        _set_by_name(main, "env", env_vars({slot.variable: config.default}))


def _daemon_set(name: str, template: Object, strategy: Object, annotations: Object) -> Object:
    digest = hashlib.sha256(msgspec.json.encode(template, order="sorted"))
    template["metadata"]["annotations"][REVISION] = digest.hexdigest()[:16]
    return {
        **DAEMON_SET.header,
        "metadata": {
            "name": object_name(name),
            "labels": selector_labels(name),
            "annotations": annotations,
        },
        "spec": {
            "selector": {"matchLabels": selector_labels(name)},
            "updateStrategy": strategy,
            "template": template,
        },
    }


def _extend(parent: Object, key: str, items: Iterable[Object]) -> None:
    for item in items:
        if item not in parent.setdefault(key, []):
            parent[key].append(item)


def _set_by_name(parent: Object, key: str, items: Iterable[Object]) -> None:
    """An entry that is replaced keeps its place, since later variables may refer to it."""
    if merged := {each["name"]: each for each in (*parent.get(key, ()), *items)}:
        parent[key] = list(merged.values())
