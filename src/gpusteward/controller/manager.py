"""The leader's work: caches feed queues of keys, and each key is reconciled from the caches."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from gpusteward.api.meta import Condition, Metadata, condition, timestamp
from gpusteward.api.policy import POLICY_NAME, PolicySpec
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.api.profile import GPUProfile
from gpusteward.config import formats
from gpusteward.controller import gpu_pods, metrics
from gpusteward.controller.budget import slot_count
from gpusteward.controller.cache import nodes
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.disruption import DisruptionCoordinator
from gpusteward.controller.node import NodeReconciler
from gpusteward.controller.node_spec import Catalog
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.agent import AGENT_LABELS, AgentSettings
from gpusteward.controller.operands.deleted_nodes import DeletedNodes
from gpusteward.controller.operands.reconciler import OperandReconciler
from gpusteward.controller.policy_status import FleetCounts, first_report_due_in
from gpusteward.controller.rollout.coordinator import RolloutCoordinator
from gpusteward.kube.api import MERGE, Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import CONFIG_MAP, GPU_NODE, GPU_POLICY, GPU_PROFILE, NODE, POD, Kind
from gpusteward.kube.pods import delete_pod
from gpusteward.kube.queue import KeyedQueue

log = logging.getLogger(__name__)

_WORKERS = 8
_STATUS_DELAY = 0.5  # gathers a burst of node changes into one write
_AGENT_POD_TIMEOUT = 30  # seconds in which Kubernetes creates a DaemonSet's pod, if it may


class Manager:
    def __init__(self, api: Api, namespace: str, agent: AgentSettings, log_level: str) -> None:
        self._api = api
        self._namespace = namespace
        self._catalog = Catalog()
        self._fleet = FleetCounts()
        self._deleted_nodes = DeletedNodes()
        self._ready_agents = Counter[str]()  # by node
        self._no_agent_pods_since: float | None = None
        self._informed = False
        self._staging: RolloutCoordinator | None = None  # until the caches are full
        self._staging_timer: asyncio.TimerHandle | None = None

        self._node_queue = KeyedQueue(self._reconcile_node, "node")
        self._status_queue = KeyedQueue(self._reconcile_policy_status, "policy")
        self._profile_queue = KeyedQueue(self._reconcile_profile_status, "profile")
        self._pod_queue = KeyedQueue(self._reconcile_failed_pod, "pod")

        self._disruptions = DisruptionCoordinator(api, self._node_queue.add)
        self._reconciler = NodeReconciler(api, self._disruptions)
        self._operands = OperandReconciler(
            api,
            namespace,
            agent,
            log_level,
            policy=lambda: self._policy,
            node_changed=self._node_queue.add,
            uses_changed=self._catalog_changed,
            status_changed=self._status_changed,
        )

        decode_policy = msgspec.json.Decoder(GPUPolicy).decode
        decode_profile = msgspec.json.Decoder(GPUProfile).decode
        decode_gpu_node = msgspec.json.Decoder(nodes.GPUNodeRecord).decode
        self._policies = Informer(api, GPU_POLICY.path(), decode_policy, self._policy_changed)
        self._profiles = Informer(api, GPU_PROFILE.path(), decode_profile, self._profile_changed)
        self._configs = Informer(
            api, CONFIG_MAP.path(namespace=namespace), nodes.config_data, self._catalog_changed
        )
        self._nodes = Informer(api, NODE.path(), nodes.node_record, self._node_object_changed)
        self._gpu_nodes = Informer(api, GPU_NODE.path(), decode_gpu_node, self._node_changed)
        self._agent_pods = Informer(
            api,
            POD.path(namespace=namespace),
            gpu_pods.node_of_ready_pod,
            self._agent_pod_changed,
            {"labelSelector": ",".join(map("=".join, AGENT_LABELS.items()))},
        )
        self._failed_pods = Informer(
            api,
            POD.path(),
            gpu_pods.uid_of_rejected_pod,
            lambda key, *_: self._pod_queue.add(key),
            {"fieldSelector": "status.phase=Failed"},
        )

    async def run(self) -> None:
        needed: Sequence[Informer[Any]] = (
            self._policies,
            self._profiles,
            self._configs,
            self._nodes,
            self._gpu_nodes,
            self._agent_pods,
        )
        async with asyncio.TaskGroup() as group:
            for informer in (*needed, self._failed_pods):
                group.create_task(informer.run())
            for informer in needed:  # half a picture would look like missing agents
                await informer.synced.wait()
            group.create_task(self._operands.run())
            await self._operands.synced()
            self._operands.nodes_known()
            self._start_staging()
            self._disruptions.inherit(self._gpu_nodes.items)
            for name, gpu_node in self._gpu_nodes.items.items():
                if gpu_node.status:
                    self._reconciler.inherit(name, gpu_node.status)
            group.create_task(self._node_queue.run(_WORKERS))
            for queue in (self._status_queue, self._profile_queue, self._pod_queue):
                group.create_task(queue.run())
            self._informed = True

    def view(self) -> metrics.LeaderState | None:
        """Return None until the caches are full: half a fleet would look like a loss."""
        if not self._informed:
            return None
        queues = self._node_queue, self._status_queue, self._profile_queue, self._pod_queue
        return metrics.LeaderState(
            self._fleet,
            self._disruptions.budget,
            self._nodes.items,
            self._gpu_nodes.items,
            (*queues, self._operands.queue),
            self._staging.progress().halts if self._staging else (),
        )

    @property
    def _policy(self) -> PolicySpec | None:
        policy = self._policies.items.get(POLICY_NAME)
        return policy.spec if policy else None

    def _status_changed(self) -> None:
        self._status_queue.add_after(POLICY_NAME, _STATUS_DELAY)

    def _start_staging(self) -> None:
        """Take over the last leader's proofs, halts and trials."""
        policy = self._policies.items.get(POLICY_NAME)
        self._staging = RolloutCoordinator(policy.status if policy else PolicyStatus())
        self._staging.follow(policy)
        for name in self._nodes.items:
            self._node_changed(name)

    def _advance_staging(self) -> None:
        if self._staging is None or (news := self._staging.advance()) is None:
            return
        for name in news:
            self._node_queue.add(name)
        self._status_changed()
        if self._staging_timer:
            self._staging_timer.cancel()
        if due := self._staging.next_due:
            # The loop's clock is not the wall's, so it may otherwise wake a moment too soon.
            delay = due - time.time() + 0.01
            self._staging_timer = asyncio.get_running_loop().call_later(delay, self._staging_due)

    def _staging_due(self) -> None:
        if self._staging:
            self._staging.follow(self._policies.items.get(POLICY_NAME))
            self._advance_staging()

    def _records(self, name: str) -> tuple[NodeRecord | None, GPUNodeRecord | None]:
        node, gpu_node = self._nodes.items.get(name), self._gpu_nodes.items.get(name)
        return self._staging.as_selected(name, node, gpu_node) if self._staging else node, gpu_node

    def _count(self, name: str) -> None:
        node, gpu_node = self._records(name)
        fleet, agent_ready = self._fleet, name in self._ready_agents
        for profile in fleet.count(name, node, gpu_node, self._catalog, agent_ready=agent_ready):
            self._profile_queue.add_after(profile, _STATUS_DELAY)
        self._operands.agents_counted(fleet.agent_nodes, fleet.nodes_without_agent)
        self._status_changed()

    def _node_object_changed(
        self, name: str, old: NodeRecord | None, new: NodeRecord | None
    ) -> None:
        self._deleted_nodes.note(old, new)
        self._node_changed(name)

    def _node_changed(self, name: str, *_: object) -> None:
        node, gpu_node = self._records(name)
        self._count(name)
        if policy := self._policy:
            size = slot_count(policy.disruption.max_unavailable, self._fleet.gpu_nodes)
            self._disruptions.budget.resize(size)
        labels = (
            (node_labels.labelled(node), node_labels.builds(node))
            if node
            else (frozenset[str](), {})
        )
        self._operands.labelled(name, *labels)
        selected = node is not None and (policy is None or node.is_selected_by(policy))
        self._operands.drivers.note(name, node if selected else None, gpu_node)
        self._note_for_staging(name)
        self._node_queue.add(name)

    def _note_for_staging(self, name: str) -> None:
        if self._staging:
            drivers, ready = self._operands.drivers.revisions_on(name), name in self._ready_agents
            self._staging.note(
                name, *self._records(name), self._catalog, drivers, agent_ready=ready
            )

    def _policy_changed(self, _: str, old: GPUPolicy | None, new: GPUPolicy | None) -> None:
        self._status_changed()
        if self._staging:
            self._staging.follow(new)
        if not (old and new and old.spec == new.spec):
            self._operands.policy_changed()
            self._catalog_changed()
            for key in self._failed_pods.items:
                self._pod_queue.add(key)
        self._advance_staging()

    def _profile_changed(self, name: str, old: GPUProfile | None, new: GPUProfile | None) -> None:
        self._profile_queue.add_after(name, _STATUS_DELAY)
        if not (old and new and old.spec == new.spec):
            self._catalog_changed()

    def _catalog_changed(self, *_: object) -> None:
        policy = self._policy
        catalog = Catalog(
            policy,
            {name: each.spec.gpus for name, each in self._profiles.items.items()},
            formats.sources(
                policy, lambda name: self._configs.items.get(f"{self._namespace}/{name}")
            ),
            self._operands.uses(),
            self._operands.drivers.revisions(),
        )
        if catalog != self._catalog:
            self._catalog = catalog
            for name in self._nodes.items:
                self._node_changed(name)

    def _agent_pod_changed(self, _: str, was_on: str | None, is_on: str | None) -> None:
        for node, change in ((was_on, -1), (is_on, 1)):
            if node:
                self._ready_agents[node] += change
                if not self._ready_agents[node]:
                    del self._ready_agents[node]
                self._node_queue.add(node)
        for node in filter(None, {was_on, is_on}):
            self._count(node)
            self._note_for_staging(node)

    async def _reconcile_node(self, name: str) -> None:
        if self._catalog.operands:  # its drivers' pods and DaemonSets may have changed
            self._note_for_staging(name)
        self._advance_staging()
        node, gpu_node = self._records(name)
        if node is None:
            await self._reconciler.forget(name, gpu_node)
            return
        if labels := self._deleted_nodes.missing_labels(node):
            await self._reconciler.restore_labels(node, labels)
            return  # that write brings the node here again
        healing = self._policy.healing if self._policy else None
        look_again_in = await self._reconciler.reconcile(
            node,
            gpu_node,
            self._catalog,
            agent_ready=name in self._ready_agents,
            operand_pods=self._operands.pods_on(name),
            placement=self._operands.drivers.placement(name, healing),
            agent_pod=self._operands.agent_pod,
            directive=self._staging.directive(name) if self._staging else None,
        )
        if (report_due_in := first_report_due_in(node, gpu_node)) == 0:
            self._count(name)
        if pauses := [pause for pause in (look_again_in, report_due_in) if pause]:
            self._node_queue.add_after(name, min(pauses))

    def _ready_condition(self) -> Condition:
        """Also false if admission refuses the agent's pods, which the DaemonSet does not show."""
        ready = self._operands.ready_condition()
        if self._agent_pods.items or not self._fleet.agent_nodes or not ready.holds:
            self._no_agent_pods_since = None
            return ready
        self._no_agent_pods_since = self._no_agent_pods_since or time.monotonic()
        if time.monotonic() - self._no_agent_pods_since < _AGENT_POD_TIMEOUT:
            self._status_changed()
            return ready
        message = (
            "no agent pod has been created; the cause is in "
            f"`kubectl describe daemonset gpusteward-agent --namespace {self._namespace}`"
        )
        return condition("Ready", False, "NoAgentPods", message)

    async def _reconcile_policy_status(self, name: str) -> None:
        self._advance_staging()
        if (policy := self._policies.items.get(name)) and self._staging:
            ready = self._ready_condition()
            valid = self._operands.valid_condition(self._fleet.passed_over)
            rollouts = self._operands.drivers.progress()
            staging = self._staging.progress()
            status = self._fleet.status(policy, ready, valid, timestamp(), rollouts, staging)
            if status != policy.status:
                await self._write_status(GPU_POLICY, policy.metadata, status)

    async def _reconcile_profile_status(self, name: str) -> None:
        if profile := self._profiles.items.get(name):
            status = self._fleet.profile_status(profile, timestamp())
            if status != profile.status:
                await self._write_status(GPU_PROFILE, profile.metadata, status)

    async def _write_status(self, kind: Kind, metadata: Metadata, status: object) -> None:
        body = {"metadata": {"resourceVersion": metadata.resource_version}, "status": status}
        await self._api.send("PATCH", kind.path(metadata.name, subresource="status"), body, MERGE)

    async def _reconcile_failed_pod(self, key: str) -> None:
        uid, policy = self._failed_pods.items.get(key), self._policy
        if uid and policy and policy.healing.delete_rejected_pods and not policy.observe_only:
            await delete_pod(self._api, key, uid)
            log.info("deleted pod %s, which the kubelet had refused a GPU", key)
