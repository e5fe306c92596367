"""Pods that get a ResourceClaim by asking for an extended resource."""

import json

import pytest

from gpusteward.controller.gpu_pods import gpu_pod
from gpusteward_lab.workloads import SHELL, pod

RESOURCES = ("deviceclass.resource.kubernetes.io/gpu.gpusteward.io", "nvidia.com/gpu", "a.org/gpu")


@pytest.mark.parametrize("resource", RESOURCES)
@pytest.mark.parametrize("sandbox_ready", [False, True])
def test_it_is_a_gpu_pod_that_awaits_a_claim_of_its_own(resource, sandbox_ready):
    mapping = {"containerName": "main", "resourceName": resource, "requestName": "request-0"}
    status = {
        "extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": [mapping]},
        "conditions": [{"type": "PodReadyToStartContainers", "status": str(sandbox_ready)}],
    }
    seen = gpu_pod(
        json.dumps(pod("train", SHELL, {resource: 1}) | {"status": status}).encode(), now=0
    )
    assert (seen.awaits_claims, seen.shares_claims) == (not sandbox_ready, False)


def test_another_device_plugins_resource_makes_no_gpu_pod():
    assert gpu_pod(json.dumps(pod("route", SHELL, {"a.org/nic": 1})).encode(), now=0) is None
