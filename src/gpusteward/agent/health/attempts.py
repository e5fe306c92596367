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

# Time for the controller to see that other nodes have the same failure, and to hold the repair.
_HOLD_DELAY = 3
# So many resets with no outcome are free. Beyond that, the reset may be what kills the agent.
MOST_UNFINISHED_RESETS = 10
_MAX_DOUBLINGS = 10


def after_verdict(
    record: GpuRemediation,
    verdict: CheckResult,
    escalation: Escalation,
    rules: Healing,
    now: float,
    *,
    held: bool = False,
) -> GpuRemediation:
    """Return a GPU's record after a new verdict.

    `escalation` has the repairs that are possible. While `held`, no disruptive repair is chosen.
    """
    if is_on_probation(record, rules):
        return _after_probation_verdict(record, verdict, rules, now)
    if record.quarantine:
        return record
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

    action = _next_action(record, escalation, rules)
    if now < _due_at(record, action, rules, now) or (held and disrupts(action)):
        return record
    if action is None and escalation and is_fault:
        return _quarantined(record, f"nothing has helped ({_describe_attempts(record)})", now)
    return replace(record, pending_action=action)


def attempted(record: GpuRemediation, now: float, error: str = "") -> GpuRemediation:
    """Return the record once its pending action has been begun, or given up."""
    action = record.pending_action
    assert action
    attempts = record.attempts | {action: record.attempts.get(action, 0) + 1}
    return replace(record, pending_action=None, attempts=attempts, tried_at=now, error=error)


def disrupts(action: str | None) -> bool:
    """Whether a repair disturbs the GPU's pods."""
    return action not in (None, "MendNodes")


def is_on_probation(record: GpuRemediation, rules: Healing) -> bool:
    """Whether a GPU is quarantined for failed probes alone, so that passes can release it."""
    from_probe = record.failure is not None and record.failure.reason not in REPORTED
    return bool(record.quarantine) and from_probe and rules.probation


def starts_over(
    record: GpuRemediation, escalation: Escalation | None, rules: Healing, now: float
) -> bool:
    """Whether a GPU has been quarantined, or without a repair to try, for healing.retryAfter."""
    retry_at = _retry_at(record, rules)
    if retry_at is None or now < retry_at or record.pending_action:
        return False
    if record.quarantine:
        return True
    if record.failure is None or escalation is None or _next_action(record, escalation, rules):
        return False
    return bool(record.attempts or record.logged_error)


def stage(
    record: GpuRemediation, escalation: Escalation, rules: Healing, now: float
) -> RepairStage | None:
    """Return how far the disruptive repairs have come. The controller holds other nodes by this."""
    if record.failure is None:
        return "Helped" if record.helped else None
    action = None if record.quarantine else _next_action(record, escalation, rules)
    if not any(map(disrupts, _failed_attempts(record))):
        return "Pending" if disrupts(action) else None
    # A fault that has repairs ends in a quarantine. Other failures have only the clock to go by.
    gives_up_at = _due_at(record, None, rules, now) + parse_duration(rules.stall_after)
    exhausted = (
        action is None
        and (record.failure.result != "Fault" or not escalation)
        and now >= gives_up_at
    )
    return "Failed" if record.quarantine or exhausted else "Trying"


def outlook(
    record: GpuRemediation, escalation: Escalation, rules: Healing, now: float, hold: str = ""
) -> str:
    """Say what happens next to a GPU. The text does not change as time passes."""
    retry_at = _retry_at(record, rules)
    again = "" if retry_at is None else f", or until {timestamp_at(retry_at)}"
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
    action = _next_action(record, escalation, rules)
    when = timestamp_at(_due_at(record, action, rules, now))
    if action and hold and disrupts(action):
        return f"{failed}next: {REPAIR_TEXTS[action]}, which waits for {hold}"
    if action:
        return f"{failed}next, at {when}: {REPAIR_TEXTS[action]}"
    if escalation and record.failure.result == "Fault":
        return f"{failed}unless it passes by {when}, it is kept out"
    if suitable_repairs(record.failure) == ("Reboot",):
        return f"only a reboot can bring it back; healing.reboot would make one{again}"
    if record.logged_error:
        return f"no remedy is enabled and possible; it stays out until it is released{again}"
    return f"{failed}no remedy is left that is enabled and possible; it returns if it passes"


def _recovered(record: GpuRemediation, rules: Healing, now: float) -> GpuRemediation:
    """Return the record after a pass. It is cleared once the GPU has been stable long enough."""
    if record.failure:
        # Making nodes disturbs nobody, so a mend that has worked leaves no record.
        attempts = {name: count for name, count in record.attempts.items() if disrupts(name)}
        record = GpuRemediation(
            since=now,
            attempts=attempts,
            worked=attempts,
            tried_at=record.tried_at,
            flaps=record.flaps,
            quarantines=record.quarantines,
            last_reason=record.failure.reason,
            helped=not record.quarantine and any(map(disrupts, _failed_attempts(record))),
        )
    is_clean = not (record.attempts or record.flaps or record.quarantines)
    is_stable = now - record.since >= _stable_time(record, rules)
    return GpuRemediation() if is_clean or is_stable else record


def _after_probation_verdict(
    record: GpuRemediation, verdict: CheckResult, rules: Healing, now: float
) -> GpuRemediation:
    if verdict.reason == reasons.QUARANTINED:  # stored before a restart, so it says nothing new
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
    """Return how long a quarantined GPU must keep passing. Each further quarantine doubles it."""
    return parse_duration(rules.stable_after) << min(max(record.quarantines - 1, 0), _MAX_DOUBLINGS)


def _stable_time(record: GpuRemediation, rules: Healing) -> int:
    """Return how long a recovered GPU keeps its record.

    Each quarantine doubles it, so that the record is still there to lengthen the next probation.
    """
    return parse_duration(rules.stable_after) << min(record.quarantines, _MAX_DOUBLINGS)


def _failed_attempts(record: GpuRemediation) -> Counter[str]:
    """Count, by action, the attempts at the present failure."""
    return Counter(record.attempts) - Counter(record.worked)


def _next_action(
    record: GpuRemediation, escalation: Escalation, rules: Healing
) -> RepairAction | None:
    """Return the first repair of the escalation that has attempts left."""
    if escalation == ("MendNodes",) and record.failure and record.failure.result != "Fault":
        return "MendNodes"  # a module may still be being built, and trying harms nobody
    tried = _failed_attempts(record)
    tried["ResetGPU"] -= min(record.unfinished_resets, MOST_UNFINISHED_RESETS)
    return next((action for action in escalation if tried[action] < rules.attempts), None)


def _due_at(
    record: GpuRemediation, action: RepairAction | None, rules: Healing, now: float
) -> float:
    """Return when a repair may start. With no `action`, return when the last has had its time."""
    if action == "MendNodes" and action not in record.attempts:
        return min(record.since, now)
    failure, delay = record.failure, 0
    if failure and failure.result != "Fault" and action != "MendNodes":
        delay = parse_duration(
            rules.stall_after
        )  # a driver that is only slow looks like a stuck one
    elif failure and failure.reason not in REPORTED and disrupts(action) and rules.canary:
        delay = min(parse_duration(rules.backoff), _HOLD_DELAY)
    backoff = rules.retry_policy.delay(record.retry.failures)
    # A time in the future means that the clock has been set back, and must not be waited for.
    waits = ((record.since, delay), (record.tried_at, backoff))
    return max((start + length for start, length in waits if start <= now), default=0.0)


def _retry_at(record: GpuRemediation, rules: Healing) -> float | None:
    """Return when healing.retryAfter is over. None if the policy does not set it."""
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


def _describe_attempts(record: GpuRemediation) -> str:
    return ", ".join(f"{count} x {action}" for action, count in _failed_attempts(record).items())
