"""DRA with the real scheduler, on light nodes."""

import re

import pytest

from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.tools import pins
from gpusteward_lab.workloads import claim, claim_template
from tests.admin import Cluster
from tests.claims import ON_DEMAND, Claims, needs_dra, remove_claims
from tests.support import CHECKOUT, eventually, gpusteward

EXAMPLES = CHECKOUT / "examples/dra"

claims = pytest.fixture(remove_claims, name="claims")


def run(cluster, *args):
    done = gpusteward(*args, KUBECONFIG=cluster.lab.kubeconfig, COLUMNS=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_dra
def test_the_examples(cluster, claims):
    cluster.kubectl("apply", "--filename", str(EXAMPLES / "profile.yaml"))
    cluster.join("a=a100:4", labels={"gpusteward.io/profile": "claims"})
    claims.applied("a", "claims")
    assert cluster.offered("a") == {"nvidia.com/gpu": 2}
    cluster.set_policy({"allocation": "dra"})
    eventually(lambda: len(claims.devices("a")), 25 + 3)

    cluster.kubectl("apply", "--filename", str(EXAMPLES / "shared-slice.yaml"))
    eventually(lambda: len(cluster.running("shared-slice")), 2)
    assert claims.instances("a") == 1
    for name, count in (("any-gpu", 1), ("neighbours", 2)):
        cluster.kubectl("apply", "--filename", str(EXAMPLES / f"{name}.yaml"))
        eventually(lambda name=name: cluster.phase(name), "Succeeded")
        assert cluster.container(name)["state"]["terminated"]["message"].count("GPU-") == count
    said = run(cluster, "explain", "a")
    assert all(pod in said for pod in ("made on demand", *cluster.running("shared-slice")))
    assert re.search(r"a +success +yes +4/4 .* for claims: 28", run(cluster, "status"))

    # The successors of a shared claim's pods do not come back to a GPU that is being emptied.
    run(cluster, "drain", "a", "--gpu=0", "--wait")
    assert len(cluster.events("a", "GPUPodEvicted")) == 2
    eventually(lambda: (claims.instances("a"), cluster.taints("a")), (0, set()))


@needs_dra
def test_moving_a_gpu_evicts_its_claims_pod_and_no_other(cluster, claims):
    claims.join("a=t4:2", {"allocation": "dra"})
    for number, parent in enumerate(sorted(e["parent"] for e in claims.devices("a").values())):
        claims.template(f"gpu-{number}", f'gpu.parent == "{parent}"')
    leaving, staying = claims.deploy("leaving", "gpu-0"), claims.deploy("staying", "gpu-1")
    claims.profile("half", {"select": {"index": [1]}, "allocation": "dra"})
    eventually(lambda: all(gpu.get("holders") for gpu in cluster.report("a")["gpus"]))
    plan = run(cluster, "plan", "a", "--profile=half")
    assert ("by the device plugin" in plan, leaving in plan, staying in plan) == (True, True, False)

    run(cluster, "set", "a", "--profile=half", "--wait")
    assert (cluster.offered("a"), len(claims.devices("a"))) == ({"nvidia.com/gpu": 1}, 1)
    assert (cluster.running("leaving"), cluster.running("staying")) == ([], [staying])


@needs_dra
@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.release)])
def test_a_pod_whose_device_is_gone_after_a_reboot_makes_way_for_another(cluster, claims, shared):
    claims.join("a=mi300x", {"partition": {"compute": "DPX"}, "allocation": "dra"})
    cluster.create((claim if shared else claim_template)("any"))
    stuck = claims.deploy("train", "any", shared)
    # The change is queued behind the pod, and the reboot then takes its partition away.
    cluster.set_policy({"disruption": {"gpuPods": "Wait"}})
    claims.profile("quarters", {"partition": {"compute": "QPX"}, "allocation": "dra"})
    cluster.label("a", "gpusteward.io/profile=quarters")
    cluster.awaits("a", "gpuPods is Wait")
    cluster.lab.reboot("a")
    claims.applied("a", "quarters")
    eventually(lambda: cluster.running("train") not in ([], [stuck]))
    [event] = cluster.events("a", "GPUPodEvicted")
    assert "its claim's device is gone" in event


@needs_dra
def test_slices_go_with_a_node_that_is_no_longer_managed(cluster, claims):
    claims.join("a=t4", {"allocation": "dra"})
    assert claims.slices("a")
    cluster.set_policy({"nodeSelector": {"example.com/pool": "other"}})
    cluster.halted()  # it is the last node
    cluster.resume("accept")
    eventually(lambda: claims.slices("a"), [])


@pytest.mark.release
def test_a_cluster_that_lacks_a_feature_says_so_and_serves_what_it_can(tmp_path):
    gates = ["DRAPartitionableDevices=false"] * pins.has_dra()
    lab = Lab.up(tmp_path, [parse_node("a=a100:3")], light=True, feature_gates=gates, tied=True)
    try:
        cluster = Cluster(lab)
        claims, halves = Claims(cluster), {"mig": {"devices": {"3g.40gb": 2}}, "allocation": "dra"}
        claims.profile(
            "p", ON_DEMAND | {"select": {"index": [0]}}, halves | {"select": {"index": [1]}}
        )
        cluster.label("a", "gpusteward.io/profile=p")
        if pins.has_dra():
            cluster.awaits("a", "feature gate DRAPartitionableDevices is off")
            kinds = sorted(device["kind"] for device in claims.devices("a").values())
            assert (kinds, cluster.offered("a")) == (["gpu", "mig", "mig"], {"nvidia.com/gpu": 1})
        else:
            cluster.awaits("a", "does not serve resource.k8s.io/v1")
            offered = {"nvidia.com/gpu": 2, "nvidia.com/mig-3g.40gb": 2}
            eventually(lambda: cluster.offered("a"), offered)
    finally:
        lab.down()
