"""The events of AMD's device config manager, with its reasons and its JSON message. No I/O."""

import json
from dataclasses import dataclass, field

from gpusteward.api import names
from gpusteward.api.configs import PartitionRequest
from gpusteward.api.meta import Condition, find_condition
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, Report
from gpusteward.controller.events import Event

_MAX_GPUS = 64  # the report is not trusted to be short
_DONE, _NOT_NEEDED = "SuccessfullyPartitioned", "RequestedPartitionConfigAlreadyExists"
_FAILED, _RETRYING, _INVALID = "PartitionFailure", "PartitionRetrying", "InvalidProfileInfo"
# By the reason of the agent's Settled condition. It tries a failed step again, without end.
_FAILURES = {
    "StepFailed": (_FAILED, _RETRYING),
    "BadPartition": (_INVALID,),
    "BadPartitionConfig": (_INVALID,),
    "MemoryModesConflict": (_INVALID,),
    "NotUniform": (_INVALID,),
}


@dataclass
class PartitionTeller:
    """Tells each outcome of one node's request once."""

    request: PartitionRequest = field(default_factory=PartitionRequest)
    found: dict[int, str] = field(default_factory=dict)  # the modes from before it, if known
    told: tuple[str, ...] | None = None  # None: whatever the node shows, the last leader told

    def note(self, node: NodeRecord, gpu_node: GPUNodeRecord) -> None:
        """Call this as soon as a request is stored, while the report is still from before it."""
        request = gpu_node.spec.purpose.partitions
        if request != self.request:
            earlier = gpu_node.status if not gpu_node.is_answered(node) else None
            self.request, self.found, self.told = request, _modes(earlier or Report()), None

    def events(self, before: NodeRecord, node: NodeRecord, gpu_node: GPUNodeRecord) -> list[Event]:
        """`before` is the node as it was until its labels were written."""
        report, key = gpu_node.status, names.PARTITION_CONFIG_STATE
        if not (report and self.request.config and gpu_node.is_answered(node)):
            return []
        settled = find_condition(report.conditions, names.SETTLED) or Condition("", "Unknown")
        was, state = (
            each.labels.get(key) if key in each.owned else None for each in (before, node)
        )
        if state is None:
            return []
        overridden = gpu_node.spec.purpose.override_warning("partition", self.request.config)
        if report.state == "success" and overridden in report.warnings:
            settled = Condition(names.SETTLED, "False", message=overridden)
        elif report.state == "success" and report.has_none_for_containers("amd"):
            settled = Condition(names.SETTLED, "False", message="no amd GPU is for containers")
        reasons: tuple[str, ...]
        if state == "success":
            reasons = (_NOT_NEEDED if self.found and self.found == _modes(report) else _DONE,)
        elif self.request.reason:
            reasons = (self.request.reason,)
        else:
            reasons = _FAILURES.get(settled.reason, (_FAILED,))
        told, self.told = self.told, reasons
        if reasons == told or (told is None and state == was):
            return []
        return [
            Event(each != _DONE, each, self._message(each, report, settled), whole=True)
            for each in reasons
        ]

    def _message(self, reason: str, report: Report, settled: Condition) -> str:
        words = {
            _DONE: "the GPUs have the profile's partitions, and are offered",
            _NOT_NEEDED: "the GPUs already had the profile's partitions",
        }
        outcome = "Success" if reason in words else "Failure"
        # After a refusal no GPU was touched, so none has an outcome of its own.
        tried = reason in words or bool(report.steps)
        undone = {address for step in report.steps for address in step.gpus}
        places = {gpu.index for gpu in report.gpus if gpu.address in undone}
        gpus = []
        for index, modes in _modes(report).items():
            if tried and index not in self.request.skipped:
                done = "unchanged" if self.found.get(index) == modes else "as the profile says"
                status, note = (
                    ("Failure", "not changed yet") if index in places else ("Success", done)
                )
                gpus.append(
                    {"GpuID": index, "PartitionType": modes, "Status": status, "Message": note}
                )
        return json.dumps(
            {
                "SelectedProfile": self.request.config,
                "FinalStatus": outcome,
                "Reason": words.get(reason) or self.request.problem or settled.message,
                "GPUStatus": gpus[:_MAX_GPUS],
            }
        )


def _modes(report: Report) -> dict[int, str]:
    return {
        gpu.index: f"{gpu.partition.compute[:8]}-{gpu.partition.memory[:8]}"
        for gpu in report.gpus
        if gpu.vendor == "amd" and gpu.partition
    }
