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
    return {each.devices[id].healthy for each in node.kubelet.history if id in each.devices}


def resets(node):
    return [each.data for each in node.machine.journal if each.data.endswith(" -r")]
