"""The real controller and agents on light nodes. Each test brings the nodes that it needs."""

import pytest

from gpusteward.kube.kinds import GPU_POLICY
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
    cluster.delete_workloads()
    for node in list(lab.nodes):
        lab.remove_node(node)
    cluster.delete_all("events")
    cluster.restore_policy(spec)
    # No controller runs now, and the next one is to know of no proof.
    status = {"provenRevisions": [], "halts": []}
    lab.api().send("PATCH", GPU_POLICY.path("default", subresource="status"), {"status": status})
