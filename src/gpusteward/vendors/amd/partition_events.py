"""Makes the events of AMD's device config manager, with its reasons and JSON message. No I/O."""

import json

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.conditions import SETTLED, Condition, find_condition
from gpusteward.api.desired_config import DesiredConfig, PartitionRequest
from gpusteward.config.formats import ConfigEvent

_MAX_GPUS = 64  # the report is not trusted to be short
_DONE, _NOT_NEEDED = "SuccessfullyPartitioned", "RequestedPartitionConfigAlreadyExists"
_FAILED, _RETRYING, _INVALID = "PartitionFailure", "PartitionRetrying", "InvalidProfileInfo"
_SUCCESS_MESSAGES = {
    _DONE: "the GPUs have the profile's partitions, and are offered",
    _NOT_NEEDED: "the GPUs already had the profile's partitions",
}
# By the reason of the agent's Settled condition. It tries a failed step again, without end.
_FAILURE_REASONS = {
    "StepFailed": (_FAILED, _RETRYING),
    "BadPartition": (_INVALID,),
    "BadPartitionConfig": (_INVALID,),
    "MemoryModesConflict": (_INVALID,),
    "NotUniform": (_INVALID,),
}


class PartitionEvents:
    """A ConfigEventSource that reports each outcome of one node's request once."""

    def __init__(self) -> None:
        self._request = PartitionRequest()
        self._earlier_modes: dict[int, str] = {}  # from before the request, if they are known
        # None: whatever the node's label shows, the last leader has reported.
        self._last_reasons: tuple[str, ...] | None = None

    def observe_request(self, desired: DesiredConfig, earlier: AgentReport | None) -> None:
        if desired.partitions != self._request:
            self._request, self._last_reasons = desired.partitions, None
            self._earlier_modes = _modes(earlier or AgentReport())

    def events(
        self, desired: DesiredConfig, report: AgentReport, old_state: str | None, state: str
    ) -> list[ConfigEvent]:
        settled = find_condition(report.conditions, SETTLED) or Condition("", "Unknown")
        overridden = desired.override_warning("partition", self._request.config)
        if report.state == "success" and overridden in report.warnings:
            settled = Condition(SETTLED, "False", message=overridden)
        elif report.state == "success" and report.has_none_for_containers("amd"):
            settled = Condition(SETTLED, "False", message="no amd GPU is for containers")
        reasons: tuple[str, ...]
        if state == "success":
            unchanged = self._earlier_modes and self._earlier_modes == _modes(report)
            reasons = (_NOT_NEEDED if unchanged else _DONE,)
        elif self._request.reason:
            reasons = (self._request.reason,)
        else:
            reasons = _FAILURE_REASONS.get(settled.reason, (_FAILED,))
        last_reasons, self._last_reasons = self._last_reasons, reasons
        if reasons == last_reasons or (last_reasons is None and state == old_state):
            return []
        return [
            ConfigEvent(reason != _DONE, reason, self._message(reason, report, settled))
            for reason in reasons
        ]

    def _message(self, reason: str, report: AgentReport, settled: Condition) -> str:
        succeeded = reason in _SUCCESS_MESSAGES
        # After a refusal no GPU was touched, so none has an outcome of its own.
        tried = succeeded or bool(report.steps)
        pending_addresses = {address for step in report.steps for address in step.gpus}
        pending = {gpu.index for gpu in report.gpus if gpu.address in pending_addresses}
        gpus = []
        for index, modes in _modes(report).items():
            if not tried or index in self._request.skipped:
                continue
            if index in pending:
                status, note = "Failure", "not changed yet"
            elif self._earlier_modes.get(index) == modes:
                status, note = "Success", "unchanged"
            else:
                status, note = "Success", "as the profile says"
            gpus.append({"GpuID": index, "PartitionType": modes, "Status": status, "Message": note})
        return json.dumps(
            {
                "SelectedProfile": self._request.config,
                "FinalStatus": "Success" if succeeded else "Failure",
                "Reason": _SUCCESS_MESSAGES.get(reason) or self._request.problem or settled.message,
                "GPUStatus": gpus[:_MAX_GPUS],
            }
        )


def _modes(report: AgentReport) -> dict[int, str]:
    """Return each AMD GPU's compute and memory mode, by index."""
    return {
        gpu.index: f"{gpu.partition.compute[:8]}-{gpu.partition.memory[:8]}"
        for gpu in report.gpus
        if gpu.vendor == "amd" and gpu.partition
    }
