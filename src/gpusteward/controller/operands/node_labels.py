"""The deploy, keep and build labels, which decide the operands that run on a node. No I/O.

The agent says which operands it wants. An operand enters `spec.deployed` before it gets its deploy
label, and leaves only after its pod, so the agent never changes hardware under a pod that it has
not heard of. An operand that GPU pods depend on also gets the keep label, so that an edit of its
deploy label ends no pod.
"""

from collections.abc import Collection, Iterable

from gpusteward.api.labels import BUILD_PREFIX, DEPLOY_PREFIX, KEEP_PREFIX
from gpusteward.api.node import NodeSpec
from gpusteward.api.node_operands import OperandUse
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord


def labelled(node: NodeRecord) -> frozenset[str]:
    """Return the operands whose DaemonSets want a pod on the node."""
    return _true_under(node, DEPLOY_PREFIX) | kept(node)


def kept(node: NodeRecord) -> frozenset[str]:
    """Return the operands that have a keep label on the node."""
    return _true_under(node, KEEP_PREFIX)


def build_ids(node: NodeRecord) -> dict[str, str]:
    """Return the value of each of the node's build labels, by driver."""
    return {
        key.removeprefix(BUILD_PREFIX): id
        for key, id in node.labels.items()
        if key.startswith(BUILD_PREFIX)
    }


def is_pinned(node: NodeRecord, operand: str) -> bool:
    """Whether an administrator has set the operand's deploy label to true."""
    key = DEPLOY_PREFIX + operand
    return node.labels.get(key) == "true" and key not in node.owned


def opt_out(node: NodeRecord, operand: str) -> str:
    """Return the label by which an administrator has turned the operand off, as key=value."""
    key = DEPLOY_PREFIX + operand
    return "" if node.labels.get(key, "true") == "true" else f"{key}={node.labels[key]}"


def deployed(
    node: NodeRecord, gpu_node: GPUNodeRecord | None, spec: NodeSpec, with_pods: Collection[str]
) -> tuple[str, ...]:
    """Return the operands that have a label or a pod on the node, or that its agent wants."""
    wanted = gpu_node.status.operands if gpu_node and gpu_node.status else None
    present = {*labelled(node), *with_pods, *(wanted or ())}
    return tuple(use.name for use in spec.operands if use.name in present and not use.pinned)


def deploy_labels(node: NodeRecord, gpu_node: GPUNodeRecord) -> dict[str, str]:
    """Return the deploy and keep labels of a managed node. An administrator's are left alone."""
    spec, report = gpu_node.spec, gpu_node.status
    if report and report.operands is not None and gpu_node.is_answered(node):
        wanted = frozenset(report.operands) & set(spec.deployed)
    else:
        wanted = labelled(node)
    keys = []
    for use in spec.operands:
        key = DEPLOY_PREFIX + use.name
        if use.name in wanted and node.may_set(key):
            keys.append(key)
        if use.is_needed_by_pods and (use.name in wanted or use.pinned):
            keys.append(KEEP_PREFIX + use.name)
    return dict.fromkeys(keys, "true")


def needed_by_pods(node: NodeRecord, operands: Iterable[OperandUse]) -> frozenset[str]:
    """Return the node's drivers and sharing daemons.

    These stay on a node that is no longer managed, as no agent would drain its GPUs first.
    """
    return labelled(node) & {use.name for use in operands if use.is_needed_by_pods}


def turned_off(node: NodeRecord, operands: Iterable[OperandUse]) -> frozenset[str]:
    """Return the operands that are disabled, or whose deploy label is no longer true."""
    wanted = _true_under(node, DEPLOY_PREFIX)
    return frozenset(use.name for use in operands if use.retired or use.name not in wanted)


def labels_to_keep(node: NodeRecord, operands: Iterable[str]) -> dict[str, str]:
    """Return the labels of ours that hold these operands on a node as they are."""
    labels: dict[str, str] = {}
    for name in operands:
        keys = {prefix + name for prefix in (DEPLOY_PREFIX, KEEP_PREFIX, BUILD_PREFIX)}
        if ours := keys & node.owned & node.labels.keys():
            labels |= {key: node.labels[key] for key in ours} | {KEEP_PREFIX + name: "true"}
    return labels


def _true_under(node: NodeRecord, prefix: str) -> frozenset[str]:
    """Return the names after `prefix` of the node's labels whose value is true."""
    return frozenset(
        key.removeprefix(prefix)
        for key, value in node.labels.items()
        if key.startswith(prefix) and value == "true"
    )
