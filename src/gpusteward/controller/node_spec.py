"""Resolves a Node's labels, the policy and the profiles to the spec that they request. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from gpusteward.api.conditions import GPU_READY, NO_GPU, find_condition
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.labels import (
    DEPLOY_PREFIX,
    MODE_LABEL,
    PAUSED_LABEL,
    PRESENT_LABEL,
    PROFILE_LABEL,
)
from gpusteward.api.meta import clip
from gpusteward.api.node import NodeSpec
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import MODES, Mode, Rule
from gpusteward.config.formats import Sources, unknown_name
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.render import enabled_operands
from gpusteward.controller.vendor_configs import apply_vendor_configs
from gpusteward.vendors.registry import BUILT_IN_OPERANDS, MANIFESTS

Profiles = Mapping[str, tuple[Rule, ...]]  # the rules of each GPUProfile, by name

_SHARING_DAEMONS = [name for name, operand in BUILT_IN_OPERANDS.items() if operand.use.runs_daemons]


class Role(Enum):
    """Whether a node is managed, and so has a GPUNode; or why it is not."""

    MANAGED = auto()  # has GPUs, or has yet to be looked at
    WITHOUT_GPU = auto()  # the agent found none in this boot
    EXCLUDED = auto()  # an administrator's present=false, a virtual node, or not Linux
    UNSELECTED = auto()  # outside the policy's nodeSelector


@dataclass(frozen=True)
class Catalog:
    """The cluster-wide inputs of every node's spec: all that a node's labels can refer to."""

    policy: PolicySpec | None = None
    profiles: Profiles = field(default_factory=dict)
    sources: Sources = field(default_factory=dict)  # the vendors' configs, from ConfigMaps
    operands: tuple[OperandUse, ...] = ()
    drivers: Mapping[str, str] = field(default_factory=dict)  # each driver operand's revision


class _BadLabelError(Exception):
    pass


def role(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, policy: PolicySpec | None = None
) -> Role:
    """Return a node's role. Without `policy`, the nodeSelector is not taken into account."""
    marked_absent = node.labels.get(PRESENT_LABEL) == "false"
    if not node.linux or node.is_virtual or (marked_absent and PRESENT_LABEL not in node.owned):
        return Role.EXCLUDED
    if policy and not node.is_selected_by(policy):
        return Role.UNSELECTED
    if marked_absent and node.absent_in_boot == node.boot_id:
        return Role.WITHOUT_GPU
    report = gpu_node.status if gpu_node else None
    if report and report.boot_id == node.boot_id:
        ready = find_condition(report.conditions, GPU_READY)
        if ready and ready.reason == NO_GPU:
            return Role.WITHOUT_GPU
    return Role.MANAGED


def requested_spec(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, catalog: Catalog
) -> NodeSpec | None:
    """Return what the policy and the labels ask of a node, before a rollout holds any of it back.

    Without a policy a node is frozen as it is, and a new node is asked nothing. With a label that
    cannot be followed it keeps its present configuration, and `refusal` says why.
    """
    policy, stored = catalog.policy, gpu_node.spec if gpu_node else NodeSpec()
    paused = is_paused(node)
    if policy is None:
        frozen = replace(stored, runtime=node.runtime, paused=paused, orders=node.orders)
        return frozen if gpu_node else None
    try:
        config, refusal = _desired_config(node, policy, catalog.profiles), ""
        config, notes = apply_vendor_configs(config, node.labels, policy, catalog.sources)
    except _BadLabelError as error:
        config, refusal, notes = stored.purpose, clip(str(error)), ()
    vendor_fields = {
        name: value
        for vendor in MANIFESTS
        if vendor.spec_fields
        for name, value in vendor.spec_fields(policy).items()
    }
    return NodeSpec(
        **vendor_fields,
        runtime=node.runtime,
        probe_interval=policy.validation.interval,
        startup_taint=policy.validation.taint_key,
        keep_tainted=policy.validation.taint,
        between_tenants=policy.validation.between_tenants,
        isolate_tenants=policy.validation.isolate_tenants,
        checks=policy.validation.checks,
        healing=policy.healing,
        orders=node.orders,
        resource_names=policy.resource_names,
        purpose=config,
        refusal=refusal,
        notes=(*_overridden_modes(node.labels), *_drivers_turned_off(node, policy), *notes),
        paused=paused,
        observe_only=policy.observe_only,
        operands=tuple(_operands(node, stored, catalog.operands)),
        rollout=stored.rollout,
        held_remedies=stored.held_remedies,
        deployed=stored.deployed,
        builds=stored.builds,
        grant=stored.grant,
    )


def is_paused(node: NodeRecord) -> bool:
    return node.labels.get(PAUSED_LABEL, "false").lower() != "false"


def profile_of(labels: Mapping[str, str], policy: PolicySpec) -> str:
    """Return the name of a node's GPUProfile; empty if it has none."""
    return labels.get(PROFILE_LABEL) or policy.default_profile


def _desired_config(node: NodeRecord, policy: PolicySpec, profiles: Profiles) -> DesiredConfig:
    """Return what the labels and the policy ask for, but for the vendors' named configs.

    Raises _BadLabelError.
    """
    labels = node.labels
    mode = _mode(labels, MODE_LABEL)
    vendor_modes = {
        vendor.name: vendor_mode
        for vendor in MANIFESTS
        if not mode and (vendor_mode := _mode(labels, vendor.mode_label))
    }
    profile = profile_of(labels, policy)
    if profile and profile not in profiles:
        source = PROFILE_LABEL if labels.get(PROFILE_LABEL) else "the policy's defaultProfile"
        raise _BadLabelError(unknown_name(source, profile, "GPUProfile", profiles))
    opt_outs = (node_labels.opt_out(node, name) for name in _SHARING_DAEMONS)
    desired = DesiredConfig(
        mode=mode or policy.default_mode or None,
        vendor_modes=vendor_modes,
        profile=profile,
        rules=profiles.get(profile, ()),
        profile_is_default=bool(profile) and not labels.get(PROFILE_LABEL),
        default_allocation=policy.allocation,
        mps_opt_out=next(filter(None, opt_outs), ""),
    )
    for vendor in MANIFESTS:
        if vendor.apply_policy:
            desired = vendor.apply_policy(desired, policy)
    return desired


def _mode(labels: Mapping[str, str], key: str) -> Mode | None:
    value = labels.get(key)
    if value and value not in MODES:
        raise _BadLabelError(unknown_name(key, value, "mode", MODES))
    return next((mode for mode in MODES if mode == value), None)


def _operands(
    node: NodeRecord, stored: NodeSpec, operands: Sequence[OperandUse]
) -> Iterator[OperandUse]:
    """Yield the operands that the node's deploy labels leave to the agent, or that run.

    A driver that a label turns off is retired until it has left. For a sharing daemon that label
    is part of the DesiredConfig. Either way it makes a new revision, and so is staged.
    """
    for use in operands:
        if node.may_set(DEPLOY_PREFIX + use.name):
            yield use
        elif use.is_needed_by_pods and node_labels.is_pinned(node, use.name):
            yield replace(use, pinned=True)
        elif use.runs_daemons:
            yield use
        elif use.role == "Driver" and use.name in (*node_labels.kept(node), *stored.deployed):
            yield replace(use, retired=True, opt_out=node_labels.opt_out(node, use.name))


def _overridden_modes(labels: Mapping[str, str]) -> Iterator[str]:
    """Yield a note for each vendor's mode label that our own mode label overrides."""
    for vendor in MANIFESTS:
        ours, theirs = labels.get(MODE_LABEL), labels.get(vendor.mode_label)
        if ours and theirs and ours != theirs:
            yield f"{MODE_LABEL}={ours} overrides {vendor.mode_label}={theirs}"


def _drivers_turned_off(node: NodeRecord, policy: PolicySpec) -> Iterator[str]:
    """Yield a note for each enabled driver that a label of the node turns off."""
    for name in sorted(policy.operands):
        label = node_labels.opt_out(node, name)
        if label and (use := enabled_operands(policy).get(name)) and use.role == "Driver":
            yield f"the label {label} turns operand {name} off"
