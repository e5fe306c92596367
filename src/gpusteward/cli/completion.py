"""Completes a command line, for the scripts in `shells/` and for kubectl.

The reply has the form that kubectl reads: a line for each candidate, with any description after a
tab, and then `:4`, or `:0` if the shell is to complete a file name.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import typer
import typer.main

from gpusteward.api.gpu_ids import short_id
from gpusteward.api.meta import Model
from gpusteward.cli import app
from gpusteward.cli.cluster import decode_gpu_node
from gpusteward.cli.options import CONNECTION_FLAGS, target_from_flags
from gpusteward.kube import config
from gpusteward.kube.api import Api
from gpusteward.kube.kinds import GPU_NODE, GPU_PROFILE, Kind
from gpusteward.text import printable

Candidates = list[tuple[str, str]]  # a word and its description
Values = Mapping[str, Any]  # what the parser has found for each parameter, unconverted

_COMPLETE_FILES, _NO_FILES = ":0", ":4"
_CURSOR = "\0"  # stands for the word being typed; no real argument can hold it
_PATH_PARAMETERS = ("file", "files", "root", "snapshot", "state_dir", "image")
_KIND_BY_PARAMETER = {"node": GPU_NODE, "nodes": GPU_NODE, "profile": GPU_PROFILE}
_LOOKUP_TIMEOUT = 3  # the shell is frozen meanwhile
_ACCEPT_TABLE = "application/json;as=Table;v=v1;g=meta.k8s.io"


class _Row(Model, frozen=True):
    cells: tuple[Any, ...]


class _Table(Model, frozen=True):
    rows: tuple[_Row, ...] | None = None


def complete(words: Sequence[str]) -> list[str]:
    """Return the lines of the reply that completes the last word, which may be empty."""
    *before, prefix = words or [""]
    if prefix.startswith("--") and "=" in prefix:
        flag, _, prefix = prefix.partition("=")
        before.append(flag)
    command, before = _find_command(typer.main.get_command(app.build()), before)

    # The parameter to complete is the one to which the command's parser gives the cursor.
    context = typer.Context(command, resilient_parsing=True, ignore_unknown_options=True)
    values = command.make_parser(context).parse_args([*before, _CURSOR])[0]
    parameter = next((p for p in command.params if _CURSOR in _words(values.get(p.name))), None)

    candidates: Candidates = []
    if prefix.startswith("-") and not (parameter and parameter.param_type_name == "option"):
        candidates = [*_long_options(command), ("--help", "Show the help.")]
    elif parameter is None:
        commands = getattr(command, "commands", {}).items()
        candidates = [
            (name, sub.get_short_help_str(80)) for name, sub in commands if not sub.hidden
        ]
    elif parameter.name in _PATH_PARAMETERS or parameter.metavar == "FILE":
        return [_COMPLETE_FILES]
    else:
        given = _words(values[parameter.name])
        candidates = [pair for pair in _values(context, parameter, values) if pair[0] not in given]
    lines = (
        f"{word}\t{printable(description)}".rstrip()
        for word, description in candidates
        if word.startswith(prefix) and word.isprintable()
    )
    return [*lines, _NO_FILES]


def _find_command(command: Any, words: list[str]) -> tuple[Any, list[str]]:
    """Return the innermost command that the words name, and the words that are left for it."""
    commands = getattr(command, "commands", {})
    words = app.command_first(words, commands)
    if words and words[0] in commands:
        return _find_command(commands[words[0]], words[1:])
    return command, words


def _words(value: object) -> Sequence[object]:
    return value if isinstance(value, list | tuple) else [value]


def _long_options(command: Any) -> Candidates:
    return [
        (flag, option.help or "")
        for option in command.params
        if option.param_type_name == "option" and not option.hidden
        for flag in option.opts + option.secondary_opts
        if flag.startswith("--")
    ]


def _values(context: typer.Context, parameter: Any, values: Values) -> Candidates:
    """Return a parameter's own choices, or else names from the kubeconfig or the cluster."""
    if choices := parameter.shell_complete(context, ""):
        return [(choice.value, choice.help or "") for choice in choices]
    if CONNECTION_FLAGS.keys() <= {known.name for known in context.command.params}:
        # Whatever is wrong, the command itself will say so. Here it would only spoil the line.
        with contextlib.suppress(Exception):
            return _look_up(parameter.name, values)
    return []


def _look_up(parameter: str, values: Values) -> Candidates:
    """Return the names that a parameter can take, using the connection flags typed so far."""
    flags = {name: values[name] for name in CONNECTION_FLAGS if name in values}
    flags.pop("request_timeout", None)
    if "kubeconfig" in flags:
        flags["kubeconfig"] = Path(flags["kubeconfig"])
    target = replace(target_from_flags(**flags), unattended=True)
    if parameter in ("context", "cluster", "user"):
        return [(name, "") for name in getattr(config.load(target.kubeconfig), f"{parameter}s")]

    async def query() -> Candidates:
        async with asyncio.timeout(_LOOKUP_TIMEOUT), Api.connect(target) as api:
            if parameter == "gpus":
                return await _gpu_ids(api, values["node"])
            return await _object_names(api, _KIND_BY_PARAMETER[parameter])

    needs_cluster = parameter in _KIND_BY_PARAMETER or (parameter == "gpus" and values.get("node"))
    return asyncio.run(query()) if needs_cluster else []


async def _object_names(api: Api, kind: Kind) -> Candidates:
    """List the names of a kind's objects, from a Table: that is a hundredth of the full list."""
    params = {"includeObject": "None"}
    body = await api.send("GET", kind.path(), params=params, accept=_ACCEPT_TABLE)
    return [(row.cells[0], "") for row in msgspec.json.decode(body, type=_Table).rows or ()]


async def _gpu_ids(api: Api, node: str) -> Candidates:
    status = decode_gpu_node(await api.get(GPU_NODE.path(node))).status
    gpus = status.gpus if status else ()
    return [
        (id, f"{gpu.title} {gpu.model}")
        for gpu in gpus
        for id in (short_id(gpu, gpus), gpu.address, gpu.uuid)
        if id
    ]
