"""What Helm waits for."""

import pytest

from gpusteward_lab.lab import LabError
from tests.support import CHECKOUT, eventually

UPGRADE = ("upgrade", "gpusteward", str(CHECKOUT / "charts/gpusteward"), "--namespace=gpusteward")
# Other tests have edited the policy with kubectl.
WAITING = ("--reuse-values", "--force-conflicts", "--wait")


def test_helm_upgrade_wait_succeeds_beside_a_dead_gpu_and_fails_on_a_bad_policy(cluster):
    cluster.join_settled("good=t4", "dead=t4")
    cluster.fault("dead", "off-bus")
    eventually(lambda: cluster.policy_condition("Settled")["reason"], "NodesFailed")

    cluster.lab.helm(*UPGRADE, *WAITING, "--timeout=90s", "--set=policy.healing.attempts=3")
    policy = cluster.get("gpupolicy/default")
    assert policy["status"]["observedGeneration"] == policy["metadata"]["generation"]
    assert cluster.policy_condition("Settled")["status"] == "False"

    bad = "--set=policy.agent.version=not a tag"
    with pytest.raises(LabError, match="GPUPolicy"):
        cluster.lab.helm(*UPGRADE, *WAITING, "--timeout=5s", "--no-hooks", bad)
    assert cluster.policy_condition("Ready")["reason"] == "InvalidSettings"
    cluster.lab.helm("rollback", "gpusteward", "1", "--namespace=gpusteward", "--force-conflicts")
