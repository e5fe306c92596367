"""What the agent and the kubelet tell each other, as plain values. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


class Holder(NamedTuple):
    """A container that has a device."""

    resource: str
    pod: str  # namespace/name
    container: str = ""
    admin: bool = False  # by a claim with admin access, which keeps the device from nobody


class ClaimUse(NamedTuple):
    """A container that has a ResourceClaim."""

    claim: str  # namespace/name
    pod: str
    container: str
    devices: frozenset[tuple[str, str]]  # the pool and name of each of ours, once it is prepared


@dataclass(frozen=True)
class KubeletView:
    """What the kubelet's pod resources API shows at one moment."""

    allocatable: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the healthy ids
    holders: Mapping[str, Holder] = field(default_factory=dict)  # by device id
    error: str = ""  # why the kubelet did not answer; what pods have is then the last known
    uses: tuple[ClaimUse, ...] = ()
    other_drivers: frozenset[str] = frozenset()  # the DRA drivers whose devices pods have
    # Every pod that it lists, with or without devices. None if that is not known.
    live_pods: frozenset[str] | None = field(default=None, compare=False)

    @cached_property
    def listed(self) -> set[str]:
        """Return the healthy ids of all resources."""
        return {device_id for ids in self.allocatable.values() for device_id in ids}

    @cached_property
    def pods(self) -> dict[str, str]:
        """Return the pod that has each id."""
        return {device_id: holder.pod for device_id, holder in self.holders.items()}


class ListedDevice(NamedTuple):
    """One entry of the device list that a plugin sends."""

    id: str
    healthy: bool
    numa_node: int | None


@dataclass(frozen=True)
class ListStatus:
    """How far one resource's device list has come."""

    resource: str
    devices: tuple[ListedDevice, ...]
    confirmed: str = ""  # the list's revision, once the kubelet shows the same devices
    shown: frozenset[str] = frozenset()  # the healthy ids that the kubelet has from us
    other_plugin: str = ""  # the sockets of another plugin that serves these devices
    error: str = ""

    @property
    def serving(self) -> bool:
        """Whether the kubelet can hand out a device that is healthy now."""
        return any(device.healthy and device.id in self.shown for device in self.devices)


class PathMapping(NamedTuple):
    """A device node or a mount of the host, and its path in the container."""

    path: str  # in the container
    source: str  # as the runtime sees it
    read_only: bool = False


@dataclass(frozen=True)
class AllocateResponse:
    """What one container is given with its devices."""

    env: Mapping[str, str] = field(default_factory=dict)
    nodes: tuple[PathMapping, ...] = ()
    mounts: tuple[PathMapping, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    permissions: str = "rw"  # on the nodes


class ClaimRef(NamedTuple):
    """Identifies a ResourceClaim in the kubelet's calls."""

    namespace: str
    name: str
    uid: str


class PreparedDevice(NamedTuple):
    """One device of a prepared claim, and the CDI devices that give it to a container."""

    request: str
    pool: str
    device: str
    cdi_devices: Sequence[str]


class DeviceHealth(NamedTuple):
    """The health of a claimed device, for its pod's status."""

    pool: str
    device: str
    healthy: bool | None  # None if that is not known
    message: str = ""
