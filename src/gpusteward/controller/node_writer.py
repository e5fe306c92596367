"""The API requests that write a Node or its GPUNode. None is made if nothing would change.

Each write carries the resourceVersion that it was worked out from. A stale cache therefore ends in
a conflict and another pass, never in a wrong write. Each method returns the object as written.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import SETTLED, Condition, find_condition, stamp_conditions
from gpusteward.api.labels import ABSENT_IN_BOOT_ANNOTATION, STARTUP_TAINT, STATE_LABEL
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import NodeSpec, ResourceStatus
from gpusteward.api.node_operands import OperandUse
from gpusteward.clock import Clock
from gpusteward.controller import node_status, vendor_configs
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, node_record
from gpusteward.controller.events import Event, EventRecorder
from gpusteward.controller.node_status import DesiredNode, Taint
from gpusteward.controller.operands import node_labels
from gpusteward.kube.api import MERGE, STRATEGIC, Api
from gpusteward.kube.kinds import GPU_NODE, NODE


class NodeWriter:
    """Writes Nodes and GPUNodes, and records the events that go with the changes."""

    def __init__(self, api: Api, clock: Clock, recorder: EventRecorder) -> None:
        self._api = api
        self._clock = clock
        self._recorder = recorder

    async def write_spec(
        self, node: NodeRecord, gpu_node: GPUNodeRecord | None, spec: NodeSpec
    ) -> GPUNodeRecord:
        """Create or update a node's GPUNode."""
        owner = {**NODE.header, "name": node.name, "uid": node.uid}
        metadata = {"name": node.name, "ownerReferences": [owner]}
        if gpu_node:
            metadata["resourceVersion"] = gpu_node.metadata.resource_version
        body = {**GPU_NODE.header, "metadata": metadata, "spec": spec}
        response = await self._api.apply(GPU_NODE.path(node.name), body)
        return msgspec.json.decode(response, type=GPUNodeRecord)

    async def delete_gpu_node(self, name: str, gpu_node: GPUNodeRecord) -> None:
        options = {"preconditions": {"uid": gpu_node.metadata.uid}}
        await self._api.send("DELETE", GPU_NODE.path(name), options)

    async def write_status(
        self,
        node: NodeRecord,
        conditions: Iterable[Condition],
        early_counts: Sequence[ResourceStatus] = (),
    ) -> NodeRecord:
        """Set our conditions on a Node, and the counts of some resources ahead of the kubelet."""
        status: dict[str, Any] = {}
        before = node.conditions
        after = stamp_conditions(conditions, before, timestamp_at(self._clock.wall()))
        if set(after) != set(before):
            removed = (old for old in before if not find_condition(after, old.type))
            status["conditions"] = [
                *({"reason": "", "message": ""} | msgspec.to_builtins(new) for new in after),
                *({"type": old.type, "$patch": "delete"} for old in removed),
            ]
        if early_counts:
            status["capacity"] = {count.name: str(count.capacity) for count in early_counts}
            status["allocatable"] = {count.name: str(count.allocatable) for count in early_counts}
        if status:
            body = {"metadata": {"resourceVersion": node.version}, "status": status}
            path = NODE.path(node.name, subresource="status")
            node = node_record(await self._api.send("PATCH", path, body, STRATEGIC))
        await self._recorder.emit(node.name, *node_status.condition_events(before, after))
        return node

    async def write_labels(
        self, node: NodeRecord, desired: DesiredNode, report: AgentReport
    ) -> NodeRecord:
        """Apply our labels and annotations. Those that we set earlier and no longer want go."""
        before, labels = node.own_labels, dict(desired.labels)
        shown = before, node.absent_in_boot, node.annotations
        if shown == (labels, desired.absent_in_boot, desired.annotations):
            return node
        annotations = dict(desired.annotations)
        if desired.absent_in_boot is not None:
            annotations = {ABSENT_IN_BOOT_ANNOTATION: desired.absent_in_boot}
        node = await self._apply(node, labels, annotations)
        has_failed = labels.get(STATE_LABEL) == "failed" != before.get(STATE_LABEL)
        if has_failed and (settled := find_condition(report.conditions, SETTLED)):
            await self._recorder.emit(node.name, Event(True, "GPUSetupFailed", settled.message))
        # A label that a vendor's manager once set to the same value outlives our claim to it.
        dropped = vendor_configs.TAKEN_OVER_LABELS & (before.keys() - labels)
        return await self.remove_labels(node, dropped)

    async def restore_labels(self, node: NodeRecord, labels: Mapping[str, str]) -> None:
        """Give a Node that was registered anew these labels, besides any of ours that it has."""
        await self._apply(node, {**node.own_labels, **labels}, {})

    async def remove_labels(self, node: NodeRecord, keys: Iterable[str]) -> NodeRecord:
        """Remove labels, whoever has set them."""
        for key in keys:
            if key in node.labels:
                body = {"metadata": {"resourceVersion": node.version, "labels": {key: None}}}
                node = await self._merge(node, body)
        return node

    async def write_taints(
        self, node: NodeRecord, taints: list[Taint], startup_taint: str = ""
    ) -> None:
        """Replace a Node's taints, with an event if that lifts the start-up taint."""
        if taints == list(node.taints):
            return
        body = {"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}}
        after = await self._merge(node, body)
        if node.has_taint(startup_taint) and not after.has_taint(startup_taint):
            event = Event(False, "StartupTaintLifted", f"lifted the taint {startup_taint}")
            await self._recorder.emit(node.name, event)

    async def clear(self, node: NodeRecord, operands: Iterable[OperandUse]) -> None:
        """Remove all that is ours from a Node after an uninstall, but for its drivers' labels.

        The start-up taint goes too, since nobody would lift it.
        """
        node = await self.write_status(node, ())
        labels = node_labels.labels_to_keep(node, node_labels.needed_by_pods(node, operands))
        node = await self.write_labels(node, DesiredNode(labels), AgentReport())
        taints = node_status.desired_taints(node.taints, None, DesiredNode(), changing=False)
        await self.write_taints(node, [taint for taint in taints if taint["key"] != STARTUP_TAINT])

    async def _apply(
        self, node: NodeRecord, labels: Mapping[str, str], annotations: Mapping[str, str]
    ) -> NodeRecord:
        metadata = {"name": node.name, "resourceVersion": node.version, "labels": labels}
        if annotations:
            metadata["annotations"] = annotations
        body = {**NODE.header, "metadata": metadata}
        return node_record(await self._api.apply(NODE.path(node.name), body))

    async def _merge(self, node: NodeRecord, body: Mapping[str, object]) -> NodeRecord:
        return node_record(await self._api.send("PATCH", NODE.path(node.name), body, MERGE))
