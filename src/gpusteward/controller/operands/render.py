"""Renders the policy to DaemonSets. No I/O.

Every DaemonSet is a PodTemplate with the same overrides applied, be it a built-in operand, a user's
operand or the agent. Each is rendered on its own, so that bad settings of one never reach another.
"""

import copy
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import msgspec

from gpusteward.api.labels import BUILD_PREFIX, CHANGING_TAINT, DEPLOY_PREFIX
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import OperandConfig, Overrides, UpdateStrategy
from gpusteward.api.policy import PolicySpec
from gpusteward.api.vendor_settings import VendorConfig
from gpusteward.controller.operands import images, node_affinity
from gpusteward.controller.operands.agent import AGENT, GATE, AgentSettings, Gate, agent_template
from gpusteward.controller.operands.custom import custom_template
from gpusteward.controller.operands.driver_spec import (
    BuildInfo,
    ConfigMaps,
    is_os_tagged,
    require_config_map,
)
from gpusteward.controller.operands.operating_systems import System
from gpusteward.kube.kinds import DAEMON_SET
from gpusteward.vendors.common.operands import DriverPodContext, DriverSpec, short_hash
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    Object,
    PodTemplate,
    env_vars,
    object_name,
    selector_labels,
)
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, MANIFESTS

# On a DaemonSet: its OperandUse, which outlives the operand's entry in the policy.
USE = "gpusteward.io/operand"
# On a pod: a hash of the template that it was made from.
REVISION = "gpusteward.io/revision"
# On a driver's DaemonSet: its BuildInfo. As a label on the pods: the build's id.
BUILD = "gpusteward.io/build"
# On a driver's DaemonSet, once a node has proven its GPUs on that build.
PROVEN = "gpusteward.io/proven"
# On a driver's DaemonSet: a hash of the nodeSelector and node affinity in the user's template.
SELECTION = "gpusteward.io/selection"

_VENDOR_TAINTS = tuple(key for vendor in MANIFESTS for key in vendor.taints)


def daemon_set_name(operand: str, build_id: str = "") -> str:
    """Return the name of an operand's DaemonSet, or of that of one of a driver's builds."""
    return object_name(f"{operand}-{build_id}" if build_id else operand)


def config_copy_name(operand: str, build: BuildInfo) -> str:
    """Return the name of a build's own copy of its ConfigMap, which no later edit reaches."""
    return f"{object_name(operand)}-config-{build.digest}"


def enabled_operands(policy: PolicySpec) -> dict[str, OperandUse]:
    return {
        name: BUILT_IN_OPERANDS[name].use
        if name in BUILT_IN_OPERANDS
        else OperandUse(name, settings.role or "DriverClient", settings.vendors, settings.modes)
        for name, settings in policy.operands.items()
        if settings.enabled
    }


def config_mount(name: str) -> ConfigMount | None:
    """Return how a built-in operand reads its ConfigMap; None for any other operand."""
    return BUILT_IN_OPERANDS[name].config if name in BUILT_IN_OPERANDS else None


def config_of(name: str, policy: PolicySpec) -> OperandConfig:
    """Return the ConfigMap and the default entry that an operand is given."""
    layers: list[OperandConfig | VendorConfig] = [policy.operands[name].config or OperandConfig()]
    if mount := config_mount(name):
        layers += [mount.shared_setting(policy)] if mount.shared_setting else []
        layers.append(mount.fallback)
    return OperandConfig(
        next((layer.name for layer in layers if layer.name), ""),
        next((layer.default for layer in layers if layer.default), ""),
    )


@dataclass(frozen=True)
class Renderer:
    """Makes the DaemonSets of one policy. Raises OperandError for settings that cannot work."""

    policy: PolicySpec
    environ: Mapping[str, str]  # the controller's, which may name default images

    def agent(self, settings: AgentSettings, log_level: str) -> Object:
        """Return the agent's DaemonSet."""
        base = agent_template(settings, self.policy.host_paths, log_level)
        template = self._with_overrides(base, self.policy.agent)
        return _daemon_set(AGENT, template, self._update_strategy(base, self.policy.agent), {})

    def operand(self, use: OperandUse, gate: Gate) -> Object:
        """Return the DaemonSet of an operand that is not a driver."""
        template, strategy = self._operand_pod(use, gate, config_of(use.name, self.policy))
        return _daemon_set(use.name, template, strategy, {USE: _json(use)})

    def build(
        self,
        use: OperandUse,
        gate: Gate,
        spec: DriverSpec,
        config_maps: ConfigMaps,
        build: BuildInfo,
    ) -> Object:
        """Return the DaemonSet of one of a driver's builds."""
        name, policy = use.name, self.policy
        config = (
            spec.config or OperandConfig()
        )  # a built-in driver gets its files from `extend_pod`
        if config.name:
            config = OperandConfig(config_copy_name(name, build), config.default)
        template, strategy = self._operand_pod(use, gate, config)
        pod = template["spec"]
        main = pod["containers"][0]
        main["image"] = build.image
        # A container that finds the module loaded under its own digest leaves it loaded.
        digest = env_vars({"DRIVER_CONFIG_DIGEST": build.digest})
        _set_by_name(main, "env", [*spec.vendor_env(), *msgspec.to_builtins(spec.env), *digest])
        context = DriverPodContext(
            System(build.os).distribution,
            policy.host_paths,
            gate.container(()),
            {key: require_config_map(config_maps, key) for key in spec.mounted_config_maps},
            official_image=is_os_tagged(spec.image, policy.operand_defaults.registry),
        )
        spec.extend_pod(template, context)
        if any(container["name"] == GATE for container in pod.get("initContainers", ())):
            _add_pull_secrets(pod, gate.pull_secrets)
        pod["nodeSelector"][BUILD_PREFIX + name] = build.id
        template["metadata"]["labels"][BUILD] = build.id
        annotations = {
            USE: _json(use),
            BUILD: _json(msgspec.structs.replace(build, proven=0)),
            SELECTION: node_affinity.selection_hash(policy.operands[name].template),
        }
        daemon_set = _daemon_set(name, template, strategy, annotations)
        daemon_set["metadata"]["name"] = daemon_set_name(name, build.id)
        daemon_set["spec"]["selector"]["matchLabels"][BUILD] = build.id
        return daemon_set

    def _operand_pod(
        self, use: OperandUse, gate: Gate, config: OperandConfig
    ) -> tuple[Object, Object]:
        """Return an operand's pod template, and its DaemonSet's update strategy."""
        name, settings, paths = use.name, self.policy.operands[use.name], self.policy.host_paths
        if name in BUILT_IN_OPERANDS:
            base = BUILT_IN_OPERANDS[name].pod_template(paths)
        else:
            base = custom_template(name, settings.template or {})
        if use.runs_daemons:
            base = _with_agent_image(base, gate)
        template = self._with_overrides(base, settings)
        pod = template["spec"]
        pod.setdefault("priorityClassName", "system-node-critical")
        pod["nodeSelector"] = pod.get("nodeSelector", {}) | {DEPLOY_PREFIX + name: "true"}
        if use.is_needed_by_pods:
            del pod["nodeSelector"][DEPLOY_PREFIX + name]
            pod["affinity"] = node_affinity.deployed_or_kept(pod.get("affinity") or {}, name)
        taints = (CHANGING_TAINT, self.policy.validation.taint_key, *_VENDOR_TAINTS)
        _add_missing(pod, "tolerations", ({"key": key, "operator": "Exists"} for key in taints))
        if base.config:
            _mount_config(pod, base.config, config, settings)
        if use.role == "DriverClient":
            pod["initContainers"] = [gate.container(use.vendors), *pod.get("initContainers", ())]
            _add_missing(pod, "volumes", [gate.volume(paths)])
            _add_pull_secrets(pod, gate.pull_secrets)
        # Replacing the daemons' pod ends their clients, so only its own setting can ask for that.
        if use.role == "Driver" or (use.runs_daemons and not settings.update_strategy):
            return template, {"type": "OnDelete"}
        return template, self._update_strategy(base, settings)

    def _with_overrides(self, base: PodTemplate, settings: Overrides) -> Object:
        """Return the pod template with `operandDefaults` and the operand's settings applied."""
        defaults = self.policy.operand_defaults
        template = copy.deepcopy(base.template)
        metadata, pod = template.setdefault("metadata", {}), template["spec"]
        metadata["labels"] = metadata.get("labels", {}) | defaults.labels | settings.labels
        metadata["labels"] |= selector_labels(base.name)
        metadata["annotations"] = (
            metadata.get("annotations", {}) | defaults.annotations | settings.annotations
        )
        if priority := settings.priority_class_name or defaults.priority_class_name:
            pod["priorityClassName"] = priority
        tolerations = settings.tolerations or defaults.tolerations
        _add_missing(pod, "tolerations", msgspec.to_builtins(tolerations))
        _add_pull_secrets(pod, (*defaults.image_pull_secrets, *settings.image_pull_secrets))

        main, *others = pod["containers"] + pod.get("initContainers", [])
        main["image"] = images.resolve(settings, base.image, defaults.registry, self.environ)
        for container in others:
            image = images.validated(container.get("image", ""))
            container["image"] = images.with_registry(image, defaults.registry)
        main["imagePullPolicy"] = settings.image_pull_policy or main.get(
            "imagePullPolicy", "IfNotPresent"
        )
        if args := [*base.fixed_args, *(settings.args or main.get("args", ()))]:
            main["args"] = args
        _set_by_name(main, "env", msgspec.to_builtins(settings.env))
        if settings.resources is not None:
            for container in (main, *others):
                container["resources"] = msgspec.to_builtins(settings.resources)
        return template

    def _update_strategy(self, base: PodTemplate, settings: Overrides) -> Object:
        defaults = self.policy.operand_defaults
        strategy = settings.update_strategy or defaults.update_strategy or UpdateStrategy()
        if strategy.type == "OnDelete":
            return {"type": "OnDelete"}
        limit = (strategy.rolling_update or base).max_unavailable
        return {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": limit}}


def with_unavailable_nodes(daemon_set: Object, nodes: int, unavailable: int) -> Object:
    """Raise maxUnavailable by the number of nodes that cannot run the DaemonSet's pod.

    Kubernetes counts each of them as unavailable, so a few would stop a rolling update for good.
    The other nodes keep their pace, and no pod is restarted for this change.
    """
    strategy = daemon_set["spec"]["updateStrategy"]
    limit = strategy.get("rollingUpdate", {}).get("maxUnavailable")
    if percentage := re.fullmatch(r"([1-9][0-9]?|100)%", str(limit)):
        limit = max(1, math.ceil((nodes - unavailable) * int(percentage[1]) / 100))
    if not (unavailable and isinstance(limit, int) and limit > 0):
        return daemon_set  # the API server judges a bad limit
    strategy = strategy | {"rollingUpdate": {"maxUnavailable": limit + unavailable}}
    return daemon_set | {"spec": daemon_set["spec"] | {"updateStrategy": strategy}}


def _with_agent_image(base: PodTemplate, gate: Gate) -> PodTemplate:
    template = copy.deepcopy(base.template)
    template["spec"]["containers"][0]["imagePullPolicy"] = gate.pull_policy
    _add_pull_secrets(template["spec"], gate.pull_secrets)
    image = images.as_default(base.image.variable, gate.image)
    return replace(base, template=template, image=image)


def _mount_config(
    pod: Object, mount: ConfigMount, config: OperandConfig, settings: Overrides
) -> None:
    """Give the main container its ConfigMap. A volume of that name is pointed at it."""
    main = pod["containers"][0]
    if config.name:
        volumes = {volume["name"]: volume for volume in pod.get("volumes", ())}
        source = volumes.get(mount.volume, {}).get("configMap", {}) | {"name": config.name}
        if mount.file:
            source["items"] = [{"key": mount.key_for(config), "path": mount.file}]
        if mount.volume not in volumes:
            volume_mount = {"name": mount.volume, "readOnly": True} | mount.mount
            _add_missing(main, "volumeMounts", [volume_mount])
        _set_by_name(pod, "volumes", [{"name": mount.volume, "configMap": source}])
        _set_by_name(main, "env", [*env_vars(mount.env), *msgspec.to_builtins(settings.env)])
    # This wins over an env entry of the same name, as it does with the vendor's own operator.
    if mount.variable and config.default:
        _set_by_name(main, "env", env_vars({mount.variable: config.default}))


def _daemon_set(name: str, template: Object, strategy: Object, annotations: Object) -> Object:
    template["metadata"]["annotations"][REVISION] = short_hash(template)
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


def _json(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()


def _add_pull_secrets(pod: Object, secrets: Iterable[str]) -> None:
    _add_missing(pod, "imagePullSecrets", ({"name": secret} for secret in secrets))


def _add_missing(parent: Object, key: str, items: Iterable[Object]) -> None:
    """Append the items that the list `parent[key]` lacks."""
    for item in items:
        if item not in parent.setdefault(key, []):
            parent[key].append(item)


def _set_by_name(parent: Object, key: str, items: Iterable[Object]) -> None:
    """Add or replace the entries of the list `parent[key]`, by their names.

    An entry that is replaced keeps its position, since later variables may refer to it.
    """
    if merged := {item["name"]: item for item in (*parent.get(key, ()), *items)}:
        parent[key] = list(merged.values())
