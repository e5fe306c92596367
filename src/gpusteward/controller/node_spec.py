"""Which nodes have a GPUNode, and what is asked of each. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.change import DesiredConfig, OperandUse
from gpusteward.api.meta import clip, find_condition
from gpusteward.api.node import NodeSpec
from gpusteward.api.operand import MPS_DAEMON
from gpusteward.api.policy import Extras, PolicySpec
from gpusteward.api.profile import MODES, Mode, Rule
from gpusteward.config.formats import Sources
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.render import enabled_operands
from gpusteward.controller.vendor_configs import apply_vendor_configs, unknown

RuleSets = Mapping[str, tuple[Rule, ...]]


class Role(Enum):
    MANAGED = auto()  # has GPUs, or has yet to be looked at
    WITHOUT_GPU = auto()  # the agent found none in this boot
    EXCLUDED = auto()  # an administrator's present=false, a virtual node, or not Linux
    UNSELECTED = auto()  # outside the policy's nodeSelector


@dataclass(frozen=True)
class Catalog:
    """All that a node's labels can refer to."""

    policy: PolicySpec | None = None
    profiles: RuleSets = field(default_factory=dict)
    sources: Sources = field(default_factory=dict)
    operands: tuple[OperandUse, ...] = ()
    drivers: Mapping[str, str] = field(default_factory=dict)  # the revision of each one's settings


class _BadLabelError(Exception):
    pass


def role(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, policy: PolicySpec | None = None
) -> Role:
    marked_absent = node.labels.get(names.PRESENT) == "false"
    if not node.linux or node.is_virtual or (marked_absent and names.PRESENT not in node.owned):
        return Role.EXCLUDED
    if policy and not node.is_selected_by(policy):
        return Role.UNSELECTED
    if marked_absent and node.absent_in_boot == node.boot_id:
        return Role.WITHOUT_GPU
    report = gpu_node.status if gpu_node else None
    if report and report.boot_id == node.boot_id:
        ready = find_condition(report.conditions, names.GPU_READY)
        if ready and ready.reason == names.NO_GPU:
            return Role.WITHOUT_GPU
    return Role.MANAGED


def requested_spec(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, catalog: Catalog
) -> NodeSpec | None:
    """Return what the policy and the labels ask of a node, before any of it is held back.

    Without a policy a node is frozen as it is, and a new node is asked nothing.
    """
    policy, before = catalog.policy, gpu_node.spec if gpu_node else NodeSpec()
    paused = is_paused(node)
    if policy is None:
        frozen = replace(before, runtime=node.runtime, paused=paused, orders=node.orders)
        return frozen if gpu_node else None
    try:
        purpose, refusal = _purpose(node.labels, policy, catalog.profiles), ""
        purpose, notes = apply_vendor_configs(purpose, node.labels, policy, catalog.sources)
    except _BadLabelError as error:
        purpose, refusal, notes = before.purpose, clip(str(error)), ()
    if (opt_out := node_labels.opt_out(node, MPS_DAEMON)) != purpose.mps_opt_out and not refusal:
        purpose = replace(purpose, mps_opt_out=opt_out)
    return NodeSpec(
        injection=policy.nvidia.injection,
        runtime=node.runtime,
        probe_interval=policy.validation.interval,
        startup_taint=policy.validation.taint_key,
        keep_tainted=policy.validation.taint,
        between_tenants=policy.validation.between_tenants,
        isolate_tenants=policy.validation.isolate_tenants,
        checks=policy.validation.checks,
        healing=policy.healing,
        orders=node.orders,
        rdma=policy.nvidia.rdma,
        resource_names=policy.resource_names,
        extras=Extras(*(getattr(policy.intel, each) for each in Extras.__struct_fields__)),
        purpose=purpose,
        refusal=refusal,
        notes=(*_overridden(node.labels), *_drivers_turned_off(node, policy), *notes),
        paused=paused,
        observe_only=policy.observe_only,
        operands=tuple(_operands(node, before, catalog.operands)),
        rollout=before.rollout,
        held_remedies=before.held_remedies,
        deployed=before.deployed,
        builds=before.builds,
        grant=before.grant,
    )


def is_paused(node: NodeRecord) -> bool:
    return node.labels.get(names.PAUSED, "false").lower() != "false"


def profile_of(labels: Mapping[str, str], policy: PolicySpec) -> str:
    return labels.get(names.PROFILE) or policy.default_profile


def _operands(
    node: NodeRecord, before: NodeSpec, operands: Sequence[OperandUse]
) -> Iterator[OperandUse]:
    """Yield the operands that the node's own deploy labels leave to the agent, or that run.

    A driver that a label turns off is retired until it has left. For the MPS daemon the label is
    part of the purpose. Either way it is a revision, and so is staged.
    """
    for use in operands:
        key = names.DEPLOY_PREFIX + use.name
        if key in node.owned or key not in node.labels:
            yield use
        elif use.carries_pods and node_labels.is_pinned(node, use.name):
            yield replace(use, pinned=True)
        elif use.runs_daemons:
            yield use
        elif use.role == "Driver" and use.name in (*node_labels.kept(node), *before.deployed):
            yield replace(use, retired=True, opt_out=node_labels.opt_out(node, use.name))


def _drivers_turned_off(node: NodeRecord, policy: PolicySpec) -> Iterator[str]:
    for name in sorted(policy.operands):
        label = node_labels.opt_out(node, name)
        if label and (use := enabled_operands(policy).get(name)) and use.role == "Driver":
            yield f"the label {label} turns operand {name} off"


def _purpose(labels: Mapping[str, str], policy: PolicySpec, profiles: RuleSets) -> DesiredConfig:
    mode = _mode(labels, names.MODE)
    for_nvidia = None if mode else _mode(labels, names.WORKLOAD_CONFIG)
    profile = profile_of(labels, policy)
    if profile and profile not in profiles:
        source = names.PROFILE if labels.get(names.PROFILE) else "the policy's defaultProfile"
        raise _BadLabelError(unknown(source, profile, "GPUProfile", profiles))
    return DesiredConfig(
        mode=mode or policy.default_mode or None,
        vendor_modes={"nvidia": for_nvidia} if for_nvidia else {},
        profile=profile,
        rules=profiles.get(profile, ()),
        profile_is_default=bool(profile) and not labels.get(names.PROFILE),
        sriov_report=policy.intel.sriov_report,
        default_allocation=policy.allocation,
    )


def _mode(labels: Mapping[str, str], key: str) -> Mode | None:
    value = labels.get(key)
    if value and value not in MODES:
        raise _BadLabelError(unknown(key, value, "mode", MODES))
    return next((mode for mode in MODES if mode == value), None)


def _overridden(labels: Mapping[str, str]) -> tuple[str, ...]:
    ours, theirs = labels.get(names.MODE), labels.get(names.WORKLOAD_CONFIG)
    if ours and theirs and ours != theirs:
        return (f"{names.MODE}={ours} overrides {names.WORKLOAD_CONFIG}={theirs}",)
    return ()
