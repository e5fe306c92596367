"""Which operands a node is labelled for. No I/O.

The agent says which it wants. An operand enters `spec.deployed` before it gets its label, and
leaves only after its pod, so the agent never changes hardware under a pod that it has not heard of.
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
from gpusteward.controller.events import Event
from gpusteward.controller.records import GPUNodeRecord, NodeRecord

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
    return frozenset(
        key.removeprefix(names.DEPLOY_PREFIX)
        for key, value in node.labels.items()
        if key.startswith(names.DEPLOY_PREFIX) and value == "true"
    )


def deployed(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, spec: NodeSpec, pods: Collection[str]
) -> tuple[str, ...]:
    wanted = gpu_node.status.operands if gpu_node and gpu_node.status else None
    present = {*labelled(node), *pods, *(wanted or ())}
    return tuple(each.name for each in spec.operands if each.name in present)


def runs_vgpu_maker(spec: NodeSpec) -> bool:
    return any(each.creates_vgpus and each.name in spec.deployed for each in spec.operands)


def lasting_labels(node: NodeRecord, operands: Iterable[OperandUse]) -> dict[str, str]:
    """With no agent to empty the GPUs, what their pods stand on must stay: drivers and daemons."""
    staying = labelled(node) & {
        use.name for use in operands if use.carries_pods and not use.retired
    }
    keys = {prefix + name for name in staying for prefix in (names.DEPLOY_PREFIX, BUILD_PREFIX)}
    return {key: node.labels[key] for key in keys & node.owned}


def deploy_labels(node: NodeRecord, gpu_node: GPUNodeRecord) -> dict[str, str]:
    ours = {name for name in labelled(node) if names.DEPLOY_PREFIX + name in node.owned}
    report = gpu_node.status
    if report and report.operands is not None and gpu_node.is_answered(node):
        wanted = set(report.operands) & set(gpu_node.spec.deployed)
    else:
        wanted = ours & {use.name for use in gpu_node.spec.operands}
    return {names.DEPLOY_PREFIX + name: "true" for name in wanted}
