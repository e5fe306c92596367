"""A full lab's network, set up over netlink so that no `ip` program is needed.

The lab's own network namespace is the router. It also owns the address of the `kubernetes`
Service, which is how pods reach the API server with no kube-proxy. Nothing leads out of it.
"""

import contextlib
import os
import socket
import struct
from dataclasses import dataclass
from pathlib import Path

from gpusteward_lab import linux

SERVICE_RANGE = "10.96.0.0/16"
API_ADDRESS = "10.96.0.1"
API_PORT = 443
DNS_ADDRESS = "10.96.0.10"
NODE_NUMBERS = range(1, 256)

_OWN_NAMESPACE = "/proc/self/ns/net"

# From linux/netlink.h, rtnetlink.h, if_link.h, if_addr.h and veth.h.
_NEWLINK, _DELLINK, _NEWADDR, _NEWROUTE, _DELROUTE = 16, 17, 20, 24, 25
_REQUEST, _ACK, _CREATE = 0x1, 0x4, 0x400
_IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_NET_NS_FD = 3, 18, 28
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_IFA_LOCAL = 2
_RTA_DST, _RTA_GATEWAY = 1, 5
_TABLE_MAIN, _PROTOCOL_BOOT, _UNICAST, _BLACKHOLE = 254, 3, 1, 6
_IFF_UP = 1


@dataclass(frozen=True)
class Subnets:
    """The veth link and the addresses of one full node."""

    link: str
    gateway: str
    node: str
    pods: str


def subnets(number: int) -> Subnets:
    return Subnets(
        link=f"node{number}",
        gateway=f"10.200.{number}.1",
        node=f"10.200.{number}.2",
        pods=f"10.244.{number}.0/24",
    )


def become_router() -> None:
    """Set up the current network namespace, which must be a new one, as the router."""
    _bring_up("lo", f"{API_ADDRESS}/32")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def connect_node(number: int) -> None:
    """Leave the router's network namespace for a new one that is wired to it."""
    addresses = subnets(number)
    with open(_OWN_NAMESPACE) as router:
        # The link of the node's last boot can outlive it for a moment.
        with contextlib.suppress(OSError):
            _request(_DELLINK, _link(addresses.link))
        linux.unshare(linux.NEW_NET)
        peer = _link(addresses.link) + _attribute(
            _IFLA_NET_NS_FD, struct.pack("I", router.fileno())
        )
        veth = _attribute(_INFO_KIND, b"veth") + _attribute(
            _INFO_DATA, _attribute(_VETH_PEER, peer)
        )
        _request(_NEWLINK, _link("eth0") + _attribute(_IFLA_LINKINFO, veth), _CREATE)
        _bring_up("lo")
        _bring_up("eth0", f"{addresses.node}/30")
        _add_route("0.0.0.0/0", addresses.gateway)
        with open(_OWN_NAMESPACE) as node:
            linux.setns(router.fileno())
            _bring_up(addresses.link, f"{addresses.gateway}/30")
            _add_route(addresses.pods, addresses.node)
            linux.setns(node.fileno())


def block_api_server(*, blocked: bool) -> None:
    """Drop what this node and its pods send to the API server, or stop dropping it."""
    route = _route(f"{API_ADDRESS}/32", _BLACKHOLE)
    with contextlib.suppress(FileExistsError, ProcessLookupError):  # It is so already.
        _request(_NEWROUTE if blocked else _DELROUTE, route, _CREATE if blocked else 0)


def _bring_up(name: str, address: str | None = None) -> None:
    _request(_NEWLINK, _link(name, _IFF_UP))
    if address:
        packed, length = _split(address)
        header = struct.pack("BBxxI", socket.AF_INET, length, socket.if_nametoindex(name))
        _request(_NEWADDR, header + _attribute(_IFA_LOCAL, packed), _CREATE)


def _add_route(destination: str, gateway: str) -> None:
    via = _attribute(_RTA_GATEWAY, socket.inet_aton(gateway))
    _request(_NEWROUTE, _route(destination, _UNICAST) + via, _CREATE)


def _route(destination: str, kind: int) -> bytes:
    packed, length = _split(destination)
    header = struct.pack("BBxxBBxB4x", socket.AF_INET, length, _TABLE_MAIN, _PROTOCOL_BOOT, kind)
    return header + _attribute(_RTA_DST, packed)


def _split(cidr: str) -> tuple[bytes, int]:
    address, length = cidr.split("/")
    return socket.inet_aton(address), int(length)


def _link(name: str, flags: int = 0) -> bytes:
    return struct.pack("8xII", flags, flags) + _attribute(_IFLA_IFNAME, name.encode() + b"\0")


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _request(kind: int, body: bytes, flags: int = 0) -> None:
    """Send a netlink request, and raise OSError if the kernel refuses it."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), kind, _REQUEST | _ACK | flags) + body)
        (error,) = struct.unpack_from("i", kernel.recv(8192), 16)
    if error:
        raise OSError(-error, f"cannot wire a veth network: {os.strerror(-error)}")
