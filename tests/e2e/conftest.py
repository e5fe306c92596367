"""One cluster of full nodes for all of these tests. Each test leaves it as it found it."""

from uuid import uuid4

import pytest

from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.tools import pins
from tests.admin import Cluster
from tests.support import eventually

NODES = ("a=h100:8", "b=mi300x:8,containerd=1.7", "c=flex-170:1", "d=none")
NEWER_GATES = ("DRAExtendedResource=true", "ResourceHealthStatus=true")  # on by default from 1.36


@pytest.fixture(scope="package")
def lab(full_nodes, tmp_path_factory):
    nodes = [parse_node(spec) for spec in NODES]
    values = ["policy.validation.interval=5m"]  # probes are dear; see `probe_often`
    gates = NEWER_GATES if pins.has_dra() else ()
    home = tmp_path_factory.mktemp("lab")
    started = Lab.up(home, nodes, helm_values=values, feature_gates=gates, tied=True)
    yield started
    started.down()


@pytest.fixture
def cluster(lab):
    cluster, nodes = Cluster(lab), set(lab.nodes)
    spec = cluster.get("gpupolicy/default")["spec"]
    yield cluster
    cluster.delete_workloads()
    cluster.delete_all("gpuprofiles")
    for node in lab.nodes.keys() - nodes:
        lab.remove_node(node)
    for node, name, gpu in cluster.faults:
        if node in nodes:
            lab.hardware(node).fault(name, gpu, clear=True)
    for node in {node for node, _, _ in cluster.faults} & nodes:  # or flaps would add up
        fresh = ",".join(f"{gpu['address']}@{uuid4()}" for gpu in cluster.report(node)["gpus"])
        cluster.kubectl("annotate", "node", node, f"gpusteward.io/release={fresh}", "--overwrite")
    cluster.restore_policy(spec)
    cluster.settle()
    cluster.kubectl("rollout", "status", "daemonset/gpusteward-agent", "--namespace=gpusteward")
    cluster.settle()

    def untouched():
        found = {
            node["metadata"]["name"]: node["status"] for node in cluster.get("gpunodes")["items"]
        }
        held = any(gpu.get("holders") for value in found.values() for gpu in value.get("gpus", []))
        return held, {name: item.get("summary") for name, item in found.items()}

    eventually(untouched, (False, {"a": "8/8", "b": "8/8", "c": "1/1"}))
