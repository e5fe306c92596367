"""Describes halted rollouts, and reads which of them an administrator has resumed. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpusteward.api.conditions import HALTED, Condition, condition
from gpusteward.api.labels import ACCEPT_ANNOTATION, RETRY_ANNOTATION
from gpusteward.api.meta import clip
from gpusteward.api.rollout import Halt

_RESUME = "`gpusteward rollout resume`"
_MAX_CAUSE_LENGTH = 500  # so that the advice is never cut from a message


@dataclass(frozen=True)
class ResumedHalts:
    """The ids of the halts that the policy's annotations say to retry, or to accept."""

    retried: frozenset[str] = frozenset()
    accepted: frozenset[str] = frozenset()

    @classmethod
    def read(cls, annotations: Mapping[str, str]) -> "ResumedHalts":
        lists = (annotations.get(key, "") for key in (RETRY_ANNOTATION, ACCEPT_ANNOTATION))
        return cls(*(frozenset(ids.replace(",", " ").split()) for ids in lists))

    def __contains__(self, id: str) -> bool:
        return id in self.retried or id in self.accepted


def is_blocking(halt: Halt) -> bool:
    """Whether a halt keeps any node from what it asks for.

    A node's own label that was obeyed blocks nothing, until a second node asks for the same.
    """
    return bool(halt.waiting or halt.returned_to)


def describe_halt(halt: Halt) -> str:
    """Say what is halted, why, and how to go on."""
    what, cause = clip(halt.what, 200), clip(halt.cause, _MAX_CAUSE_LENGTH)
    if halt.kind == "Selector":
        return f"{what} is halted, as {cause}; correct it, or run {_RESUME} to let them go"
    if halt.kind == "Remedy":
        advice = f"mend the cause, or run {_RESUME} to try it on another node"
        return f"{what} is halted, as it has not helped on node {halt.node} ({cause}); {advice}"
    undone = ", which was given its last good revision" if halt.returned_to else ""
    goal = "apply it anyway" if halt.as_asked else "try it again"
    return (
        f"the rollout of {what} is halted, as it harmed the canary node {halt.node}{undone} "
        f"({cause}); revert or correct the edit, or run {_RESUME} to {goal}"
    )


def halted_condition(halts: Sequence[Halt]) -> Condition:
    """Return the policy's Halted condition."""
    active = [halt for halt in halts if is_blocking(halt)]
    if not active:
        return condition(HALTED, False, "NothingHalted", "no rollout or remedy is halted")
    more = f" (and {len(active) - 1} more in `gpusteward rollout status`)" if active[1:] else ""
    return condition(HALTED, True, f"{active[0].kind}Halted", describe_halt(active[0]) + more)
