"""Gathers the input of one pass: from the kubelet, the hardware, the kernel's log and the disk."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Mapping

from gpusteward.agent import inventory
from gpusteward.agent.checkpoint import Checkpoint, Request
from gpusteward.agent.devices import files
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.allocator import Allocator
from gpusteward.agent.devices.files import File
from gpusteward.agent.devices.injection import Injector
from gpusteward.agent.dra.claims import allocations_of
from gpusteward.agent.dra.driver import DraDriver
from gpusteward.agent.executor import Executor, to_rediscover
from gpusteward.agent.health.kernel_log import KernelLogReader
from gpusteward.agent.model import NodeState
from gpusteward.agent.observe.hardware import HardwareObserver
from gpusteward.agent.observe.leaked_processes import LeakedProcessScanner
from gpusteward.agent.observe.vendor_dra import VendorDraDrivers
from gpusteward.agent.observe.vendor_plugins import VendorPlugins
from gpusteward.agent.observed import KernelLog, Observed
from gpusteward.agent.options import AgentOptions
from gpusteward.agent.plan import pause
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import NodeSpec
from gpusteward.clock import Clock
from gpusteward.host.holders import live_pod_names
from gpusteward.kubelet.checkpoint import DeviceCheckpoint
from gpusteward.kubelet.device_plugin import KUBELET_SOCKET
from gpusteward.kubelet.podresources import PodResources
from gpusteward.kubelet.runtime import CdiSupport
from gpusteward.kubelet.types import KubeletView
from gpusteward.vendors.check_result import CheckResult
from gpusteward.vendors.driver_registry import DRIVERS
from gpusteward.vendors.types import HostContext


class NodeObserver:
    """Builds each pass's `Observed`, in an order that lets no outdated reading pass as current."""

    def __init__(
        self,
        options: AgentOptions,
        context: HostContext,
        injector: Injector,
        executor: Executor,
        allocator: Allocator,
        dra: DraDriver,
        clock: Clock,
        wake: Callable[[], None],
    ) -> None:
        host = context.host
        self.paths_work = False  # the host and both of the kubelet's folders have been reached
        self.hands_off: Collection[str] = ()  # as in Observed.stopped_plugins
        self.searched: Collection[str] = ()  # the held devices that this pass searches for leaks
        self.hardware = HardwareObserver(context, DRIVERS.values(), clock, wake)
        self.kernel_log = KernelLogReader(host, DRIVERS.values())
        self.leaks = LeakedProcessScanner(host)
        checkpoint = DeviceCheckpoint(options.plugin_dir)
        self.kubelet = PodResources(
            options.pod_resources_dir, checkpoint.entries, lambda: live_pod_names(host)
        )
        self._options = options
        self._injector = injector
        self._executor = executor
        self._allocator = allocator
        self._dra = dra
        self._clock = clock
        self._cdi = CdiSupport(options.root, host.find, options.cdi_dir, clock)
        self._vendor_plugins = VendorPlugins(options.plugin_dir, clock)
        self._vendor_drivers = VendorDraDrivers(options.registry_dir, clock)
        self._kubelet_view = KubeletView()
        self._runtime = ""
        self._vendor_dra: Mapping[str, str] = {}

    async def observe(self, request: Request, checkpoint: Checkpoint) -> Observed:
        spec, _ = pause.in_force(request.spec, checkpoint.request)
        asked_at, unstarted = self._clock.monotonic(), set(self._allocator.gate.unstarted)
        kubelet = self._kubelet_view = await self.kubelet.read()
        if not kubelet.error:
            self._allocator.note_shown(kubelet.holders, asked_at)

        # A step that ends from here on may have changed what is observed, so it counts as running.
        step_results, running_steps = self._executor.take_results(), self._executor.running
        self.hardware.invalidate(to_rediscover(step_results))
        self.hands_off = self._vendor_plugins.stopped(kubelet) if spec.observe_only else ()
        node = await self._observe_hardware(spec, request.uid, checkpoint)
        if node.boot_id and not kubelet.error and not self.paths_work:
            self.paths_work = (self._options.plugin_dir / KUBELET_SOCKET).exists()
        self._detect_vendor_dra(node, kubelet)

        # A claim that is given back from here on counts as held, since its search is yet to come.
        dra = self._dra.observe(kubelet, node.boot_id)
        allocations = allocations_of(kubelet, dra.prepared, node)
        searches = spec.between_tenants and not kubelet.error
        self.searched = self._allocator.gate.to_search(node, unstarted) if searches else ()
        # A Node that is made anew names no runtime until its kubelet reports.
        self._runtime = (
            spec.runtime
            or self._runtime
            or (checkpoint.request.spec.runtime if checkpoint.request else "")
        )
        needs_cdi = dra.support or any(gpu.discovery.toolkit for gpu in node.gpus)
        cdi_obstacle = await self._cdi.obstacle(self._runtime) if needs_cdi else ""
        log, leaked, on_disk = await asyncio.to_thread(
            self._read_host, node, allocations, spec, checkpoint
        )
        return Observed(
            now=self._clock.now(),
            node=node,
            node_name=self._options.node,
            uid=request.uid,
            generation=request.generation,
            random_id=secrets.token_hex(4),
            discovering=self.hardware.discovering,
            running_steps=running_steps,
            step_results=step_results,
            kernel_log=log,
            allocations=allocations,
            leaked=leaked,
            vendor_dra=self._vendor_dra,
            stopped_plugins=self.hands_off,
            dra=dra,
            injector=self._injector,
            files=on_disk,
            runtime=self._runtime,
            cdi_obstacle=cdi_obstacle,
        )

    async def sees_change(self) -> bool:
        """Whether the kubelet or the hardware has changed. It costs far less than a pass."""
        return (
            await self.kubelet.read() != self._kubelet_view
            or self._vendor_drivers.detect(self._kubelet_view) != self._vendor_dra
            or not await asyncio.to_thread(self.hardware.sees_no_change)
        )

    def close(self) -> None:
        self.hardware.close()
        self.kubelet.close()

    async def _observe_hardware(
        self, spec: NodeSpec, uid: str, checkpoint: Checkpoint
    ) -> NodeState:
        self.hardware.configure(spec)
        closed = self._executor.vendors.union(self.hands_off)
        observation = await self.hardware.observe(parse_duration(spec.probe_interval), closed)
        identities = checkpoint.identities
        if checkpoint.request and checkpoint.request.uid != uid:
            identities = inventory.without_missing(identities, observation)
        return inventory.build(observation, identities)

    def _detect_vendor_dra(self, node: NodeState, kubelet: KubeletView) -> None:
        before, self._vendor_dra = self._vendor_dra, self._vendor_drivers.detect(kubelet)
        gone = before.keys() - self._vendor_dra.keys()  # their pods may have left processes
        returned = (gpu for gpu in node.gpus if gpu.vendor.name in gone)
        self.leaks.handed_out([device.id for gpu in returned for device in gpu.devices])

    def _read_host(
        self, node: NodeState, allocations: Allocations, spec: NodeSpec, checkpoint: Checkpoint
    ) -> tuple[KernelLog, dict[str, CheckResult], set[File]]:
        """Return the kernel's errors, the leaked processes and the agent's files. It blocks."""
        injector = self._injector
        on_disk = files.read(injector.links, injector.nodes, injector.specs())
        if not (node.boot_id and node.gpus):
            return KernelLog(), {}, on_disk
        errors, cursor = self.kernel_log.read(
            node.boot_id, checkpoint.remediation.cursor_in(node.boot_id)
        )
        configs = () if spec.observe_only else checkpoint.applied.gpus.values()
        shared = {
            id for config in configs for id, share in config.shares.items() if share.replicas > 1
        }
        leaked = self.leaks.check(node, allocations, shared, self.searched)
        return KernelLog(errors, cursor, self.kernel_log.warning), leaked, on_disk
