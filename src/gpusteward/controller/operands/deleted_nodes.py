"""Remembers what ran on a deleted Node, in case its kubelet registers it again. No I/O.

The new Node has none of our labels, so Kubernetes ends the driver's pod before anybody can label
it. The GPUs' pods run on, and need the same build back, which adopts the loaded modules.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.operands import node_labels

# Kubernetes deletes the pods of a Node that has been gone for about a minute.
_RETENTION = 600


class _Deleted(NamedTuple):
    at: float
    boot_id: str
    labels: Mapping[str, str]


class DeletedNodes:
    def __init__(self) -> None:
        self._nodes: dict[str, _Deleted] = {}

    def note(self, old: NodeRecord | None, new: NodeRecord | None) -> None:
        """Take in a change of a Node. After a broken watch, one change can replace it."""
        deleted = old and old.boot_id and not (new and new.uid == old.uid)
        if old and deleted and (labels := node_labels.lasting_labels(old, node_labels.kept(old))):
            now = time.monotonic()
            self._nodes = {name: it for name, it in self._nodes.items() if now - it.at < _RETENTION}
            self._nodes[old.name] = _Deleted(now, old.boot_id, labels)
        if new and new.boot_id and not self.missing_labels(new):
            self._nodes.pop(new.name, None)

    def missing_labels(self, node: NodeRecord) -> dict[str, str]:
        """Return the labels to give back. Another boot may be another machine, and gets none."""
        deleted = self._nodes.get(node.name)
        if deleted is None or deleted.boot_id != node.boot_id:
            return {}
        return {key: value for key, value in deleted.labels.items() if key not in node.labels}
