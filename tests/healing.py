"""What the tests of repairs share."""

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import Healing
from gpusteward.api.profile import CONTAINER, Rule

GPU = "nvidia.com/gpu"
DRIVER = OperandUse("nvidia-driver", "Driver", ("nvidia",), (CONTAINER,))
FIVE_WAYS = DesiredConfig(rules=(Rule(replicas=5),))


def eager(**settings):
    """Return settings under which nothing is waited for."""
    return Healing(**{"backoff": "0s"} | settings)


OFF = eager(device_nodes=False, driver_restart=False, reset=False)


def listed_as(node, id):
    """Return each health that a device has had in the lists of the kubelet's history."""
    return {state.devices[id].healthy for state in node.kubelet.history if id in state.devices}


def resets(node):
    return [write.data for write in node.machine.journal if write.data.endswith(" -r")]
