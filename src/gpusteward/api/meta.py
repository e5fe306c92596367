"""What all kinds share: the base model, schema annotations, times and metadata."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec

GROUP = "gpusteward.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

MAX_MESSAGE = 1024

CEL_RULES = "x-kubernetes-validations"
PRESERVE_UNKNOWN_FIELDS = "x-kubernetes-preserve-unknown-fields"
CEL_PREDICATES: dict[str, Callable[[Any], bool]] = {}  # by CEL expression; `rule` fills it


class Model(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """The base of every API type: immutable, in camelCase, and written without its defaults.

    Unknown fields are skipped on reading, so a model is also a way to keep only a few.
    """


def doc(description: str, **constraints: Any) -> msgspec.Meta:
    """Describe a field, as `kubectl explain` and the reference show it."""
    return msgspec.Meta(description=description, **constraints)


def schema(**keywords: Any) -> msgspec.Meta:
    """Add OpenAPI keywords that only the API server enforces."""
    return msgspec.Meta(extra_json_schema=keywords)


def keyed_by(key: str) -> msgspec.Meta:
    """Make a list a map by this field of its items, which must then be unique."""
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
    """Return the present time in the API's format, or a time so many seconds later."""
    return timestamp_at(time.time() + later_by)


def timestamp_at(moment: float) -> str:
    """Return a time, given in seconds since the epoch, in the API's format."""
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_timestamp(text: str) -> float:
    """Return the seconds since the epoch of a time in the API's format."""
    return datetime.fromisoformat(text).timestamp()


def parse_duration(duration: str) -> int:
    """Return the seconds of a duration such as 1h30m."""
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))


def clip(message: str, limit: int = MAX_MESSAGE) -> str:
    """Cut a message to the length that its field allows."""
    return message if len(message) <= limit else message[: limit - 3] + "..."


class Metadata(Model, frozen=True):
    """The part of an object's metadata that gpusteward reads."""

    name: str
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0


class AnnotatedMetadata(Metadata, frozen=True):
    """Metadata with the annotations."""

    annotations: dict[str, str] = msgspec.field(default_factory=dict)
