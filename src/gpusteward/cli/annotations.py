"""Edits the annotations of an object that others write to as well."""

import asyncio
import random
from collections.abc import Callable, Mapping
from http import HTTPStatus

import msgspec

from gpusteward.api.meta import AnnotatedMetadata, Model
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.retry import RetryPolicy

_TRIES = 10


class _Object(Model, frozen=True):
    metadata: AnnotatedMetadata


async def edit_annotations(
    api: Api, path: str, edit: Callable[[Mapping[str, str]], Mapping[str, str]]
) -> None:
    """Set the values that `edit` makes of the present ones, and remove those that are empty.

    It is a merge patch, which owns these keys alone. With an apply, the controller would take a
    Node's annotations for its own and remove them. Raises ApiError.
    """
    for tries in range(1, _TRIES + 1):
        found = msgspec.json.decode(await api.get(path), type=_Object).metadata
        values = {key: value or None for key, value in edit(found.annotations).items()}
        if not values:
            return
        patch = {"metadata": {"resourceVersion": found.resource_version, "annotations": values}}
        try:
            await api.send("PATCH", path, patch, MERGE)
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT or tries == _TRIES:
                raise
            await asyncio.sleep(RetryPolicy(0.02, 0.5).delay(tries) * random.uniform(0.5, 1))
        else:
            return
