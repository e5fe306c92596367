"""Observes the hardware: a cheap poll in every pass, and a full discovery when that shows a change.

Discoveries run beside the loop, since a vendor's library may take a minute or hang.
"""

import asyncio
import logging
import stat
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from gpusteward.agent.observe.read_only import read_only
from gpusteward.api.node import NodeSpec, PciStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.clock import Clock
from gpusteward.host import devices, pci, services, vfio
from gpusteward.host.base import Host
from gpusteward.retry import Retry, RetryPolicy
from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import Installation
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.common import vm_devices
from gpusteward.vendors.driver import Driver, working
from gpusteward.vendors.driver_registry import unsupported_gpu
from gpusteward.vendors.types import DeviceNode, DiscoveredGpu, Discovery, HostContext, PollResult

log = logging.getLogger(__name__)

_FIRST_RETRY, _LONGEST_RETRY = 2.0, 60.0  # of a discovery that found a problem


@dataclass(frozen=True)
class PolledState:
    """What a poll shows of one vendor's GPUs."""

    functions: tuple[pci.Function, ...] = ()
    poll: PollResult = field(default_factory=lambda: PollResult(None))
    driver_ready: bool = False
    settings: Hashable = None  # what else a discovery depends on, which no poll shows

    def outdates(self, earlier: "PolledState | None") -> bool:
        """Whether a discovery from then may be wrong about the GPUs, and not only about details."""
        return earlier is None or self != replace(
            earlier, poll=replace(earlier.poll, hints=self.poll.hints)
        )

    def stamp(self, address: str) -> Hashable:
        """Return all that a discovery of this one GPU depends on."""
        driver, *binding = self.binding_stamp(address)
        return driver, self.poll.layouts.get(address), *binding

    def binding_stamp(self, address: str) -> tuple[Hashable, ...]:
        """Return the GPU's `stamp` without its layout."""
        binding = [(f.driver, f.reachable) for f in self.functions if f.address == address]
        passed_through = any(vfio.is_vfio(driver) for driver, _ in binding)
        return None if passed_through else self.poll.driver, *binding


@dataclass(frozen=True)
class VendorObservation:
    """One vendor's latest poll, and its latest discovery."""

    vendor: Driver
    polled: PolledState
    discovered_at: PolledState | None  # the poll that the discovery began at; None before the first
    discovery: Discovery
    bad_nodes: Mapping[DeviceNode, CheckResult]
    pci: Mapping[str, PciStatus]  # by address
    installation: Installation


@dataclass(frozen=True)
class HardwareObservation:
    """All vendors' observations. The other fields are as in NodeState."""

    boot_id: str
    vendors: tuple[VendorObservation, ...]
    stopped_services: tuple[str, ...] = ()
    unsure_services: tuple[str, ...] = ()
    unsupported: str = ""


@dataclass
class _DiscoveryJob:
    """One vendor's last discovery, and any that is running."""

    vendor: Driver
    discovered_at: PolledState | None = None
    discovery: Discovery = field(default_factory=Discovery)
    retry: Retry = field(default_factory=Retry)  # the runs in a row that found a problem
    bad_nodes: Mapping[DeviceNode, CheckResult] | None = None  # as first seen after the discovery
    task: asyncio.Task[None] | None = None
    invalidations: int = 0


class HardwareObserver:
    """Polls the GPUs of every vendor, and keeps their discoveries up to date."""

    def __init__(
        self,
        context: HostContext,
        vendors: Collection[Driver],
        clock: Clock,
        wake: Callable[[], None] = lambda: None,
        unlisted: Sequence[pci.Function] = (),
    ) -> None:
        """`unlisted` are GPUs that sysfs does not show, as in some containers."""
        self._context = self._writable = context
        self._read_only = replace(context, host=read_only(context.host), may_write=False)
        self._unlisted = unlisted
        self._jobs = [_DiscoveryJob(vendor) for vendor in vendors]
        self._clock = clock
        self._wake = wake
        self._bus: list[str] = []
        self._candidates: list[str] = []
        self._latest: Sequence[VendorObservation] = ()

    def configure(self, spec: NodeSpec) -> None:
        context = self._read_only if spec.observe_only else self._writable
        self._context = replace(context, extras=spec.extras, rdma=spec.rdma)

    async def observe(
        self, interval: float, hands_off: Collection[str] = ()
    ) -> HardwareObservation:
        """Return what is known now, and begin each discovery that is due or older than `interval`.

        A discovery opens the GPUs, so none begins for the vendors in `hands_off`.
        """
        before = [replace(job) for job in self._jobs]  # a discovery may end during the poll
        observation = await asyncio.to_thread(self._poll, before)
        self._latest = observation.vendors
        for job, seen in zip(self._jobs, observation.vendors, strict=True):
            is_idle = job.task is None and job.discovery is seen.discovery
            if is_idle and job.vendor.name not in hands_off and self._is_due(job, seen, interval):
                job.task = asyncio.create_task(self._discover(job, seen.polled))
        return observation

    def sees_no_change(self) -> bool:
        """Poll again, but only what the fingerprints depend on. It blocks."""
        same_bus = self._context.host.names(pci.DEVICES) == self._bus
        return same_bus and all(_is_unchanged(self._context, seen) for seen in self._latest)

    def invalidate(self, vendors: Collection[str]) -> None:
        """Have these vendors' GPUs discovered again, for a change that a poll may not show."""
        for job in self._jobs:
            job.invalidations += job.vendor.name in vendors

    @property
    def discovering(self) -> set[str]:
        return {job.vendor.name for job in self._jobs if job.task}

    async def discoveries_done(self) -> None:
        await asyncio.gather(*(job.task for job in self._jobs if job.task))

    def close(self) -> None:
        for job in self._jobs:
            if job.task:
                job.task.cancel()

    def _is_due(self, job: _DiscoveryJob, seen: VendorObservation, interval: float) -> bool:
        if job.bad_nodes is None:
            job.bad_nodes = seen.bad_nodes
        if (seen.polled, seen.bad_nodes) != (job.discovered_at, job.bad_nodes):
            return True
        if seen.bad_nodes or any(gpu.problem for gpu in seen.discovery.gpus):
            policy = RetryPolicy(_FIRST_RETRY, min(interval, _LONGEST_RETRY))
            interval = policy.delay(job.retry.failures or 1)
        else:
            job.retry = Retry(last_at=job.retry.last_at)
        age = self._clock.monotonic() - job.retry.last_at
        return bool(seen.polled.functions) and age > interval

    async def _discover(self, job: _DiscoveryJob, polled: PolledState) -> None:
        vendor, functions, discovery = job.vendor, polled.functions, Discovery()
        try:
            if functions:
                discovery = await vendor.discover(self._context, functions)
                on_vfio = await asyncio.to_thread(_on_vfio, self._context.host, vendor, functions)
                discovery = replace(discovery, gpus=discovery.gpus + on_vfio)
        except Exception as error:  # one vendor's surprise must not cost the others their GPUs
            log.exception("the discovery of %s failed", vendor.name)
            problem = unchecked("bus", "DiscoveryFailed", f"discovery failed: {error!r}")
            gpus = (DiscoveredGpu(f, problem=problem) for f in working(vendor, functions))
            discovery = Discovery(tuple(gpus))
        job.discovered_at, job.discovery, job.bad_nodes, job.task = polled, discovery, None, None
        job.retry = job.retry.failed(self._clock.monotonic())  # until a poll shows no problem
        self._wake()

    def _poll(self, jobs: Sequence[_DiscoveryJob]) -> HardwareObservation:
        host = self._context.host
        # A server has hundreds of functions. Sift them again only when one comes or goes.
        bus = host.names(pci.DEVICES)
        if bus != self._bus:
            classes = {pci_class for job in jobs for pci_class in job.vendor.pci_classes}
            self._bus = bus
            self._candidates = [address for address in bus if _may_be_gpu(host, address, classes)]
        read = (pci.read_function(host, address) for address in self._candidates)
        # A VF that was taken for a GPU would be remembered, and then missed for ever.
        functions = [function for function in read if not pci.in_transit(host, function)]
        functions += self._unlisted
        vendors = tuple(_poll_vendor(self._context, job, functions) for job in jobs)
        stopped = services.stopped(host)
        unsure = services.unsure(host) if stopped else ()
        has_gpus = any(seen.polled.functions for seen in vendors)
        unsupported = "" if has_gpus else unsupported_gpu(host)
        return HardwareObservation(devices.boot_id(host), vendors, stopped, unsure, unsupported)


def _poll_vendor(
    context: HostContext, job: _DiscoveryJob, all_functions: Sequence[pci.Function]
) -> VendorObservation:
    vendor, host = job.vendor, context.host
    functions = tuple(function for function in all_functions if _belongs(function, vendor))
    installation, polled = Installation(), PolledState()
    if functions and vendor.driver_manager:
        installation = vendor.driver_manager.installation(context)
    elif working(vendor, functions):
        installation = Installation(CONTAINER, ready=True)
    if functions:
        settings = job.invalidations, context.extras, context.rdma, context.may_write
        polled = PolledState(
            functions, vendor.poll(context, functions), installation.ready, settings
        )
    return VendorObservation(
        vendor,
        polled,
        job.discovered_at,
        job.discovery,
        check_nodes(host, job.discovery),
        {function.address: _pci_status(host, vendor, function) for function in functions},
        installation,
    )


def _is_unchanged(context: HostContext, last: VendorObservation) -> bool:
    vendor, functions = last.vendor, last.polled.functions
    if not functions:
        return True
    manager = None if last.installation.on_host else vendor.driver_manager
    if manager and manager.installation(context) != last.installation:
        return False
    return (
        all(pci.is_unchanged(context.host, function) for function in functions)
        and vendor.poll(context, functions) == last.polled.poll
        and check_nodes(context.host, last.discovery) == last.bad_nodes
    )


def _pci_status(host: Host, vendor: Driver, function: pci.Function) -> PciStatus:
    around = vfio.iommu_topology(host, function)
    max_vfs = host.number(f"{function.path}/sriov_totalvfs") or 0
    return PciStatus(
        lost=not function.reachable,
        console=function.console,
        parent=function.parent,
        vfs=function.enabled_vfs,
        max_vfs=max_vfs if max_vfs and vendor.makes_vfs(host, function) else 0,
        driver_override=vfio.override(host, function.address),
        iommu_group=around.group,
        companions={other.address: other.driver or "" for other in around.companions},
        neighbours={other.address: other.driver or "" for other in around.neighbours},
    )


def _on_vfio(
    host: Host, vendor: Driver, functions: Sequence[pci.Function]
) -> tuple[DiscoveredGpu, ...]:
    bound = (f for f in functions if f.reachable and vfio.is_vfio(f.driver))
    return tuple(vm_devices.passed_through(host, vendor, function) for function in bound)


def _may_be_gpu(host: Host, address: str, classes: Collection[int]) -> bool:
    class_id = host.number(f"{pci.DEVICES}/{address}/class", 16)
    return class_id is None or class_id >> 8 in classes


def _belongs(function: pci.Function, vendor: Driver) -> bool:
    """Whether a function is one of the vendor's GPUs. The VFs that carry vGPUs are not."""
    if function.virtual and vendor.vgpu_manager:
        return False
    if function.vendor_id is None or function.class_id is None:
        return function.driver in vendor.drivers
    return function.vendor_id == vendor.pci_id and function.class_id in vendor.pci_classes


def check_nodes(host: Host, discovery: Discovery) -> dict[DeviceNode, CheckResult]:
    """Return the device nodes that are missing, stale or closed to pods, each with its verdict."""
    nodes = [*discovery.common_edits.nodes]
    nodes += (n for gpu in discovery.gpus for device in gpu.devices for n in device.edits.nodes)
    nodes += (node for gpu in discovery.gpus if not gpu.devices for node in gpu.nodes)
    return {node: verdict for node in nodes if (verdict := _check_node(host, node))}


def _check_node(host: Host, node: DeviceNode) -> CheckResult | None:
    try:
        file = devices.node_stat(host, node.source)
    except PermissionError:
        return unchecked("nodes", "PermissionDenied", f"not permitted to look at {node.source}")
    except OSError:
        return fault("nodes", reasons.NODE_MISSING, f"{node.source} is missing")
    if (numbers := devices.numbers_of(file)) is None:
        return fault("nodes", reasons.NODE_STALE, f"{node.source} is not a character device")
    if node.numbers is None:
        message = f"{node.source} is left over: no loaded module has such a device"
        return fault("nodes", reasons.NODE_STALE, message)
    if numbers != node.numbers:
        message = "{} is {}:{}, but the kernel has {}:{}"
        return fault(
            "nodes", reasons.NODE_STALE, message.format(node.source, *numbers, *node.numbers)
        )
    if node.mode and node.mode & ~file.mode:
        message = f"{node.source} has mode {stat.S_IMODE(file.mode):04o}, and needs {node.mode:04o}"
        return fault("nodes", reasons.NODE_CLOSED, message)
    return None
