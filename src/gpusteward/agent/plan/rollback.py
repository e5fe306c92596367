"""Gives a canary's GPUs their old layouts back when it returns to its last good revision. No I/O.

A request that names no layout leaves a GPU as it is found. Returning to such a request would leave
the harmful layout in place, so the old layouts are noted when the trial begins.
"""

from collections import Counter

import msgspec
from msgspec.structs import replace

from gpusteward.agent.checkpoint import AppliedState, BeforeTrial
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.serving import plan_node
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import Mig, Partition
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.profile import CONTAINER, VGPU, Rule, Selector, Sriov
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.driver_registry import DRIVERS


def plan_with_rollback(
    spec: NodeSpec, observed: Observed, applied: AppliedState
) -> tuple[NodeState, Plan, AppliedState]:
    """Return the GPUs with their serving configs, the plan, and the new applied state.

    `plan_node` makes these. After a rollback, it first plans the layouts from before the trial.
    """
    before, last_good, stale = applied.before_trial, spec.rollout.last_good, observed.node.stale
    if before and spec.purpose == before.desired and not spec.refusal:
        pinned = replace(spec.purpose, rules=(*before.layouts, *spec.purpose.rules))
        node, plan, restoring = plan_node(replace(spec, purpose=pinned), observed, applied)
        if stale or (plan.steps and not plan.refusal):
            return node, plan, restoring
        before = None
    node, plan, applied = plan_node(spec, observed, applied)
    if last_good is None:
        # A label that leaves no device is obeyed, and taking it off is to undo it all the same.
        emptied = stale or any(target.empty for target in plan.targets.values())
        before = before if emptied else None
    elif last_good.revision.purpose == spec.purpose:
        before = None
    elif not stale and (before is None or before.desired != last_good.revision.purpose):
        desired = last_good.revision.purpose
        rules = (_rule_with_present_layout(gpu, desired) for gpu in plan.inputs.gpus)
        before = BeforeTrial(desired, tuple(filter(None, rules)))
    return node, plan, replace(applied, before_trial=before)


def _rule_with_present_layout(gpu: GPUStatus, desired: DesiredConfig) -> Rule | None:
    """Return the GPU's rule with its present layout spelt out, unless the rule has one already."""
    rule = first_rule(desired.rules, gpu) or Rule()
    pinned, sriov = rule, rule.sriov or Sriov()
    if rule.exclude or gpu.pci.parent or gpu.pci.lost:
        return None
    if gpu.mode == CONTAINER and gpu.mig and not rule.mig:
        devices = Counter(instance.profile for instance in gpu.slices)
        pinned = replace(rule, mig=Mig(gpu.mig.enabled, dict(devices)))
    elif gpu.mode == CONTAINER and gpu.partition and gpu.partition.compute:
        modes = {"compute": gpu.partition.compute, "memory": gpu.partition.memory or None}
        pinned = replace(rule, partition=msgspec.convert(modes, Partition))
    elif gpu.mode == VGPU and desired.vgpu.rules and not first_rule(desired.vgpu.rules, gpu):
        pinned = replace(rule, vgpu=rule.vgpu or gpu.vgpus)
    elif DRIVERS[gpu.vendor].sets_vfs and gpu.pci.max_vfs and sriov.vfs is None:
        pinned = replace(rule, sriov=replace(sriov, vfs=gpu.pci.vfs))
    return None if pinned == rule else replace(pinned, select=Selector(address=(gpu.address,)))
