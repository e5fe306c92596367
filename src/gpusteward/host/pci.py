"""Reads PCI functions from sysfs."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from gpusteward.host.base import Host

DEVICES = "/sys/bus/pci/devices"
DRIVERS = "/sys/bus/pci/drivers"

VGA, THREE_D, OTHER_DISPLAY, ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x1200

_ROUTE_PART = re.compile(r"(pci)?[0-9a-f]{4,}:[0-9a-f]{2}(:[0-9a-f]{2}\.[0-7])?")
_PORT = re.compile(r"card\d+-(?!Virtual|Writeback)")  # a connector for a real monitor
# A device that fell off the bus stays in sysfs, but its configuration reads as all ones.
# Of a healthy VF only the ids do, which tells it from a GPU while it has no link to its parent.
_OFF_BUS = b"\xff" * 12


@dataclass(frozen=True)
class Function:
    """One PCI function, such as a GPU, a VF or a card's audio. An unreadable id is None."""

    address: str
    vendor_id: int | None = None
    device_id: int | None = None
    class_id: int | None = None
    driver: str | None = None
    numa_node: int | None = None
    route: tuple[str, ...] = ()  # from the root complex down to this function
    console: bool = False  # it drives the machine's own display
    virtual: bool = False
    parent: str = ""  # the address of a virtual function's physical one
    enabled_vfs: int = 0
    reachable: bool = True  # False once it has fallen off the bus

    @property
    def path(self) -> str:
        return f"{DEVICES}/{self.address}"

    @property
    def device_hex(self) -> str:
        return "" if self.device_id is None else f"{self.device_id:04x}"


def normal_address(text: str) -> str:
    """Spell a tool's address as sysfs does: NVML has eight digits for the domain. Empty if none."""
    match = re.fullmatch(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else ""


def read_function(host: Host, address: str) -> Function:
    """Describe the function at an address. What cannot be read keeps its default."""
    path = f"{DEVICES}/{address}"
    class_id = host.number(f"{path}/class", 16)
    numa_node = host.number(f"{path}/numa_node")
    try:
        route = tuple(filter(_ROUTE_PART.fullmatch, host.read_link(path).split("/")))
    except OSError:
        route = ()
    linked, header = host.find(f"{path}/physfn") is not None, _header(host, path)
    reachable = header != _OFF_BUS
    return Function(
        address=address,
        vendor_id=host.number(f"{path}/vendor", 16),
        device_id=host.number(f"{path}/device", 16),
        class_id=None if class_id is None else class_id >> 8,
        driver=driver_of(host, address),
        numa_node=None if numa_node is None or numa_node < 0 else numa_node,
        route=route,
        console=_has_console(host, path),
        virtual=linked or (reachable and header.startswith(b"\xff" * 4)),
        parent=host.link_name(f"{path}/physfn") or "",
        enabled_vfs=len(virtual_functions(host, address)),
        reachable=reachable,
    )


def read_bound_functions(
    host: Host, addresses: Iterable[str], drivers: Collection[str]
) -> list[Function]:
    """Read these functions, and return those that are reachable and bound to one of `drivers`."""
    functions = (read_function(host, address) for address in addresses)
    return [function for function in functions if function.reachable and function.driver in drivers]


def is_unchanged(host: Host, function: Function) -> bool:
    """Whether a function still has the same driver, and is still as reachable as it was."""
    current = driver_of(host, function.address), _header(host, function.path) != _OFF_BUS
    return current == (function.driver, function.reachable)


def driver_of(host: Host, address: str) -> str | None:
    return host.link_name(f"{DEVICES}/{address}/driver")


def virtual_functions(host: Host, address: str) -> list[str]:
    """Return the addresses of a function's VFs, by number. Unlike `sriov_numvfs`, never waits."""
    addresses: list[str] = []
    while name := host.link_name(f"{DEVICES}/{address}/virtfn{len(addresses)}"):
        addresses.append(name)
    return addresses


def in_transit(host: Host, function: Function) -> bool:
    """Whether a function has gone, or is a VF that is being added or removed.

    The kernel links a VF to its parent after adding it, and unlinks it before removing it.
    """
    return not function.parent and (function.virtual or host.find(function.path) is None)


def is_asleep(host: Host, path: str) -> bool:
    """Whether runtime power management has the device off, or is turning it off or on."""
    return host.text(f"{path}/power/runtime_status") in ("suspended", "suspending", "resuming")


def _has_console(host: Host, path: str) -> bool:
    """Whether a GPU drives the machine's own display.

    Only the VGA class has `boot_vga`. AMD's recent APUs are of another class.
    """
    boot_vga = host.text(f"{path}/boot_vga")
    cards = [f"{path}/drm/{name}" for name in host.names(f"{path}/drm") if name.startswith("card")]
    if boot_vga == "1" or any(host.find(f"{card}/boot_display") for card in cards):  # Linux 6.18
        return True
    if boot_vga is not None:
        return False
    if not cards:  # until a driver takes over, the firmware's framebuffer is a child of its GPU
        return any(host.find(f"{path}/{kind}-framebuffer.0") for kind in ("simple", "efi"))
    # The driver of a VF makes up a connector, and a framebuffer for it, that nobody can see.
    ports = [f"{card}/{name}" for card in cards for name in host.names(card) if _PORT.match(name)]
    lit = any(host.text(f"{port}/enabled") == "enabled" for port in ports)
    return lit or bool(ports and host.find(f"{path}/graphics/fb0"))


def _header(host: Host, path: str) -> bytes:
    """Return the configuration up to the class code; nothing if it is not to be had."""
    if is_asleep(host, path):
        return b""  # reading would wake it
    try:
        return host.read_bytes(f"{path}/config", 12)
    except OSError:
        return b""


def distance(a: Function, b: Function) -> int:
    """Rank how far apart two functions are: bridges crossed, then root complexes, then sockets."""
    shared = len(set(a.route) & set(b.route))
    if shared:
        return min(len(a.route) + len(b.route) - 2 * shared, 19)
    return 20 if a.numa_node == b.numa_node else 40


def link_limit(host: Host, function: Function) -> float | None:
    """Return the GT/s times lanes that the narrowest port above a function allows, if known."""
    limits = []
    for path in (f"{DEVICES}/{address}" for address in function.route):
        speed = re.match(r"[\d.]+", host.text(f"{path}/max_link_speed") or "")
        if speed and (width := host.number(f"{path}/max_link_width")):
            limits.append(float(speed[0]) * width)
    return min(limits, default=None)


def local_cpus(host: Host, function: Function) -> tuple[int, ...]:
    """Return the CPUs of a function's NUMA node."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", host.text(f"{function.path}/local_cpulist") or "")
    return tuple(cpu for low, high in ranges for cpu in range(int(low), int(high or low) + 1))


def vendor_capability(config: bytes) -> bytes:
    """Return the first vendor-specific capability in a function's configuration space."""
    if len(config) < 256 or not config[0x06] & 0x10:
        return b""
    position, seen = config[0x34] & 0xFC, set()
    while position and position not in seen:
        seen.add(position)
        if config[position] == 0x09:
            return config[position : position + config[position + 2]]
        position = config[position + 1] & 0xFC
    return b""


def model_name(host: Host, function: Function) -> str:
    """Look a function up in the host's own pci.ids, if it has one."""
    if function.vendor_id is None or function.device_id is None:
        return ""
    for path in ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids"):
        file = host.locate(path)
        pattern = rf"^{function.vendor_id:04x}  .*\n(?:[\t#].*\n)*?\t{function.device_hex}  (.*)"
        if file and (match := re.search(pattern, host.text(file) or "", re.MULTILINE)):
            return match[1].strip()
    return ""
