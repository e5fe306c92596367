"""Adds repairs and drains to the plan, so that they go the way of every other change. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.plan.planner import Plan, in_order, plan_change
from gpusteward.api.health import RepairAction
from gpusteward.api.steps import Step


class DueRepairs(NamedTuple):
    """What remediation asks of the planner."""

    actions: Mapping[str, RepairAction]  # by address
    drained: Collection[str]  # the addresses of the GPUs that an administrator has drained
    reboot_for: str  # names what else needs a reboot


def with_repairs(plan: Plan, node: NodeState, due: DueRepairs, *, change_begun: bool) -> Plan:
    """Return the plan with the steps of these repairs. A reboot replaces all other steps."""

    def needing(action: RepairAction) -> list[Gpu]:
        return [gpu for gpu in node.gpus if due.actions.get(gpu.address) == action]

    mends = [
        Step(
            "MendNodes", f"mend the modules and nodes of {_titles(gpus)}", vendor, _addresses(gpus)
        )
        for vendor, gpus in _by_vendor(needing("MendNodes"))
    ]
    if reboot_for := due.reboot_for or _titles(needing("Reboot")):
        text = f"reboot the node for {reboot_for}"
        reboot = Step("Reboot", text, gpus=_addresses(node.gpus), disruptive=True)
        return replace(plan, steps=(*mends, reboot), repair=True)

    held = {gpu.address for gpu in plan.inputs.gpus if any(d.holders for d in gpu.devices)}
    drains = [
        Step("Drain", f"drain {gpu.title}", gpu.vendor.name, (gpu.address,), disruptive=True)
        for gpu in node.at(held.intersection(due.drained))
    ]
    restarts = {
        operand: f"to repair {_titles(gpus)}"
        for vendor, gpus in _by_vendor(needing("RestartDriver"))
        for operand in plan.inputs.running_drivers(vendor)
    }
    reloads = list(_reloads(needing("RestartDriver"), node, plan))
    resets = list(_resets(needing("ResetGPU"), node))
    if idle := [step for step in resets if held.isdisjoint(step.gpus)]:
        return _resets_first(_merged(plan, [*mends, *idle], {}), idle)
    if resets and plan.disrupted and not (change_begun or restarts or reloads):
        return _resets_first(_merged(plan, [*mends, *resets], {}), resets)
    if mends or drains or restarts or reloads or resets:
        merged = _merged(plan, [*mends, *drains, *reloads, *resets], restarts)
        return replace(merged, repair=bool(restarts or reloads or resets))
    return plan


def reset_scope(gpu: Gpu, node: NodeState) -> list[Gpu]:
    """Return the GPU, and after it all that its reset takes with it."""
    physical = [gpu, *(other for other in node.at(gpu.reset_with) if other is not gpu)]
    addresses = _addresses(physical)
    return physical + [other for other in node.gpus if other.pci.parent in addresses]


def reload_scope(gpu: Gpu, node: NodeState) -> list[Gpu]:
    """Return the GPUs that a reload of this one's driver stops; none if it is not on its driver."""
    driver = gpu.function.driver
    on_driver = [other for other in node.gpus if other.function.driver == driver]
    return on_driver if driver in gpu.vendor.drivers else []


def _merged(plan: Plan, steps: Sequence[Step], restarts: Mapping[str, str]) -> Plan:
    """Plan again with the repairs as an input, since they too stop operands and daemons."""
    if plan.desired is None:
        return replace(plan, steps=in_order([*plan.steps, *steps]))
    inputs = replace(plan.inputs, repairs=steps, restarts=restarts)
    return replace(plan, steps=plan_change(inputs, plan.desired).steps)


def _resets_first(plan: Plan, resets: Sequence[Step]) -> Plan:
    """Keep only the resets and what they need, so that they wait for no other GPU's pods."""
    addresses = {address for step in resets for address in step.gpus}
    steps = (
        step
        for step in plan.steps
        if step.action in ("MendNodes", "StopOperands", "ResetGPU")
        or (step.action == "StopDaemon" and addresses.issuperset(step.gpus))
    )
    return replace(plan, steps=tuple(steps), repair=True, resets_first=True)


def _resets(gpus: Sequence[Gpu], node: NodeState) -> Iterator[Step]:
    covered: set[str] = set()
    for gpu in gpus:
        if gpu.address in covered:
            continue
        _, *others = scope = reset_scope(gpu, node)
        covered.update(_addresses(scope))
        stopped = [other for other in node.at(gpu.reset_stops) if other.config.mode]
        text = f"reset {gpu.title}"
        text += f", and with it {_titles(others)}" if others else ""
        text += f", which stops compute on {_titles(stopped)}" if stopped else ""
        yield Step(
            "ResetGPU",
            text,
            gpu.vendor.name,
            _addresses([*scope, *stopped]),
            disruptive=True,
            bystanders=_addresses(stopped),
        )


def _reloads(failed: Sequence[Gpu], node: NodeState, plan: Plan) -> Iterator[Step]:
    """Restart each driver that no operand brings, by reloading the host's module."""
    planned = {step.vendor for step in plan.steps if step.action == "ReloadDriver"}
    for vendor, gpus in _by_vendor(failed):
        scope = reload_scope(gpus[0], node)
        if scope and vendor not in planned and not plan.inputs.running_drivers(vendor):
            text = f"reload {scope[0].function.driver} to repair {_titles(gpus)}"
            yield Step("ReloadDriver", text, vendor, _addresses(scope), disruptive=True)


def _by_vendor(gpus: Sequence[Gpu]) -> Iterator[tuple[str, list[Gpu]]]:
    for vendor in dict.fromkeys(gpu.vendor.name for gpu in gpus):
        yield vendor, [gpu for gpu in gpus if gpu.vendor.name == vendor]


def _addresses(gpus: Sequence[Gpu]) -> tuple[str, ...]:
    return tuple(gpu.address for gpu in gpus)


def _titles(gpus: Sequence[Gpu]) -> str:
    return ", ".join(gpu.title for gpu in gpus)
