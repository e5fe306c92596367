"""Names the devices that are offered, and lets their vendors describe them. No I/O."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from gpusteward.agent.checkpoint import Course
from gpusteward.agent.model import Gpu, NodeState, with_labels
from gpusteward.agent.plan.inputs import model_resource
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.plan.validate import vm_device_named
from gpusteward.api.layout import PLUGIN, Naming
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import ResourceName
from gpusteward.api.profile import CONTAINER
from gpusteward.vendors.abilities import AdvertisedDevice
from gpusteward.vendors.types import Device


def mixed_vendors(picture: NodeState, plan: Plan, course: Course) -> frozenset[str]:
    """Return the vendors whose devices are named after their sizes.

    Where sizes differ, pods must be able to choose. The names stay through a change, and a lost
    GPU's devices count too, or the other GPUs' resources would be renamed back and forth.
    """

    def is_mixed(vendor: str) -> bool:
        if vendor in picture.stale:
            return vendor in course.mixed
        addresses = [card.address for card in picture.cards if card.vendor.name == vendor]
        is_new = not any(course.served[a].shares for a in addresses if a in course.served)
        has_begun = course.begun is not None and course.begun == plan.purpose
        if (is_new or has_begun) and any(plan.targets[each].terms.mixed for each in addresses):
            return True  # so that no new device is first offered under a name that will not last
        own = _for_containers(picture.cards, vendor)
        sizes = {device.resource_if_mixed for card, device in own if not card.merged} - {""}
        unsettled = plan.purpose is None or any(step.vendor == vendor for step in plan.steps)
        stays = unsettled and vendor in course.mixed
        return len(sizes) > 1 or stays or _in_force(picture, plan, vendor) == "mixed"

    return frozenset(filter(is_mixed, {card.vendor.name for card in picture.cards}))


def present(picture: NodeState, plan: Plan, spec: NodeSpec, mixed: Collection[str]) -> NodeState:
    cards = tuple(
        replace(card, mixed=card.vendor.name in mixed, alias=_alias(card, spec.resource_names))
        for card in picture.cards
    )
    picture = replace(picture, cards=cards)
    for name, first in {card.vendor.name: card for card in reversed(cards)}.items():
        if first.vendor.labeler is None:
            continue
        offerings = [
            AdvertisedDevice(
                card.gpu, _as_named(card, device), card.resource(device), card.share(device)
            )
            for card, device in _for_containers(cards, name)
        ]
        naming = "mixed" if name in mixed else _in_force(picture, plan, name)
        claimable = {card.address for card in cards if card.allocation != PLUGIN}
        gpus = tuple(
            each for each in first.discovery.gpus if each.function.address not in claimable
        )
        discovery = replace(first.discovery, gpus=gpus)
        shown = first.vendor.labeler.present(discovery, offerings, naming, spec.extras)
        picture = replace(
            picture,
            annotations={**picture.annotations, **shown.annotations},
            overviews=(*picture.overviews, *((first, each) for each in shown.monitor_devices)),
        )
        if picture.labels is not None:
            others = {k: v for k, v in picture.labels.items() if k not in first.discovery.labels}
            picture = with_labels(picture, {**others, **shown.labels})
    return picture


def _in_force(picture: NodeState, plan: Plan, vendor: str) -> Naming:
    """The one that is asked for comes into force once every GPU on offer has taken it."""
    asked = plan.purpose.naming.get(vendor, "auto") if plan.purpose else "auto"
    cards = (card for card, _ in _for_containers(picture.cards, vendor) if not card.wiring.lost)
    return next((card.naming for card in cards if card.naming != asked), asked)


def _for_containers(cards: Sequence[Gpu], vendor: str) -> Iterator[tuple[Gpu, Device]]:
    for card in cards:
        if card.vendor.name == vendor and card.mode == CONTAINER and card.allocation == PLUGIN:
            yield from ((card, each.device) for each in card.subjects if each.device)


def _as_named(card: Gpu, device: Device) -> Device:
    return replace(device, resource=card.own_name(device))


def _alias(card: Gpu, names: Sequence[ResourceName]) -> str:
    name = model_resource(card.gpu.model, names) if card.mode == CONTAINER else ""
    return "" if name and vm_device_named(name, [card.described()]) else name
