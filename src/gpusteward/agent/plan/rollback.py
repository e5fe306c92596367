"""Gives a canary's GPUs their old layouts back when it returns to its last good revision. No I/O.

A request that names no layout leaves a GPU as it is found. Returning to such a request would leave
the harmful layout in place, so the old layouts are noted when the trial begins.
"""

import dataclasses
from collections import Counter

import msgspec
from msgspec.structs import replace

from gpusteward.agent.checkpoint import BeforeTrial, Course
from gpusteward.agent.model import NodeState
from gpusteward.agent.plan.assign import Assignment, Tenancy, assign
from gpusteward.api.change import DesiredConfig
from gpusteward.api.mig import Mig
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.partition import Partition
from gpusteward.api.profile import CONTAINER, VGPU, Rule, Selector, Sriov
from gpusteward.api.rules import first_rule
from gpusteward.vendors.drivers import DRIVERS


def assign_with_rollback(
    found: NodeState, spec: NodeSpec, course: Course, tenancy: Tenancy
) -> Assignment:
    """Do as `assign`, but first restore the layouts that an abandoned trial has changed."""
    before, last_good = course.before_trial, spec.rollout.last_good
    if before and spec.purpose == before.purpose and not spec.refusal:
        pinned = replace(spec.purpose, rules=(*before.layouts, *spec.purpose.rules))
        now = assign(found, replace(spec, purpose=pinned), course, tenancy)
        if found.stale or (now.plan.steps and not now.plan.refusal):
            return now
        before = None
    now = assign(found, spec, course, tenancy)
    if last_good is None:
        # A label that leaves no device is obeyed, and taking it off is to undo it all the same.
        emptied = found.stale or any(target.empty for target in now.plan.targets.values())
        before = before if emptied else None
    elif last_good.revision.purpose == spec.purpose:
        before = None
    elif not found.stale and (before is None or before.purpose != last_good.revision.purpose):
        desired = last_good.revision.purpose
        rules = (_as_it_is(gpu, desired) for gpu in now.inventory.gpus)
        before = BeforeTrial(desired, tuple(filter(None, rules)))
    return dataclasses.replace(now, course=replace(now.course, before_trial=before))


def _as_it_is(gpu: GPUStatus, desired: DesiredConfig) -> Rule | None:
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
    elif DRIVERS[gpu.vendor].layout_field == "sriov" and gpu.pci.max_vfs and sriov.vfs is None:
        pinned = replace(rule, sriov=replace(sriov, vfs=gpu.pci.vfs))
    return None if pinned == rule else replace(pinned, select=Selector(address=(gpu.address,)))
