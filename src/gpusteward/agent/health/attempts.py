"""How one GPU's case moves on. No I/O.

trouble -> attempts -> well -> (stable) -> no record
                    -> quarantine -> (released, or passes its probation) -> well
"""

from collections import Counter

from msgspec.structs import replace

from gpusteward.agent.health.escalation import NODE_FAULTS, REPORTED, Escalation, remedies
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.api.health import RemedyStage, RepairAction
from gpusteward.api.meta import timestamp_at
from gpusteward.api.policy import Healing, seconds
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult

DEEDS: dict[str, str] = {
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


def examined(
    case: GpuRemediation,
    verdict: CheckResult,
    ladder: Escalation,
    rules: Healing,
    now: float,
    *,
    held: bool = False,
) -> GpuRemediation:
    """Return the case in the light of a verdict. `ladder` has what can be done about that.

    While it is `held`, no remedy that disrupts is ordered.
    """
    if case.quarantine:
        return _on_probation(case, verdict, rules, now) if is_on_probation(case, rules) else case
    if verdict.passed:
        return _well(case, rules, now)
    if case.order == "Reboot":  # getting ready for it takes the verdicts away
        return case
    is_fault = verdict.result == "Fault"
    if not (is_fault or remedies(verdict)):
        return replace(case, order=None)
    relapse = is_fault and verdict.reason not in NODE_FAULTS and not case.counted
    same = case.trouble is not None and case.trouble.result == verdict.result
    case = replace(case, trouble=verdict, since=case.since if same else now, order=None)
    if relapse and 0 < rules.max_flaps <= case.flaps:
        return _quarantined(case, f"it has failed {case.flaps + 1} times in a row", now)
    if relapse:
        case = replace(case, flaps=case.flaps + 1, counted=True)

    remedy = _next(case, ladder, rules)
    if now < _due_at(case, remedy, rules, now) or (held and disrupts(remedy)):
        return case
    if remedy is None and ladder and is_fault:
        return _quarantined(case, f"nothing has helped ({_tally(case)})", now)
    return replace(case, order=remedy)


def attempted(case: GpuRemediation, now: float, error: str = "") -> GpuRemediation:
    """Return the case once its order has been begun, or given up."""
    assert case.order
    attempts = case.attempts | {case.order: case.attempts.get(case.order, 0) + 1}
    return replace(case, order=None, attempts=attempts, tried_at=now, error=error)


def disrupts(remedy: str | None) -> bool:
    return remedy not in (None, "MendNodes")


def is_on_probation(case: GpuRemediation, rules: Healing) -> bool:
    """Whether it is kept out on a probe's word alone, so that later probes can let it back."""
    doubted = case.trouble is not None and case.trouble.reason not in REPORTED
    return bool(case.quarantine) and doubted and rules.probation


def starts_over(
    case: GpuRemediation, ladder: Escalation | None, rules: Healing, now: float
) -> bool:
    """Whether it has been at a dead end for healing.retryAfter."""
    at = _retry_at(case, rules)
    at_the_end = case.trouble and ladder is not None and _next(case, ladder, rules) is None
    spent = case.quarantine or (at_the_end and (case.attempts or case.incident))
    return bool(at is not None and spent and not case.order and now >= at)


def stage(
    case: GpuRemediation, ladder: Escalation, rules: Healing, now: float
) -> RemedyStage | None:
    """Say how far the remedies that disrupt have come. Other nodes may be waiting to hear."""
    if case.trouble is None:
        return "Helped" if case.helped else None
    remedy = None if case.quarantine else _next(case, ladder, rules)
    if not any(map(disrupts, _in_vain(case))):
        return "Pending" if disrupts(remedy) else None
    # A fault that has remedies ends in a quarantine. Other troubles have only the clock to go by.
    gives_up_at = _due_at(case, None, rules, now) + seconds(rules.stall_after)
    spent = remedy is None and (case.trouble.result != "Fault" or not ladder) and now >= gives_up_at
    return "Failed" if case.quarantine or spent else "Trying"


def outlook(
    case: GpuRemediation, ladder: Escalation, rules: Healing, now: float, hold: str = ""
) -> str:
    """Say what happens next. The words do not change as time passes."""
    at = _retry_at(case, rules)
    again = "" if at is None else f", or until {timestamp_at(at)}"
    failed = f"the last attempt failed: {case.error}; " if case.error else ""
    if is_on_probation(case, rules):
        return f"{failed}{_probation_outlook(case, rules)}"
    if case.quarantine:
        return f"{failed}it stays out until it is released{again}"
    if case.trouble is None and case.incident:
        return "its error is looked at once it has a driver"
    if case.trouble is None:
        return f"its record is clean at {timestamp_at(case.since + _stable_time(case, rules))}"
    if case.order:
        return f"{failed}next: {DEEDS[case.order]}"
    remedy = _next(case, ladder, rules)
    when = timestamp_at(_due_at(case, remedy, rules, now))
    if remedy and hold and disrupts(remedy):
        return f"{failed}next: {DEEDS[remedy]}, which waits for {hold}"
    if remedy:
        return f"{failed}next, at {when}: {DEEDS[remedy]}"
    if ladder and case.trouble.result == "Fault":
        return f"{failed}unless it passes by {when}, it is kept out"
    if remedies(case.trouble) == ("Reboot",):
        return f"only a reboot can bring it back; healing.reboot would make one{again}"
    if case.incident:
        return f"no remedy is enabled and possible; it stays out until it is released{again}"
    return f"{failed}no remedy is left that is enabled and possible; it returns if it passes"


def _well(case: GpuRemediation, rules: Healing, now: float) -> GpuRemediation:
    if case.trouble:
        # Making nodes disturbs nobody, so one that has worked leaves no record.
        attempts = {name: count for name, count in case.attempts.items() if disrupts(name)}
        case = GpuRemediation(
            since=now,
            attempts=attempts,
            worked=attempts,
            tried_at=case.tried_at,
            flaps=case.flaps,
            quarantines=case.quarantines,
            last_reason=case.trouble.reason,
            helped=not case.quarantine and any(map(disrupts, _in_vain(case))),
        )
    blameless = not (case.attempts or case.flaps or case.quarantines)
    return GpuRemediation() if blameless or now - case.since >= _stable_time(case, rules) else case


def _on_probation(
    case: GpuRemediation, verdict: CheckResult, rules: Healing, now: float
) -> GpuRemediation:
    if verdict.reason == reasons.QUARANTINED:  # stored before a restart, and no news
        return case
    if verdict.passed:
        since = now if case.passing_since is None else min(case.passing_since, now)
        if now - since >= _probation_time(case, rules):
            return _well(case, rules, now)
        return replace(case, passing_since=since)
    relapsed = case.passing_since is not None and verdict.result == "Fault"
    return replace(
        case,
        trouble=verdict if verdict.reason in REPORTED else case.trouble,
        passing_since=None,
        quarantines=case.quarantines + relapsed,
    )


def _probation_outlook(case: GpuRemediation, rules: Healing) -> str:
    length = _probation_time(case, rules)
    if case.passing_since is not None:
        return f"it returns at {timestamp_at(case.passing_since + length)} if it keeps passing"
    span = f"{length // 60}m" if length and not length % 60 else f"{length}s"
    return f"it returns once it has passed its checks for {span}, or is released"


def _probation_time(case: GpuRemediation, rules: Healing) -> int:
    return seconds(rules.stable_after) << min(max(case.quarantines - 1, 0), _MOST_DOUBLINGS)


def _stable_time(case: GpuRemediation, rules: Healing) -> int:
    """A GPU that has been kept out is remembered for longer, so that its next probation grows."""
    return seconds(rules.stable_after) << min(case.quarantines, _MOST_DOUBLINGS)


def _in_vain(case: GpuRemediation) -> Counter[str]:
    """Count the attempts at the present trouble."""
    return Counter(case.attempts) - Counter(case.worked)


def _next(case: GpuRemediation, ladder: Escalation, rules: Healing) -> RepairAction | None:
    if ladder == ("MendNodes",) and case.trouble and case.trouble.result != "Fault":
        return "MendNodes"  # a module may still be being built, and trying harms nobody
    tried = _in_vain(case)
    tried["ResetGPU"] -= min(case.unfinished_resets, MOST_UNFINISHED_RESETS)
    return next((remedy for remedy in ladder if tried[remedy] < rules.attempts), None)


def _due_at(case: GpuRemediation, remedy: RepairAction | None, rules: Healing, now: float) -> float:
    if remedy == "MendNodes" and remedy not in case.attempts:
        return min(case.since, now)
    wait = 0
    if case.trouble and case.trouble.result != "Fault" and remedy != "MendNodes":
        wait = seconds(rules.stall_after)  # a driver that is only slow looks like one that is stuck
    elif case.trouble and case.trouble.reason not in REPORTED and disrupts(remedy) and rules.canary:
        wait = min(seconds(rules.backoff), _HOLD_LATENCY)
    pause = rules.retry_policy.delay(sum(case.attempts.values()))
    # A time in the future means that the clock has been set back, and must not be waited for.
    waits = ((case.since, wait), (case.tried_at, pause))
    return max((start + length for start, length in waits if start <= now), default=0.0)


def _retry_at(case: GpuRemediation, rules: Healing) -> float | None:
    if rules.retry_after is None:
        return None
    if case.quarantine:
        return case.quarantined_at + seconds(rules.retry_after)
    return max(case.since, case.tried_at) + seconds(rules.retry_after)


def _quarantined(case: GpuRemediation, why: str, now: float) -> GpuRemediation:
    assert case.trouble
    return replace(
        case,
        quarantine=f"{why}: {case.trouble.message}",
        quarantined_at=now,
        quarantines=case.quarantines + 1,
    )


def _tally(case: GpuRemediation) -> str:
    return ", ".join(f"{count} x {remedy}" for remedy, count in _in_vain(case).items())
