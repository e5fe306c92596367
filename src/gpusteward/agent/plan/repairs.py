"""Puts repairs and drains into the plan, so that they go the way of every other change. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from gpusteward.agent.health.escalation import driver_operands, reload_scope, reset_scope
from gpusteward.agent.model import Gpu
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.plan.planner import Plan, in_order, plan_change
from gpusteward.api.change import Step
from gpusteward.api.health import RepairAction


def with_repairs(
    now: Assignment,
    orders: Mapping[str, RepairAction],
    drained: Collection[str],
    reboot_for: str,
    *,
    change_begun: bool,
) -> Plan:
    """Return the plan with its repairs. `orders` is by address.

    `reboot_for` names what else needs a reboot.
    """

    def ordering(remedy: RepairAction) -> list[Gpu]:
        return [card for card in now.picture.cards if orders.get(card.address) == remedy]

    mends = [
        Step("MendNodes", f"mend the modules and nodes of {_titles(own)}", vendor, _addresses(own))
        for vendor, own in _by_vendor(ordering("MendNodes"))
    ]
    if reboot_for := reboot_for or _titles(ordering("Reboot")):
        everything = _addresses(now.picture.cards)
        reboot = Step("Reboot", f"reboot the node for {reboot_for}", "", everything, True)
        return replace(now.plan, steps=(*mends, reboot), repair=True)

    held = {gpu.address for gpu in now.inventory.gpus if any(d.holders for d in gpu.devices)}
    drains = [
        Step("Drain", f"drain {card.title}", card.vendor.name, (card.address,), True)
        for card in now.picture.cards
        if card.address in held and card.address in drained
    ]
    restarts = {
        operand: f"to repair {_titles(own)}"
        for vendor, own in _by_vendor(ordering("RestartDriver"))
        for operand in driver_operands(now, vendor)
    }
    reloads = list(_reloads(ordering("RestartDriver"), now))
    resets = list(_resets(ordering("ResetGPU"), now))
    if idle := [step for step in resets if held.isdisjoint(step.gpus)]:
        return _ahead(_merged(now, [*mends, *idle], {}), idle)
    if resets and now.plan.disrupted and not (change_begun or restarts or reloads):
        return _ahead(_merged(now, [*mends, *resets], {}), resets)
    if mends or drains or restarts or reloads or resets:
        plan = _merged(now, [*mends, *drains, *reloads, *resets], restarts)
        return replace(plan, repair=bool(restarts or reloads or resets))
    return now.plan


def _merged(now: Assignment, steps: Sequence[Step], restarts: Mapping[str, str]) -> Plan:
    plan, node = now.plan, now.inventory
    if plan.purpose is None:
        return replace(plan, steps=in_order([*plan.steps, *steps]))
    node = replace(node, repairs=steps, restarts=restarts)
    return replace(plan, steps=plan_change(node, plan.purpose).steps)


def _ahead(plan: Plan, resets: Sequence[Step]) -> Plan:
    """Keep only the resets, so that they do not wait for the pods of other GPUs."""
    gpus = {address for step in resets for address in step.gpus}
    steps = (
        step
        for step in plan.steps
        if step.action in ("MendNodes", "StopOperands", "ResetGPU")
        or (step.action == "StopDaemon" and gpus.issuperset(step.gpus))
    )
    return replace(plan, steps=tuple(steps), repair=True, ahead=True)


def _resets(cards: Sequence[Gpu], now: Assignment) -> Iterator[Step]:
    covered: set[str] = set()
    for card in cards:
        if card.address not in covered:
            _, *others = scope = reset_scope(card, now)
            covered.update(_addresses(scope))
            stopped = [
                other
                for other in now.picture.cards
                if other.mode and other.address in card.gpu.reset_stops
            ]
            text = f"reset {card.title}"
            text += f", and with it {_titles(others)}" if others else ""
            text += f", which stops compute on {_titles(stopped)}" if stopped else ""
            yield Step(
                "ResetGPU",
                text,
                card.vendor.name,
                _addresses([*scope, *stopped]),
                disruptive=True,
                bystanders=_addresses(stopped),
            )


def _reloads(cards: Sequence[Gpu], now: Assignment) -> Iterator[Step]:
    """A driver that no operand brings is restarted by reloading the host's module."""
    planned = {step.vendor for step in now.plan.steps if step.action == "ReloadDriver"}
    for vendor, own in _by_vendor(cards):
        scope = reload_scope(own[0], now)
        if scope and vendor not in planned and not driver_operands(now, vendor):
            text = f"reload {scope[0].gpu.function.driver} to repair {_titles(own)}"
            yield Step("ReloadDriver", text, vendor, _addresses(scope), disruptive=True)


def _by_vendor(cards: Sequence[Gpu]) -> Iterator[tuple[str, list[Gpu]]]:
    for vendor in dict.fromkeys(card.vendor.name for card in cards):
        yield vendor, [card for card in cards if card.vendor.name == vendor]


def _addresses(cards: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(card.address for card in cards)


def _titles(cards: Sequence[Gpu]) -> str:
    return ", ".join(card.title for card in cards)
