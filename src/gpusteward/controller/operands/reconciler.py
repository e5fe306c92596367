"""Keeps the DaemonSets as the policy wants them, and knows which operands there are and where."""

import asyncio
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Set

import msgspec

from gpusteward.api import names
from gpusteward.api.change import OperandUse
from gpusteward.api.meta import Condition, clip, condition
from gpusteward.api.operand import VGPU_DEVICE_MANAGER
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.cache import operands as records
from gpusteward.controller.cache.operands import DaemonSetRecord, OperandPod
from gpusteward.controller.operands import node_affinity, render, vgpu_boards
from gpusteward.controller.operands.agent import AGENT, AgentSettings, Gate
from gpusteward.controller.operands.driver_spec import (
    ORIGINAL,
    ConfigMissingError,
    Files,
    driver_spec_of,
    require_config_map,
)
from gpusteward.controller.operands.drivers import DesiredDriver, DriverReconciler
from gpusteward.controller.operands.pod_index import PodIndex
from gpusteward.controller.operands.writer import Writer
from gpusteward.controller.preemption import PodSpec
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import CONFIG_MAP, DAEMON_SET, POD
from gpusteward.kube.queue import KeyedQueue
from gpusteward.vendors.common.pod_templates import APP_LABEL, Object, OperandError, object_name

OPERANDS_VALID = "OperandsValid"

_LONGEST_CAUSE = 300  # so that one long refusal leaves room to name the others


class OperandReconciler:
    """The queue's keys are the operands' names, and `agent`."""

    def __init__(
        self,
        api: Api,
        namespace: str,
        agent_settings: AgentSettings,
        log_level: str,
        policy: Callable[[], PolicySpec | None],
        node_changed: Callable[[str], None],
        uses_changed: Callable[[], None],
        status_changed: Callable[[], None],
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._namespace = namespace
        self._agent_settings = agent_settings
        self._log_level = log_level
        self._policy = policy
        self._node_changed = node_changed
        self._uses_changed = uses_changed
        self._status_changed = status_changed
        self._environ = environ
        self._writer = Writer(api, namespace)
        self._queue = KeyedQueue(self._reconcile, "operand")

        self._wanted: dict[str, Object] = {}
        self._invalid: dict[str, str] = {}  # why it cannot be rendered
        self._unconfigured: set[str] = set()  # of those, the drivers that lack a ConfigMap
        self._refused: dict[str, str] = {}  # why the API server will not have it
        self._uses: tuple[OperandUse, ...] | None = None
        self._revisions: dict[str, str] = {}
        self._unvisited: set[str] | None = None  # None until the caches are filled
        self._synced = asyncio.Event()

        self._census = PodIndex()
        self.drivers = DriverReconciler(
            self._writer, self._census, node_changed, self._queue.add, status_changed
        )
        self._newest_ready_agent: OperandPod | None = None
        self._agent_nodes = self._nodes_without_agent = 0

        self._daemon_sets = Informer(
            api, DAEMON_SET.path(namespace=namespace), records.daemon_set, lambda *_: self._plan()
        )
        self._config_maps = Informer(
            api,
            CONFIG_MAP.path(namespace=namespace),
            records.config_map,
            self._config_map_changed,
        )
        self._pods = Informer(
            api,
            POD.path(namespace=namespace),
            records.operand_pod,
            self._pod_changed,
            {"labelSelector": f"{names.APP}={APP_LABEL[names.APP]},{names.COMPONENT}!=controller"},
        )

    @property
    def queue(self) -> KeyedQueue:
        return self._queue

    async def run(self) -> None:
        informers = (self._daemon_sets, self._config_maps, self._pods)
        async with asyncio.TaskGroup() as group:
            for informer in informers:
                group.create_task(informer.run())
            for informer in informers:
                await informer.synced.wait()
            self._unvisited = self._names()
            self._plan()
            await self._queue.run()

    async def synced(self) -> None:
        """Return once every DaemonSet has been tried, so that `uses` can be believed."""
        await self._synced.wait()

    def policy_changed(self) -> None:
        self._plan()

    def uses(self) -> tuple[OperandUse, ...]:
        """Return the operands that nodes may run, and the disabled ones that have yet to leave."""
        return self._uses or ()

    def pods_on(self, node: str) -> frozenset[str]:
        """Return the operands that have a pod on the node, be it terminating."""
        return self._census.pods_on(node)

    def labelled(self, node: str, operands: Set[str], builds: Mapping[str, str]) -> None:
        """Note the operands and builds that a node is labelled for. A deleted node has none."""
        for name in self._census.label(node, operands, builds):
            self._queue.add(name)

    def nodes_known(self) -> None:
        """Note that `labelled` has been called for every node. Until then no driver is removed."""
        self._census.nodes_known = True
        self._plan()

    @property
    def agent_pod(self) -> PodSpec | None:
        """What the agent's pod requests, once the API server has accepted its DaemonSet."""
        if (wanted := self._wanted.get(AGENT)) is None or AGENT in self._refused:
            return None
        return msgspec.convert(wanted["spec"]["template"]["spec"], PodSpec)

    def agents_counted(self, nodes: int, without_agent: int) -> None:
        """Note how many nodes should have an agent, and how many of them cannot run one."""
        before = self._agent_nodes, self._nodes_without_agent
        self._agent_nodes, self._nodes_without_agent = nodes, without_agent
        if (without_agent or before[1]) and before != (nodes, without_agent):
            self._queue.add(AGENT)

    def ready_condition(self) -> Condition:
        """Return the policy's Ready. Helm and Flux wait on it, so no one node may make it false."""
        if faults := self._settings_faults():
            return condition("Ready", False, *_summary(faults))
        return condition("Ready", True, "Valid", "the policy is valid and the operator works")

    def valid_condition(self, passed_over: Set[str] = frozenset()) -> Condition:
        """Return the policy's OperandsValid, which also tells of single pods that cannot start."""
        causes = {name: self._census.why_stuck(name, passed_over) for name in self._census.stuck}
        faults = {name: ("PodsStuck", why) for name, why in causes.items() if why}
        if faults := faults | self._settings_faults():
            return condition(OPERANDS_VALID, False, *_summary(faults))
        return condition(OPERANDS_VALID, True, "Valid", "no operand is known to be broken")

    def _settings_faults(self) -> dict[str, tuple[str, str]]:
        """Return a reason and a cause for each DaemonSet that cannot work on any node."""
        faults = {name: ("ConfigMissing", why) for name, why in self._missing_configs()}
        faults |= {name: ("DaemonSetRefused", why) for name, why in self._refused.items()}
        for name, why in self._invalid.items():
            faults[name] = "ConfigMissing" if name in self._unconfigured else "InvalidSettings", why
        return faults

    def _found(self, name: str) -> DaemonSetRecord | None:
        return self._daemon_sets.items.get(f"{self._namespace}/{object_name(name)}")

    def _config_map(self, name: str) -> records.ConfigMapRecord | None:
        return self._config_maps.items.get(f"{self._namespace}/{name}")

    def _missing_configs(self) -> Iterator[tuple[str, str]]:
        """Their pods would wait for ever, with nothing in their status to say why."""
        if not (policy := self._policy()) or not self._config_maps.synced.is_set():
            return
        for name, use in render.enabled_operands(policy).items():
            wanted, key = render.config_source(name, policy)
            if wanted not in ("", vgpu_boards.CONFIG_MAP) and use.role != "Driver":
                if (found := self._config_map(wanted)) is None:
                    yield name, f"there is no ConfigMap {wanted} in namespace {self._namespace}"
                elif key and key not in found.data:
                    yield name, f"ConfigMap {wanted} has no key {key}"

    def _deployed(self) -> dict[str, OperandUse]:
        """The operands that have a DaemonSet."""
        found = (each for builds in self._builds().values() for each in builds.values())
        return {use.name: use for each in found if (use := each.use)}

    def _builds(self) -> dict[str, dict[str, DaemonSetRecord]]:
        """By operand, then by build. A copy of a DaemonSet under another name is not ours."""
        builds: dict[str, dict[str, DaemonSetRecord]] = {}
        for each in self._daemon_sets.items.values():
            use, id = each.use, each.build.id
            if use and each.metadata.name == render.build_name(use.name, id):
                builds.setdefault(use.name, {})[id] = each
        return builds

    def _files(self, name: str) -> Files | None:
        found = self._config_map(name)
        return found.data if found else None

    def _names(self) -> set[str]:
        policy = self._policy()
        return {AGENT, VGPU_DEVICE_MANAGER, *self._deployed(), *(policy.operands if policy else ())}

    def _gate(self) -> Gate:
        """Follow only what has worked for the agent, so that its mistakes stop no operand."""
        if (pod := self._newest_ready_agent) and pod.gate:
            return pod.gate
        if agent := self._found(AGENT):
            return agent.spec.template.spec.gate()
        chart = self._agent_settings
        return Gate(chart.image, chart.pull_policy, chart.pull_secrets, chart.resources)

    def _plan(self) -> None:
        """Render everything afresh. The queue then writes what differs."""
        if self._unvisited is None:
            return
        before = self._wanted
        self._wanted, self._invalid, self._unconfigured, aims = {}, {}, set(), {}
        if policy := self._policy():
            renderer, gate = render.Renderer(policy, self._environ), self._gate()
            drivers = {name for name, use in self._deployed().items() if use.role == "Driver"}
            for name, use in {AGENT: None, **render.enabled_operands(policy)}.items():
                try:
                    if use is None:
                        self._wanted[name] = renderer.agent(self._agent_settings, self._log_level)
                    elif use.role == "Driver":
                        aims[name] = self._aim(renderer, use, gate)
                    elif name in drivers:
                        raise OperandError(
                            "it runs as a Driver; disable it before its role changes"
                        )
                    else:
                        self._wanted[name] = renderer.operand(use, gate)
                except OperandError as error:
                    self._invalid[name] = str(error)
                    if isinstance(error, ConfigMissingError):
                        self._unconfigured.add(name)
        self.drivers.plan(self._present_uses(), aims, self._builds())
        for name in sorted(self._names() | before.keys() | self._unvisited):
            self._queue.add(name)
        self._announce()

    def _aim(self, renderer: render.Renderer, use: OperandUse, gate: Gate) -> DesiredDriver:
        plain = renderer.operand(use, gate)["spec"]["template"]["spec"]
        recipe = driver_spec_of(use.name, renderer.policy, self._environ, self._files)
        self._check_selection(use.name, renderer.policy, recipe.revision)
        mounted = filter(None, (recipe.repositories, recipe.certificates))
        files = {name: require_config_map(self._files, name) for name in mounted}
        build = functools.partial(renderer.build, use, gate, recipe, files.get)
        config = self._config_map(recipe.config.name) if recipe.config else None
        return DesiredDriver(recipe, build, plain, config)

    def _check_selection(self, name: str, policy: PolicySpec, revision: str) -> None:
        """Refuse to change which nodes a running build selects: Kubernetes would end its pods."""
        wanted = node_affinity.own_selection(policy.operands[name].template)
        for id, found in self._builds().get(name, {}).items():
            changes = found.metadata.annotations.get(render.SELECTION, wanted) != wanted
            if changes and found.build.revision == revision and self._census.has_pods(name, id):
                raise OperandError(
                    "a new nodeSelector or affinity would end its running pods; "
                    "change its env too, so that it is rolled out as a new build"
                )

    def _announce(self) -> None:
        now = self._present_uses(), self.drivers.revisions()
        if now != (self._uses, self._revisions):
            self._uses, self._revisions = now
            self._uses_changed()
        self._status_changed()

    def _present_uses(self) -> tuple[OperandUse, ...]:
        policy, deployed = self._policy(), self._deployed()
        if policy is None and self._uses is not None:
            return self._uses
        uses = deployed
        if policy:
            uses = {
                name: msgspec.structs.replace(use, retired=True)
                for name, use in deployed.items()
                if use.carries_pods
            }
            for name, use in render.enabled_operands(policy).items():
                if name not in self._invalid and name not in self._refused:
                    uses[name] = use
                elif name in deployed:  # as it was, since that is what still runs
                    uses[name] = deployed[name]
                elif use.role == "Driver":  # a typo must not hand the node to another driver
                    fault = clip(self._invalid.get(name) or self._refused[name])
                    uses[name] = msgspec.structs.replace(use, fault=fault)
        return tuple(uses[name] for name in sorted(uses))

    def _pod_changed(self, key: str, old: OperandPod | None, new: OperandPod | None) -> None:
        operands = {pod.node: self.pods_on(pod.node) for pod in (old, new) if pod and pod.node}
        if old:
            self._census.count(key, old, -1)
        if new:
            self._census.count(key, new, 1)
            if new.gate:
                self._agent_became_ready(new)
        self.drivers.pod_changed(old, new)
        for node, before in operands.items():
            if self.pods_on(node) != before:
                self._node_changed(node)
        for pod in filter(None, (old, new)):
            if pod.stuck:
                self._status_changed()
            if pod.stuck or self._census.nowhere(pod.component):
                self._queue.add(pod.component)

    def _config_map_changed(self, *_: object) -> None:
        self._plan()  # a driver's revision depends on what they hold

    def _agent_became_ready(self, pod: OperandPod) -> None:
        known = self._newest_ready_agent
        if known is None or (pod.created >= known.created and pod.revision != known.revision):
            self._newest_ready_agent = pod
            self._plan()

    async def _reconcile(self, name: str) -> None:
        refusal = self._refused.get(name, "")
        try:
            found = self._builds().get(name, {}).values()
            for each in found:  # as an earlier release made them
                await self._writer.disown(each)
            # Other writes wait until the cache shows this one, since some build on its affinity.
            outdated = [each for each in found if each.ignores_keep_label]
            for each in outdated:
                await self._writer.follow_keep_label(each)
            if not outdated and (policy := self._policy()):  # without one, everything is frozen
                await self._converge(name, policy)
            refusal = ""
        except ApiError as error:
            if error.code and not error.raced:
                refusal = str(error)
            raise
        finally:
            before = self._refused.pop(name, "")
            if refusal:
                self._refused[name] = refusal
            if refusal != before:
                self._announce()
            if self._unvisited:
                self._unvisited.discard(name)
            if not self._unvisited:
                self._synced.set()

    async def _converge(self, name: str, policy: PolicySpec) -> None:
        if name in self._invalid:
            return  # what runs goes on running, with its ConfigMap
        if name in self.drivers:
            await self.drivers.converge(name, self._config_map)
            await self._replace_stuck_drivers(name)
            return
        wanted, found = self._wanted.get(name), self._found(name)
        config = self._config_map(vgpu_boards.CONFIG_MAP)
        generates = name == VGPU_DEVICE_MANAGER
        mounted = wanted and generates and render.config_of(name, policy).name
        if mounted == vgpu_boards.CONFIG_MAP:
            await self._writer.keep_vgpu_config(config)
        if wanted and name == AGENT:
            wanted = render.with_unavailable_nodes(
                wanted, self._agent_nodes, self._nodes_without_agent
            )
        if wanted:
            await self._writer.keep_daemon_set(wanted, found)
            await self._replace_stuck_drivers(name)
        for id, each in self._builds().get(name, {}).items():
            in_use = each.use and each.use.carries_pods and not self._census.nowhere(name)
            if not (in_use or (wanted and id == ORIGINAL)):
                await self._writer.remove_daemon_set(each)
        if generates and mounted != vgpu_boards.CONFIG_MAP:
            await self._writer.remove_vgpu_config(config)

    async def _replace_stuck_drivers(self, name: str) -> None:
        """Nothing replaces a driver's pods, so a new pull secret would never reach its nodes."""
        builds = self._builds().get(name, {})
        for key, pod in list(self._census.stuck.get(name, {}).items()):
            found = builds.get(pod.build)
            if found and found.use and (found.use.role == "Driver" or found.use.runs_daemons):
                revision = found.pod_annotations.get(render.REVISION)
                if not pod.started and pod.revision != revision:
                    await self._writer.evict(key.partition("/")[2], pod.uid)


def _summary(faults: Mapping[str, tuple[str, str]]) -> tuple[str, str]:
    """Return the first fault's reason, and a message that names every fault."""
    room = min(_LONGEST_CAUSE, 960 // len(faults))
    parts = (f"{name}: {why}" for name, (_, why) in sorted(faults.items()))
    message = "; ".join(part if len(part) <= room else f"{part[:room]}..." for part in parts)
    return faults[min(faults)][0], message
