"""What one pass of `reconcile` leaves for the next: the checkpoint, and what is not stored."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusteward.agent.checkpoint import Checkpoint
from gpusteward.api.health import RepairAction
from gpusteward.retry import Retry


class Reason(NamedTuple):
    """A cause: as one word for programs, and as a sentence for people."""

    reason: str
    message: str


@dataclass(frozen=True)
class StepRetries:
    """The attempts at the steps that are still needed. Times are on the wall clock."""

    by_step: Mapping[bytes, Retry] = field(default_factory=dict)
    # By address, the failures to make or remove the partitions of claims, whichever step it was.
    partitions: Mapping[str, Retry] = field(default_factory=dict)


@dataclass(frozen=True)
class ChangeProgress:
    """How the plan was doing in the last pass that could follow it."""

    wait: Reason | None = None  # None if nothing is left to do
    failure: str = ""  # why one of its steps does not work
    next_try: str = ""  # when that step runs again
    repair_blocker: str = ""  # what a repair cannot get past


@dataclass(frozen=True)
class RemediationTimers:
    """The part of remediation that starts afresh with the agent."""

    # By address, the repairs that are possible for the GPU's latest failure.
    escalations: Mapping[str, tuple[RepairAction, ...]] = field(default_factory=dict)
    blocked_since: float | None = None  # when repairs stopped getting anywhere
    # By address, until when a corrected error does not void the GPU's verdict again.
    quiet_until: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ClaimProgress:
    """The claims that are between two states."""

    released: frozenset[str] = frozenset()  # partitions that are given back, and not yet removed
    # By the number of a pending claim, when it first lacked nothing but fresh verdicts.
    free_since: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentState:
    """All that the agent knows beyond what it can observe."""

    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    retries: StepRetries = StepRetries()
    progress: ChangeProgress = ChangeProgress()
    timers: RemediationTimers = RemediationTimers()
    claims: ClaimProgress = ClaimProgress()
    unconfirmed: Retry = field(default_factory=Retry)  # passes in which the kubelet lacked a list
