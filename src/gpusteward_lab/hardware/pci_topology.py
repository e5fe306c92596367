"""A machine's PCI hierarchy: what is soldered or plugged in, and so the same at every boot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpusteward_lab.hardware.models import VGA, AmdModel, Model, NvidiaModel
from gpusteward_lab.hardware.spec import Place

_INTEL, _BROADCOM, _MELLANOX, _ASPEED = 0x8086, 0x1000, 0x15B3, 0x1A03
PCI_BRIDGE = 0x060400
NVSWITCH_DRIVER = "nvidia-nvswitch"
_SPARE_DOMAIN = "00f0"
_NVSWITCH_BOARD = 8  # GPUs on a board that has switches
_ROOT_BUSES = ((0x16, 0x2E, 0x46, 0x5E), (0x96, 0xAE, 0xC6, 0xDE))  # by socket


@dataclass(frozen=True)
class PciFunction:
    """One function on the PCI bus."""

    path: str  # its folder in sysfs
    vendor_id: int
    device_id: int
    pci_class: int
    driver: str | None  # the driver that takes it unless overridden
    numa_node: int
    revision: int = 0
    boot_vga: bool = False  # it has the console; only the VGA class has the file that says so
    model: Model | None = None  # set for a GPU, and for its VFs
    physfn: str = ""  # the address of a VF's GPU

    @property
    def address(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> str:
        """The address of the bridge above it, or the name of its root complex."""
        return self.path.split("/")[-2]

    @property
    def modalias(self) -> str:
        ids = f"v{self.vendor_id:08X}d{self.device_id:08X}"
        ids += f"sv{self.vendor_id:08X}sd{self.device_id:08X}"
        return "pci:{}bc{:02X}sc{:02X}i{:02X}".format(ids, *self.pci_class.to_bytes(3))


@dataclass(frozen=True)
class PciTopology:
    """All of a machine's PCI functions, without VFs."""

    sockets: int
    functions: tuple[PciFunction, ...]  # in address order

    def driven_by(self, driver: str) -> list[PciFunction]:
        """Return the functions that a driver takes by default."""
        return [function for function in self.functions if function.driver == driver]


def split_address(address: str) -> tuple[int, int, int]:
    """Return the bus, device and function of a PCI address."""
    return int(address[-7:-5], 16), int(address[-4:-2], 16), int(address[-1], 16)


def domain(address: str) -> int:
    return int(address[:-8], 16)


def build_topology(models: Sequence[Model], *, gpu_console: bool = False) -> PciTopology:
    """Lay out a server with these GPUs. With `gpu_console`, it has no BMC."""
    cards = [model for model in models if not model.integrated]
    integrated = next((model for model in models if model.integrated), None)
    half = (len(cards) + 1) // 2
    by_socket = [cards[:half], cards[half:]] if len(cards) > 1 else [cards]
    # Firmware of a machine with one socket names no NUMA node.
    numa_nodes = (0, 1) if len(by_socket) > 1 else (-1,)
    functions = list(_chipset(integrated, numa_nodes[0], bmc=not gpu_console))
    functions += _nvswitches(cards, numa_nodes[0])
    per_port = 2 if len(cards) >= 4 else 1
    for plugged, buses, numa_node in zip(by_socket, _ROOT_BUSES, numa_nodes, strict=False):
        for bus, first in zip(buses, range(0, len(plugged), per_port), strict=False):
            group = plugged[first : first + per_port]
            bridges, slots = _slots(bus, len(group), numa_node)
            functions += bridges
            for slot, model in zip(slots, group, strict=True):
                functions += _card(slot, model, numa_node)
    if not any(function.boot_vga for function in functions):
        first = next(n for n, function in enumerate(functions) if function.pci_class == VGA)
        functions[first] = replace(functions[first], boot_vga=True)
    return PciTopology(
        len(by_socket), tuple(sorted(functions, key=lambda function: function.address))
    )


def copy_topology(models: Sequence[Model], places: Sequence[Place]) -> PciTopology:
    """Lay out a server whose GPUs are where a real machine has them.

    All other functions go out of the way, into a spare PCI domain.
    """
    numa_node = min(place.numa_node for place in places)
    chipset = _chipset(None, numa_node, bmc=not any(place.console for place in places))
    functions = [
        replace(function, path=function.path.replace("0000:", f"{_SPARE_DOMAIN}:"))
        for function in (*chipset, *_nvswitches(models, numa_node))
    ]
    for model, place in zip(models, places, strict=True):
        steps = range(2, len(place.route) + 1)
        *bridges, path = ("/sys/devices/" + "/".join(place.route[:end]) for end in steps)
        functions += (_root_port(bridge, place.numa_node) for bridge in bridges)
        gpu, *others = _card(path, model, place.numa_node)
        functions += (replace(gpu, boot_vga=place.console), *others)
    distinct = {function.address: function for function in functions}
    sockets = 1 + any(place.numa_node > 0 for place in places)
    return PciTopology(sockets, tuple(function for _, function in sorted(distinct.items())))


def virtual_function(gpu: PciFunction, number: int) -> PciFunction:
    """Return a GPU's VF of this number."""
    model = gpu.model
    assert model
    assert model.sriov
    _, device, _ = split_address(gpu.address)
    slot, function = divmod((device << 3) + model.sriov.offset + number, 8)
    return replace(
        gpu,
        path=f"{gpu.path.rpartition('/')[0]}/{gpu.address[:-5]}:{slot:02x}.{function}",
        device_id=model.sriov.device_id or gpu.device_id,
        driver=None if isinstance(model, AmdModel) else gpu.driver,  # AMD's are for guests only
        physfn=gpu.address,
        boot_vga=False,
    )


def iommu_groups(board: PciTopology, sharing: str) -> dict[str, int]:
    """Return each function's group. `sharing` is the node's `group` option."""
    gpus = [function for function in board.functions if function.model]
    # Without access control services, all that is below a bridge is in the bridge's group.
    without_acs = [gpu for gpu in gpus if gpu.model and gpu.model.audio_id] + board.driven_by("ast")
    joined = [[function] for function in without_acs]
    if sharing == "pairs":
        joined += [gpus[first : first + 2] for first in range(0, len(gpus) - 1, 2)]
    elif sharing == "nic":
        joined.append([gpus[0], *board.driven_by("mlx5_core")])
    leaders = {function.address: function.address for function in board.functions}
    for together in joined:
        slots = {function.address[:-1] for function in together}
        bridges = {function.parent for function in together}
        merged = {
            leaders[address] for address in leaders if address[:-1] in slots or address in bridges
        }
        leaders = {
            address: min(merged) if old in merged else old for address, old in leaders.items()
        }
    numbers = {leader: number for number, leader in enumerate(sorted(set(leaders.values())))}
    return {address: numbers[leader] for address, leader in leaders.items()}


def _child_path(parent: str, bus: int, device: int = 0) -> str:
    return f"{parent}/0000:{bus:02x}:{device:02x}.0"


def _root_complex_path(bus: int) -> str:
    return f"/sys/devices/pci0000:{bus:02x}"


def _root_port(path: str, numa_node: int) -> PciFunction:
    return PciFunction(path, _INTEL, 0x352A, PCI_BRIDGE, "pcieport", numa_node, 4)


def _slots(bus: int, count: int, numa_node: int) -> tuple[list[PciFunction], list[str]]:
    """Return the bridges of one root complex and its slots; several slots share a switch."""
    port = _root_port(_child_path(_root_complex_path(bus), bus, 1), numa_node)
    if count == 1:
        return [port], [_child_path(port.path, bus + 1)]
    upstream = _child_path(port.path, bus + 1)
    downstream = [_child_path(upstream, bus + 2, number) for number in range(count)]
    switch = [
        PciFunction(path, _BROADCOM, 0xC030, PCI_BRIDGE, "pcieport", numa_node, 0xB0)
        for path in (upstream, *downstream)
    ]
    return [port, *switch], [_child_path(path, bus + 3 + n) for n, path in enumerate(downstream)]


def _card(path: str, model: Model, numa_node: int) -> Iterator[PciFunction]:
    """Yield a card's functions: the GPU and, if it has one, the audio controller."""
    vendor, revision = model.vendor_id, model.revision
    yield PciFunction(
        path,
        vendor,
        model.device_id,
        model.pci_class,
        model.driver,
        numa_node,
        revision,
        boot_vga=model.integrated,
        model=model,
    )
    if model.audio_id is not None:
        audio = path.removesuffix(".0") + ".1"
        yield PciFunction(
            audio, vendor, model.audio_id, 0x040300, "snd_hda_intel", numa_node, revision
        )


def _chipset(integrated: Model | None, numa_node: int, *, bmc: bool) -> Iterator[PciFunction]:
    """Yield the host bridge, a network card and the console: the integrated GPU, or a BMC."""
    root = _root_complex_path(0)
    yield PciFunction(_child_path(root, 0), _INTEL, 0x09A2, 0x060000, None, numa_node)
    yield (port := _root_port(_child_path(root, 0, 0x1C), numa_node))
    yield PciFunction(
        _child_path(port.path, 1), _MELLANOX, 0x101D, 0x020000, "mlx5_core", numa_node
    )
    if isinstance(integrated, AmdModel):  # an APU's GPU is behind a bridge, like a card
        yield (port := _root_port(_child_path(root, 0, 8), numa_node))
        yield from _card(_child_path(port.path, 0xC5), integrated, numa_node)
    elif integrated:
        yield from _card(_child_path(root, 0, 2), integrated, numa_node)
    if integrated or not bmc:
        return
    yield (port := _root_port(_child_path(root, 0, 0x1D), numa_node))
    yield (
        bridge := PciFunction(
            _child_path(port.path, 2), _ASPEED, 0x1150, PCI_BRIDGE, None, numa_node
        )
    )
    yield PciFunction(
        _child_path(bridge.path, 3), _ASPEED, 0x2000, VGA, "ast", numa_node, 0x52, True
    )


def _nvswitches(cards: Sequence[Model], numa_node: int) -> Iterator[PciFunction]:
    """Yield the NVSwitches, with their bridges, of each full board of eight GPUs."""
    boards = {
        model.name: model.nvswitch
        for model in cards
        if isinstance(model, NvidiaModel)
        and model.nvswitch
        and cards.count(model) >= _NVSWITCH_BOARD
    }
    ids = [switch.device_id for switch in boards.values() for _ in range(switch.count)]
    if ids:
        bridges, slots = _slots(0x04, len(ids), numa_node)
        yield from bridges
        for slot, device_id in zip(slots, ids, strict=True):
            yield PciFunction(
                slot, NvidiaModel.vendor_id, device_id, 0x068000, NVSWITCH_DRIVER, numa_node, 0xA1
            )
