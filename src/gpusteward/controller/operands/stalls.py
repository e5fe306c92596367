"""Detects that a driver's pod has stalled, and decides whether to delete it. No I/O."""

from dataclasses import dataclass, replace

from gpusteward.api.meta import parse_duration, parse_timestamp
from gpusteward.api.node_operands import Build
from gpusteward.api.policy import Healing
from gpusteward.controller.cache.operands import OperandPod, Problem

_PULL_TIMEOUT_FACTOR = 10  # times healing.stallAfter: a driver's image is large


@dataclass(frozen=True)
class Stall:
    """Why a pod counts as stalled, and what to do about it now."""

    why: str = ""  # empty: it has not stalled
    attempt: int = 0  # if it is to be recreated now, the count to store first
    force: bool = False  # it is to be deleted with no grace period
    requeue_after: float | None = None


class StallDetector:
    """Times how long each driver pod has had its problem.

    A new leader starts these timers again, which only delays a recreation.
    """

    def __init__(self) -> None:
        self._problems: dict[str, tuple[Problem, float]] = {}  # and since when, by the pod's UID

    def pod_changed(self, old: OperandPod | None, new: OperandPod | None) -> None:
        if old and not (new and new.uid == old.uid and new.problem and not new.ready):
            self._problems.pop(old.uid, None)

    def check(
        self, pod: OperandPod, build: Build, healing: Healing, now: float, *, may_delete: bool
    ) -> Stall:
        """Judge a pod. `build` has the count and the time of earlier recreations."""
        problem, since = self._problems.get(pod.uid, ("", now))
        if pod.problem == "restarted":  # as it is after every reboot, too
            pod = replace(pod, problem="crash" if problem == "crash" else "")
        # Between two failures of a pull, the kubelet may show the container as being created.
        if not problem or problem == "starting" != pod.problem:
            since = now
        if not problem or pod.problem != "starting":
            problem = pod.problem
        if pod.problem and not pod.ready:
            self._problems[pod.uid] = problem, since
        else:
            self._problems.pop(pod.uid, None)
        return _stall(pod, now - since, build, healing, now, may_delete=may_delete)


def _stall(
    pod: OperandPod,
    problem_age: float,
    build: Build,
    healing: Healing,
    now: float,
    *,
    may_delete: bool,
) -> Stall:
    timeout = parse_duration(healing.stall_after)
    if pod.ending:
        if (remaining := parse_timestamp(pod.ending) + timeout - now) > 0:
            return Stall(requeue_after=remaining)
        return Stall("its pod does not terminate", force=may_delete and not pod.forced)
    if pod.ready or not pod.problem:
        return Stall()
    if pod.running_since:
        # Each turn of a crash loop runs for a moment. A run that lasts may well be compiling.
        remaining = parse_timestamp(pod.running_since) + timeout - now
        return Stall(pod.why, requeue_after=remaining) if remaining > 0 else Stall()
    remaining = timeout * (_PULL_TIMEOUT_FACTOR if pod.problem == "starting" else 1) - problem_age
    if pod.problem == "starting" and remaining > 0:
        return Stall(requeue_after=remaining)
    if not may_delete or pod.problem == "config":  # a new pod would miss the same thing
        return Stall(pod.why)

    attempt, delay = build.recreations + 1, healing.retry_policy.delay(build.recreations)
    if build.recreations >= healing.attempts:
        if healing.retry_after is None:
            return Stall(pod.why)
        attempt, delay = 1, parse_duration(healing.retry_after)
    if build.recreated_at:
        remaining = max(remaining, parse_timestamp(build.recreated_at) + delay - now)
    return Stall(pod.why, requeue_after=remaining) if remaining > 0 else Stall(pod.why, attempt)
