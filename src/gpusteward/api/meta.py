"""What all kinds share: the base model, metadata and conditions."""

import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec

GROUP = "gpusteward.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

MAX_MESSAGE = 1024

CEL_RULES = "x-kubernetes-validations"
CEL_PREDICATES: dict[str, Callable[[Any], bool]] = {}  # by CEL expression; `rule` fills it


class Model(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Unknown fields are skipped on reading, so a model is also a way to keep only a few."""


def doc(description: str, **constraints: Any) -> msgspec.Meta:
    return msgspec.Meta(description=description, **constraints)


def schema(**keywords: Any) -> msgspec.Meta:
    """Add OpenAPI keywords that only the API server enforces."""
    return msgspec.Meta(extra_json_schema=keywords)


def keyed_by(key: str) -> msgspec.Meta:
    return schema(**{"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [key]})


def rule(cel: str, message: str, predicate: Callable[[Any], bool] | None = None) -> msgspec.Meta:
    """Declare a CEL rule, which the API server enforces.

    `predicate` is the same rule in Python, on the value as JSON has it. With a predicate, the
    commands also enforce the rule on the files that they are given.
    """
    if predicate:
        CEL_PREDICATES[cel] = predicate
    return schema(**{CEL_RULES: [{"rule": cel, "message": message}]})


Time = Annotated[str, schema(format="date-time")]
Message = Annotated[str, schema(maxLength=MAX_MESSAGE)]


def timestamp(later_by: float = 0) -> str:
    return timestamp_at(time.time() + later_by)


def timestamp_at(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str) -> float:
    """Return the seconds since the epoch of a time in the API's format."""
    return datetime.fromisoformat(text).timestamp()


def clip(message: str, most: int = MAX_MESSAGE) -> str:
    return message if len(message) <= most else message[: most - 3] + "..."


class Metadata(Model, frozen=True):
    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0


class AnnotatedMetadata(Metadata, frozen=True):
    annotations: dict[str, str] = msgspec.field(default_factory=dict)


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
    return Condition(type, "True" if holds else "False", reason, clip(message))


def find_condition(conditions: Iterable[Condition], type: str) -> Condition | None:
    return next((each for each in conditions if each.type == type), None)


def stamp_conditions(
    wanted: Iterable[Condition], before: Iterable[Condition], now: str, generation: int = 0
) -> tuple[Condition, ...]:
    """Date the conditions. One whose status is unchanged keeps its time, so it causes no write."""
    since = {(each.type, each.status): each.last_transition_time for each in before}
    return tuple(
        msgspec.structs.replace(
            each,
            last_transition_time=since.get((each.type, each.status)) or now,
            observed_generation=generation,
        )
        for each in wanted
    )
