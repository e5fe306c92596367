"""Which operands a node is labelled for. No I/O.

The agent says which it wants. An operand enters `spec.deployed` before it gets its label, and
leaves only after its pod, so the agent never changes hardware under a pod that it has not heard of.
One that GPU pods depend on also gets the keep label, so an edit of its deploy label ends no pod.
"""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.change import Build, OperandUse
from gpusteward.api.meta import clip
from gpusteward.api.node import NodeSpec
from gpusteward.api.operand import BUILD_PREFIX
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.events import Event

PULL_RETRY = 30  # seconds after which a pull pod that was refused or rejected is made again


class Deletion(NamedTuple):
    key: str
    uid: str
    at_once: bool
    event: Event | None = None


@dataclass(frozen=True)
class Placement:
    """What a node gets of the drivers' builds."""

    builds: tuple[Build, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)
    # Drivers that cannot be deployed yet, for want of their build's label or DaemonSet.
    held_back: frozenset[str] = frozenset()
    deletions: tuple[Deletion, ...] = ()  # of stalled pods, once the builds are stored
    look_again_in: float | None = None
    pulling: str = ""  # the image that the node must have before it is disrupted, until it has
    pull_error: str = ""
    pull_pods: tuple[dict[str, Any], ...] = ()  # to be created once the node has its place


def with_pull_refusal(placement: Placement, refusal: str) -> Placement:
    """Return the placement as it is if the pod that pulls its image cannot be created."""
    if not (refusal and placement.pull_pods):
        return placement
    builds = tuple(replace(build, pull_error=clip(refusal)) for build in placement.builds)
    return dataclasses.replace(placement, builds=builds, pull_error=refusal)


def labelled(node: NodeRecord) -> frozenset[str]:
    """Return the operands whose DaemonSets want a pod on the node."""
    return _named(node, names.DEPLOY_PREFIX) | kept(node)


def kept(node: NodeRecord) -> frozenset[str]:
    return _named(node, names.KEEP_PREFIX)


def builds(node: NodeRecord) -> dict[str, str]:
    """Return the id in each of the node's build labels, by driver."""
    ids = ((key, id) for key, id in node.labels.items() if key.startswith(BUILD_PREFIX))
    return {key.removeprefix(BUILD_PREFIX): id for key, id in ids}


def is_pinned(node: NodeRecord, operand: str) -> bool:
    """Whether an administrator has set the operand's deploy label to true."""
    key = names.DEPLOY_PREFIX + operand
    return node.labels.get(key) == "true" and key not in node.owned


def opt_out(node: NodeRecord, operand: str) -> str:
    """Return the label by which an administrator has turned the operand off, as key=value."""
    key = names.DEPLOY_PREFIX + operand
    return "" if node.labels.get(key, "true") == "true" else f"{key}={node.labels[key]}"


def deployed(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, spec: NodeSpec, pods: Collection[str]
) -> tuple[str, ...]:
    wanted = gpu_node.status.operands if gpu_node and gpu_node.status else None
    present = {*labelled(node), *pods, *(wanted or ())}
    return tuple(use.name for use in spec.operands if use.name in present and not use.pinned)


def runs_vgpu_maker(spec: NodeSpec) -> bool:
    return any(each.creates_vgpus and each.name in spec.deployed for each in spec.operands)


def lasting(node: NodeRecord, operands: Iterable[OperandUse]) -> frozenset[str]:
    """With no agent to empty the GPUs, what their pods stand on must stay: drivers and daemons."""
    return labelled(node) & {use.name for use in operands if use.carries_pods}


def unwanted(node: NodeRecord, operands: Iterable[OperandUse]) -> frozenset[str]:
    """Return the operands that are disabled, or whose deploy label is no longer true."""
    wanted = _named(node, names.DEPLOY_PREFIX)
    return frozenset(use.name for use in operands if use.retired or use.name not in wanted)


def lasting_labels(node: NodeRecord, operands: Iterable[str]) -> dict[str, str]:
    """Return the labels of ours that hold these operands on a node as they are."""
    labels: dict[str, str] = {}
    for name in operands:
        keys = {prefix + name for prefix in (names.DEPLOY_PREFIX, names.KEEP_PREFIX, BUILD_PREFIX)}
        if ours := keys & node.owned & node.labels.keys():
            labels |= {key: node.labels[key] for key in ours} | {names.KEEP_PREFIX + name: "true"}
    return labels


def deploy_labels(node: NodeRecord, gpu_node: GPUNodeRecord) -> dict[str, str]:
    """Return the deploy and keep labels of a managed node. An administrator's are left alone."""
    spec, report = gpu_node.spec, gpu_node.status
    if report and report.operands is not None and gpu_node.is_answered(node):
        wanted = frozenset(report.operands) & set(spec.deployed)
    else:
        wanted = labelled(node)
    keys = []
    for use in spec.operands:
        key = names.DEPLOY_PREFIX + use.name
        if use.name in wanted and (key in node.owned or key not in node.labels):
            keys.append(key)
        if use.carries_pods and (use.name in wanted or use.pinned):
            keys.append(names.KEEP_PREFIX + use.name)
    return dict.fromkeys(keys, "true")


def _named(node: NodeRecord, prefix: str) -> frozenset[str]:
    return frozenset(
        key.removeprefix(prefix)
        for key, value in node.labels.items()
        if key.startswith(prefix) and value == "true"
    )
