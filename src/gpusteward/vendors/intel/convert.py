"""Intel's GpuDevicePlugin, and the plugin's DaemonSet."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpusteward.api.profile import MAX_REPLICAS, Rule, Selector
from gpusteward.config import values
from gpusteward.convert.draft import Draft, Pool
from gpusteward.convert.report import CARRIED, OFF, Sheet, unneeded, unsupported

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
_GO_FLAGS = {"": "true", "1": "true", "t": "true", "0": "false", "f": "false"}
_NAMES = re.compile("intel-gpu-plugin|/intel-device-plugin[:@]|intel_gpu_device_plugin")

_POD = unneeded("the agent's pod takes its place, and tolerates every taint")
_LOGS = unneeded("the chart has logLevel")
_NO_GAS = unsupported("GPU Aware Scheduling is not served")
_OTHER_FLAGS = (
    ("-v -logtostderr", _LOGS),
    (
        "-health-management -*temp-limit -xpumd-endpoint",
        unsupported("the agent has its own checks; add one for temperature to validation.checks"),
    ),
    ("-wsl -prefix", unsupported("only Linux's own /dev/dri is served")),
    ("-resource-manager", _NO_GAS),
)


def read(draft: Draft, spec: Sheet, name: str) -> None:
    _settings(draft, {each: spec.at(each) for each in _FLAGS}, name, spec.at("nodeSelector"))
    spec.explain(
        (("image initImage tolerations", _POD), ("logLevel", _LOGS), ("resourceManager", _NO_GAS))
    )


def plugin_of(daemon_set: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the container that runs Intel's GPU plugin."""
    containers = Sheet("", daemon_set)["spec.template.spec.containers"]
    for each in containers if isinstance(containers, list) else ():
        if isinstance(each, dict) and _NAMES.search(
            str([*map(each.get, ("name", "image", "command"))])
        ):
            return each
    return None


def flags_of(container: Mapping[str, Any]) -> dict[str, Any]:
    """Read a command line as Go does. Words that are no flags go under their own names."""
    words = [word for key in ("command", "args") for word in _words(container.get(key))]
    words = words[next((n for n, each in enumerate(words) if each[:1] == "-"), len(words)) :]
    found: dict[str, Any] = {}
    while words:
        name, equals, value = words.pop(0).partition("=")
        name = re.sub("^--", "-", name)
        if name[:1] != "-" or name[1:] in _SWITCHES:
            found[name] = values.as_flag(_GO_FLAGS.get(value.lower(), value))
            found[name] = value if found[name] is None else found[name]
        else:
            found[name] = value if equals or not words else words.pop(0)
    return found


def read_daemon_set(draft: Draft, whole: Sheet, flags: Sheet, name: str) -> None:
    settings = {field: flags.under(f"-{flag}") for field, flag in _FLAGS.items()}
    _settings(draft, settings, name, whole.at("spec.template.spec.nodeSelector"))
    flags.explain(_OTHER_FLAGS)
    pod = whole.at("spec.template.spec")
    pod.settle(unsupported("nodes are chosen by labels only"), "affinity")
    for section in (whole.at("spec"), whole.at("spec.template"), pod):
        for key, each in section.entries():
            if key not in ("template", "spec", "nodeSelector"):
                each.settle(_POD)


def _settings(draft: Draft, given: Mapping[str, Sheet], name: str, selector: Sheet) -> None:
    draft.carry(given["preferredAllocationPolicy"], "intel.allocationPolicy")
    draft.carry(given["bypathMode"], "intel.byPath")
    draft.carry(report := given["sriovReport"], "intel.sriovReport")
    if report.value:  # only the fork that has this flag writes the annotation
        draft.assume("intel.nodeAnnotation", True)
    switch, mode = given["enableMonitoring"], given["monitoringMode"]
    if switch.value is not None and values.flag(switch.value, switch.where):
        draft.carry(mode, "intel.monitoring")
        draft.carry(switch, "intel.monitoring", mode.value or "single")
    for each in (switch, mode):
        each.settle(OFF)

    shares = given["sharedDevNum"]
    count = values.number(shares.value or 1, shares.where, 1, MAX_REPLICAS)
    allowed, denied = _ids(given["allowIDs"]), _ids(given["denyIDs"])
    rules = [Rule(Selector("intel", device_id=denied), exclude=True)] if denied else []
    if count > 1 or allowed:
        rules.append(
            Rule(Selector("intel", device_id=allowed), replicas=count if count > 1 else None)
        )
    if allowed:
        rules.append(Rule(Selector("intel"), exclude=True))
    shares.settle(CARRIED)
    draft.pools.append(Pool("intel", name, rules, dict(selector.entries())))


def _ids(given: Sheet) -> tuple[str, ...]:
    listed = str(given.value).split(",") if given.value else []
    valid = "device ids such as 0x56c0, between commas"
    given.settle(CARRIED)
    return tuple(
        values.matching(e, given.where, "0x([0-9a-f]{4})", valid)[1].lower() for e in listed
    )


def _words(given: Any) -> Sequence[str]:
    """People also write a flag and its value as one item."""
    try:
        return [word for each in given for word in shlex.split(str(each))] if given else []
    except (ValueError, TypeError):
        raise values.invalid("the container's command and args", given, "lists of words") from None
