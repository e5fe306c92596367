"""What `rollout resume` does about each halt, and what it writes on the GPUPolicy. No I/O."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec

from gpusteward.api import names
from gpusteward.api.meta import Model, clip
from gpusteward.api.node import GPUNode
from gpusteward.api.rollout import Halt
from gpusteward.controller.cache.nodes import GPUNodeRecord
from gpusteward.controller.rollout.halts import is_blocking
from gpusteward.controller.rollout.repairs import halt_id, node_faults

Action = Literal["retry", "accept"]

MAX_IDS = 2048  # in each annotation: a failed remedy on every node of a large fleet

_ANNOTATIONS: dict[Action, str] = {"retry": names.RETRY, "accept": names.ACCEPT}


class UnknownHaltError(Exception):
    pass


class Resumption(Model, frozen=True, omit_defaults=False):
    id: str
    action: Action
    effect: str
    state: str = "planned"  # or: annotated, pending, resumed


def resumptions(halts: Sequence[Halt], ids: Collection[str], *, force: bool) -> list[Resumption]:
    """Choose the named halts, or else all that hold anything up. Raises UnknownHaltError.

    Trying again is pointless where the request itself does the harm, so such a halt is accepted.
    """
    valid = [halt.id for halt in halts]
    if unknown := [id for id in ids if id not in valid]:
        listed = f"valid: {', '.join(valid)}" if valid else "nothing is halted"
        raise UnknownHaltError(f"there is no halt {unknown[0]!r}; {listed}")
    chosen = (halt for halt in halts if (halt.id in ids if ids else is_blocking(halt)))
    return [
        Resumption(halt.id, "accept", _if_accepted(halt))
        if force or halt.as_asked
        else Resumption(halt.id, "retry", _if_retried(halt))
        for halt in chosen
    ]


def ids_in_use(halts: Iterable[Halt], gpu_nodes: Mapping[str, GPUNode]) -> set[str]:
    """Return the ids that must stay listed. A failed remedy would otherwise halt its peers anew."""
    ids = {halt.id for halt in halts}
    for name, gpu_node in gpu_nodes.items():
        if gpu_node.status and any(gpu.repairs for gpu in gpu_node.status.gpus):
            record = msgspec.json.decode(msgspec.json.encode(gpu_node), type=GPUNodeRecord)
            troubles = node_faults(record, live=True).items()
            ids |= {halt_id(reason, name, trouble) for reason, trouble in troubles}
    return ids


def annotations(
    before: Mapping[str, str], chosen: Sequence[Resumption], in_use: Collection[str]
) -> dict[str, str]:
    """Return the annotations that change. An empty one is to be removed."""
    kept, values = set(in_use) - {resumption.id for resumption in chosen}, {}
    for action, key in _ANNOTATIONS.items():
        listed = before.get(key, "").replace(",", " ").split()
        ids = [id for id in dict.fromkeys(listed) if id in kept]
        ids += (resumption.id for resumption in chosen if resumption.action == action)
        if ids != listed:
            values[key] = ",".join(ids[-MAX_IDS:])
    return values


def count_nodes(count: int) -> str:
    return f"{count:,} node{'s' * (count != 1)}"


def _if_accepted(halt: Halt) -> str:
    waiting = count_nodes(halt.waiting)
    if halt.kind == "Selector":
        return f"{waiting} outside the selector will lose the agent, and offer no GPU"
    if halt.kind == "Remedy":
        return (
            f"{halt.what} will be made on the {waiting} waiting for it, evicting pods, "
            f"although it has not helped on node {halt.node}"
        )
    return (
        f"{halt.what} will be applied to node {halt.node} and, with no further canary, to the "
        f"nodes like it ({waiting} waiting), although on that node: {clip(halt.cause, 300)}"
    )


def _if_retried(halt: Halt) -> str:
    where = "another node" if halt.kind == "Remedy" else "a canary"
    return (
        f"{halt.what} will be tried again on {where}, whose pods may be evicted; "
        f"it goes further only if it works there ({count_nodes(halt.waiting)} waiting)"
    )
