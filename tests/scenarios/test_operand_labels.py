"""What the agent makes of a node's own deploy labels, and of a layout that no GPU can get."""

from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig, MigRequest
from gpusteward.api.operand import MPS_DAEMON
from gpusteward.api.profile import PASSTHROUGH, Rule
from tests.scenarios.test_mps import GPU, mps, profile, sharing, threads

__all__ = ["sharing"]

LABEL = f"gpusteward.io/deploy.{MPS_DAEMON}=false"


async def test_an_mps_opt_out_takes_only_the_gpus_that_mps_shares(sharing):
    purpose = profile(mps(2, 0), Rule(replicas=3))
    node = await sharing("t4:2", purpose=purpose)
    await node.settled("2/2")
    node.amend(purpose=replace(purpose, mps_opt_out=LABEL))
    status = await node.settled("1/1")
    assert (status.state, status.operands) == ("failed", ())
    assert (node.offered(), threads(node), LABEL in status.gpus[0].left_alone) == (
        {GPU: 3},
        {},
        True,
    )


async def test_mps_on_a_node_that_has_opted_out_is_refused_before_any_eviction(sharing):
    node = await sharing("t4", purpose=DesiredConfig(mps_opt_out=LABEL))
    await node.settled()
    await node.kubelet.admit("a", {GPU: 1})
    node.amend(purpose=replace(profile(mps(2)), mps_opt_out=LABEL))
    assert LABEL in await node.waits("NoMPSOperand")
    assert (node.offered(), node.disruptions) == ({GPU: 1}, [])


async def test_a_mig_label_on_a_node_for_vms_is_said_not_to_be_applied(bench):
    node = await bench(
        "a100", purpose=DesiredConfig(PASSTHROUGH, mig=MigRequest("all-1g.5gb", True))
    )
    warning = "MIG config all-1g.5gb is not applied, as no nvidia GPU is for containers"
    assert warning in (await node.settled()).warnings
