"""Applies the config formats in the vendors' manifests to a node. No I/O.

A vendor's label becomes a request in the spec, and the agent's answer becomes the vendor's state
label and events. An invalid config is only passed on, since it matters to no node that lacks that
vendor's GPUs.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import REBOOTING, SETTLED, find_condition
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.meta import clip
from gpusteward.api.node import NodeSpec, State
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import VGPU
from gpusteward.config.formats import ConfigChoice, ConfigFormat, Sources
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.events import Event
from gpusteward.vendors.registry import CONFIG_FORMATS

_STATE_LABELS = [(format, format.state_label) for format in CONFIG_FORMATS if format.state_label]
# Only gpusteward lays out GPUs for containers, so it takes over these labels from whoever has set
# them. vGPUs may be made by an operand, which then writes their state label itself.
_LAYOUT_STATES = [(format, label) for format, label in _STATE_LABELS if format.mode != VGPU]
_VGPU_STATES = [(format, label) for format, label in _STATE_LABELS if format.mode == VGPU]

TAKEN_OVER_LABELS = frozenset(label.key for _, label in _LAYOUT_STATES)


def apply_vendor_configs(
    desired: DesiredConfig, labels: Mapping[str, str], policy: PolicySpec, sources: Sources
) -> tuple[DesiredConfig, tuple[str, ...]]:
    """Add the configs that a node's labels or the policy's defaults choose. Also return notes."""
    notes: list[str] = []
    for format in CONFIG_FORMATS:
        label = labels.get(format.label)
        name = label or format.chosen(policy).default
        choice = ConfigChoice(format, name, bool(label), sources.get(format))
        desired, new_notes = format.apply(desired, choice)
        notes += new_notes
    # A vendor whose setting is auto has no entry.
    naming = {vendor: value for vendor, value in desired.naming.items() if value != "auto"}
    allocation = {vendor: value for vendor, value in desired.allocation.items() if value != "auto"}
    return replace(desired, naming=naming, allocation=allocation), tuple(map(clip, notes))


def state_labels(node: NodeRecord, gpu_node: GPUNodeRecord | None, state: State) -> dict[str, str]:
    """Return the vendors' state labels for a node that is in this state."""
    if gpu_node is None:
        return {}
    labels = _layout_states(node, gpu_node, state) | _vgpu_states(node, gpu_node, state)
    return {key: value for key, value in labels.items() if value}


def state_keys(node: NodeRecord, gpu_node: GPUNodeRecord | None) -> frozenset[str]:
    """Return the state labels that are taken over on this node, with a value or without."""
    return frozenset(_layout_states(node, gpu_node, "pending") if gpu_node else ())


def abandoned_labels(old: NodeSpec | None, new: NodeSpec) -> list[str]:
    """Return the state labels of a vGPU operand that has just left, as they would go stale."""
    has_left = old is not None and _runs_vgpu_operand(old) and not _runs_vgpu_operand(new)
    return [label.key for _, label in _VGPU_STATES if has_left]


class ConfigEvents:
    """One node's event sources, for the formats whose vendor records events."""

    def __init__(self) -> None:
        self._sources = [
            (format, label.key, label.events()) for format, label in _STATE_LABELS if label.events
        ]

    def observe_request(self, node: NodeRecord, gpu_node: GPUNodeRecord) -> None:
        """Call this as soon as a spec is stored, while the report is still from before it."""
        earlier = None if gpu_node.is_answered(node) else gpu_node.status
        for _, _, source in self._sources:
            source.observe_request(gpu_node.spec.purpose, earlier)

    def events(self, before: NodeRecord, after: NodeRecord, gpu_node: GPUNodeRecord) -> list[Event]:
        """Return the new events, given the Node before and after its labels were written."""
        desired, report = gpu_node.spec.purpose, gpu_node.status
        if not (report and gpu_node.is_answered(after)):
            return []
        return [
            Event(*event, is_json=True)
            for format, key, source in self._sources
            if format.request(desired).config and (state := after.own_labels.get(key)) is not None
            for event in source.events(desired, report, before.own_labels.get(key), state)
        ]


def _layout_states(node: NodeRecord, gpu_node: GPUNodeRecord, state: State) -> dict[str, str]:
    """Return the state label of each layout config that applies here. Empty: to be removed."""
    report, labels = gpu_node.status or AgentReport(), {}
    settled = find_condition(report.conditions, SETTLED)
    rebooting = settled is not None and settled.reason == REBOOTING
    for format, label in _LAYOUT_STATES:
        asked, config = node.labels.get(format.label), format.request(gpu_node.spec.purpose).config
        # Until the GPUs are known, a label that is already there is the only sign of them.
        has_gpus = report.has_gpus_of(format.vendor) if report.gpus else label.key in node.labels
        if not ((asked or config) and has_gpus):
            continue
        value = _config_state(format, node, gpu_node, state)
        if value == "success" and report.has_none_for_containers(format.vendor):
            value = "failed" if asked and not (config and config == label.off_config) else ""
        elif value == "pending" and rebooting:
            value = label.rebooting or value
        labels[label.key] = label.spelling.get(value, value)
    return labels


def _vgpu_states(node: NodeRecord, gpu_node: GPUNodeRecord, state: State) -> dict[str, str]:
    """Return the state labels of vGPU configs, if the node has vGPUs and its agent makes them."""
    spec, report = gpu_node.spec, gpu_node.status
    if report is None or any(use.creates_vgpus for use in spec.operands):
        return {}
    desired = spec.purpose
    rule_modes = (rule.mode for rule in desired.rules)
    if VGPU not in (report.mode, desired.mode, *desired.vendor_modes.values(), *rule_modes):
        return {}
    values = (
        (label, _config_state(format, node, gpu_node, state))
        for format, label in _VGPU_STATES
        if node.may_set(label.key)
    )
    return {label.key: label.spelling.get(value, value) for label, value in values}


def _config_state(
    format: ConfigFormat, node: NodeRecord, gpu_node: GPUNodeRecord, state: State
) -> str:
    """Return the state of one format's config, given the node's state. Empty: it has none."""
    spec, report = gpu_node.spec, gpu_node.status or AgentReport()
    request, asked = format.request(spec.purpose), node.labels.get(format.label, "")
    # Without a policy the spec is frozen, and no longer follows the label.
    is_current = asked.lower() == request.config.lower() if asked else not request.labelled
    if not (spec.refusal or is_current):
        return "pending"
    overridden = spec.purpose.override_warning(format.kind, request.config) in report.warnings
    if state == "success" and overridden:
        return "failed" if asked else ""  # a default is there to be overridden
    return state


def _runs_vgpu_operand(spec: NodeSpec) -> bool:
    return any(use.creates_vgpus and use.name in spec.deployed for use in spec.operands)
