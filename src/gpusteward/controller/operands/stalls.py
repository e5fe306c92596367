"""Tells when a driver's pod has stalled, and whether to delete it. No I/O."""

from dataclasses import dataclass
from datetime import datetime

from gpusteward.api.change import Build
from gpusteward.api.policy import Healing, seconds
from gpusteward.controller.cache.operands import OperandPod

_PULL_PATIENCE = 10  # times stallAfter: a driver's image is large


@dataclass(frozen=True)
class Stall:
    why: str = ""
    attempt: int = 0  # if it is to be recreated now, the count to store first
    force: bool = False  # it is to be deleted with no grace period
    look_again_in: float | None = None


def judge(
    pod: OperandPod, troubled_for: float, before: Build, healing: Healing, now: float, *, act: bool
) -> Stall:
    patience = seconds(healing.stall_after)
    if pod.ending:
        if (left := _moment(pod.ending) + patience - now) > 0:
            return Stall(look_again_in=left)
        return Stall("its pod does not terminate", force=act and not pod.forced)
    if pod.ready or not pod.trouble:
        return Stall()
    if pod.running_since:
        # Each turn of a crash loop runs for a moment. One that lasts may well be compiling.
        left = _moment(pod.running_since) + patience - now
        return Stall(pod.why, look_again_in=left) if left > 0 else Stall()
    left = patience * (_PULL_PATIENCE if pod.trouble == "starting" else 1) - troubled_for
    if pod.trouble == "starting" and left > 0:
        return Stall(look_again_in=left)
    if not act or pod.trouble == "config":  # a new pod would miss the same thing
        return Stall(pod.why)

    attempt, pause = before.recreations + 1, healing.retry_policy.delay(before.recreations)
    if before.recreations >= healing.attempts:
        if healing.retry_after is None:
            return Stall(pod.why)
        attempt, pause = 1, seconds(healing.retry_after)
    if before.recreated_at:
        left = max(left, _moment(before.recreated_at) + pause - now)
    return Stall(pod.why, look_again_in=left) if left > 0 else Stall(pod.why, attempt)


def _moment(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
