"""Reconciles one Node and its GPUNode.

    Node's labels, policy, profiles  -> desired_spec() ->  GPUNode.spec    (the agent acts on it)
    GPUNode.status                   -> desired_node() ->  Node's labels, conditions and counts

Both functions are pure. `NodeReconciler.reconcile` makes the writes, in the order that matters.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.labels import PRESENT_LABEL
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import PolicySpec
from gpusteward.clock import Clock, Instant
from gpusteward.controller import events, node_status, preemption, vendor_configs
from gpusteward.controller import stranded_pods as stranded
from gpusteward.controller.budget import DisruptionCoordinator
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.disruption import GrantDecision, Hold
from gpusteward.controller.events import Event, EventRecorder
from gpusteward.controller.eviction import Evictor
from gpusteward.controller.node_spec import Catalog, Role, requested_spec, role
from gpusteward.controller.node_status import DesiredNode
from gpusteward.controller.node_writer import NodeWriter
from gpusteward.controller.operands import image_pulls, node_labels
from gpusteward.controller.operands.drivers import NodeDrivers
from gpusteward.controller.preemption import PodRequests
from gpusteward.controller.rollout.coordinator import RolloutDirective
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import POD
from gpusteward.kube.pods import delete_pod

# The controller does not watch users' pods, so it polls while it waits for them to end.
_AGENT_FIT_POLL_INTERVAL = 60
_GPU_POD_POLL_INTERVAL = 10


@dataclass(frozen=True)
class NodeContext:
    """What the rest of the controller knows that bears on one node."""

    catalog: Catalog
    agent_ready: bool
    operands_with_pods: Collection[str] = ()
    drivers: NodeDrivers = field(default_factory=NodeDrivers)
    rollout: RolloutDirective = field(default_factory=RolloutDirective)
    agent_requests: PodRequests | None = None


def desired_spec(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, node_role: Role, context: NodeContext
) -> NodeSpec | None:
    """Return the spec of a node's GPUNode, with the grant as it is stored.

    It is what the labels and the policy request, less what the staged rollout holds back, with the
    node's driver builds and deployed operands. None: there is no policy, and no GPUNode yet.
    """
    spec, drivers = requested_spec(node, gpu_node, context.catalog), context.drivers
    if spec is None or node_role is not Role.MANAGED:
        return spec
    spec = context.rollout.applied_to(replace(spec, builds=drivers.builds))
    deployed = node_labels.deployed(node, gpu_node, spec, context.operands_with_pods)
    return replace(spec, deployed=tuple(name for name in deployed if name not in drivers.held_back))


def desired_node(
    node: NodeRecord,
    gpu_node: GPUNodeRecord | None,
    node_role: Role,
    context: NodeContext,
    *,
    observe_only: bool = False,
    agent_fits: bool = True,
    has_gpu_pods: bool = False,
) -> DesiredNode:
    """Return what a Node should show: its agent's report, and the labels that place its operands.

    Unless the `agent_fits`, the Node gets no label that would bring the agent's pod to it.
    `has_gpu_pods` keeps the operands that are turned off on a node that is not managed.
    """
    desired = node_status.from_report(node, node_role, gpu_node, agent_ready=context.agent_ready)
    if not agent_fits:
        desired = DesiredNode()
    elif observe_only:
        desired = node_status.for_observer(desired)
    if gpu_node and node_role is Role.MANAGED:
        operands = node_labels.deploy_labels(node, gpu_node) | dict(context.drivers.labels)
    else:
        staying = node_labels.needed_by_pods(node, context.catalog.operands)
        leaving = () if has_gpu_pods else _operands_to_remove(node, context.catalog)
        operands = node_labels.labels_to_keep(node, staying.difference(leaving))
    return dataclasses.replace(desired, labels={**desired.labels, **operands})


def _operands_to_remove(node: NodeRecord, catalog: Catalog) -> frozenset[str]:
    """Return the drivers and sharing daemons that are to leave a node which is not managed."""
    if catalog.policy is None:
        return frozenset()
    needed = node_labels.needed_by_pods(node, catalog.operands)
    return needed & node_labels.turned_off(node, catalog.operands)


def _hold(gpu_node: GPUNodeRecord | None, context: NodeContext) -> Hold | None:
    """Return what the agent's disruption request must wait for: the rollout, or an image."""
    request = gpu_node.status.ask if gpu_node and gpu_node.status else None
    if request is None:
        return None
    if awaits := context.rollout.grant_awaits(repair=request.repair):
        return Hold(awaits)
    pull = context.drivers.pull
    if request.repair or request.begun or not pull.image:
        return None
    if pull.error:
        return Hold(f"its next driver ({pull.error})")
    return Hold(f"image {pull.image} to be pulled", takes_slot=True)


@dataclass
class _NodeState:
    """What is remembered of a node from pass to pass, mostly so that nothing is done twice."""

    published_lists: set[str] = field(default_factory=set)  # device lists whose counts were written
    warnings: tuple[str, ...] = ()  # the agent's, as far as they have become events
    event_ids: set[str] = field(default_factory=set)  # likewise
    config_events: vendor_configs.ConfigEvents = field(default_factory=vendor_configs.ConfigEvents)
    stranded_pods: stranded.StrandedState = field(default_factory=stranded.StrandedState)
    pull_refusal: str = ""  # why the API server will not have the pod that pulls a driver
    agent_fits: bool = True
    operands_await_pods: bool = False


class NodeReconciler:
    """Writes each node's GPUNode and Node."""

    def __init__(
        self,
        api: Api,
        clock: Clock,
        recorder: EventRecorder,
        enqueue_node: Callable[[str], None],
    ) -> None:
        self._api = api
        self._clock = clock
        self._recorder = recorder
        self._evictor = Evictor(api, recorder)
        self._states: dict[str, _NodeState] = {}
        self.writer = NodeWriter(api, clock, recorder)
        self.disruptions = DisruptionCoordinator(self._evictor, recorder, enqueue_node)

    def restore(self, gpu_nodes: Mapping[str, GPUNodeRecord]) -> None:
        """Take over from the last leader, assuming that it has published the present reports.

        If it has not written a node's counts, the kubelet's own next update does.
        """
        self.disruptions.restore(gpu_nodes)
        for name, gpu_node in gpu_nodes.items():
            if report := gpu_node.status:
                self._states[name] = _NodeState(
                    {resource.confirmed for resource in report.resources},
                    report.warnings,
                    events.ids_recorded_earlier(report.news, self._clock.wall()),
                )

    async def forget(self, name: str, gpu_node: GPUNodeRecord | None) -> None:
        """Delete the GPUNode of a node that is gone or is not managed, and release its slot."""
        self._states.pop(name, None)
        if gpu_node:
            await self.writer.delete_gpu_node(name, gpu_node)
        self.disruptions.forget(name)

    async def reconcile(
        self, node: NodeRecord, gpu_node: GPUNodeRecord | None, context: NodeContext
    ) -> float | None:
        """Bring a node into line. Return the seconds until the next pass, if it needs a timer."""
        name, now, writer = node.name, self._clock.now(), self.writer
        state, policy = self._states.setdefault(name, _NodeState()), context.catalog.policy
        node_role = role(node, gpu_node, policy)
        drivers = context.drivers.with_pull_refusal(state.pull_refusal)
        context = dataclasses.replace(context, drivers=drivers)

        # 1. The GPUNode's spec, with the answer to the agent's disruption request.
        spec, decision = desired_spec(node, gpu_node, node_role, context), GrantDecision()
        if spec and node_role is Role.MANAGED:
            stored, hold = gpu_node.spec if gpu_node else None, _hold(gpu_node, context)
            decision = await self.disruptions.reconcile(
                node,
                gpu_node,
                policy.disruption if policy else None,
                now,
                agent_ready=context.agent_ready,
                superseded=stored is not None and stored != replace(spec, deployed=stored.deployed),
                hold=hold,
            )
            spec = replace(spec, grant=decision.grant)
            node = await writer.remove_labels(node, vendor_configs.abandoned_labels(stored, spec))
            if not (gpu_node and stored == spec and gpu_node.belongs_to(node)):
                gpu_node = await writer.write_spec(node, gpu_node, spec)
                self.disruptions.grant_written(name, spec.grant)
                if spec.rollout.rollback not in (None, stored and stored.rollout.rollback):
                    await self._recorder.emit(name, Event(True, "RolledBack", spec.rollout.awaits))
            await self._write_driver_pods(name, drivers, state, held=hold is not None)
        if gpu_node:
            state.config_events.observe_request(node, gpu_node)
        managed = gpu_node if node_role is Role.MANAGED else None
        report, observe_only = (
            (gpu_node and gpu_node.status) or AgentReport(),
            bool(spec and spec.observe_only),
        )

        # 2. The Node's conditions and counts. The labels say success only once the Node shows
        # them. The kubelet owns the counts but copies them only every ten seconds, so we write
        # each device list's numbers once, ahead of it, and never argue.
        desired = desired_node(node, gpu_node, node_role, context)
        early_counts = [
            resource
            for resource in desired.confirmed
            if resource.confirmed not in state.published_lists
            and node_status.counts_differ(node, resource)
        ]
        node = await writer.write_status(node, desired.conditions, early_counts)
        if desired.confirmed:
            state.published_lists = {resource.confirmed for resource in desired.confirmed}

        # 3. The Node's labels.
        agent_fits = not managed or await self._agent_fits(node, managed.spec, context, state)
        awaits_pods = not managed and await self._operands_await_pods(node, context, state, now)
        desired = desired_node(
            node,
            gpu_node,
            node_role,
            context,
            observe_only=observe_only,
            agent_fits=agent_fits,
            has_gpu_pods=awaits_pods,
        )
        unlabelled, node = node, await writer.write_labels(node, desired, report)
        if managed and not observe_only:
            await self._recorder.emit(name, *state.config_events.events(unlabelled, node, managed))
        node = await writer.remove_labels(node, desired.config_state_keys - desired.labels.keys())
        if node_role is Role.UNSELECTED:  # whoever else has set it, it would bring an agent
            node = await writer.remove_labels(node, [PRESENT_LABEL])

        # 4. Pods on failed GPUs, which the counts must exclude first, and then the taints.
        changing, stranded_poll = decision.taint, None
        if managed and policy and not managed.spec.is_read_only:
            if managed.is_answered(node):  # or else the taint stays as it was
                stranded_poll = await self._evict_stranded(node, report, policy, state, now)
            changing |= state.stranded_pods.needs_taint
        taints = node_status.desired_taints(node.taints, spec, desired, changing=changing)
        await writer.write_taints(node, taints, spec.startup_taint if spec else "")

        # 5. The end of a GPUNode that is not needed, or else the agent's events.
        if node_role is not Role.MANAGED:
            await self.forget(name, gpu_node)
            if awaits_pods:
                self._states[name] = _NodeState(operands_await_pods=True)
                return _GPU_POD_POLL_INTERVAL
        elif report.labels is not None:  # or the agent has only just started, and knows little
            await self._emit_agent_events(name, report, state, now)

        delays = (
            decision.requeue_after,
            drivers.requeue_after,
            stranded_poll,
            None if agent_fits else _AGENT_FIT_POLL_INTERVAL,
            image_pulls.RETRY_INTERVAL if state.pull_refusal or drivers.pull.error else None,
        )
        return min(filter(None, delays), default=None)

    async def _write_driver_pods(
        self, name: str, drivers: NodeDrivers, state: _NodeState, *, held: bool
    ) -> None:
        """Delete the driver pods that have stalled and the spent pull pods, and start a pull."""
        for pod in drivers.deletions:
            await delete_pod(self._api, pod.key, pod.uid, at_once=pod.at_once)
            await self._recorder.emit(name, *filter(None, [pod.event]))
        # The budget paces the pulls, so that a fleet does not ask its registry all at once.
        due = held and (state.pull_refusal or name in self.disruptions.budget.holders)
        state.pull_refusal, pull = "", drivers.pull
        if not (due and pull.pod):
            return
        try:
            path = POD.path(namespace=pull.pod["metadata"]["namespace"])
            await self._api.send("POST", path, pull.pod)
        except ApiError as error:
            if not error.code:
                raise
            if not error.raced:
                state.pull_refusal = f"the pod that pulls {pull.image} is refused: {error}"

    async def _agent_fits(
        self, node: NodeRecord, spec: NodeSpec, context: NodeContext, state: _NodeState
    ) -> bool:
        """Whether the agent may come: it preempts no pod, or the node is known to have GPUs."""
        agent, has_gpus = (
            context.agent_requests,
            preemption.is_meant_for_gpus(node, spec.startup_taint),
        )
        if agent is None or node.wants_agent or (has_gpus and not spec.observe_only):
            return True
        pods = await preemption.requests_on(self._api, node.name)
        lacking = preemption.shortages(node.allocatable, [*pods, agent])
        if lacking and state.agent_fits:
            message = (
                f"the agent waits for room ({', '.join(lacking)}) to look for GPUs; "
                f"if the node has any, label it {PRESENT_LABEL}=true to preempt a pod"
            )
            await self._recorder.emit(node.name, Event(False, "NoRoomForAgent", message))
        state.agent_fits = not lacking
        return state.agent_fits

    async def _operands_await_pods(
        self, node: NodeRecord, context: NodeContext, state: _NodeState, now: Instant
    ) -> bool:
        """Whether GPU pods keep operands on a node that is not managed, and so is never drained."""
        if not (operands := _operands_to_remove(node, context.catalog)):
            return False
        pods = await self._evictor.gpu_pods_on(node.name, now.wall)
        if pods and not state.operands_await_pods:
            message = (
                f"operand {', '.join(sorted(operands))} leaves once the node's GPU pods have "
                f"ended, such as {pods[0].key}"
            )
            await self._recorder.emit(node.name, Event(False, "OperandAwaitsPods", message))
        return bool(pods)

    async def _evict_stranded(
        self,
        node: NodeRecord,
        report: AgentReport,
        policy: PolicySpec,
        state: _NodeState,
        now: Instant,
    ) -> float | None:
        """Evict the pods of failed devices. Return the seconds until the next look, if any."""
        if not stranded.has_stranded_pods(report, state.stranded_pods):
            state.stranded_pods = stranded.StrandedState()
            return None
        pods = await self._evictor.gpu_pods_on(node.name, now.wall)
        decision = stranded.stranded_evictions(
            node, report, pods, policy.disruption, state.stranded_pods, now.monotonic
        )
        state.stranded_pods = decision.state
        await self._evictor.evict(node.name, decision.evictions)
        return decision.requeue_after

    async def _emit_agent_events(
        self, name: str, report: AgentReport, state: _NodeState, now: Instant
    ) -> None:
        """Record the agent's new warnings and events, also on the pods that had the GPU."""
        warnings = [warning for warning in report.warnings if warning not in state.warnings]
        state.warnings = report.warnings
        await self._recorder.emit(name, *(Event(True, "GPUWarning", text) for text in warnings))
        new = [gpu_event for gpu_event in report.news if gpu_event.id not in state.event_ids]
        # An agent is believed only about its own node's pods.
        names_pods = any(gpu_event.pods for gpu_event in new)
        pods = await self._evictor.gpu_pods_on(name, now.wall) if names_pods else []
        for gpu_event in new:
            event = events.from_gpu_event(gpu_event)
            await self._recorder.emit(name, event)
            for pod in pods:
                if pod.key in gpu_event.pods:
                    await self._recorder.emit_for_pod(pod.key, pod.uid, event)
        state.event_ids = {gpu_event.id for gpu_event in report.news}
