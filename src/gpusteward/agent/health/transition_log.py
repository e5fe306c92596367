"""Logs the verdicts that have changed, and the events that are new, between two checkpoints."""

import logging

from gpusteward.agent.checkpoint import Checkpoint, current_record
from gpusteward.agent.model import NodeState

log = logging.getLogger(__name__)


def log_changes(node: NodeState, before: Checkpoint, after: Checkpoint) -> None:
    for gpu, target in node.all_targets():
        old, new = current_record(target, before.records), current_record(target, after.records)
        if new and not (old and old.verdict.reason == new.verdict.reason):
            verdict = new.verdict
            level = logging.INFO if verdict.passed else logging.WARNING
            fields = gpu.log_fields | {"result": verdict.result, "reason": verdict.reason}
            log.log(level, "%s: %s: %s", target.key, verdict.result, verdict.message, extra=fields)
    known = {event.id for event in before.remediation.events}
    for event in after.remediation.events:
        if event.id not in known:
            about = (gpu.log_fields for gpu in node.gpus if event.message.startswith(gpu.title))
            extra = {**next(about, {}), "reason": event.reason, "pods": list(event.pods)}
            log.info("%s", event.message, extra=extra)
