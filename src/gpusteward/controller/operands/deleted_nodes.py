"""Remembers the driver labels of a deleted Node, in case its kubelet registers it again. No I/O.

The new Node has none of our labels, so Kubernetes ends the driver's pod before anybody can label
the Node. The GPU pods run on, and need the same build back, which adopts the loaded modules.
"""

from collections.abc import Mapping
from typing import NamedTuple

from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.operands import node_labels

# Kubernetes deletes the pods of a Node that has been gone for about a minute.
_RETENTION_PERIOD = 600


class _DeletedNode(NamedTuple):
    deleted_at: float
    boot_id: str
    labels: Mapping[str, str]


class DeletedNodes:
    """The recently deleted Nodes that ran a driver or a sharing daemon."""

    def __init__(self) -> None:
        self._nodes: dict[str, _DeletedNode] = {}

    def update(self, old: NodeRecord | None, new: NodeRecord | None, now: float) -> None:
        """Record a change of a Node. After a broken watch, a single change can replace a Node."""
        deleted = old and old.boot_id and not (new and new.uid == old.uid)
        if old and deleted and (labels := node_labels.labels_to_keep(old, node_labels.kept(old))):
            self._nodes = {
                name: node
                for name, node in self._nodes.items()
                if now - node.deleted_at < _RETENTION_PERIOD
            }
            self._nodes[old.name] = _DeletedNode(now, old.boot_id, labels)
        if new and new.boot_id and not self.missing_labels(new):
            self._nodes.pop(new.name, None)

    def missing_labels(self, node: NodeRecord) -> dict[str, str]:
        """Return the labels to restore. Another boot may be another machine, and gets none."""
        deleted = self._nodes.get(node.name)
        if deleted is None or deleted.boot_id != node.boot_id:
            return {}
        return {key: value for key, value in deleted.labels.items() if key not in node.labels}
