"""The real controller and agents on light nodes. Each test brings the nodes that it needs."""

import json

import pytest

from gpusteward_lab.lab import Lab
from tests.admin import Cluster


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    started = Lab.up(tmp_path_factory.mktemp("lab"), [], light=True, tied=True)
    yield started
    started.down()


@pytest.fixture
def cluster(lab):
    cluster = Cluster(lab)
    spec = cluster.get("gpupolicy/default")["spec"]
    yield cluster
    cluster.kubectl(
        "delete", "deployments,jobs,pods,pdb,events", "--all", "--force", "--wait=false"
    )
    for node in list(lab.nodes):
        lab.remove_node(node)
    restore = json.dumps([{"op": "replace", "path": "/spec", "value": spec}])
    cluster.kubectl("patch", "gpupolicy/default", "--type=json", "-p", restore)
    # No controller runs now, and the next one is to know of no proof.
    forget = json.dumps({"status": {"provenRevisions": [], "halts": []}})
    cluster.kubectl(
        "patch", "gpupolicy/default", "--subresource=status", "--type=merge", "-p", forget
    )
