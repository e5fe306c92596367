"""Derives a Node's labels, conditions, counts and taints from its agent's report. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import (
    AGENT_NOT_READY,
    AWAITING_REPORT,
    AWAITING_ROLLOUT,
    GPU_DEGRADED,
    GPU_READY,
    HOST_UNREADABLE,
    KUBELET_UNREACHABLE,
    NO_MANAGED_GPU,
    SETTLED,
    Condition,
    condition,
    find_condition,
)
from gpusteward.api.labels import (
    APPLIED_MODE_LABEL,
    APPLIED_PROFILE_LABEL,
    CHANGING_TAINT,
    NO_USABLE_GPU,
    PRESENT_LABEL,
    PRESENT_UNKNOWN,
    READY_LABEL,
    STATE_LABEL,
    is_valid_label,
)
from gpusteward.api.meta import GROUP
from gpusteward.api.node import NodeSpec, ResourceStatus, State
from gpusteward.controller import vendor_configs
from gpusteward.controller.cache.nodes import NODE_CONDITIONS, GPUNodeRecord, NodeRecord
from gpusteward.controller.events import Event
from gpusteward.controller.node_spec import Role
from gpusteward.vendors.names import AGENT_ANNOTATIONS, is_gpu_resource, is_hardware_label

Taint = dict[str, Any]


@dataclass(frozen=True)
class DesiredNode:
    """All that the controller wants a Node to show."""

    labels: Mapping[str, str] = field(default_factory=dict)
    absent_in_boot: str | None = None  # the boot in which the agent found no GPU
    conditions: tuple[Condition, ...] = ()
    confirmed: tuple[ResourceStatus, ...] = ()  # the device lists that the kubelet has taken
    lift_startup_taint: bool = False
    unusable: bool = False  # it has GPUs to offer, and none is usable
    annotations: Mapping[str, str] = field(default_factory=dict)
    # The state labels of the vendors' configs that we apply here. Whoever has written such a
    # label, it is stale unless it is among `labels`.
    config_state_keys: frozenset[str] = frozenset()


def from_report(
    node: NodeRecord, role: Role, gpu_node: GPUNodeRecord | None, *, agent_ready: bool
) -> DesiredNode:
    """Return what a Node should show. Of the report, only what an agent may set gets through."""
    if role in (Role.EXCLUDED, Role.UNSELECTED):
        return DesiredNode()
    if role is Role.WITHOUT_GPU:
        return DesiredNode({PRESENT_LABEL: "false"}, node.boot_id, lift_startup_taint=True)

    any_report = gpu_node.status if gpu_node else None
    report = any_report if any_report and any_report.boot_id in ("", node.boot_id) else None
    has_shown_gpus = node.labels.get(PRESENT_LABEL) == "true"
    if not (report or has_shown_gpus):  # most nodes will turn out to have no GPU
        return DesiredNode({PRESENT_LABEL: PRESENT_UNKNOWN} if gpu_node else {})
    labels = _descriptive_labels(node, report)
    labels[PRESENT_LABEL] = (
        "true" if has_shown_gpus or (report and report.boot_id) else PRESENT_UNKNOWN
    )
    source = report if report and report.labels is not None else node
    annotations = {
        key: value for key, value in source.annotations.items() if key in AGENT_ANNOTATIONS
    }
    config_state_keys = vendor_configs.state_keys(node, gpu_node)
    if not (gpu_node and report and agent_ready):
        labels |= {READY_LABEL: "false"} | _state_labels(node, gpu_node, "pending")
        return DesiredNode(
            labels,
            conditions=_conditions_without_report(node, report, agent_ready=agent_ready),
            unusable=True,
            annotations=annotations,
            config_state_keys=config_state_keys,
        )

    conditions = tuple(entry for entry in report.conditions if entry.type in NODE_CONDITIONS)
    resources = [resource for resource in report.resources if is_gpu_resource(resource.name)]
    state: State = report.state or "pending"
    if report.observed_generation != gpu_node.metadata.generation:
        state = "pending"
    if state == "success" and any(counts_differ(node, resource) for resource in resources):
        state = "pending"
    ready = find_condition(conditions, GPU_READY)
    is_ready = ready is not None and ready.holds
    labels |= {READY_LABEL: str(is_ready).lower()} | _state_labels(node, gpu_node, state)
    nothing_to_prove = ready is not None and ready.reason == NO_MANAGED_GPU
    settled = find_condition(report.conditions, SETTLED)
    # A driver that is yet to come keeps no node from its first pods.
    only_awaits_rollout = settled is not None and settled.reason == AWAITING_ROLLOUT
    is_set_up = state != "pending" or (only_awaits_rollout and gpu_node.is_answered(node))
    return DesiredNode(
        labels,
        conditions=conditions,
        confirmed=tuple(resource for resource in resources if resource.confirmed),
        lift_startup_taint=is_set_up and (is_ready or nothing_to_prove),
        unusable=not (is_ready or nothing_to_prove),
        annotations=annotations,
        config_state_keys=config_state_keys,
    )


def for_observer(desired: DesiredNode) -> DesiredNode:
    """Return what may be shown beside another operator: verdicts, and nothing of the vendors'."""
    applied = (APPLIED_MODE_LABEL, APPLIED_PROFILE_LABEL)
    labels = {
        key: value
        for key, value in desired.labels.items()
        if key.startswith(f"{GROUP}/") and key not in applied
    }
    return replace(
        desired, labels=labels, annotations={}, config_state_keys=frozenset(), unusable=False
    )


def desired_taints(
    taints: Sequence[Taint], spec: NodeSpec | None, desired: DesiredNode, *, changing: bool
) -> list[Taint]:
    """Return a Node's taints. Only ours and the start-up taint are ever removed."""
    startup_key = spec.startup_taint if spec else ""
    ours = [_no_schedule(CHANGING_TAINT)] * changing
    if spec and spec.keep_tainted and desired.unusable:
        ours.append(_no_schedule(startup_key) | {"value": NO_USABLE_GPU})

    def stays(taint: Taint) -> bool:
        if taint["key"] == CHANGING_TAINT or taint.get("value") == NO_USABLE_GPU:
            return taint in ours
        return not (taint["key"] == startup_key and desired.lift_startup_taint)

    kept = list(filter(stays, taints))
    return kept + [taint for taint in ours if all(other["key"] != taint["key"] for other in kept)]


def counts_differ(node: NodeRecord, resource: ResourceStatus) -> bool:
    """Whether the Node's capacity or allocatable of a resource differs from the agent's."""
    shown = node.counts.get(resource.name, ("0", "0"))
    return shown != (str(resource.capacity), str(resource.allocatable))


def condition_events(before: Sequence[Condition], after: Sequence[Condition]) -> Iterator[Event]:
    """Yield an event for each change for the better or the worse, but not for steps in between."""
    for new in after:
        old = find_condition(before, new.type)
        held = old is not None and old.holds
        if new.type == GPU_READY and new.holds != held:
            yield Event(held, "GPUNotReady" if held else "GPUReady", new.message)
        elif new.type == GPU_DEGRADED and new.holds:
            if old is None or old.message != new.message:
                yield Event(True, "GPUDegraded", new.message)
        elif new.type == GPU_DEGRADED and held:
            yield Event(False, "GPURecovered", new.message)


def _state_labels(node: NodeRecord, gpu_node: GPUNodeRecord | None, state: State) -> dict[str, str]:
    """Return the labels that say how far the node has come with its request."""
    labels = {STATE_LABEL: state, **vendor_configs.state_labels(node, gpu_node, state)}
    if state == "success" and gpu_node and gpu_node.status:
        mode, profile = gpu_node.status.mode, gpu_node.spec.purpose.profile
        applied = {APPLIED_MODE_LABEL: mode, APPLIED_PROFILE_LABEL: profile}
        labels |= {key: value for key, value in applied.items() if value}
    return labels


def _descriptive_labels(node: NodeRecord, report: AgentReport | None) -> dict[str, str]:
    """Return the labels that describe the GPUs.

    Until the agent reports them anew they stay, as a restart must not make selectors flicker.
    """
    labels = node.labels if report is None or report.labels is None else report.labels
    return {
        key: value
        for key, value in labels.items()
        if is_hardware_label(key) and is_valid_label(key, value) and node.may_set(key)
    }


def _conditions_without_report(
    node: NodeRecord, report: AgentReport | None, *, agent_ready: bool
) -> tuple[Condition, ...]:
    """Return the conditions of a node whose agent is not ready, or is silent in this boot."""
    reported = find_condition(report.conditions, GPU_READY) if report else None
    if reported and reported.reason in (HOST_UNREADABLE, KUBELET_UNREACHABLE):
        reason, message = reported.reason, reported.message  # the very reason that it is not ready
    elif agent_ready:
        reason, message = AWAITING_REPORT, "waiting for the agent to report on this boot"
    else:
        reason = AGENT_NOT_READY
        message = "waiting for this node's gpusteward-agent pod to be ready; see its events and log"
    degraded = find_condition(node.conditions, GPU_DEGRADED)
    return condition(GPU_READY, False, reason, message), *filter(None, [degraded])


def _no_schedule(key: str) -> Taint:
    return {"key": key, "effect": "NoSchedule"}
