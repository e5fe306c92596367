"""Which labels a Node gets back when it is deleted and made anew."""

from dataclasses import replace

import pytest

from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.operands.deleted_nodes import DeletedNodes

DEPLOY, KEEP, BUILD = (f"gpusteward.io/{word}.d" for word in ("deploy", "keep", "build"))
DRIVER = {DEPLOY: "true", KEEP: "true", BUILD: "old"}
OURS = DRIVER | {"gpusteward.io/deploy.exporter": "true", "gpusteward.io/ready": "true"}
OLD = NodeRecord("n", "first", boot_id="boot", labels=OURS, owned=frozenset(OURS))
NEW = NodeRecord("n", "second", boot_id="boot")
CASES = {
    "the same boot": (NEW, DRIVER),
    "another boot, or another machine": (replace(NEW, boot_id="next"), {}),
    "one that joins with an opt-out": (
        replace(NEW, labels={DEPLOY: "false"}),
        {KEEP: "true", BUILD: "old"},
    ),
}


@pytest.mark.parametrize(("node", "labels"), CASES.values(), ids=list(CASES))
@pytest.mark.parametrize("deletion_seen", [True, False])
def test_only_the_same_machine_gets_its_driver_back_and_only_once(node, labels, deletion_seen):
    deleted = DeletedNodes()
    for change in [(OLD, None), (None, node)] if deletion_seen else [(OLD, node)]:
        deleted.update(*change, now=0)
    assert deleted.missing_labels(node) == labels
    deleted.update(node, replace(node, labels=node.labels | labels), now=0)
    assert deleted.missing_labels(NEW) == {}
