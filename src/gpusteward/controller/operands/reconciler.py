"""Keeps the DaemonSets of the agent and the operands as the policy wants them.

Any change of the policy, a DaemonSet or a ConfigMap renders everything anew. A queue, whose keys
are the operands' names and `agent`, then writes what differs.
"""

import asyncio
import functools
import os
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import msgspec

from gpusteward.api.conditions import Condition, condition
from gpusteward.api.meta import clip
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.cache.informers import Cache
from gpusteward.controller.cache.operands import DaemonSetRecord, OperandPod
from gpusteward.controller.operands import node_affinity, render
from gpusteward.controller.operands.agent import AGENT, AgentSettings, Gate
from gpusteward.controller.operands.driver_spec import (
    ConfigMissingError,
    driver_spec_of,
    require_config_map,
)
from gpusteward.controller.operands.drivers import DesiredDriver, DriverReconciler, Listener
from gpusteward.controller.operands.pod_index import PodIndex
from gpusteward.controller.operands.writer import OperandWriter
from gpusteward.controller.preemption import PodRequests
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.queue import KeyedQueue
from gpusteward.vendors.common.pod_templates import Object, OperandError
from gpusteward.vendors.registry import BUILT_IN_OPERANDS

OPERANDS_VALID = "OperandsValid"

_MAX_CAUSE_LENGTH = 300  # so that one long refusal leaves room to name the others
# By operand, the ConfigMap that the controller generates for it: its name, key and text.
_DEFAULT_CONFIGS = {
    name: (mount.fallback.name, mount.key, mount.generate)
    for name, operand in BUILT_IN_OPERANDS.items()
    if (mount := operand.config) and mount.generate
}


class _Problem(NamedTuple):
    reason: str
    cause: str


class OperandReconciler:
    """The DaemonSet controller. It also knows which operands exist, and where their pods are."""

    def __init__(
        self,
        api: Api,
        cache: Cache,
        listener: Listener,
        agent_settings: AgentSettings,
        log_level: str,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self._cache = cache
        self._listener = listener
        self._agent_settings = agent_settings
        self._log_level = log_level
        self._environ = environ
        self._writer = OperandWriter(api, cache.namespace)

        self.queue = KeyedQueue(self._reconcile, "operand")
        self.index = PodIndex()
        self.drivers = DriverReconciler(self._writer, self.index, listener, self.queue.add)
        self.synced = asyncio.Event()  # every DaemonSet has been tried, so `uses` can be believed

        self._desired: dict[str, Object] = {}  # the DaemonSets of all but the drivers
        self._invalid: dict[str, _Problem] = {}  # why an operand cannot be rendered
        self._refused: dict[str, str] = {}  # why the API server will not have its DaemonSet
        self._uses: tuple[OperandUse, ...] | None = None
        self._revisions: dict[str, str] = {}
        self._unvisited: set[str] | None = None  # None until `run` is called
        self._newest_ready_agent: OperandPod | None = None
        self._agent_nodes = self._nodes_without_agent = 0

        cache.daemon_sets.subscribe(lambda *_: self.render_all())
        cache.config_maps.subscribe(lambda *_: self.render_all())  # they are in drivers' revisions
        cache.operand_pods.subscribe(self._pod_changed)

    async def run(self) -> None:
        """Work off the queue. Call this once the cache is full."""
        self._unvisited = self._queue_keys()
        self.render_all()
        await self.queue.run()

    def uses(self) -> tuple[OperandUse, ...]:
        """Return the operands that nodes may run, and the disabled ones that have yet to leave."""
        return self._uses or ()

    def set_node_labels(self, node: str, operands: Set[str], build_ids: Mapping[str, str]) -> None:
        """Record the operands and builds that a node is labelled for. A deleted node has none."""
        for name in self.index.set_labels(node, operands, build_ids):
            self.queue.add(name)

    def set_all_nodes_known(self) -> None:
        """Record that every node's labels have been set. Until then no driver is removed."""
        self.index.knows_all_nodes = True
        self.render_all()

    def set_agent_counts(self, nodes: int, without_agent: int) -> None:
        """Record how many nodes should have an agent, and how many of them cannot run one."""
        before = self._agent_nodes, self._nodes_without_agent
        self._agent_nodes, self._nodes_without_agent = nodes, without_agent
        if (without_agent or before[1]) and before != (nodes, without_agent):
            self.queue.add(AGENT)

    @property
    def agent_requests(self) -> PodRequests | None:
        """What the agent's pod requests, once the API server has accepted its DaemonSet."""
        if (daemon_set := self._desired.get(AGENT)) is None or AGENT in self._refused:
            return None
        return msgspec.convert(daemon_set["spec"]["template"]["spec"], PodRequests)

    def ready_condition(self) -> Condition:
        """Return the policy's Ready. Helm and Flux wait on it, so no one node may make it false."""
        if problems := self._settings_problems():
            return condition("Ready", False, *_summary(problems))
        return condition("Ready", True, "Valid", "the policy is valid and the operator works")

    def valid_condition(self, ignored_nodes: Set[str] = frozenset()) -> Condition:
        """Return the policy's OperandsValid, which also reports single pods that cannot start."""
        causes = {name: self.index.why_stuck(name, ignored_nodes) for name in self.index.stuck}
        stuck = {name: _Problem("PodsStuck", cause) for name, cause in causes.items() if cause}
        if problems := stuck | self._settings_problems():
            return condition(OPERANDS_VALID, False, *_summary(problems))
        return condition(OPERANDS_VALID, True, "Valid", "no operand is known to be broken")

    def render_all(self) -> None:
        """Render every DaemonSet from the policy, and queue them all."""
        if self._unvisited is None:
            return
        before = self._desired
        self._desired, self._invalid, drivers = {}, {}, {}
        if policy := self._cache.policy:
            renderer, gate = render.Renderer(policy, self._environ), self._gate()
            for name, use in {AGENT: None, **render.enabled_operands(policy)}.items():
                try:
                    if use is None:
                        self._desired[name] = renderer.agent(self._agent_settings, self._log_level)
                        continue
                    self._check_role(use)
                    if use.role == "Driver":
                        drivers[name] = self._desired_driver(renderer, use, gate)
                    else:
                        self._desired[name] = renderer.operand(use, gate)
                except ConfigMissingError as error:
                    self._invalid[name] = _Problem("ConfigMissing", str(error))
                except OperandError as error:
                    self._invalid[name] = _Problem("InvalidSettings", str(error))
        self.drivers.set_drivers(self._current_uses(), drivers, self._daemon_sets())
        for name in sorted(self._queue_keys() | before.keys() | self._unvisited):
            self.queue.add(name)
        self._notify_listener()

    def _desired_driver(
        self, renderer: render.Renderer, use: OperandUse, gate: Gate
    ) -> DesiredDriver:
        renderer.operand(use, gate)  # raises now whatever would fail every build later
        config_data = self._cache.config_data
        spec = driver_spec_of(use.name, renderer.policy, self._environ, config_data)
        self._check_selection(use.name, renderer.policy, spec.revision)
        files = {name: require_config_map(config_data, name) for name in spec.mounted_config_maps}
        render_build = functools.partial(renderer.build, use, gate, spec, files.get)
        config = self._cache.config_map(spec.config.name) if spec.config else None
        return DesiredDriver(spec, render_build, config)

    def _check_role(self, use: OperandUse) -> None:
        """Refuse a change of role to or from Driver. Old and new DaemonSets would share nodes."""
        if use.role == "Driver":
            if self._plain_daemon_set(use.name):
                raise OperandError("it runs in another role; disable it before its role changes")
        elif (deployed := self._deployed().get(use.name)) and deployed.role == "Driver":
            raise OperandError("it runs as a Driver; disable it before its role changes")

    def _check_selection(self, name: str, policy: PolicySpec, revision: str) -> None:
        """Refuse to change which nodes a running build selects: Kubernetes would end its pods."""
        selection = node_affinity.selection_hash(policy.operands[name].template)
        for id, daemon_set in self._daemon_sets().get(name, {}).items():
            changes = daemon_set.metadata.annotations.get(render.SELECTION, selection) != selection
            if changes and daemon_set.build.revision == revision and self.index.has_pods(name, id):
                raise OperandError(
                    "a new nodeSelector or affinity would end its running pods; "
                    "change its env too, so that it is rolled out as a new build"
                )

    def _gate(self) -> Gate:
        """Return the settings of the last agent that became ready, so that no bad ones spread."""
        if (pod := self._newest_ready_agent) and pod.gate:
            return pod.gate
        if agent := self._plain_daemon_set(AGENT):
            return agent.spec.template.spec.gate()
        chart = self._agent_settings
        return Gate(chart.image, chart.pull_policy, chart.pull_secrets, chart.resources)

    def _current_uses(self) -> tuple[OperandUse, ...]:
        policy, deployed = self._cache.policy, self._deployed()
        if policy is None and self._uses is not None:
            return self._uses
        uses = deployed
        if policy:
            uses = {
                name: msgspec.structs.replace(use, retired=True)
                for name, use in deployed.items()
                if use.is_needed_by_pods
            }
            for name, use in render.enabled_operands(policy).items():
                invalid = self._invalid.get(name)
                if not (invalid or name in self._refused):
                    uses[name] = use
                elif name in deployed:  # as it was, since that is what still runs
                    uses[name] = deployed[name]
                elif use.role == "Driver":  # a typo must not hand the node to another driver
                    fault = clip(invalid.cause if invalid else self._refused[name])
                    uses[name] = msgspec.structs.replace(use, fault=fault)
        return tuple(uses[name] for name in sorted(uses))

    def _notify_listener(self) -> None:
        current = self._current_uses(), self.drivers.revisions()
        if current != (self._uses, self._revisions):
            self._uses, self._revisions = current
            self._listener.refresh_catalog()
        self._listener.enqueue_policy_status()

    def _settings_problems(self) -> dict[str, _Problem]:
        """Return the problem of each DaemonSet that cannot work on any node."""
        missing = {name: _Problem("ConfigMissing", why) for name, why in self._missing_configs()}
        refused = {name: _Problem("DaemonSetRefused", why) for name, why in self._refused.items()}
        return missing | refused | self._invalid

    def _missing_configs(self) -> Iterator[tuple[str, str]]:
        """Yield each operand whose ConfigMap or key is missing, with a message.

        Its pods would wait for ever, with nothing in their status to say why.
        """
        if not (policy := self._cache.policy):
            return
        generated = [config_map for config_map, _, _ in _DEFAULT_CONFIGS.values()]
        for name, use in render.enabled_operands(policy).items():
            config, mount = render.config_of(name, policy), render.config_mount(name)
            if use.role == "Driver" or config.name in ("", *generated):
                continue
            if (data := self._cache.config_data(config.name)) is None:
                namespace = self._cache.namespace
                yield name, f"there is no ConfigMap {config.name} in namespace {namespace}"
            elif mount and (key := mount.key_for(config)) and key not in data:
                yield name, f"ConfigMap {config.name} has no key {key}"

    def _plain_daemon_set(self, name: str) -> DaemonSetRecord | None:
        """Return the DaemonSet of the agent, or of an operand that has no builds."""
        return self._cache.daemon_set(render.daemon_set_name(name))

    def _daemon_sets(self) -> dict[str, dict[str, DaemonSetRecord]]:
        """Return the operands' DaemonSets by name and build id. A renamed copy is not ours."""
        by_operand: dict[str, dict[str, DaemonSetRecord]] = {}
        for daemon_set in self._cache.daemon_sets.items.values():
            use, id = daemon_set.use, daemon_set.build_id
            if use and daemon_set.metadata.name == render.daemon_set_name(use.name, id):
                by_operand.setdefault(use.name, {})[id] = daemon_set
        return by_operand

    def _deployed(self) -> dict[str, OperandUse]:
        """Return the operands that have a DaemonSet."""
        return {
            use.name: use
            for builds in self._daemon_sets().values()
            for daemon_set in builds.values()
            if (use := daemon_set.use)
        }

    def _queue_keys(self) -> set[str]:
        in_policy = self._cache.policy.operands if self._cache.policy else ()
        return {AGENT, *_DEFAULT_CONFIGS, *self._deployed(), *in_policy}

    def _pod_changed(self, key: str, old: OperandPod | None, new: OperandPod | None) -> None:
        pods = [pod for pod in (old, new) if pod]
        operands_before = {pod.node: self.index.operands_on(pod.node) for pod in pods if pod.node}
        if old:
            self.index.remove(key, old)
        if new:
            self.index.add(key, new)
            if new.gate:
                self._agent_became_ready(new)
        self.drivers.pod_changed(old, new)
        for node, operands in operands_before.items():
            if self.index.operands_on(node) != operands:
                self._listener.enqueue_node(node)
        for pod in pods:
            if pod.stuck:
                self._listener.enqueue_policy_status()
            if pod.stuck or self.index.is_on_no_node(pod.component):
                self.queue.add(pod.component)

    def _agent_became_ready(self, pod: OperandPod) -> None:
        newest = self._newest_ready_agent
        if newest is None or (pod.created >= newest.created and pod.revision != newest.revision):
            self._newest_ready_agent = pod
            self.render_all()

    async def _reconcile(self, name: str) -> None:
        """Write one operand's objects, and record whether the API server refuses them."""
        refusal = self._refused.get(name, "")
        try:
            # Other writes wait until the cache shows this one, since some build on its affinity.
            daemon_sets = self._daemon_sets().get(name, {}).values()
            outdated = [daemon_set for daemon_set in daemon_sets if daemon_set.ignores_keep_label]
            for daemon_set in outdated:
                await self._writer.add_keep_label_affinity(daemon_set)
            if not outdated and (policy := self._cache.policy):  # without one, all is frozen
                await self._write_objects(name, policy)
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
                self._notify_listener()
            if self._unvisited:
                self._unvisited.discard(name)
            if not self._unvisited:
                self.synced.set()

    async def _write_objects(self, name: str, policy: PolicySpec) -> None:
        if name in self._invalid:
            return  # what runs goes on running, with its ConfigMap
        if name in self.drivers:
            await self.drivers.reconcile(name, self._cache.config_map)
            await self._replace_stuck_pods(name)
            return
        desired, existing = self._desired.get(name), self._plain_daemon_set(name)
        default_name, key, generate = _DEFAULT_CONFIGS.get(name, ("", "", None))
        default = self._cache.config_map(default_name)
        uses_default = generate and desired and render.config_of(name, policy).name == default_name
        if generate and uses_default:
            await self._writer.write_default_config(name, default_name, {key: generate()}, default)
        if desired and name == AGENT:
            counts = self._agent_nodes, self._nodes_without_agent
            desired = render.with_unavailable_nodes(desired, *counts)
        if desired:
            await self._writer.write_daemon_set(desired, existing)
            await self._replace_stuck_pods(name)
        for build_id, daemon_set in self._daemon_sets().get(name, {}).items():
            carries_pods = daemon_set.use and daemon_set.use.is_needed_by_pods
            in_use = carries_pods and not self.index.is_on_no_node(name)
            if not (in_use or (desired and not build_id)):
                await self._writer.delete_daemon_set(daemon_set)
        if generate and not uses_default:
            await self._writer.delete_default_config(name, default_name, default)

    async def _replace_stuck_pods(self, name: str) -> None:
        """Evict the pods of a driver or a sharing daemon that never started, and are outdated.

        Kubernetes replaces no pod of theirs, so a new pull secret would never reach their nodes.
        """
        daemon_sets = self._daemon_sets().get(name, {})
        for key, pod in list(self.index.stuck.get(name, {}).items()):
            daemon_set = daemon_sets.get(pod.build)
            if daemon_set and daemon_set.use and daemon_set.use.is_needed_by_pods:
                revision = daemon_set.pod_annotations.get(render.REVISION)
                if not pod.started and pod.revision != revision:
                    await self._writer.evict_outdated_pod(key, pod.uid)


def _summary(problems: Mapping[str, _Problem]) -> tuple[str, str]:
    """Return the first problem's reason, and a message that names every problem."""
    limit = min(_MAX_CAUSE_LENGTH, 960 // len(problems))
    parts = (f"{name}: {problem.cause}" for name, problem in sorted(problems.items()))
    message = "; ".join(part if len(part) <= limit else f"{part[:limit]}..." for part in parts)
    return problems[min(problems)].reason, message
