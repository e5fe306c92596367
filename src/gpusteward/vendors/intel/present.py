"""The monitoring resources and the node annotation, which follow the cards on offer. No I/O."""

from collections.abc import Sequence

from gpusteward.api import names
from gpusteward.api.policy import Extras
from gpusteward.vendors.abilities import AdvertisedDevice, MonitorDevice, NodeLabels
from gpusteward.vendors.intel.products import PRODUCTS, Product
from gpusteward.vendors.types import ContainerEdits, Device, Discovery

CARD, MEMORY = "card", "memory"  # a device's traits: its DRM name, and its own memory in bytes


def present(
    discovery: Discovery, offerings: Sequence[AdvertisedDevice], extras: Extras
) -> NodeLabels:
    # A lost card has no nodes to give or to name.
    cards = [each for each in offerings if CARD in each.device.traits]
    cards.sort(key=lambda each: each.device.traits[CARD])  # as text, like Intel's plugin
    register = ":".join(map(_record, cards)) if extras.node_annotation else ""
    return NodeLabels(
        discovery.labels,
        {names.INTEL_REGISTER: register} if register else {},
        _monitors(cards, extras.monitoring),
    )


def _monitors(cards: Sequence[AdvertisedDevice], mode: str) -> tuple[MonitorDevice, ...]:
    groups: dict[tuple[str, str], list[AdvertisedDevice]] = {}
    for each in cards if mode != "none" else ():
        driver = each.gpu.function.driver or ""
        # Intel's plugin calls both `all`, but here a device id is unique on its node.
        key = (driver, f"{driver}_monitoring") if mode == "split" else ("all", "monitoring")
        groups.setdefault(key, []).append(each)
    return tuple(
        MonitorDevice(
            Device(
                id, f"gpu.intel.com/{name}", ContainerEdits(sum((c.gpu.nodes for c in group), ()))
            ),
            tuple(each.device.id for each in group),
        )
        for (id, name), group in sorted(groups.items())
    )


def _record(card: AdvertisedDevice) -> str:
    function, traits = card.gpu.function, card.device.traits
    integrated = function.route[-2:-1] == ("pci0000:00",)
    return ",".join(
        (
            "igpu" if integrated else "dgpu",
            traits[CARD],
            function.driver or "",
            *PRODUCTS.get(function.device_hex, Product()),
            "0" if integrated else traits[MEMORY],
        )
    )
