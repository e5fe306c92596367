"""What the agent leaves undone on the GPUs of a vendor whose own DRA driver is there. No I/O.

Such a driver does not say which GPU a pod has, so all of its vendor's GPUs count as in use.
"""

import dataclasses
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from gpusteward.agent.model import NodeState
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.plan.planner import Plan, writing
from gpusteward.api.change import Step
from gpusteward.api.health import Repairs
from gpusteward.api.meta import clip
from gpusteward.vendors.drivers import DRIVERS

# By vendor: why its GPUs are its DRA driver's.
Rivals = Mapping[str, str]


def rival_gpus(picture: NodeState, rivals: Rivals) -> dict[str, str]:
    """Return, by address, why each GPU is a rival's."""
    cards = (card for card in picture.cards if card.vendor.name in rivals)
    return {card.address: rivals[card.vendor.name] for card in cards}


def without_rivals(picture: NodeState, rivals: Rivals) -> NodeState:
    cards = tuple(card for card in picture.cards if card.vendor.name not in rivals)
    return dataclasses.replace(picture, cards=cards)


def postpone_steps(
    assignment: Assignment, plan: Plan, rivals: Rivals
) -> tuple[Plan, tuple[Step, ...]]:
    """Return the plan that may be followed now, and the steps that wait for the rivals to go.

    `plan` is the assignment's own, with the repairs of the other GPUs.
    """
    if not rival_gpus(assignment.picture, rivals):
        return plan, ()
    postponed = [step for step in plan.steps if _must_wait(step, assignment, rivals)]
    steps = [step for step in plan.steps if step not in postponed]
    changing = {step.vendor for step in writing(steps)}
    waiting = {s.vendor for s in assignment.plan.steps if _must_wait(s, assignment, rivals)}

    # These steps belong to no vendor. Drop what only the postponed ones need.
    unchanged = {
        operand.name
        for operand in assignment.inventory.operands
        if any(map(operand.concerns, waiting)) and not any(map(operand.concerns, changing))
    }
    steps = [kept for step in steps if (kept := _without_operands(step, unchanged))]
    if not any(DRIVERS[vendor].layout_field == "partition" for vendor in changing):
        stopped = assignment.found.stopped_services
        unneeded = ("StopServices",) if stopped else ("StopServices", "StartServices")
        steps = [step for step in steps if step.action not in unneeded]
    repair = plan.repair and any(step.disruptive for step in steps)
    return dataclasses.replace(plan, steps=tuple(steps), repair=repair), tuple(postponed)


def _must_wait(step: Step, assignment: Assignment, rivals: Rivals) -> bool:
    if step.vendor not in rivals:
        return step.action == "Reboot"
    if step.action == "StartDriver":  # the rival needs a driver too
        actions = {other.action for other in assignment.plan.steps if other.vendor == step.vendor}
        return not actions.isdisjoint(("StopDriver", "ClearDriver"))
    if step.action == "Retire":  # excluding a free GPU is how it is given to the rival for good
        gpus = (gpu for gpu in assignment.inventory.gpus if gpu.address in step.gpus)
        is_held = any(device.holders for gpu in gpus for device in gpu.devices)
        return is_held or assignment.plan.targets[step.gpus[0]].mode is not None
    return True


def _without_operands(step: Step, names: Collection[str]) -> Step | None:
    if step.action not in ("StopOperands", "StartOperands"):
        return step
    operands = tuple(name for name in step.operands if name not in names)
    verb = "stop" if step.action == "StopOperands" else "start"
    text = f"{verb} operand {', '.join(operands)}"
    return replace(step, text=text, operands=operands) if operands else None


def postpone_repairs(repairs: Mapping[str, Repairs], gpus: Mapping[str, str]) -> dict[str, Repairs]:
    """Say that the remedies of a rival's `gpus` wait, so that no other node waits for them."""
    return {
        address: replace(record, stage=None, outlook=clip(f"nothing is done, as {gpus[address]}"))
        if address in gpus and record.stage in ("Pending", "Trying")
        else record
        for address, record in repairs.items()
    }
