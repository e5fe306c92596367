"""The chart's defaults and the example values, on the clouds' hosts."""

import functools

import yaml

from tests.support import CHECKOUT, eventually

GPU = "nvidia.com/gpu"
HOSTS = ("gke", "aks", "bottlerocket", "rhcos")


def test_the_chart_as_it_is_runs_a_gpu_pod_on_each_clouds_host(cluster):
    cluster.join_settled(*(f"{host}=t4,host={host}" for host in HOSTS))
    for host in HOSTS:
        cluster.start(host, {GPU: 1}, node=host)
    for host in HOSTS:
        eventually(functools.partial(cluster.phase, host), "Succeeded")
        assert cluster.offered(host) == {GPU: 1}


def test_the_values_for_aks_bring_an_operand_to_a_tainted_gpu_pool(cluster):
    values = yaml.safe_load((CHECKOUT / "examples/values/aks.yaml").read_text())
    cluster.set_policy(values["policy"] | {"operands": {"dcgm-exporter": {"enabled": True}}})
    cluster.join("system=none")
    taints = ["sku=gpu:NoSchedule", "kubernetes.azure.com/scalesetpriority=spot:NoSchedule"]
    cluster.join("gpu=t4,host=aks", taints=taints)
    eventually(lambda: cluster.offered("gpu"), {GPU: 1})
    eventually(lambda: cluster.operands_on("gpu"), {"dcgm-exporter"})
