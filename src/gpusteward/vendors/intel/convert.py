"""Converts Intel's GpuDevicePlugin, or the flags of the plugin's DaemonSet."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpusteward.api.profile import MAX_REPLICAS, Rule, Selector
from gpusteward.config import values
from gpusteward.convert.converter import Converter
from gpusteward.convert.draft import Draft, NodePool
from gpusteward.convert.fields import Field
from gpusteward.convert.inputs import Inputs
from gpusteward.convert.report import CARRIED, SWITCHED_OFF, unneeded, unsupported

_KIND = "GpuDevicePlugin"
# Each field of the GpuDevicePlugin, and the flag that it becomes.
_FLAGS = {
    "sharedDevNum": "shared-dev-num",
    "preferredAllocationPolicy": "allocation-policy",
    "allowIDs": "allow-ids",
    "denyIDs": "deny-ids",
    "bypathMode": "bypath",
    "enableMonitoring": "enable-monitoring",
    "monitoringMode": "monitoring-mode",
    "sriovReport": "sriov-report",
}
_SWITCHES = ("enable-monitoring", "health-management", "wsl", "resource-manager", "logtostderr")
_GO_BOOLEANS = {"": "true", "1": "true", "t": "true", "0": "false", "f": "false"}
_PLUGIN_NAME = re.compile("intel-gpu-plugin|/intel-device-plugin[:@]|intel_gpu_device_plugin")

_POD = unneeded("the agent's pod takes its place, and tolerates every taint")
_LOGS = unneeded("the chart has logLevel")
_NO_GAS = unsupported("GPU Aware Scheduling is not served")
_OMITTED_FIELDS = (
    ("image initImage tolerations", _POD),
    ("logLevel", _LOGS),
    ("resourceManager", _NO_GAS),
)
_OMITTED_FLAGS = (
    ("-v -logtostderr", _LOGS),
    (
        "-health-management -*temp-limit -xpumd-endpoint",
        unsupported("the agent has its own checks; add one for temperature to validation.checks"),
    ),
    ("-wsl -prefix", unsupported("only Linux's own /dev/dri is served")),
    ("-resource-manager", _NO_GAS),
)


class IntelConverter(Converter):
    """Reads the settings of Intel's GPU device plugin."""

    accepts = "Intel's GpuDevicePlugin or its DaemonSet"
    gpu_node_labels = ("intel.feature.node.kubernetes.io/gpu",)

    def read(self, draft: Draft, inputs: Inputs) -> None:
        plugins = inputs.default_first(_KIND)
        for plugin in plugins:
            with inputs.read_object(plugin) as root:
                spec = root.at("spec")
                settings = {name: spec.at(name) for name in _FLAGS}
                _carry_settings(draft, settings, plugin.name, spec.at("nodeSelector"))
                spec.mark_by_pattern(_OMITTED_FIELDS)
        for daemon_set in inputs.of_kind("DaemonSet"):
            if plugins and _KIND in str(daemon_set.document["metadata"].get("ownerReferences")):
                continue  # it only repeats its owner
            if container := _plugin_container(daemon_set.document):
                with (
                    inputs.read_object(daemon_set) as root,
                    inputs.read(f"The flags of {daemon_set.title}", _flags(container)) as flags,
                ):
                    _read_daemon_set(draft, root, flags, daemon_set.name)


def _plugin_container(daemon_set: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the container that runs Intel's GPU plugin, if the DaemonSet has one."""
    containers = Field("", daemon_set)["spec.template.spec.containers"]
    for container in containers if isinstance(containers, list) else ():
        if isinstance(container, dict):
            names = [container.get(key) for key in ("name", "image", "command")]
            if _PLUGIN_NAME.search(str(names)):
                return container
    return None


def _flags(container: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a container's command line as Go does. A word that is no flag is its own key."""
    words = [word for key in ("command", "args") for word in _words(container.get(key))]
    words = list(itertools.dropwhile(lambda word: not word.startswith("-"), words))
    flags: dict[str, Any] = {}
    while words:
        name, equals, value = words.pop(0).partition("=")
        name = re.sub("^--", "-", name)
        if name[:1] != "-" or name[1:] in _SWITCHES:
            boolean = values.as_flag(_GO_BOOLEANS.get(value.lower(), value))
            flags[name] = value if boolean is None else boolean
        else:
            flags[name] = value if equals or not words else words.pop(0)
    return flags


def _words(items: Any) -> Sequence[str]:
    """Split a command or its args into words, as one item may hold a flag and its value."""
    try:
        return [word for item in items for word in shlex.split(str(item))] if items else []
    except (ValueError, TypeError):
        raise values.invalid("the container's command and args", items, "lists of words") from None


def _read_daemon_set(draft: Draft, root: Field, flags: Field, name: str) -> None:
    pod = root.at("spec.template.spec")
    settings = {field: flags.child(f"-{flag}") for field, flag in _FLAGS.items()}
    _carry_settings(draft, settings, name, pod.at("nodeSelector"))
    flags.mark_by_pattern(_OMITTED_FLAGS)
    pod.mark(unsupported("nodes are chosen by labels only"), "affinity")
    for section in (root.at("spec"), root.at("spec.template"), pod):
        for key, field in section.children().items():
            if key not in ("template", "spec", "nodeSelector"):
                field.mark(_POD)


def _carry_settings(
    draft: Draft, settings: Mapping[str, Field], name: str, selector: Field
) -> None:
    """Carry one plugin's settings, which are keyed as the GpuDevicePlugin's fields are."""
    draft.carry(settings["preferredAllocationPolicy"], "intel.allocationPolicy")
    draft.carry(settings["bypathMode"], "intel.byPath")
    draft.carry(settings["sriovReport"], "intel.sriovReport")
    if settings["sriovReport"].value:  # only the fork that has this flag writes the annotation
        draft.set_default("intel.nodeAnnotation", True)
    monitoring, mode = settings["enableMonitoring"], settings["monitoringMode"]
    if monitoring.value is not None and values.flag(monitoring.value, monitoring.path):
        draft.carry(mode, "intel.monitoring")
        draft.carry(monitoring, "intel.monitoring", mode.value or "single")
    monitoring.mark(SWITCHED_OFF)
    mode.mark(SWITCHED_OFF)

    shares = settings["sharedDevNum"]
    count = values.number(shares.value or 1, shares.path, 1, MAX_REPLICAS)
    allowed, denied = _device_ids(settings["allowIDs"]), _device_ids(settings["denyIDs"])
    rules = [Rule(Selector("intel", device_id=denied), exclude=True)] if denied else []
    if count > 1 or allowed:
        replicas = count if count > 1 else None
        rules.append(Rule(Selector("intel", device_id=allowed), replicas=replicas))
    if allowed:
        rules.append(Rule(Selector("intel"), exclude=True))
    shares.mark(CARRIED)
    draft.pools.append(NodePool("intel", name, rules, selector.children()))


def _device_ids(field: Field) -> tuple[str, ...]:
    words = str(field.value).split(",") if field.value else []
    valid = "device ids such as 0x56c0, between commas"
    field.mark(CARRIED)
    return tuple(
        values.matching(word, field.path, "0x([0-9a-f]{4})", valid)[1].lower() for word in words
    )
