"""Keeps each probe target's verdict: from its probes, or from a problem that needs none. No I/O.

A verdict holds only for the fingerprint that it was reached under. A fault outlasts that: it stays
open until a probe as deep as the one that found it has passed.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Checkpoint, HealthRecord, Records, current_record
from gpusteward.agent.model import FINGERPRINT_VERSION, NodeState, ProbeTarget
from gpusteward.agent.observed import Observed, ProbeResult
from gpusteward.api.meta import timestamp_at
from gpusteward.clock import Instant
from gpusteward.vendors.check_result import CheckResult


def update(
    node: NodeState,
    checkpoint: Checkpoint,
    observed: Observed,
    void: Collection[str],
    partition_failures: Mapping[str, CheckResult],
) -> tuple[dict[str, HealthRecord], dict[str, CheckResult]]:
    """Return the records that stand now, and the open faults.

    The targets in `void` are to be proven anew. `partition_failures` is by address.
    """
    records, faults = _migrated(checkpoint, node), dict(checkpoint.faults)
    for result in observed.probe_results:
        _enter(result, records, faults)
    records = _still_valid(node, {k: r for k, r in records.items() if k not in void}, observed.now)
    keys = _awaiting_discovery(node) | {target.key for _, target in node.all_targets()}
    faults = {key: verdict for key, verdict in faults.items() if key in keys}
    for gpu in node.gpus:
        if gpu.probe_targets and (whole := gpu.probe_targets[0]).overall and not whole.problem:
            failure, before = partition_failures.get(gpu.address), current_record(whole, records)
            if failure is None:
                _sum_up(gpu.probe_targets, records, faults)
            elif before is None or before.verdict != failure:
                _enter(ProbeResult(whole, failure, observed.now), records, faults)
    return records, faults


def weigh(
    verdict: CheckResult, open_fault: CheckResult | None
) -> tuple[CheckResult, CheckResult | None]:
    """Return the verdict that counts after a new one, and the fault that stays open."""
    if verdict.result == "Fault":
        return verdict, verdict
    if open_fault and verdict.passed:
        return (open_fault, open_fault) if open_fault.depth in verdict.deferred else (verdict, None)
    return verdict, open_fault


def next_record(
    before: HealthRecord | None, fingerprint: str, verdict: CheckResult, now: float, timestamp: str
) -> HealthRecord:
    """Return the record after a new verdict. One that says the same again keeps its date."""
    if before is None or before.fingerprint != fingerprint:
        before = HealthRecord(fingerprint, verdict, timestamp)
    same = (verdict.result, verdict.reason) == (before.verdict.result, before.verdict.reason)
    failures = 0 if verdict.passed and not verdict.deferred else before.consecutive_failures + 1
    return HealthRecord(fingerprint, verdict, before.since if same else timestamp, now, failures)


def _migrated(checkpoint: Checkpoint, node: NodeState) -> dict[str, HealthRecord]:
    """Return the stored records, with another release's passes under this release's fingerprints.

    Such a pass counts as made at boot, so the device stays on offer and is probed again when it is
    free. Were it dropped, claims would lose their CDI specs, and a change would need no grant.
    """
    records = dict(checkpoint.records)
    foreign = {k for k, r in records.items() if not r.fingerprint.startswith(FINGERPRINT_VERSION)}
    if not foreign or checkpoint.remediation.boot_id != node.boot_id:
        return {key: record for key, record in records.items() if key not in foreign}
    # A record that is not taken over here stands while a discovery is awaited, and no longer.
    for _, target in node.all_targets():
        key, is_sound = target.key, target.fingerprint and not target.problem
        if key in foreign and is_sound and records[key].verdict.passed:
            records[key] = replace(records[key], fingerprint=target.fingerprint, checked_at=0.0)
    return records


def _enter(
    result: ProbeResult, records: dict[str, HealthRecord], faults: dict[str, CheckResult]
) -> None:
    target, at = result.target, result.at
    verdict, open_fault = weigh(result.verdict, faults.pop(target.key, None))
    if open_fault:
        faults[target.key] = open_fault
    before, timestamp = records.get(target.key), timestamp_at(at.wall)
    records[target.key] = replace(
        next_record(before, target.fingerprint, verdict, at.monotonic, timestamp),
        shallow=result.shallow,
        lacks_only_checks=result.lacks_only_checks,
    )


def _still_valid(node: NodeState, records: Records, now: Instant) -> dict[str, HealthRecord]:
    """Drop the records whose fingerprint has changed, and add one for each new problem."""
    valid = {}
    for _, target in node.all_targets():
        if record := current_record(target, records):
            valid[target.key] = record
        elif target.problem:
            timestamp = timestamp_at(now.wall)
            valid[target.key] = HealthRecord(target.fingerprint, target.problem, timestamp)
    return valid | {key: records[key] for key in _awaiting_discovery(node) & records.keys()}


def _awaiting_discovery(node: NodeState) -> set[str]:
    """Return the keys whose records are kept, since a discovery may yet show that nothing changed.

    A GPU that is partitioned on demand has a record by its address, beside its partitions' records.
    """
    awaiting = ((gpu, target) for gpu, target in node.all_targets() if not target.fingerprint)
    return {key for gpu, target in awaiting for key in (target.key, gpu.address)}


def _sum_up(
    targets: Sequence[ProbeTarget], records: dict[str, HealthRecord], faults: dict[str, CheckResult]
) -> None:
    """Give an on-demand GPU the verdict of its partitions, which it keeps when they are gone."""
    whole, *partitions = targets
    before, open_fault = current_record(whole, records), faults.get(whole.key)
    parts = [current_record(target, records) for target in partitions]
    if record := _deciding_record(before, parts, open_fault):
        records[whole.key] = replace(record, fingerprint=whole.fingerprint)
        faults.pop(whole.key, None)
        if open_fault := weigh(record.verdict, open_fault)[1]:
            faults[whole.key] = open_fault


def _deciding_record(
    before: HealthRecord | None,
    parts: Sequence[HealthRecord | None],
    open_fault: CheckResult | None,
) -> HealthRecord | None:
    """Return the record of a partition that is to stand for its GPU, if one says something new."""
    records = [record for record in parts if record]
    if failed := [record for record in records if not record.verdict.passed]:
        return min(failed, key=lambda record: record.verdict.result != "Fault")
    fully_proven = before and before.verdict.passed and not before.consecutive_failures
    if len(records) < len(parts) or fully_proven:
        return None
    newer = (record for record in records if not before or record.checked_at > before.checked_at)
    passes = (record for record in newer if weigh(record.verdict, open_fault)[0].passed)
    return min(passes, key=lambda record: record.consecutive_failures, default=None)
