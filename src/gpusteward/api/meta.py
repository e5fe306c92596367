"""What all kinds share: the base model, metadata and conditions."""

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


def parse_duration(duration: str) -> int:
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(int(count) * units[unit] for count, unit in re.findall(r"(\d+)([hms])", duration))
