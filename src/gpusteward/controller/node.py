"""Brings one Node and its GPUNode into line.

Each write carries the version that it was worked out from. A stale cache therefore
ends in a conflict and another run, never in a wrong write.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.change import OperandUse
from gpusteward.api.meta import GROUP, find_condition, stamp_conditions, timestamp
from gpusteward.api.node import NodeSpec
from gpusteward.controller import news, preemption
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, Report, node_record
from gpusteward.controller.disruption import Answer, DisruptionCoordinator, Hold
from gpusteward.controller.events import Event, tell
from gpusteward.controller.eviction import gpu_pods_on
from gpusteward.controller.node_spec import Catalog, Role, requested_spec, role
from gpusteward.controller.node_status import (
    DesiredNode,
    condition_events,
    counts_differ,
    publication,
)
from gpusteward.controller.operands import node_labels
from gpusteward.controller.partition_events import PartitionTeller
from gpusteward.controller.rollout.coordinator import RolloutDirective
from gpusteward.controller.stranded import StrandedPods
from gpusteward.controller.taints import Taint, wanted_taints
from gpusteward.kube.api import MERGE, STRATEGIC, Api, ApiError
from gpusteward.kube.kinds import GPU_NODE, NODE, POD
from gpusteward.kube.pods import delete_pod

_ROOM_POLL = 60  # seconds; the controller does not watch other people's pods
_GPU_POD_POLL = 10  # likewise


@dataclass
class _Told:
    """What has been passed on already, and must not be again."""

    lists: set[str] = field(default_factory=set)
    warnings: tuple[str, ...] = ()
    news: set[str] = field(default_factory=set)
    partitions: PartitionTeller = field(default_factory=PartitionTeller)
    no_room: bool = False
    pull_refusal: str = ""  # why the API server will not have the pod that pulls a driver


class NodeReconciler:
    def __init__(self, api: Api, disruptions: DisruptionCoordinator) -> None:
        self._api = api
        self._disruptions = disruptions
        self._stranded = StrandedPods(api)
        self._told: dict[str, _Told] = {}
        self._awaiting_pods: set[str] = set()  # nodes with no agent, and an operand that is to go

    def inherit(self, name: str, report: Report) -> None:
        """Assume that the last leader passed this on. At worst the kubelet's own tick does it."""
        lists = {each.confirmed for each in report.resources}
        self._told[name] = _Told(lists, report.warnings, news.settled(report.news))

    async def forget(self, name: str, gpu_node: GPUNodeRecord | None) -> None:
        self._told.pop(name, None)
        self._awaiting_pods.discard(name)
        self._stranded.forget(name)
        if gpu_node:
            options = {"preconditions": {"uid": gpu_node.metadata.uid}}
            await self._api.send("DELETE", GPU_NODE.path(name), options)
        self._disruptions.forget(name)

    async def reconcile(
        self,
        node: NodeRecord,
        gpu_node: GPUNodeRecord | None,
        catalog: Catalog,
        *,
        agent_ready: bool,
        operand_pods: Collection[str] = (),
        placement: node_labels.Placement | None = None,
        agent_pod: preemption.PodSpec | None = None,
        directive: RolloutDirective | None = None,
    ) -> float | None:
        """Return in how many seconds to look again, if something is awaited that sends no event."""
        node_role = role(node, gpu_node, catalog.policy)
        spec, answer = requested_spec(node, gpu_node, catalog), Answer()
        placement, directive = placement or node_labels.Placement(), directive or RolloutDirective()
        told = self._told.setdefault(node.name, _Told())
        if node_role is Role.MANAGED and spec:
            placement = node_labels.with_pull_refusal(placement, told.pull_refusal)
            spec = directive.applied_to(replace(spec, builds=placement.builds))
            rules = catalog.policy.disruption if catalog.policy else None
            superseded = gpu_node is not None and gpu_node.spec != spec
            hold = _hold(gpu_node, directive, placement)
            answer = await self._disruptions.answer(
                node, gpu_node, rules, agent_ready=agent_ready, superseded=superseded, hold=hold
            )
            deployed = node_labels.deployed(node, gpu_node, spec, operand_pods)
            deployed = tuple(each for each in deployed if each not in placement.held_back)
            spec = replace(spec, deployed=deployed, grant=answer.grant)
            if gpu_node and node_labels.runs_vgpu_maker(
                gpu_node.spec
            ) > node_labels.runs_vgpu_maker(spec):
                node = await self._remove_label(node, names.VGPU_CONFIG_STATE)
            if not (gpu_node and gpu_node.spec == spec and gpu_node.belongs_to(node)):
                undone = gpu_node.spec.rollout.rollback if gpu_node else None
                gpu_node = await self._request(node, gpu_node, spec)
                self._disruptions.stored(node.name, spec.grant)
                if spec.rollout.rollback not in (None, undone):
                    await tell(self._api, node, [Event(True, "RolledBack", spec.rollout.awaits)])
            await self._tend_driver_pods(node, placement, held=hold is not None)
        report = (gpu_node and gpu_node.status) or Report()
        teller, observing = told.partitions, bool(spec and spec.observe_only)
        if gpu_node:
            teller.note(node, gpu_node)

        # Counts go first: the labels say success only once the Node shows them.
        wanted = publication(node, node_role, gpu_node, agent_ready=agent_ready)
        node = await self._write_status(node, wanted)
        wanted = publication(node, node_role, gpu_node, agent_ready=agent_ready)
        wanted = _only_our_own(wanted) if observing else wanted
        managed = gpu_node if node_role is Role.MANAGED else None
        room_poll, awaits_pods = None, False
        if managed and agent_pod and await self._would_preempt(node, managed.spec, agent_pod):
            wanted, room_poll = DesiredNode(), _ROOM_POLL
        if managed:
            operands = node_labels.deploy_labels(node, managed) | dict(placement.labels)
        else:
            lasting = node_labels.lasting(node, catalog.operands)
            unwanted = (
                lasting & node_labels.unwanted(node, catalog.operands) if catalog.policy else set()
            )
            awaits_pods = bool(unwanted) and await self._has_gpu_pods(node, unwanted)
            operands = node_labels.lasting_labels(
                node, lasting if awaits_pods else lasting - unwanted
            )
        before, node = node, await self._write_labels(node, wanted, operands, report)
        if managed and not observing:
            await tell(self._api, node, teller.events(before, node, managed))
        for key in wanted.answered_for - wanted.labels.keys():
            node = await self._remove_label(node, key)
        if node_role is Role.UNSELECTED:  # whoever else has set it, it would bring an agent
            node = await self._remove_label(node, names.PRESENT)
        stranded = Answer()
        if managed and catalog.policy and not managed.spec.is_read_only:
            if managed.is_answered(node):
                stranded = await self._stranded.evict(node, report, catalog.policy.disruption)
            else:
                stranded = self._stranded.unanswered(node.name)
        taints = wanted_taints(node.taints, spec, wanted, changing=answer.taint or stranded.taint)
        await self._write_taints(node, taints, spec.startup_taint if spec else "")

        if node_role is not Role.MANAGED:
            await self.forget(node.name, gpu_node)
            if awaits_pods:
                self._awaiting_pods.add(node.name)
                return _GPU_POD_POLL
        elif report.labels is not None:  # or the agent has only just started, and knows little
            fresh = [each for each in report.warnings if each not in told.warnings]
            told.warnings = report.warnings
            await tell(self._api, node, (Event(True, "GPUWarning", each) for each in fresh))
            await news.pass_on(self._api, node, report.news, told.news)
            told.news = {each.id for each in report.news}
        pauses = (answer.look_again_in, placement.look_again_in, stranded.look_again_in, room_poll)
        retry = node_labels.PULL_RETRY if told.pull_refusal or placement.pull_error else None
        return min(filter(None, (*pauses, retry)), default=None)

    async def restore_labels(self, node: NodeRecord, labels: Mapping[str, str]) -> None:
        """Give a Node that was made anew these labels, besides any of ours that it has."""
        ours = {key: value for key, value in node.labels.items() if key in node.owned}
        metadata = {
            "name": node.name,
            "resourceVersion": node.version,
            "labels": {**ours, **labels},
        }
        await self._api.apply(NODE.path(node.name), {**NODE.header, "metadata": metadata})

    async def _has_gpu_pods(self, node: NodeRecord, operands: Collection[str]) -> bool:
        """Whether pods hold up these operands' leaving. A node with no agent is never drained."""
        pods = await gpu_pods_on(self._api, node.name)
        if pods and node.name not in self._awaiting_pods:
            message = (
                f"operand {', '.join(sorted(operands))} leaves once the node's GPU pods have "
                f"ended, such as {pods[0].key}"
            )
            await tell(self._api, node, [Event(False, "OperandAwaitsPods", message)])
        return bool(pods)

    async def _tend_driver_pods(
        self, node: NodeRecord, placement: node_labels.Placement, *, held: bool
    ) -> None:
        """Delete pods that have stalled or are done with, and start a pull that is due."""
        for pod in placement.deletions:
            await delete_pod(self._api, pod.key, pod.uid, at_once=pod.at_once)
            await tell(self._api, node, filter(None, [pod.event]))
        told = self._told[node.name]
        # The budget paces the pulls, so that a fleet does not ask its registry all at once.
        due = held and (told.pull_refusal or node.name in self._disruptions.budget.placed)
        told.pull_refusal = ""
        for manifest in placement.pull_pods if due else ():
            try:
                path = POD.path(namespace=manifest["metadata"]["namespace"])
                await self._api.send("POST", path, manifest)
            except ApiError as error:
                if not error.code:
                    raise
                if not error.raced:
                    told.pull_refusal = (
                        f"the pod that pulls {placement.pulling} is refused: {error}"
                    )

    async def abandon(self, node: NodeRecord, operands: Iterable[OperandUse]) -> None:
        """Take every mark off a node for good, with the start-up taint that nobody would lift."""
        nothing = DesiredNode()
        node = await self._write_status(node, nothing)
        lasting = node_labels.lasting_labels(node, node_labels.lasting(node, operands))
        node = await self._write_labels(node, nothing, lasting, Report())
        taints = wanted_taints(node.taints, None, nothing, changing=False)
        await self._write_taints(node, [t for t in taints if t["key"] != names.STARTUP_TAINT], "")

    async def _would_preempt(
        self, node: NodeRecord, spec: NodeSpec, agent: preemption.PodSpec
    ) -> bool:
        """Whether bringing the agent to a node with no sign of a GPU would cost it another pod."""
        has_gpus = preemption.is_meant_for_gpus(node, spec.startup_taint)
        if node.draws_agent or (has_gpus and not spec.observe_only):
            return False
        lacking = preemption.shortages(
            node.allocatable, [*await preemption.pods_on(self._api, node.name), agent]
        )
        told = self._told.setdefault(node.name, _Told())
        if lacking and not told.no_room:
            message = (
                f"the agent waits for room ({', '.join(lacking)}) to look for GPUs; "
                f"if the node has any, label it {names.PRESENT}=true to preempt a pod"
            )
            await tell(self._api, node, [Event(False, "NoRoomForAgent", message)])
        told.no_room = bool(lacking)
        return told.no_room

    async def _request(
        self, node: NodeRecord, before: GPUNodeRecord | None, spec: NodeSpec
    ) -> GPUNodeRecord:
        owner = {**NODE.header, "name": node.name, "uid": node.uid}
        metadata = {"name": node.name, "ownerReferences": [owner]}
        if before:
            metadata["resourceVersion"] = before.metadata.resource_version
        body = {**GPU_NODE.header, "metadata": metadata, "spec": spec}
        answer = await self._api.apply(GPU_NODE.path(node.name), body)
        return msgspec.json.decode(answer, type=GPUNodeRecord)

    async def _write_status(self, node: NodeRecord, wanted: DesiredNode) -> NodeRecord:
        status: dict[str, Any] = {}
        conditions = stamp_conditions(wanted.conditions, node.conditions, timestamp())
        if set(conditions) != set(node.conditions):
            gone = (each for each in node.conditions if not find_condition(conditions, each.type))
            status["conditions"] = [
                *({"reason": "", "message": ""} | msgspec.to_builtins(each) for each in conditions),
                *({"type": each.type, "$patch": "delete"} for each in gone),
            ]
        # The kubelet owns the counts but copies them only every ten seconds. We write each list's
        # numbers once, ahead of it, and never argue.
        told = self._told.setdefault(node.name, _Told())
        early = [
            each
            for each in wanted.confirmed
            if each.confirmed not in told.lists and counts_differ(node, each)
        ]
        if early:
            status["capacity"] = {each.name: str(each.capacity) for each in early}
            status["allocatable"] = {each.name: str(each.allocatable) for each in early}

        before = node.conditions
        if status:
            body = {"metadata": {"resourceVersion": node.version}, "status": status}
            path = NODE.path(node.name, subresource="status")
            node = node_record(await self._api.send("PATCH", path, body, STRATEGIC))
        if wanted.confirmed:
            told.lists = {each.confirmed for each in wanted.confirmed}
        await tell(self._api, node, condition_events(before, conditions))
        return node

    async def _write_labels(
        self, node: NodeRecord, wanted: DesiredNode, operands: Mapping[str, str], report: Report
    ) -> NodeRecord:
        labels = {**wanted.labels, **operands}
        ours = {key: value for key, value in node.labels.items() if key in node.owned}
        shown = ours, node.absent_in_boot, node.annotations
        if shown == (labels, wanted.absent_in_boot, wanted.annotations):
            return node
        metadata = {"name": node.name, "resourceVersion": node.version, "labels": labels}
        if wanted.absent_in_boot is not None:
            metadata["annotations"] = {names.ABSENT_IN_BOOT: wanted.absent_in_boot}
        elif wanted.annotations:
            metadata["annotations"] = dict(wanted.annotations)
        answer = await self._api.apply(NODE.path(node.name), {**NODE.header, "metadata": metadata})
        failed = wanted.labels.get(names.STATE) == "failed" != ours.get(names.STATE)
        if failed and (settled := find_condition(report.conditions, names.SETTLED)):
            await tell(self._api, node, [Event(True, "GPUSetupFailed", settled.message)])
        node = node_record(answer)
        # One that a vendor's manager once set to the same value outlives our claim to it.
        for key in {names.MIG_CONFIG_STATE, names.PARTITION_CONFIG_STATE} & (ours.keys() - labels):
            node = await self._remove_label(node, key)
        return node

    async def _remove_label(self, node: NodeRecord, key: str) -> NodeRecord:
        """Remove a state label that somebody else wrote, and that nothing would keep true."""
        if key not in node.labels:
            return node
        body = {"metadata": {"resourceVersion": node.version, "labels": {key: None}}}
        return node_record(await self._api.send("PATCH", NODE.path(node.name), body, MERGE))

    async def _write_taints(self, node: NodeRecord, taints: list[Taint], gate: str) -> None:
        if taints == list(node.taints):
            return
        body = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}}
        after = node_record(await self._api.send("PATCH", NODE.path(node.name), body, MERGE))
        if node.has_taint(gate) and not after.has_taint(gate):
            event = Event(False, "StartupTaintLifted", f"lifted the taint {gate}")
            await tell(self._api, node, [event])


def _hold(
    gpu_node: GPUNodeRecord | None, directive: RolloutDirective, placement: node_labels.Placement
) -> Hold | None:
    """Return what the node's ask has to wait for, besides its place and its pods."""
    ask = gpu_node.status.ask if gpu_node and gpu_node.status else None
    if ask is None:
        return None
    if awaits := directive.grant_awaits(repair=ask.repair):
        return Hold(awaits)
    if ask.repair or ask.begun or not placement.pulling:
        return None
    if placement.pull_error:
        return Hold(f"its next driver ({placement.pull_error})")
    return Hold(f"image {placement.pulling} to be pulled", keeps_place=True)


def _only_our_own(wanted: DesiredNode) -> DesiredNode:
    """Return what may be shown beside another operator: verdicts, and nothing of the vendors'."""
    applied = (names.APPLIED_MODE, names.APPLIED_PROFILE)
    labels = {
        key: value
        for key, value in wanted.labels.items()
        if key.startswith(f"{GROUP}/") and key not in applied
    }
    return dataclasses.replace(
        wanted, labels=labels, annotations={}, answered_for=frozenset(), unusable=False
    )
