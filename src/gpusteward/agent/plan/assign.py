"""Joins the picture with the request: which GPUs serve now, and as what. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from gpusteward.agent.checkpoint import AppliedConfig, Course, Refused
from gpusteward.agent.devices.naming import mixed_vendors, present
from gpusteward.agent.devices.replicas import device_holders
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.plan.inputs import PlanInput, Target
from gpusteward.agent.plan.mps import is_set_up
from gpusteward.agent.plan.partitions import SHARING_LOST
from gpusteward.agent.plan.planner import Plan, plan_or_fall_back
from gpusteward.agent.plan.validate import NAME_TAKEN
from gpusteward.agent.plan.vgpus import describe
from gpusteward.api.change import DesiredConfig, Step
from gpusteward.api.node import DeviceStatus, DraSupport, GPUStatus, NodeSpec
from gpusteward.api.profile import CONTAINER, PASSTHROUGH, VGPU, Mode
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors.check_result import fault


@dataclass(frozen=True)
class Assignment:
    found: NodeState  # every GPU with the devices that it has
    picture: NodeState  # only GPUs in service have subjects
    inventory: PlanInput
    plan: Plan
    course: Course


@dataclass(frozen=True)
class Tenancy:
    """What the cluster around a node adds to its picture."""

    pods: Mapping[str, str] = field(default_factory=dict)  # by the kubelet's id that each holds
    claims: Mapping[str, str] = field(default_factory=dict)  # by device id
    dra: DraSupport | None = None


def assign(
    found: NodeState, spec: NodeSpec, course: Course, tenancy: Tenancy | None = None
) -> Assignment:
    tenancy = tenancy or Tenancy()
    before = [_as_last_served(card, course, stale=_stale(card, found)) for card in found.cards]
    inventory = PlanInput(
        [_for_planning(card, tenancy) for card in before],
        found.drivers,
        spec.operands,
        spec.deployed,
        course.operands,
        found.stopped_services,
        found.unsure_services,
        spec.builds,
        course.spoilt,
        dra=tenancy.dra,
    )
    plan, refused = _plan(inventory, spec, course)
    if plan.refusal and plan.refusal.reason == NAME_TAKEN and course.resource_names is not None:
        spec = structs.replace(spec, resource_names=course.resource_names)
    course = structs.replace(course, resource_names=spec.resource_names)

    # The GPUs of a paused node serve by its last request, since some edits take no step.
    applied = _applied(course)
    postponed = spec.paused and bool(applied) and plan.purpose not in (None, applied[0])
    in_force = plan_or_fall_back(inventory, applied[0], "", applied[1:]) if postponed else plan
    assigned = [
        card if postponed and card.in_service else _assigned(card, before, found, in_force)
        for card in before
    ]
    if postponed and not plan.steps:
        plan = replace(plan, steps=tuple(_postponed_steps(assigned, before, found, plan)))

    assigned = [_with_allocation(card, course, in_force) for card in assigned]
    assigned = [_with_shares(card, course, in_force) for card in assigned]
    cards = tuple(_one_device_a_group([_behind_daemon(card) for card in assigned]))
    picture = replace(found, cards=cards, warnings=(*plan.warnings, *found.warnings))
    mixed = mixed_vendors(picture, in_force, course)
    cards = tuple(_shared_by_new_names(card, in_force, mixed) for card in cards)
    picture = present(replace(picture, cards=cards), in_force, spec, mixed)

    served = {
        card.address: course.served[card.address]
        if _stale(card, found) or (card.wiring.lost and card.address in course.served)
        else _service(card, card.mode)
        for card in cards
        if card.in_service and card.mode
    }
    overviews = _overviews(picture, course, held=tenancy.pods)
    course = structs.replace(
        course, served=served, refused=refused, mixed=mixed, overviews=overviews
    )
    if plan.purpose is not None and not (found.stale or plan.steps or postponed):
        # A lost GPU refuses nothing now, and may when it is back. So the older request is kept.
        unsure = any(card.wiring.lost for card in found.cards)
        if unsure and course.reached not in (None, plan.purpose):
            course = structs.replace(course, begun=plan.purpose)
        else:
            course = structs.replace(course, reached=plan.purpose, begun=None)
    return Assignment(found, picture, inventory, plan, course)


def _plan(node: PlanInput, spec: NodeSpec, course: Course) -> tuple[Plan, Refused | None]:
    """Return the plan, and a refusal to remember because its cause is not always in sight.

    Going back to VFIO hides a flaw that only a driver shows, and a reboot ends the instances
    whose sharing was at stake. The request must not be taken up then.
    """
    earlier = _applied(course)
    plan = plan_or_fall_back(node, spec.purpose, spec.refusal, earlier, spec.resource_names)
    actions = {step.action for step in plan.steps}
    if plan.refusal:
        goes_back = course.begun == spec.purpose and "Bind" in actions
        if goes_back or (plan.refusal.reason == SHARING_LOST and plan.purpose is not None):
            return plan, Refused(spec.purpose, plan.refusal.message)
    if course.refused is None or course.refused.purpose != spec.purpose:
        return plan, None
    if plan.refusal:
        return plan, course.refused
    others = [each for each in earlier if each != spec.purpose]
    fallback = plan_or_fall_back(node, spec.purpose, course.refused.message, others)
    coming = any(fallback.targets[gpu.address].mode and not gpu.in_service for gpu in node.gpus)
    return (fallback, course.refused) if coming or "Restore" in actions else (plan, None)


def _applied(course: Course) -> list[DesiredConfig]:
    """Return the requests that the node has been changed for, the latest first."""
    return [desired for desired in (course.begun, course.reached) if desired is not None]


def _postponed_steps(
    assigned: Sequence[Gpu], before: Sequence[Gpu], found: NodeState, plan: Plan
) -> Iterator[Step]:
    """Name what a paused node would begin or cease to offer. These steps are only waited for."""
    for card, as_served in zip(assigned, before, strict=True):
        vendor, gpus = card.vendor.name, (card.address,)
        wanted = _assigned(as_served, before, found, plan).in_service
        if wanted and not card.in_service:
            yield Step("Share", f"offer {card.title}", vendor, gpus)
        elif card.in_service and not wanted:
            yield Step("Retire", f"stop offering {card.title}", vendor, gpus)


def _stale(card: Gpu, found: NodeState) -> bool:
    return card.vendor.name in found.stale


def _setup(card: Gpu) -> str:
    gpu = card.gpu
    if is_vfio(gpu.function.driver):
        return "VFIO"
    if card.vgpus or gpu.driver_mode == VGPU:
        return describe(card.vgpus) if card.vgpus else ""
    # Until a driver has described it, nobody knows whether it is laid out as it should be.
    layout = gpu.layout or ("" if gpu.devices else "unknown")
    return f"{layout} with {card.wiring.vfs} VFs" if card.wiring.vfs else layout


def _service(card: Gpu, mode: Mode) -> AppliedConfig:
    offered = dict(card.shares), card.naming, card.merged, card.allocation, card.on_demand
    return AppliedConfig(mode, _setup(card), *offered)


def _as_last_served(card: Gpu, course: Course, *, stale: bool) -> Gpu:
    claimed, mixed = card.address in course.claimed, card.vendor.name in course.mixed
    card = replace(card, claimed=claimed, mixed=mixed)
    service = course.served.get(card.address)
    if service is None:
        return card
    as_it_was = service.setup == _setup(card) or (service.on_demand and card.gpu.placements)
    if stale or card.wiring.lost or as_it_was:
        card = replace(card, allocation=service.allocation, on_demand=service.on_demand)
        card = replace(card, shares=service.shares, naming=service.naming, merged=service.merged)
        return replace(card, mode=service.mode, in_service=True)
    return card


def _for_planning(card: Gpu, tenancy: Tenancy) -> GPUStatus:
    holders = device_holders(card, tenancy.pods)
    devices = tuple(
        DeviceStatus(
            each.id,
            each.resource,
            healthy=False,
            selector=each.vfio.selector if each.vfio else "",
            names=each.names,
            share=card.share(each),
            holders=holders.get(each.id, ()),
            claim=tenancy.claims.get(each.id, ""),
        )
        for each in card.gpu.devices
    )
    return structs.replace(card.described(), devices=devices)


def _assigned(card: Gpu, cards: Sequence[Gpu], found: NodeState, plan: Plan) -> Gpu:
    target, stale = plan.targets[card.address], _stale(card, found)
    awaits_relative = not card.in_service and _has_relative_to_empty(card, cards, plan)
    if card.in_service and (stale or card.address in plan.touched):
        return card
    card = replace(card, mode=target.mode, in_service=False, left_alone=target.why_not)
    if target.mode is None:
        return replace(card, subjects=())
    if stale:  # until the first survey, what was stored about its devices may yet hold
        waiting = (each for each in card.subjects if found.labels is None and not each.fingerprint)
        return replace(card, subjects=tuple(waiting))
    if not all(step.keeps for step in plan.steps if card.address in step.gpus):
        return _between_setups(card, target)
    if awaits_relative:
        return replace(card, subjects=())
    if card.gpu.driver_mode == VGPU and not (card.gpu.devices or card.gpu.problem):
        return replace(card, mode=None, left_alone="it has been given no vGPUs", subjects=())
    return replace(card, in_service=True)


def _has_relative_to_empty(card: Gpu, cards: Sequence[Gpu], plan: Plan) -> bool:
    """Whether a function's PF, or one of its VFs, still serves and is to be emptied.

    They are the same hardware, so the one that takes over would share it with the other's pods.
    """
    return any(
        other.in_service and other.address in plan.disrupted
        for other in cards
        if other.wiring.parent == card.address or other.address == card.wiring.parent
    )


def _between_setups(card: Gpu, target: Target) -> Gpu:
    """It offers nothing. If it has other vGPUs than it should, its verdict says so."""
    if not card.vgpus or target.vgpus in (None, card.vgpus):
        return replace(card, subjects=())
    message = f"it has {describe(card.vgpus)}, and should have {describe(target.vgpus or {})}"
    problem = fault("driver", "WrongVGPUs", message)
    subjects = (
        replace(each, fingerprint=f"{each.fingerprint}-wrong", problem=problem)
        for each in card.subjects
    )
    return replace(card, subjects=tuple(subjects))


def _with_allocation(card: Gpu, course: Course, plan: Plan) -> Gpu:
    """A GPU that has been offered one way takes a step to be offered another."""
    service = course.served.get(card.address) if card.in_service else None
    source = service or plan.targets[card.address]
    card = replace(card, allocation=source.allocation, on_demand=source.on_demand)
    is_steady = card.on_demand and card.in_service and card.steady
    return replace(card, subjects=card.steady) if is_steady else card


def _with_shares(card: Gpu, course: Course, plan: Plan) -> Gpu:
    """A new device is shared as asked at once. For one that has been offered, that takes a step."""
    if card.mode != CONTAINER:
        return replace(card, shares={}, naming="auto", merged=False)
    terms, service = plan.targets[card.address].terms, course.served.get(card.address)
    earlier = service.shares if service else {}
    devices = [each.device for each in card.subjects if each.device]
    shares = {each.id: earlier.get(each.id) or terms.share(each.names) for each in devices}
    if service and earlier.keys() & shares:
        return replace(card, shares=shares, naming=service.naming, merged=service.merged)
    return replace(card, shares=shares, naming=terms.naming, merged=terms.merges(card.gpu.slices))


def _shared_by_new_names(card: Gpu, plan: Plan, mixed: Collection[str]) -> Gpu:
    """Share a GPU's devices as the config says of their new names, when layouts rename them.

    This evicts nobody: a held device is offered to no other pod until it is free.
    """
    terms = plan.targets[card.address].terms
    old = terms.before_renaming(card.naming, mixed=card.mixed)
    if old == terms or terms.mixed != (card.vendor.name in mixed):
        return card
    renamed = {
        device.id: terms.share(device.names)
        for device in card.gpu.devices
        if card.shares.get(device.id) == old.share(device.names)
    }
    return replace(card, shares={**card.shares, **renamed})


def _behind_daemon(card: Gpu) -> Gpu:
    """A reboot ends a daemon, and a GPU that passed without it would be shared with no limits."""
    if card.mode != CONTAINER or is_set_up(card.gpu.daemon, card.shares.values()):
        return card
    subjects = (each if each.problem else replace(each, fingerprint="") for each in card.subjects)
    return replace(card, subjects=tuple(subjects))


def _overviews(picture: NodeState, course: Course, held: Collection[str]) -> dict[str, str]:
    offered = {overview.device.id: card.vendor.name for card, overview in picture.overviews}
    return {id: vendor for id, vendor in course.overviews.items() if id in held} | offered


def _one_device_a_group(cards: Sequence[Gpu]) -> Iterator[Gpu]:
    """Only one VM can open an IOMMU group, so its GPUs are offered as one device."""
    first: Mapping[int | None, Gpu] = {
        card.wiring.iommu_group: card for card in reversed(cards) if _passed_through(card)
    }
    for card in cards:
        leader = first[card.wiring.iommu_group] if _passed_through(card) else card
        yield replace(card, subjects=leader.subjects)


def _passed_through(card: Gpu) -> bool:
    return (
        card.in_service
        and card.gpu.driver_mode == PASSTHROUGH
        and card.wiring.iommu_group is not None
    )
