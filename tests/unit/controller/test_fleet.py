"""The policy's conditions, given its nodes."""

from msgspec.structs import replace

from gpusteward.api import names
from gpusteward.api.meta import Metadata, condition, timestamp
from gpusteward.api.policy import GPUPolicy, PolicySpec
from gpusteward.controller.fleet import Fleet
from gpusteward.controller.records import GPUNodeRecord, NodeRecord, Report
from gpusteward.controller.resolve import Catalog, resolve

CATALOG = Catalog(PolicySpec())
READY = condition("Ready", True, "Valid", "")
VALID = condition("OperandsValid", True, "Valid", "")


def add(fleet, name, state):
    node = NodeRecord(name, labels={names.STATE: state, names.PRESENT: "true"})
    gpu_node = GPUNodeRecord(status=Report(state=state))
    fleet.count(name, node, replace(gpu_node, spec=resolve(node, gpu_node, CATALOG)), CATALOG)


def conditions(fleet, rollouts=""):
    status = fleet.status(GPUPolicy(Metadata("default")), READY, VALID, timestamp(), rollouts)
    return {shown.type: shown for shown in status.conditions}


def test_a_failed_node_or_a_rollout_unsettles_the_policy_and_leaves_it_ready():
    fleet = Fleet()
    add(fleet, "a", "success")
    assert conditions(fleet)["Settled"].holds
    rolling = conditions(fleet, "nvidia-driver: 1 of 2")
    add(fleet, "b", "failed")
    for shown, reason in ((rolling, "DriverRollout"), (conditions(fleet), "NodesFailed")):
        assert shown["Ready"].holds
        assert (shown["Settled"].holds, shown["Settled"].reason) == (False, reason)
