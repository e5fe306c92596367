"""The leader's work: the cache's changes put keys in queues, and each key is then reconciled.

Queue    Key                  Reconciled by
node     a node's name        node.NodeReconciler
operand  an operand's name    operands.reconciler.OperandReconciler
policy   the policy's name    the manager, which writes the status that `policy_status` counts
profile  a profile's name     likewise
pod      a failed pod's key   the manager, which deletes a pod that was refused its GPU
"""

import asyncio
import logging
from collections import Counter

from gpusteward.api.conditions import Condition, condition
from gpusteward.api.meta import Metadata
from gpusteward.api.policy import POLICY_NAME
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile
from gpusteward.clock import Clock
from gpusteward.controller.budget import slot_count
from gpusteward.controller.cache.informers import Cache
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.cache.operands import OperandPod
from gpusteward.controller.events import EventRecorder
from gpusteward.controller.metrics import LeaderState
from gpusteward.controller.node import NodeContext, NodeReconciler
from gpusteward.controller.node_spec import Catalog
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.agent import AGENT, AgentSettings
from gpusteward.controller.operands.deleted_nodes import DeletedNodes
from gpusteward.controller.operands.reconciler import OperandReconciler
from gpusteward.controller.policy_status import FleetCounts, first_report_due_in
from gpusteward.controller.rollout.coordinator import RolloutCoordinator
from gpusteward.kube.api import MERGE, Api
from gpusteward.kube.kinds import GPU_POLICY, GPU_PROFILE, Kind
from gpusteward.kube.pods import delete_pod
from gpusteward.kube.queue import KeyedQueue
from gpusteward.vendors.config_sources import read_sources

log = logging.getLogger(__name__)

_NODE_WORKERS = 8
_STATUS_BATCH_PERIOD = 0.5  # gathers a burst of node changes into one write
_AGENT_POD_TIMEOUT = 30  # seconds in which Kubernetes creates a DaemonSet's pod, if it may


class Manager:
    """Connects the cache to the reconcilers. It lives for one term as the leader."""

    def __init__(
        self, api: Api, namespace: str, agent: AgentSettings, log_level: str, clock: Clock
    ) -> None:
        self._api = api
        self._clock = clock
        self._cache = cache = Cache(api, namespace)
        self._catalog = Catalog()
        self._fleet = FleetCounts()
        self._deleted_nodes = DeletedNodes()
        self._ready_agents = Counter[str]()  # by node
        self._no_agent_pods_since: float | None = None
        self._started = False
        self._rollouts: RolloutCoordinator | None = None  # None until the cache is full
        self._rollout_timer: asyncio.TimerHandle | None = None

        self._node_queue = KeyedQueue(self._reconcile_node, "node")
        self._policy_queue = KeyedQueue(self._reconcile_policy_status, "policy")
        self._profile_queue = KeyedQueue(self._reconcile_profile_status, "profile")
        self._pod_queue = KeyedQueue(self._reconcile_failed_pod, "pod")
        self._nodes = NodeReconciler(api, clock, EventRecorder(api, clock), self.enqueue_node)
        self._operands = OperandReconciler(api, cache, self, agent, log_level)

        cache.policies.subscribe(self._policy_changed)
        cache.profiles.subscribe(self._profile_changed)
        cache.config_maps.subscribe(lambda *_: self.refresh_catalog())
        cache.nodes.subscribe(self._node_changed)
        cache.gpu_nodes.subscribe(lambda name, *_: self._refresh_node(name))
        cache.operand_pods.subscribe(self._operand_pod_changed)
        cache.failed_pods.subscribe(lambda key, *_: self._pod_queue.add(key))

    async def run(self) -> None:
        """Fill the cache, take over the last leader's state, and reconcile until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._cache.run())
            await self._cache.wait_until_synced()
            group.create_task(self._operands.run())
            await self._operands.synced.wait()
            self._operands.set_all_nodes_known()
            self._start_rollouts()
            self._nodes.restore(self._cache.gpu_nodes.items)
            group.create_task(self._node_queue.run(_NODE_WORKERS))
            for queue in (self._policy_queue, self._profile_queue, self._pod_queue):
                group.create_task(queue.run())
            self._started = True

    def leader_state(self) -> LeaderState | None:
        """Return the metrics' input; None at first, as half a fleet would look like a loss."""
        if not (self._started and self._rollouts):
            return None
        queues = self._node_queue, self._policy_queue, self._profile_queue, self._pod_queue
        return LeaderState(
            self._fleet,
            self._nodes.disruptions.budget,
            self._cache.nodes.items,
            self._cache.gpu_nodes.items,
            (*queues, self._operands.queue),
            self._rollouts.summary().halts,
        )

    def enqueue_node(self, name: str) -> None:
        self._node_queue.add(name)

    def enqueue_policy_status(self) -> None:
        self._policy_queue.add_after(POLICY_NAME, _STATUS_BATCH_PERIOD)

    def refresh_catalog(self) -> None:
        """Gather the cluster-wide inputs again. If they differ, every node is reconciled."""
        cache = self._cache
        catalog = Catalog(
            cache.policy,
            {name: profile.spec.gpus for name, profile in cache.profiles.items.items()},
            read_sources(cache.policy, cache.config_data),
            self._operands.uses(),
            self._operands.drivers.revisions(),
        )
        if catalog != self._catalog:
            self._catalog = catalog
            for name in cache.nodes.items:
                self._refresh_node(name)

    # What follows from a change in the cache.

    def _policy_changed(self, _: str, old: GPUPolicy | None, new: GPUPolicy | None) -> None:
        self.enqueue_policy_status()
        if self._rollouts:
            self._rollouts.set_policy(new)
        if not (old and new and old.spec == new.spec):
            self._operands.render_all()
            self.refresh_catalog()
            for key in self._cache.failed_pods.items:
                self._pod_queue.add(key)
        self._advance_rollouts()

    def _profile_changed(self, name: str, old: GPUProfile | None, new: GPUProfile | None) -> None:
        self._profile_queue.add_after(name, _STATUS_BATCH_PERIOD)
        if not (old and new and old.spec == new.spec):
            self.refresh_catalog()

    def _node_changed(self, name: str, old: NodeRecord | None, new: NodeRecord | None) -> None:
        self._deleted_nodes.update(old, new, self._clock.monotonic())
        self._refresh_node(name)

    def _operand_pod_changed(self, _: str, old: OperandPod | None, new: OperandPod | None) -> None:
        """Keep track of the nodes that have a ready agent."""
        was_on, is_on = (pod.node if pod and pod.is_ready_agent else "" for pod in (old, new))
        if was_on == is_on:
            return
        for name, change in ((was_on, -1), (is_on, 1)):
            if name:
                self._ready_agents[name] += change
                if not self._ready_agents[name]:
                    del self._ready_agents[name]
                self.enqueue_node(name)
                self._count_node(name)
                self._update_rollouts(name)

    def _refresh_node(self, name: str) -> None:
        """Pass a node's present objects to all that keeps state about it, and queue the node."""
        node, gpu_node = self._records(name)
        self._count_node(name)
        if policy := self._cache.policy:
            size = slot_count(policy.disruption.max_unavailable, self._fleet.gpu_nodes)
            self._nodes.disruptions.budget.resize(size)
        if node:
            operands, build_ids = node_labels.labelled(node), node_labels.build_ids(node)
            self._operands.set_node_labels(name, operands, build_ids)
        else:
            self._operands.set_node_labels(name, frozenset(), {})
        selected = node is not None and (policy is None or node.is_selected_by(policy))
        self._operands.drivers.set_node(name, node if selected else None, gpu_node)
        self._update_rollouts(name)
        self.enqueue_node(name)

    def _records(self, name: str) -> tuple[NodeRecord | None, GPUNodeRecord | None]:
        """Return a node's objects. A node that the selector guard holds counts as selected."""
        node, gpu_node = self._cache.nodes.items.get(name), self._cache.gpu_nodes.items.get(name)
        if self._rollouts:
            node = self._rollouts.guard_selector(name, node, gpu_node, self._clock.wall())
        return node, gpu_node

    def _count_node(self, name: str) -> None:
        fleet, now, agent_ready = self._fleet, self._clock.wall(), name in self._ready_agents
        node, gpu_node = self._records(name)
        profiles = fleet.update(name, node, gpu_node, self._catalog, now, agent_ready=agent_ready)
        for profile in profiles:
            self._profile_queue.add_after(profile, _STATUS_BATCH_PERIOD)
        self._operands.set_agent_counts(fleet.agent_nodes, fleet.nodes_without_agent)
        self.enqueue_policy_status()

    # The staged rollouts.

    def _start_rollouts(self) -> None:
        """Take over the last leader's proofs, halts and trials."""
        policy = self._cache.gpu_policy
        self._rollouts = RolloutCoordinator(policy.status if policy else PolicyStatus())
        self._rollouts.set_policy(policy)
        for name in self._cache.nodes.items:
            self._refresh_node(name)

    def _update_rollouts(self, name: str) -> None:
        if self._rollouts:
            self._rollouts.set_node(
                name,
                *self._records(name),
                self._catalog,
                self._operands.drivers.revisions_on(name),
                self._clock.wall(),
                agent_ready=name in self._ready_agents,
            )

    def _advance_rollouts(self) -> None:
        """Let the rollouts decide, queue the nodes that are affected, and set their timer."""
        now = self._clock.wall()
        if self._rollouts is None or (affected := self._rollouts.advance(now)) is None:
            return
        for name in affected:
            self.enqueue_node(name)
        self.enqueue_policy_status()
        if self._rollout_timer:
            self._rollout_timer.cancel()
        if due := self._rollouts.next_due:
            # The loop's clock is not the wall's, so it may otherwise wake a moment too soon.
            delay = due - self._clock.wall() + 0.01
            self._rollout_timer = asyncio.get_running_loop().call_later(delay, self._rollouts_due)

    def _rollouts_due(self) -> None:
        if self._rollouts:
            self._rollouts.set_policy(self._cache.gpu_policy)
            self._advance_rollouts()

    # The queues' handlers.

    async def _reconcile_node(self, name: str) -> None:
        assert self._rollouts
        if self._catalog.operands:  # its drivers' pods and DaemonSets may have changed
            self._update_rollouts(name)
        self._advance_rollouts()
        node, gpu_node = self._records(name)
        if node is None:
            await self._nodes.forget(name, gpu_node)
            return
        if labels := self._deleted_nodes.missing_labels(node):
            await self._nodes.writer.restore_labels(node, labels)
            return  # that write queues the node again
        healing = self._cache.policy.healing if self._cache.policy else None
        context = NodeContext(
            self._catalog,
            agent_ready=name in self._ready_agents,
            operands_with_pods=self._operands.index.operands_on(name),
            drivers=self._operands.drivers.for_node(name, healing, self._clock.wall()),
            rollout=self._rollouts.directive(name),
            agent_requests=self._operands.agent_requests,
        )
        requeue_after = await self._nodes.reconcile(node, gpu_node, context)
        if (report_due_in := first_report_due_in(node, gpu_node, self._clock.wall())) == 0:
            self._count_node(name)
        if delays := [delay for delay in (requeue_after, report_due_in) if delay]:
            self._node_queue.add_after(name, min(delays))

    async def _reconcile_policy_status(self, name: str) -> None:
        assert self._rollouts
        self._advance_rollouts()
        if policy := self._cache.policies.items.get(name):
            status = self._fleet.policy_status(
                policy,
                self._ready_condition(),
                self._operands.valid_condition(self._fleet.ignored_nodes),
                self._operands.drivers.progress(),
                self._rollouts.summary(),
                self._clock.wall(),
            )
            if status != policy.status:
                await self._write_status(GPU_POLICY, policy.metadata, status)

    async def _reconcile_profile_status(self, name: str) -> None:
        if profile := self._cache.profiles.items.get(name):
            status = self._fleet.profile_status(profile, self._clock.wall())
            if status != profile.status:
                await self._write_status(GPU_PROFILE, profile.metadata, status)

    async def _reconcile_failed_pod(self, key: str) -> None:
        uid, policy = self._cache.failed_pods.items.get(key), self._cache.policy
        if uid and policy and policy.healing.delete_rejected_pods and not policy.observe_only:
            await delete_pod(self._api, key, uid)
            log.info("deleted pod %s, which the kubelet had refused a GPU", key)

    def _ready_condition(self) -> Condition:
        """Return the policy's Ready: that of the operands, unless no agent pod ever appears.

        If admission refuses the agent's pods, the DaemonSet does not show it.
        """
        ready, now = self._operands.ready_condition(), self._clock.monotonic()
        if self._operands.index.has_pods(AGENT) or not self._fleet.agent_nodes or not ready.holds:
            self._no_agent_pods_since = None
            return ready
        self._no_agent_pods_since = self._no_agent_pods_since or now
        if now - self._no_agent_pods_since < _AGENT_POD_TIMEOUT:
            self.enqueue_policy_status()
            return ready
        message = (
            "no agent pod has been created; the cause is in "
            f"`kubectl describe daemonset gpusteward-agent --namespace {self._cache.namespace}`"
        )
        return condition("Ready", False, "NoAgentPods", message)

    async def _write_status(self, kind: Kind, metadata: Metadata, status: object) -> None:
        body = {"metadata": {"resourceVersion": metadata.resource_version}, "status": status}
        await self._api.send("PATCH", kind.path(metadata.name, subresource="status"), body, MERGE)
