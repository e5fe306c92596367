"""What a Node should show, given its agent's report. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from gpusteward.api import names
from gpusteward.api.change import VgpuRequest
from gpusteward.api.configs import VendorRequest
from gpusteward.api.meta import Condition, condition, find_condition
from gpusteward.api.node import ResourceStatus, State
from gpusteward.api.profile import VGPU
from gpusteward.controller.cache.nodes import NODE_CONDITIONS, GPUNodeRecord, NodeRecord, Report
from gpusteward.controller.events import Event
from gpusteward.controller.node_spec import Role

_AMD = {"pending": "", "failed": "failure"}


@dataclass(frozen=True)
class DesiredNode:
    labels: Mapping[str, str] = field(default_factory=dict)
    absent_in_boot: str | None = None
    conditions: tuple[Condition, ...] = ()
    confirmed: tuple[ResourceStatus, ...] = ()  # the lists that the kubelet has taken
    lift_startup_taint: bool = False
    unusable: bool = False  # it has GPUs to offer, and none is usable
    annotations: Mapping[str, str] = field(default_factory=dict)
    # The vendors' state labels that answer a request which we carry out. Whoever wrote one,
    # it is stale unless it is among the labels.
    answered_for: frozenset[str] = frozenset()


def publication(
    node: NodeRecord, role: Role, gpu_node: GPUNodeRecord | None, *, agent_ready: bool
) -> DesiredNode:
    if role in (Role.EXCLUDED, Role.UNSELECTED):
        return DesiredNode()
    if role is Role.WITHOUT_GPU:
        return DesiredNode({names.PRESENT: "false"}, node.boot_id, lift_startup_taint=True)

    report = gpu_node.status if gpu_node else None
    answered = report and report.boot_id in ("", node.boot_id)
    has_shown_gpus = node.labels.get(names.PRESENT) == "true"
    if not (answered or has_shown_gpus):  # most nodes will turn out to have no GPU
        return DesiredNode({names.PRESENT: names.UNSEEN} if gpu_node else {})
    labels = _descriptive_labels(node, report if answered else None)
    labels[names.PRESENT] = (
        "true" if has_shown_gpus or (report and report.boot_id) else names.UNSEEN
    )
    fresh = report if report and answered and report.labels is not None else node
    annotations = {k: v for k, v in fresh.annotations.items() if k in names.AGENT_ANNOTATIONS}
    ours = frozenset(_vendor_states(node, gpu_node, "pending"))
    if not (gpu_node and report and answered and agent_ready):
        labels |= {names.READY: "false"} | _state_labels(node, gpu_node, "pending")
        return DesiredNode(
            labels,
            conditions=_unanswered(node, report if answered else None, agent_ready),
            unusable=True,
            annotations=annotations,
            answered_for=ours,
        )

    conditions = tuple(each for each in report.conditions if each.type in NODE_CONDITIONS)
    ready = find_condition(conditions, names.GPU_READY)
    resources = tuple(each for each in report.resources if names.is_gpu_resource(each.name))
    state: State = report.state or "pending"
    if report.observed_generation != gpu_node.metadata.generation:
        state = "pending"
    if state == "success" and any(counts_differ(node, each) for each in resources):
        state = "pending"
    is_ready = ready is not None and ready.holds
    labels |= {names.READY: str(is_ready).lower()} | _state_labels(node, gpu_node, state)
    nothing_to_prove = ready is not None and ready.reason == names.NO_MANAGED_GPU
    settled = find_condition(report.conditions, names.SETTLED)
    # A driver that is yet to come keeps no node from its first pods.
    only_a_rollout = settled is not None and settled.reason == names.AWAITING_ROLLOUT
    set_up = state != "pending" or (only_a_rollout and gpu_node.is_answered(node))
    return DesiredNode(
        labels,
        conditions=conditions,
        confirmed=tuple(each for each in resources if each.confirmed),
        lift_startup_taint=set_up and (is_ready or nothing_to_prove),
        unusable=not (is_ready or nothing_to_prove),
        annotations=annotations,
        answered_for=ours,
    )


def counts_differ(node: NodeRecord, resource: ResourceStatus) -> bool:
    shown = node.counts.get(resource.name, ("0", "0"))
    return shown != (str(resource.capacity), str(resource.allocatable))


def _state_labels(node: NodeRecord, gpu_node: GPUNodeRecord | None, state: State) -> dict[str, str]:
    labels: dict[str, str] = {names.STATE: state}
    labels |= {key: value for key, value in _vendor_states(node, gpu_node, state).items() if value}
    if gpu_node is None or gpu_node.status is None:
        return labels
    spec, mode = gpu_node.spec, gpu_node.status.mode
    if state == "success":
        applied = {names.APPLIED_MODE: mode, names.APPLIED_PROFILE: spec.purpose.profile}
        labels |= {key: value for key, value in applied.items() if value}

    purpose, key = spec.purpose, names.VGPU_CONFIG_STATE
    asked = (mode, purpose.mode, *purpose.vendor_modes.values(), *(r.mode for r in purpose.rules))
    theirs = (
        any(each.creates_vgpus for each in spec.operands) or key in node.labels.keys() - node.owned
    )
    if VGPU in asked and not theirs:
        label = node.labels.get(names.VGPU_CONFIG, "")
        if shown := _config_state(gpu_node, "vGPU", purpose.vgpu, label, state):
            labels[key] = shown
    return labels


def _config_state(
    gpu_node: GPUNodeRecord,
    kind: str,
    request: VendorRequest | VgpuRequest,
    label: str,
    state: State,
) -> str:
    """Return the state of one vendor's config, given the node's label for it. Empty: none."""
    spec, report = gpu_node.spec, gpu_node.status or Report()
    # Without a policy the spec is frozen, and no longer follows the label.
    is_current = label.lower() == request.config.lower() if label else not request.labelled
    if not (spec.refusal or is_current):
        return "pending"
    overridden = spec.purpose.override_warning(kind, request.config) in report.warnings
    if state == "success" and overridden:
        return "failed" if label else ""  # a default is there to be overridden
    return state


def _vendor_states(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, state: State
) -> dict[str, str]:
    """Return the state label of each vendor's request that applies here. Empty: to be removed."""
    if gpu_node is None:
        return {}
    spec, report, found = gpu_node.spec, gpu_node.status or Report(), {}
    settled = find_condition(report.conditions, names.SETTLED)
    nvidia = {"pending": "rebooting"} if settled and settled.reason == names.REBOOTING else {}
    for vendor, kind, label, key, request, spelling in (
        ("nvidia", "MIG", names.MIG_CONFIG, names.MIG_CONFIG_STATE, spec.purpose.mig, nvidia),
        (
            "amd",
            "partition",
            names.PARTITION_CONFIG,
            names.PARTITION_CONFIG_STATE,
            spec.purpose.partitions,
            _AMD,
        ),
    ):
        asked = node.labels.get(label, "")
        # Until the GPUs are known, a label that is already there is the only sign of them.
        if (asked or request.config) and (
            report.has(vendor) if report.gpus else key in node.labels
        ):
            shown = _config_state(gpu_node, kind, request, asked, state)
            if shown == "success" and report.has_none_for_containers(vendor):
                shown = "failed" if asked and request.config != names.MIG_OFF else ""
            found[key] = spelling.get(shown, shown)
    return found


def _descriptive_labels(node: NodeRecord, report: Report | None) -> dict[str, str]:
    """With no fresh word, the labels stay: a restart must not make selectors flicker."""
    wanted = node.labels if report is None or report.labels is None else report.labels
    return {
        key: value
        for key, value in wanted.items()
        if names.is_descriptive(key) and names.is_valid_label(key, value)
        if key in node.owned or key not in node.labels  # or else it is somebody else's
    }


def _unanswered(
    node: NodeRecord, report: Report | None, agent_ready: bool
) -> tuple[Condition, ...]:
    own = find_condition(report.conditions, names.GPU_READY) if report else None
    if own and own.reason in (names.HOST_UNREADABLE, names.KUBELET_UNREACHABLE):
        reason, message = own.reason, own.message  # the very reason that the pod is not ready
    elif agent_ready:
        reason, message = names.NO_REPORT, "waiting for the agent to report on this boot"
    else:
        reason = names.NO_AGENT
        message = "waiting for this node's gpusteward-agent pod to be ready; see its events and log"
    degraded = find_condition(node.conditions, names.GPU_DEGRADED)
    return condition(names.GPU_READY, False, reason, message), *filter(None, [degraded])


def condition_events(before: Sequence[Condition], after: Sequence[Condition]) -> Iterator[Event]:
    """Tell of a change for the better or the worse, but not of each step on the way up."""
    for new in after:
        old = find_condition(before, new.type)
        held = old is not None and old.holds
        if new.type == names.GPU_READY and new.holds != held:
            yield Event(held, "GPUNotReady" if held else "GPUReady", new.message)
        elif new.type == names.GPU_DEGRADED and new.holds:
            if old is None or old.message != new.message:
                yield Event(True, "GPUDegraded", new.message)
        elif new.type == names.GPU_DEGRADED and held:
            yield Event(False, "GPURecovered", new.message)
