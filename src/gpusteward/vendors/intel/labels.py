"""Builds the labels, the node annotation and the monitoring resources of Intel's software. No I/O.

The labels are those of Intel's Node Feature Discovery rules, and follow the PCI functions. The rest
is that of its device plugin, and follows the advertised GPUs. This module is Intel's `Labeler`.
"""

from collections import Counter
from collections.abc import Sequence

from gpusteward.api.layouts import NamingStrategy
from gpusteward.api.node import NodeSpec
from gpusteward.api.vendor_settings import INTEL_REGISTER_ANNOTATION
from gpusteward.host import pci
from gpusteward.vendors.abilities import AdvertisedDevice, MonitorDevice, NodeLabels
from gpusteward.vendors.intel.discovery import CARD_TRAIT, MEMORY_TRAIT
from gpusteward.vendors.intel.products import PRODUCTS, Product
from gpusteward.vendors.types import ContainerEdits, Device, Discovery

_PRODUCT_LABELS = {"56c1": "Flex_140", "56c0": "Flex_170", "0bda": "Max_1100", "0bd5": "Max_1550"}


def _ids(*ranges: tuple[int, int]) -> set[int]:
    return {device_id for first, last in ranges for device_id in range(first, last + 1)}


# Each family's label, PCI class and device ids. The first family that a node has counts.
_FAMILIES = (
    ("Max_Series", pci.OTHER_DISPLAY, _ids((0x0BD0, 0x0BD0), (0x0BD5, 0x0BD7), (0x0BD9, 0x0BDB))),
    ("Flex_Series", pci.OTHER_DISPLAY, _ids((0x56C0, 0x56C1))),
    (
        "A_Series",
        pci.VGA,
        _ids((0x5690, 0x5697), (0x56A0, 0x56A6), (0x56B0, 0x56B3), (0x56BA, 0x56BD)),
    ),
)


def node_labels(functions: Sequence[pci.Function], *, has_driver: bool) -> dict[str, str]:
    """Return the labels for Intel's PCI functions."""
    labels: dict[str, str] = {}
    gpus = [
        function for function in functions if None not in (function.device_id, function.class_id)
    ]
    for model, count in Counter(f"{gpu.class_id:04x}-{gpu.device_hex}" for gpu in gpus).items():
        labels |= {f"device-id.{model}.present": "true", f"device-id.{model}.count": str(count)}
    products = Counter(
        _PRODUCT_LABELS[gpu.device_hex]
        for gpu in gpus
        if gpu.class_id == pci.OTHER_DISPLAY and gpu.device_hex in _PRODUCT_LABELS
    )
    if products:
        count, product = max((count, product) for product, count in products.items())
        labels |= {"product": product, "device.count": str(count)}
    for family, class_id, device_ids in _FAMILIES:
        if any(gpu.class_id == class_id and gpu.device_id in device_ids for gpu in gpus):
            labels.setdefault("family", family)
    feature = {"intel.feature.node.kubernetes.io/gpu": "true"} if has_driver else {}
    return feature | {f"gpu.intel.com/{key}": value for key, value in labels.items()}


def present(
    discovery: Discovery,
    offerings: Sequence[AdvertisedDevice],
    naming: NamingStrategy,
    spec: NodeSpec,
) -> NodeLabels:
    """Add the annotation and the monitoring devices that the policy asks for to the labels."""
    # A lost card has no nodes to give or to name.
    cards = [offering for offering in offerings if CARD_TRAIT in offering.device.traits]
    cards.sort(key=lambda card: card.device.traits[CARD_TRAIT])  # as text, like Intel's plugin
    annotation = ":".join(map(_annotation_entry, cards)) if spec.extras.node_annotation else ""
    return NodeLabels(
        discovery.labels,
        {INTEL_REGISTER_ANNOTATION: annotation} if annotation else {},
        _monitor_devices(cards, spec.extras.monitoring),
    )


def _monitor_devices(cards: Sequence[AdvertisedDevice], mode: str) -> tuple[MonitorDevice, ...]:
    """Return one monitoring device for all cards or, in mode `split`, one for each driver."""
    groups: dict[tuple[str, str], list[AdvertisedDevice]] = {}
    for card in cards if mode != "none" else ():
        driver = card.gpu.function.driver or ""
        # Intel's plugin calls both `all`, but here a device id is unique on its node.
        key = (driver, f"{driver}_monitoring") if mode == "split" else ("all", "monitoring")
        groups.setdefault(key, []).append(card)
    monitors = []
    for (device_id, name), group in sorted(groups.items()):
        mei_nodes = tuple(node for card in group for node in card.gpu.nodes)
        device = Device(device_id, f"gpu.intel.com/{name}", ContainerEdits(mei_nodes))
        monitors.append(MonitorDevice(device, tuple(card.device.id for card in group)))
    return tuple(monitors)


def _annotation_entry(card: AdvertisedDevice) -> str:
    """Return a card's kind, DRM name, driver, product, architecture, codename and memory."""
    function, traits = card.gpu.function, card.device.traits
    is_integrated = function.route[-2:-1] == ("pci0000:00",)
    return ",".join(
        (
            "igpu" if is_integrated else "dgpu",
            traits[CARD_TRAIT],
            function.driver or "",
            *PRODUCTS.get(function.device_hex, Product()),
            "0" if is_integrated else traits[MEMORY_TRAIT],
        )
    )
