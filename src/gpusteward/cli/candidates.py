"""The names that completion offers from the kubeconfig and the cluster."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from gpusteward.api.meta import Model
from gpusteward.api.node import GPUNode
from gpusteward.cli.target import FLAGS, from_flags
from gpusteward.kube import config
from gpusteward.kube.api import Api
from gpusteward.kube.kinds import GPU_NODE, GPU_PROFILE, Kind

_PATIENCE = 3  # the shell is frozen meanwhile
_TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"
_KINDS = {"node": GPU_NODE, "nodes": GPU_NODE, "profile": GPU_PROFILE}


class _Row(Model, frozen=True):
    cells: tuple[Any, ...]


class _Table(Model, frozen=True):
    rows: tuple[_Row, ...] | None = None


def look_up(parameter: str, given: Mapping[str, list[str]]) -> list[tuple[str, str]]:
    """Return each name with its description, heeding the connection flags that are typed so far."""
    target = _target(given)
    if parameter in ("context", "cluster", "user"):
        return [(name, "") for name in getattr(config.load(target.kubeconfig), f"{parameter}s")]

    async def ask() -> list[tuple[str, str]]:
        async with asyncio.timeout(_PATIENCE), Api.connect(target) as api:
            if parameter == "gpus":
                return await _gpus(api, given["node"][0])
            return await _names(api, _KINDS[parameter])

    wanted = parameter in _KINDS or (parameter == "gpus" and "node" in given)
    return asyncio.run(ask()) if wanted else []


def _target(given: Mapping[str, list[str]]) -> config.ConnectionFlags:
    flags: dict[str, Any] = {name: words[-1] for name, words in given.items() if name in FLAGS}
    flags.pop("request_timeout", None)
    if "kubeconfig" in flags:
        flags["kubeconfig"] = Path(flags["kubeconfig"])
    flags |= {"as_group": given.get("as_group"), "insecure": "insecure" in given}
    return replace(from_flags(**flags), unattended=True)


async def _names(api: Api, kind: Kind) -> list[tuple[str, str]]:
    """A table without its objects is a hundredth of the list."""
    body = await api.send("GET", kind.path(), params={"includeObject": "None"}, accept=_TABLE)
    return [(row.cells[0], "") for row in msgspec.json.decode(body, type=_Table).rows or ()]


async def _gpus(api: Api, node: str) -> list[tuple[str, str]]:
    status = msgspec.json.decode(await api.get(GPU_NODE.path(node)), type=GPUNode).status
    gpus = status.gpus if status else ()
    alone = len({gpu.vendor for gpu in gpus}) == 1
    return [
        (word, f"{gpu.title} {gpu.model}")
        for gpu in gpus
        for word in (
            str(gpu.index) if alone else f"{gpu.vendor}/{gpu.index}",
            gpu.address,
            gpu.uuid,
        )
        if word
    ]
