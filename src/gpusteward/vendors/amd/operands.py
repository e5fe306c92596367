"""AMD's built-in operand, as data: what its metrics exporter expects to find in its pod."""

from gpusteward.api.node_operands import OperandUse
from gpusteward.api.profile import CONTAINER
from gpusteward.vendors.common.operands import POD_RESOURCES_MOUNT, BuiltInOperand, HostMount
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    DefaultImage,
    env_vars,
    field_env,
    object_name,
)

EXPORTER_NAME = "amd-metrics-exporter"

METRICS_EXPORTER = BuiltInOperand(
    OperandUse(EXPORTER_NAME, "DriverClient", ("amd",), (CONTAINER,)),
    DefaultImage(
        "AMD_METRICS_EXPORTER_IMAGE", "docker.io/rocm", "device-metrics-exporter", "v1.5.1"
    ),
    {
        "workingDir": "/root",
        "env": [
            field_env("DS_NODE_NAME", "spec.nodeName"),
            *env_vars(
                {"METRICS_EXPORTER_PORT": "5000", "AMD_EXPORTER_RELAXED_FLAGS_PARSING": "true"}
            ),
        ],
    },
    # Being privileged, it has the host's devices and sysfs already.
    (
        POD_RESOURCES_MOUNT,
        HostMount("health", "/var/lib/amd-metrics-exporter"),
        HostMount("jobs", "/run/exporter", "/var/run/exporter"),
    ),
    {"serviceAccountName": object_name(EXPORTER_NAME), "terminationGracePeriodSeconds": 1},
    ConfigMount("metrics-config", {"mountPath": "/etc/metrics"}, file="config.json"),
    metrics_port=5000,
)
