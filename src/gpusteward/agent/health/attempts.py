"""The state machine of one GPU's remediation record. No I/O.

| From        | When                                                 | To                     |
|-------------|------------------------------------------------------|------------------------|
| no record   | a verdict fails                                      | failing                |
| failing     | the back-off is over, and a repair is left           | pending, then tried    |
| failing     | no repair is left, or it has failed maxFlaps times   | quarantined            |
| failing     | a verdict passes                                     | recovered              |
| quarantined | it passes its probation                              | recovered              |
| quarantined | it is released, or retryAfter is over                | no record              |
| recovered   | a verdict fails                                      | failing, one more flap |
| recovered   | stableAfter is over                                  | no record              |
"""

from collections import Counter

from msgspec.structs import replace

from gpusteward.agent.health.escalation import NODE_FAULTS, REPORTED, Escalation, suitable_repairs
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.api.health import RepairAction, RepairStage
from gpusteward.api.meta import parse_duration, timestamp_at
from gpusteward.api.policy import Healing
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult

REPAIR_TEXTS: dict[str, str] = {
    "MendNodes": "load its modules and make its device nodes",
    "RestartDriver": "restart the driver",
    "ResetGPU": "reset it",
    "Reboot": "reboot the node",
}

# Time for the controller to see that other nodes have the same trouble, and to hold the remedy.
_HOLD_LATENCY = 3
# So many resets with no outcome are free. Beyond that, the reset may be what kills the agent.
MOST_UNFINISHED_RESETS = 10
_MOST_DOUBLINGS = 10


def after_verdict(
    record: GpuRemediation,
    verdict: CheckResult,
    escalation: Escalation,
    rules: Healing,
    now: float,
    *,
    held: bool = False,
) -> GpuRemediation:
    """Return the case in the light of a verdict. `escalation` has what can be done about that.

    While it is `held`, no remedy that disrupts is ordered.
    """
    if record.quarantine:
        return (
            _on_probation(record, verdict, rules, now) if is_on_probation(record, rules) else record
        )
    if verdict.passed:
        return _recovered(record, rules, now)
    if record.pending_action == "Reboot":  # getting ready for it takes the verdicts away
        return record
    is_fault = verdict.result == "Fault"
    if not (is_fault or suitable_repairs(verdict)):
        return replace(record, pending_action=None)
    relapse = is_fault and verdict.reason not in NODE_FAULTS and not record.counted
    same = record.failure is not None and record.failure.result == verdict.result
    record = replace(
        record, failure=verdict, since=record.since if same else now, pending_action=None
    )
    if relapse and 0 < rules.max_flaps <= record.flaps:
        return _quarantined(record, f"it has failed {record.flaps + 1} times in a row", now)
    if relapse:
        record = replace(record, flaps=record.flaps + 1, counted=True)

    remedy = _next(record, escalation, rules)
    if now < _due_at(record, remedy, rules, now) or (held and disrupts(remedy)):
        return record
    if remedy is None and escalation and is_fault:
        return _quarantined(record, f"nothing has helped ({_tally(record)})", now)
    return replace(record, pending_action=remedy)


def attempted(record: GpuRemediation, now: float, error: str = "") -> GpuRemediation:
    """Return the case once its order has been begun, or given up."""
    assert record.pending_action
    attempts = record.attempts | {
        record.pending_action: record.attempts.get(record.pending_action, 0) + 1
    }
    return replace(record, pending_action=None, attempts=attempts, tried_at=now, error=error)


def disrupts(remedy: str | None) -> bool:
    return remedy not in (None, "MendNodes")


def is_on_probation(record: GpuRemediation, rules: Healing) -> bool:
    """Whether it is kept out on a probe's word alone, so that later probes can let it back."""
    doubted = record.failure is not None and record.failure.reason not in REPORTED
    return bool(record.quarantine) and doubted and rules.probation


def starts_over(
    record: GpuRemediation, escalation: Escalation | None, rules: Healing, now: float
) -> bool:
    """Whether it has been at a dead end for healing.retryAfter."""
    at = _retry_at(record, rules)
    at_the_end = (
        record.failure and escalation is not None and _next(record, escalation, rules) is None
    )
    spent = record.quarantine or (at_the_end and (record.attempts or record.logged_error))
    return bool(at is not None and spent and not record.pending_action and now >= at)


def stage(
    record: GpuRemediation, escalation: Escalation, rules: Healing, now: float
) -> RepairStage | None:
    """Say how far the remedies that disrupt have come. Other nodes may be waiting to hear."""
    if record.failure is None:
        return "Helped" if record.helped else None
    remedy = None if record.quarantine else _next(record, escalation, rules)
    if not any(map(disrupts, _in_vain(record))):
        return "Pending" if disrupts(remedy) else None
    # A fault that has remedies ends in a quarantine. Other troubles have only the clock to go by.
    gives_up_at = _due_at(record, None, rules, now) + parse_duration(rules.stall_after)
    spent = (
        remedy is None
        and (record.failure.result != "Fault" or not escalation)
        and now >= gives_up_at
    )
    return "Failed" if record.quarantine or spent else "Trying"


def outlook(
    record: GpuRemediation, escalation: Escalation, rules: Healing, now: float, hold: str = ""
) -> str:
    """Say what happens next. The words do not change as time passes."""
    at = _retry_at(record, rules)
    again = "" if at is None else f", or until {timestamp_at(at)}"
    failed = f"the last attempt failed: {record.error}; " if record.error else ""
    if is_on_probation(record, rules):
        return f"{failed}{_probation_outlook(record, rules)}"
    if record.quarantine:
        return f"{failed}it stays out until it is released{again}"
    if record.failure is None and record.logged_error:
        return "its error is looked at once it has a driver"
    if record.failure is None:
        return f"its record is clean at {timestamp_at(record.since + _stable_time(record, rules))}"
    if record.pending_action:
        return f"{failed}next: {REPAIR_TEXTS[record.pending_action]}"
    remedy = _next(record, escalation, rules)
    when = timestamp_at(_due_at(record, remedy, rules, now))
    if remedy and hold and disrupts(remedy):
        return f"{failed}next: {REPAIR_TEXTS[remedy]}, which waits for {hold}"
    if remedy:
        return f"{failed}next, at {when}: {REPAIR_TEXTS[remedy]}"
    if escalation and record.failure.result == "Fault":
        return f"{failed}unless it passes by {when}, it is kept out"
    if suitable_repairs(record.failure) == ("Reboot",):
        return f"only a reboot can bring it back; healing.reboot would make one{again}"
    if record.logged_error:
        return f"no remedy is enabled and possible; it stays out until it is released{again}"
    return f"{failed}no remedy is left that is enabled and possible; it returns if it passes"


def _recovered(record: GpuRemediation, rules: Healing, now: float) -> GpuRemediation:
    if record.failure:
        # Making nodes disturbs nobody, so one that has worked leaves no record.
        attempts = {name: count for name, count in record.attempts.items() if disrupts(name)}
        record = GpuRemediation(
            since=now,
            attempts=attempts,
            worked=attempts,
            tried_at=record.tried_at,
            flaps=record.flaps,
            quarantines=record.quarantines,
            last_reason=record.failure.reason,
            helped=not record.quarantine and any(map(disrupts, _in_vain(record))),
        )
    blameless = not (record.attempts or record.flaps or record.quarantines)
    return (
        GpuRemediation()
        if blameless or now - record.since >= _stable_time(record, rules)
        else record
    )


def _on_probation(
    record: GpuRemediation, verdict: CheckResult, rules: Healing, now: float
) -> GpuRemediation:
    if verdict.reason == reasons.QUARANTINED:  # stored before a restart, and no news
        return record
    if verdict.passed:
        since = now if record.passing_since is None else min(record.passing_since, now)
        if now - since >= _probation_time(record, rules):
            return _recovered(record, rules, now)
        return replace(record, passing_since=since)
    relapsed = record.passing_since is not None and verdict.result == "Fault"
    return replace(
        record,
        failure=verdict if verdict.reason in REPORTED else record.failure,
        passing_since=None,
        quarantines=record.quarantines + relapsed,
    )


def _probation_outlook(record: GpuRemediation, rules: Healing) -> str:
    length = _probation_time(record, rules)
    if record.passing_since is not None:
        return f"it returns at {timestamp_at(record.passing_since + length)} if it keeps passing"
    span = f"{length // 60}m" if length and not length % 60 else f"{length}s"
    return f"it returns once it has passed its checks for {span}, or is released"


def _probation_time(record: GpuRemediation, rules: Healing) -> int:
    return parse_duration(rules.stable_after) << min(
        max(record.quarantines - 1, 0), _MOST_DOUBLINGS
    )


def _stable_time(record: GpuRemediation, rules: Healing) -> int:
    """A GPU that has been kept out is remembered for longer, so that its next probation grows."""
    return parse_duration(rules.stable_after) << min(record.quarantines, _MOST_DOUBLINGS)


def _in_vain(record: GpuRemediation) -> Counter[str]:
    """Count the attempts at the present trouble."""
    return Counter(record.attempts) - Counter(record.worked)


def _next(record: GpuRemediation, escalation: Escalation, rules: Healing) -> RepairAction | None:
    if escalation == ("MendNodes",) and record.failure and record.failure.result != "Fault":
        return "MendNodes"  # a module may still be being built, and trying harms nobody
    tried = _in_vain(record)
    tried["ResetGPU"] -= min(record.unfinished_resets, MOST_UNFINISHED_RESETS)
    return next((remedy for remedy in escalation if tried[remedy] < rules.attempts), None)


def _due_at(
    record: GpuRemediation, remedy: RepairAction | None, rules: Healing, now: float
) -> float:
    if remedy == "MendNodes" and remedy not in record.attempts:
        return min(record.since, now)
    wait = 0
    if record.failure and record.failure.result != "Fault" and remedy != "MendNodes":
        wait = parse_duration(
            rules.stall_after
        )  # a driver that is only slow looks like one that is stuck
    elif (
        record.failure
        and record.failure.reason not in REPORTED
        and disrupts(remedy)
        and rules.canary
    ):
        wait = min(parse_duration(rules.backoff), _HOLD_LATENCY)
    pause = rules.retry_policy.delay(record.retry.failures)
    # A time in the future means that the clock has been set back, and must not be waited for.
    waits = ((record.since, wait), (record.tried_at, pause))
    return max((start + length for start, length in waits if start <= now), default=0.0)


def _retry_at(record: GpuRemediation, rules: Healing) -> float | None:
    if rules.retry_after is None:
        return None
    if record.quarantine:
        return record.quarantined_at + parse_duration(rules.retry_after)
    return max(record.since, record.tried_at) + parse_duration(rules.retry_after)


def _quarantined(record: GpuRemediation, why: str, now: float) -> GpuRemediation:
    assert record.failure
    return replace(
        record,
        quarantine=f"{why}: {record.failure.message}",
        quarantined_at=now,
        quarantines=record.quarantines + 1,
    )


def _tally(record: GpuRemediation) -> str:
    return ", ".join(f"{count} x {remedy}" for remedy, count in _in_vain(record).items())
