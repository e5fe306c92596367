"""Postpones the work on the GPUs of a vendor whose own DRA driver is there. No I/O.

Such a driver does not say which GPU a pod has, so all of its vendor's GPUs count as in use.
`vendors` has, for each such vendor, the sentence that says so.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from msgspec import structs

from gpusteward.agent.model import NodeState
from gpusteward.agent.plan.planner import Plan, needing_idle_gpus
from gpusteward.api.steps import Step
from gpusteward.vendors.driver_registry import DRIVERS


def left_to_vendor(node: NodeState, vendors: Mapping[str, str]) -> dict[str, str]:
    """Return, by address, why each GPU is left to its vendor's DRA driver."""
    return {g.address: vendors[g.vendor.name] for g in node.gpus if g.vendor.name in vendors}


def postpone_steps(plan: Plan, without_repairs: Plan, vendors: Mapping[str, str]) -> Plan:
    """Move the steps that must wait for the vendors' DRA drivers to go into `postponed`."""
    if not any(gpu.vendor in vendors for gpu in plan.inputs.gpus):
        return plan
    postponed = [step for step in plan.steps if _must_wait(step, without_repairs, vendors)]
    steps = [step for step in plan.steps if step not in postponed]
    changing = {step.vendor for step in needing_idle_gpus(steps)}
    waiting = {s.vendor for s in without_repairs.steps if _must_wait(s, without_repairs, vendors)}
    # The steps for operands and services belong to no vendor. Drop what only postponed ones need.
    unchanged = {
        operand.name
        for operand in plan.inputs.operands
        if any(map(operand.concerns, waiting)) and not any(map(operand.concerns, changing))
    }
    steps = [kept for step in steps if (kept := _without_operands(step, unchanged))]
    if not any(DRIVERS[vendor].stops_services for vendor in changing):
        stopped = plan.inputs.stopped_services
        unneeded = ("StopServices",) if stopped else ("StopServices", "StartServices")
        steps = [step for step in steps if step.action not in unneeded]
    repair = plan.repair and any(step.disruptive for step in steps)
    return replace(plan, steps=tuple(steps), repair=repair, postponed=tuple(postponed))


def _must_wait(step: Step, plan: Plan, vendors: Mapping[str, str]) -> bool:
    """Whether a step would disturb the GPUs of a vendor whose DRA driver is there."""
    if step.vendor not in vendors:
        return step.action == "Reboot"
    if step.action == "StartDriver":  # the vendor's DRA driver needs a kernel driver too
        actions = {other.action for other in plan.steps if other.vendor == step.vendor}
        return not actions.isdisjoint(("StopDriver", "ClearDriver"))
    if step.action == "Retire":  # excluding a free GPU is how it is handed over for good
        gpus = (gpu for gpu in plan.inputs.gpus if gpu.address in step.gpus)
        is_held = any(device.holders for gpu in gpus for device in gpu.devices)
        return is_held or plan.targets[step.gpus[0]].mode is not None
    return True


def _without_operands(step: Step, names: Collection[str]) -> Step | None:
    """Return a step less these operands. None if it was only for them."""
    if step.action not in ("StopOperands", "StartOperands"):
        return step
    operands = tuple(name for name in step.operands if name not in names)
    verb = "stop" if step.action == "StopOperands" else "start"
    text = f"{verb} operand {', '.join(operands)}"
    return structs.replace(step, text=text, operands=operands) if operands else None
