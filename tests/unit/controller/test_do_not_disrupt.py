"""Karpenter's annotation protects a pod here for as long as it does there."""

import json

import pytest

from gpusteward.api.meta import timestamp_at
from gpusteward.api.policy import Disruption
from gpusteward.controller.gpu_pods import gpu_pod, protection

NOW = 2_000_000_000


@pytest.mark.parametrize(
    ("mark", "age", "protected"),
    [
        ("true", 10**7, True),
        ("720h", 86400, True),
        ("720h", None, True),
        ("1h30m", 5300, True),
        ("1h30m", 5500, False),
        ("1.5h", 5300, True),
        ("90000ms", 60, True),
        ("90000ms", 120, False),
        *((invalid, None, False) for invalid in ("", "false", "0s", "-1h", "30d", "60", "1h ")),
    ],
)
def test_a_duration_protects_a_pod_from_its_start(mark, age, protected):
    metadata = {
        "name": "train",
        "annotations": {"karpenter.sh/do-not-disrupt": mark},
        "ownerReferences": [{"uid": "job", "controller": True}],
    }
    spec = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": "1"}}}]}
    status = {"startTime": timestamp_at(NOW - age)} if age else {}
    pod = gpu_pod(json.dumps({"metadata": metadata, "spec": spec, "status": status}).encode(), NOW)
    assert ("do-not-disrupt" in protection(pod, Disruption())) == protected
