"""Observe: a cheap look every pass, and a vendor's full survey only when it is out of date.

Surveys run beside the loop, since a vendor library may take a minute or hang.
"""

import asyncio
import logging
import stat
import time
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpusteward.agent.observe.read_only import read_only
from gpusteward.api.node import PciStatus
from gpusteward.api.policy import Extras, Rdma
from gpusteward.api.profile import CONTAINER
from gpusteward.host import devices, pci, services, vfio
from gpusteward.host.base import Host
from gpusteward.retry import RetryPolicy
from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.drivers import unsupported_gpu
from gpusteward.vendors.types import DeviceNode, DiscoveredGpu, Discovery, HostContext, PollResult

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolledState:
    """One vendor's GPUs at one moment."""

    functions: tuple[pci.Function, ...] = ()
    poll: PollResult = field(default_factory=lambda: PollResult(None))
    driver_ready: bool = False
    unseen: Hashable = None  # what else a survey depends on, which no glance shows

    def outdates(self, earlier: "PolledState | None") -> bool:
        """Whether a survey from then may be wrong about the GPUs, and not only about details."""
        return earlier is None or self != replace(
            earlier, poll=replace(earlier.poll, hints=self.poll.hints)
        )

    def stamp(self, address: str) -> Hashable:
        """Return all that a survey of this one GPU depends on."""
        driver, *bound = self.footing(address)
        return driver, self.poll.layouts.get(address), *bound

    def footing(self, address: str) -> tuple[Hashable, ...]:
        """Return all of that but its layout."""
        bound = [
            (each.driver, each.reachable) for each in self.functions if each.address == address
        ]
        passed_through = any(vfio.is_vfio(driver) for driver, _ in bound)
        return None if passed_through else self.poll.driver, *bound


@dataclass(frozen=True)
class VendorObservation:
    vendor: Driver
    now: PolledState
    surveyed: PolledState | None  # the look that the survey began with; None before the first
    discovery: Discovery
    bad_nodes: Mapping[DeviceNode, CheckResult]
    wiring: Mapping[str, PciStatus]  # by address
    installation: Installation


@dataclass(frozen=True)
class HardwareObservation:
    boot_id: str  # empty if the host cannot be read at all
    sightings: tuple[VendorObservation, ...]
    stopped_services: tuple[str, ...] = ()
    unsure_services: tuple[str, ...] = ()  # of those, the ones that may be running
    unsupported: str = ""  # names a GPU that is not a PCI device, if there is no other


@dataclass
class _DiscoveryJob:
    vendor: Driver
    surveyed: PolledState | None = None
    discovery: Discovery = field(default_factory=Discovery)
    finished_at: float = 0.0
    troubled_runs: int = 0
    bad_nodes: Mapping[DeviceNode, CheckResult] | None = None  # as first seen after the survey
    task: asyncio.Task[None] | None = None
    outdatings: int = 0


class HardwareObserver:
    def __init__(
        self,
        context: HostContext,
        vendors: Collection[Driver],
        wake: Callable[[], None],
        unlisted: Sequence[pci.Function] = (),
    ) -> None:
        """`unlisted` are GPUs that sysfs does not show, as in some containers."""
        self._context = context
        self._sites = {
            False: context,
            True: replace(context, host=read_only(context.host), may_write=False),
        }
        self._unlisted = unlisted
        self._surveyors = [_DiscoveryJob(vendor) for vendor in vendors]
        self._wake = wake
        self._bus: list[str] = []
        self._candidates: list[str] = []
        self._sightings: Sequence[VendorObservation] = ()

    async def observe(
        self, interval: float, hands_off: Collection[str] = ()
    ) -> HardwareObservation:
        """Return what is known now, and begin any survey that is due or older than `interval`.

        A survey opens the GPUs, so none begins for the vendors in `hands_off`.
        """
        before = [replace(each) for each in self._surveyors]  # a survey may end during the look
        observation = await asyncio.to_thread(self._look, before)
        self._sightings = observation.sightings
        for surveyor, sighting in zip(self._surveyors, observation.sightings, strict=True):
            current = surveyor.task is None and surveyor.discovery is sighting.discovery
            free = current and surveyor.vendor.name not in hands_off
            if free and self._due(surveyor, sighting, interval):
                surveyor.task = asyncio.create_task(self._survey(surveyor, sighting.now))
        return observation

    def sees_no_change(self) -> bool:
        """Look again at only what the fingerprints depend on. It blocks."""
        same_bus = self._context.host.names(pci.DEVICES) == self._bus
        return same_bus and all(_stands(self._context, each) for each in self._sightings)

    def configure(self, extras: Extras, rdma: Rdma, *, observe_only: bool = False) -> None:
        self._context = replace(self._sites[observe_only], extras=extras, rdma=rdma)

    def outdate(self, vendor: str) -> None:
        """Note a change to a vendor's GPUs that only a survey may be able to see."""
        for each in self._surveyors:
            each.outdatings += each.vendor.name == vendor

    @property
    def surveying(self) -> set[str]:
        return {each.vendor.name for each in self._surveyors if each.task}

    async def surveys_done(self) -> None:
        await asyncio.gather(*(each.task for each in self._surveyors if each.task))

    def close(self) -> None:
        for each in self._surveyors:
            if each.task:
                each.task.cancel()

    def _due(self, surveyor: _DiscoveryJob, sighting: VendorObservation, interval: float) -> bool:
        if surveyor.bad_nodes is None:
            surveyor.bad_nodes = sighting.bad_nodes
        if (sighting.now, sighting.bad_nodes) != (surveyor.surveyed, surveyor.bad_nodes):
            return True
        if sighting.bad_nodes or any(gpu.problem for gpu in sighting.discovery.gpus):
            interval = RetryPolicy(2, min(interval, 60)).delay(surveyor.troubled_runs)
        else:
            surveyor.troubled_runs = 0
        return bool(sighting.now.functions) and time.monotonic() - surveyor.finished_at > interval

    async def _survey(self, surveyor: _DiscoveryJob, look: PolledState) -> None:
        vendor, discovery = surveyor.vendor, Discovery()
        try:
            if look.functions:
                discovery = await vendor.discover(self._context, look.functions)
                others = await asyncio.to_thread(
                    _on_vfio, self._context.host, vendor, look.functions
                )
                discovery = replace(discovery, gpus=discovery.gpus + others)
        except Exception as error:  # one vendor's surprise must not cost the others their GPUs
            log.exception("the survey of %s failed", vendor.name)
            problem = unchecked("bus", "DiscoveryFailed", f"discovery failed: {error!r}")
            discovery = Discovery(
                tuple(
                    DiscoveredGpu(each, problem=problem) for each in working(vendor, look.functions)
                )
            )
        surveyor.surveyed, surveyor.discovery, surveyor.bad_nodes = look, discovery, None
        surveyor.finished_at, surveyor.task = time.monotonic(), None
        surveyor.troubled_runs += 1
        self._wake()

    def _look(self, surveyors: Sequence[_DiscoveryJob]) -> HardwareObservation:
        host = self._context.host
        vendors = [each.vendor for each in surveyors]
        # A server has hundreds of functions. Sift them again only when one comes or goes.
        bus = host.names(pci.DEVICES)
        if bus != self._bus:
            self._bus = bus
            self._candidates = [each for each in bus if _may_be_gpu(host, each, vendors)]
        read = (pci.read_function(host, address) for address in self._candidates)
        # A VF that was taken for a GPU would be remembered, and then missed for ever.
        functions = [each for each in read if not pci.in_transit(host, each)]
        functions += self._unlisted
        sightings = tuple(_sight(self._context, each, functions) for each in surveyors)
        stopped = services.stopped(host)
        unsure = services.unsure(host) if stopped else ()
        has_gpus = any(sighting.now.functions for sighting in sightings)
        unsupported = "" if has_gpus else unsupported_gpu(host)
        return HardwareObservation(devices.boot_id(host), sightings, stopped, unsure, unsupported)


def _sight(
    context: HostContext, surveyor: _DiscoveryJob, functions: Sequence[pci.Function]
) -> VendorObservation:
    vendor, discovery = surveyor.vendor, surveyor.discovery
    own = tuple(function for function in functions if _belongs(function, vendor))
    installation = Installation()
    if own and vendor.driver_manager is not None:
        installation = vendor.driver_manager.installation(context)
    elif working(vendor, own):
        installation = Installation(CONTAINER, ready=True)
    unseen = surveyor.outdatings, context.extras, context.rdma, context.may_write
    look = (
        PolledState(own, vendor.poll(context, own), installation.ready, unseen)
        if own
        else PolledState()
    )
    bad_nodes = check_nodes(context.host, discovery)
    wiring = {function.address: _wiring(context.host, vendor, function) for function in own}
    return VendorObservation(
        vendor, look, surveyor.surveyed, discovery, bad_nodes, wiring, installation
    )


def _stands(context: HostContext, last: VendorObservation) -> bool:
    vendor, own = last.vendor, last.now.functions
    if not own:
        return True
    keeper = None if last.installation.on_host else vendor.driver_manager
    if keeper and keeper.installation(context) != last.installation:
        return False
    return (
        all(pci.is_unchanged(context.host, each) for each in own)
        and vendor.poll(context, own) == last.now.poll
        and check_nodes(context.host, last.discovery) == last.bad_nodes
    )


def _wiring(host: Host, vendor: Driver, function: pci.Function) -> PciStatus:
    around = vfio.iommu_topology(host, function)
    max_vfs = host.number(f"{function.path}/sriov_totalvfs") or 0
    if max_vfs and not vendor.makes_vfs(host, function):
        max_vfs = 0
    return PciStatus(
        lost=not function.reachable,
        console=function.console,
        parent=function.parent,
        vfs=function.enabled_vfs,
        max_vfs=max_vfs,
        driver_override=vfio.override(host, function.address),
        iommu_group=around.group,
        companions={each.address: each.driver or "" for each in around.companions},
        neighbours={each.address: each.driver or "" for each in around.neighbours},
    )


def _on_vfio(
    host: Host, vendor: Driver, functions: Sequence[pci.Function]
) -> tuple[DiscoveredGpu, ...]:
    bound = (each for each in functions if each.reachable and vfio.is_vfio(each.driver))
    return tuple(vm_devices.passed_through(host, vendor, each) for each in bound)


def _may_be_gpu(host: Host, address: str, vendors: Collection[Driver]) -> bool:
    class_id = host.number(f"{pci.DEVICES}/{address}/class", 16)
    return class_id is None or any(class_id >> 8 in vendor.pci_classes for vendor in vendors)


def _belongs(function: pci.Function, vendor: Driver) -> bool:
    if function.virtual and vendor.vgpu_manager is not None:
        return False
    if function.vendor_id is None or function.class_id is None:
        return function.driver in vendor.drivers
    return function.vendor_id == vendor.pci_id and function.class_id in vendor.pci_classes


def check_nodes(host: Host, discovery: Discovery) -> dict[DeviceNode, CheckResult]:
    own = (node for gpu in discovery.gpus for device in gpu.devices for node in device.edits.nodes)
    bare = (node for gpu in discovery.gpus if not gpu.devices for node in gpu.nodes)
    verdicts = (
        (node, _check_node(host, node)) for node in (*discovery.common_edits.nodes, *own, *bare)
    )
    return {node: verdict for node, verdict in verdicts if verdict}


def _check_node(host: Host, node: DeviceNode) -> CheckResult | None:
    try:
        file = devices.node_stat(host, node.source)
    except PermissionError:
        return unchecked("nodes", "PermissionDenied", f"not permitted to look at {node.source}")
    except OSError:
        return fault("nodes", reasons.NODE_MISSING, f"{node.source} is missing")
    if (found := devices.numbers_of(file)) is None:
        return fault("nodes", reasons.NODE_STALE, f"{node.source} is not a character device")
    if node.numbers is None:
        message = f"{node.source} is left over: no loaded module has such a device"
        return fault("nodes", reasons.NODE_STALE, message)
    if found != node.numbers:
        message = "{} is {}:{}, but the kernel has {}:{}".format(node.source, *found, *node.numbers)
        return fault("nodes", reasons.NODE_STALE, message)
    if node.mode and node.mode & ~file.mode:
        message = f"{node.source} has mode {stat.S_IMODE(file.mode):04o}, and needs {node.mode:04o}"
        return fault("nodes", reasons.NODE_CLOSED, message)
    return None
