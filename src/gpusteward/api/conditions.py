"""Conditions: their types, the reasons that both processes know, and how they are set."""

from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec

from gpusteward.api.meta import Message, Model, Time, clip, doc, keyed_by, schema

# Types.
GPU_READY = "GPUReady"
GPU_DEGRADED = "GPUDegraded"
SETTLED = "Settled"
HALTED = "Halted"
DRIVER_READY = "DriverReady"
DRA_READY = "DRAReady"

# The agent's reasons that the controller acts on.
NO_GPU = "NoGPU"
NO_MANAGED_GPU = "NoManagedGPU"
HOST_UNREADABLE = "HostUnreadable"
KUBELET_UNREACHABLE = "KubeletUnreachable"
REBOOTING = "Rebooting"
AWAITING_ROLLOUT = "AwaitingRollout"
ROLLOUT_HALTED = "RolloutHalted"
ROLLED_BACK = "RolledBack"
HELD = "Held"
OBSERVING = "Observing"

# The reasons that the controller gives while it has no report from an agent.
AGENT_NOT_READY = "AgentNotReady"
AWAITING_REPORT = "AwaitingReport"


class Condition(Model, frozen=True):
    """One aspect of the object's state."""

    type: Annotated[str, doc("What the condition is about."), schema(maxLength=64)]
    status: Annotated[Literal["True", "False", "Unknown"], doc("Whether it holds.")]
    reason: Annotated[str, doc("The cause, as one word."), schema(maxLength=64)] = ""
    message: Annotated[Message, doc("The cause, for people.")] = ""
    last_transition_time: Annotated[Time, doc("When the status last changed.")] = ""
    observed_generation: Annotated[int, doc("The generation that it answers.")] = 0

    @property
    def holds(self) -> bool:
        return self.status == "True"


Conditions = Annotated[
    tuple[Condition, ...], doc("The standard conditions."), keyed_by("type"), schema(maxItems=16)
]


def condition(type: str, holds: bool, reason: str, message: str) -> Condition:
    """Return a condition without a time. `stamp_conditions` adds the time."""
    return Condition(type, "True" if holds else "False", reason, clip(message))


def find_condition(conditions: Iterable[Condition], type: str) -> Condition | None:
    return next((entry for entry in conditions if entry.type == type), None)


def stamp_conditions(
    wanted: Iterable[Condition], before: Iterable[Condition], now: str, generation: int = 0
) -> tuple[Condition, ...]:
    """Return the conditions with their transition times and the generation.

    A condition whose status is as `before` keeps its time, so that it causes no write.
    """
    since = {(entry.type, entry.status): entry.last_transition_time for entry in before}
    return tuple(
        msgspec.structs.replace(
            entry,
            last_transition_time=since.get((entry.type, entry.status)) or now,
            observed_generation=generation,
        )
        for entry in wanted
    )
