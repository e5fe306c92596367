"""NVIDIA's built-in operands, as data: what each of its images expects to find in its pod."""

from dataclasses import replace

from gpusteward.api import operand
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.operand import OperandConfig
from gpusteward.api.paths import DRIVER_LIBRARIES_FOLDER, SHARING_FOLDER
from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.vendors.common.operands import POD_RESOURCES_MOUNT, BuiltInOperand, HostMount
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    DefaultImage,
    env_vars,
    field_env,
    object_name,
)
from gpusteward.vendors.nvidia import driver_pod, vgpu_boards

EXPORTER_NAME = "dcgm-exporter"

# Keeps the nvidia runtime from injecting a driver and GPUs into a container.
NO_GPU_ENV = {"NVIDIA_VISIBLE_DEVICES": "void"}

_REGISTRY = "nvcr.io/nvidia"
_VALIDATIONS = "/run/nvidia/validations"
_NODE_NAME = field_env("NODE_NAME", "spec.nodeName")
_NO_TOKEN = {"automountServiceAccountToken": False}
_FROM_HOST = "HostToContainer"

_HOST_ROOT = HostMount("host-root", "/", "/host", "Directory", _FROM_HOST, read_only=True)
_SYS = HostMount("host-sys", "/sys", type="Directory")
_DRIVER_ROOT = HostMount("driver-root", "{.driver_root}", "/driver-root", propagation=_FROM_HOST)

_DRIVER_COMMAND = {"command": ["nvidia-driver"], "args": ["init"]}
# The nvidia runtime must not inject a driver into the container that brings it.
_DRIVER_ENV = [_NODE_NAME, *env_vars(NO_GPU_ENV)]
_DRIVER_MOUNTS = (
    HostMount("run-nvidia", "/run/nvidia", propagation="Bidirectional"),
    HostMount("os-release", "/etc/os-release", "/host-etc/os-release", "", read_only=True),
    HostMount("var-log", "/var/log"),
    HostMount("dev-log", "/dev/log", type=""),
    HostMount("firmware-path", "/sys/module/firmware_class/parameters/path", type=""),
    HostMount("firmware", "/run/nvidia/driver/lib/firmware", "/lib/firmware"),
)
_MODULE_PARAMETERS = ConfigMount(
    "kernel-module-config",
    {"mountPath": "/drivers/nvidia.conf", "subPath": "nvidia.conf"},
    file="nvidia.conf",
)
_READY_FILE = f"{_VALIDATIONS}/.driver-ctr-ready"
_DAEMONS_FILE = f"{_VALIDATIONS}/.driver-daemons-status"
# nvidia-smi also makes the device nodes. Its exit status is of no use: it fails if any one GPU is
# lost, though it lists the others, and it succeeds if it finds none.
_A_GPU_ANSWERS = '{ gpus=$(nvidia-smi -L); echo "$gpus"; echo "$gpus" | grep -q "^GPU [0-9]"; }'
# The module comes first, because nvidia-smi would try to load one that is still being installed.
_DRIVER_STARTED = (
    "test -e /sys/module/nvidia/refcnt"
    f" && (test ! -e {_DAEMONS_FILE} || grep -qx Ready {_DAEMONS_FILE})"
    f" && {_A_GPU_ANSWERS} && mkdir -p {_VALIDATIONS} && touch {_READY_FILE}"
)

_DRIVER = BuiltInOperand(
    OperandUse(operand.NVIDIA_DRIVER, "Driver", ("nvidia",), (CONTAINER,)),
    DefaultImage("DRIVER_IMAGE", _REGISTRY, "driver"),  # its tag depends on the nodes' system
    _DRIVER_COMMAND
    | {
        "env": [
            *_DRIVER_ENV,
            field_env("NODE_IP", "status.hostIP"),
            *env_vars({"KERNEL_MODULE_TYPE": "auto"}),
        ],
        "startupProbe": {
            "exec": {"command": ["sh", "-c", _DRIVER_STARTED]},
            "periodSeconds": 2,
            "timeoutSeconds": 60,
            "failureThreshold": 900,  # it compiles the modules first
        },
        "lifecycle": {"preStop": {"exec": {"command": ["rm", "-f", _READY_FILE, _DAEMONS_FILE]}}},
    },
    (
        *_DRIVER_MOUNTS,
        HostMount("fabric-manager", "/run/nvidia-fabricmanager"),
        HostMount("topologyd", "/run/nvidia-topologyd"),
        HostMount("mellanox", "/run/mellanox/drivers", propagation=_FROM_HOST),
        HostMount("system-devices", "/sys/devices/system", type="Directory"),
    ),
    _NO_TOKEN | {"hostPID": True},
    replace(
        _MODULE_PARAMETERS,
        extra_files=("nvidia-uvm.conf", "nvidia-modeset.conf", "nvidia-peermem.conf"),
    ),
    driver_root="/run/nvidia/driver",
    driver_spec=driver_pod.with_nvidia_settings,
)

_VGPU_MANAGER = BuiltInOperand(
    OperandUse(operand.VGPU_MANAGER, "Driver", ("nvidia",), (VGPU,)),
    DefaultImage("VGPU_MANAGER_IMAGE", image="vgpu-manager"),  # licensed, so users build their own
    _DRIVER_COMMAND | {"env": _DRIVER_ENV},
    (
        *_DRIVER_MOUNTS,
        HostMount("vfio", "/dev/vfio"),
        HostMount("cgroup", "/sys/fs/cgroup", type="Directory"),
    ),
    _NO_TOKEN | {"hostPID": True, "hostIPC": True, "terminationGracePeriodSeconds": 120},
    _MODULE_PARAMETERS,
    driver_root="/run/nvidia/driver",
    driver_spec=driver_pod.with_nvidia_settings,
)

# The file's variables say where the driver is. The policy's args arrive as "$@".
_INSTALL_TOOLKIT = f'set -ae; . {_VALIDATIONS}/driver-ready; exec nvidia-toolkit "$@"'
_TOOLKIT = BuiltInOperand(
    OperandUse(operand.TOOLKIT, "DriverClient", ("nvidia",), (CONTAINER,)),
    DefaultImage("CONTAINER_TOOLKIT_IMAGE", f"{_REGISTRY}/k8s", "container-toolkit", "v1.20.0"),
    {
        "command": ["/bin/sh", "-c", _INSTALL_TOOLKIT, "sh"],
        "env": env_vars(
            {
                "ROOT": "/usr/local/nvidia",
                "NO_RUNTIME_CONFIG": "true",  # or it would edit and restart the runtime
                **NO_GPU_ENV,
            }
        ),
    },
    (
        _HOST_ROOT,
        _DRIVER_ROOT,
        HostMount("validations", _VALIDATIONS),
        HostMount("run-toolkit", "/run/nvidia/toolkit"),
        HostMount("install-dir", "/usr/local/nvidia"),
    ),
    _NO_TOKEN | {"hostPID": True},
)

# With no nvidia runtime to inject them, the exporter takes the driver's libraries from the mounts.
# The image's own folders come first, so that it keeps its C library. The agent's link leads to the
# driver wherever it is, and the usual folders serve while a node's agent is yet to be upgraded.
_USUAL_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64")
_LIBRARY_PATH = ":".join(
    (
        *_USUAL_FOLDERS,
        f"/host{DRIVER_LIBRARIES_FOLDER}/nvidia",
        *(root + folder for root in ("/driver-root", "/host") for folder in _USUAL_FOLDERS),
    )
)
_DCGM_EXPORTER = BuiltInOperand(
    OperandUse(EXPORTER_NAME, "DriverClient", ("nvidia",), (CONTAINER,)),
    DefaultImage(
        "DCGM_EXPORTER_IMAGE", f"{_REGISTRY}/k8s", "dcgm-exporter", "4.6.0-4.8.3-distroless"
    ),
    {
        "env": [
            _NODE_NAME,
            *env_vars(
                {
                    "DCGM_EXPORTER_LISTEN": ":9400",
                    "DCGM_EXPORTER_KUBERNETES": "true",
                    "DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcp-metrics-included.csv",
                    "LD_LIBRARY_PATH": _LIBRARY_PATH,
                }
            ),
        ],
        "readinessProbe": {"httpGet": {"path": "/health", "port": "metrics"}, "periodSeconds": 5},
    },
    (_HOST_ROOT, _DRIVER_ROOT, POD_RESOURCES_MOUNT),
    _NO_TOKEN,
    ConfigMount(
        "metrics-config",
        {"mountPath": "/etc/dcgm-exporter/dcgm-metrics.csv", "subPath": "dcgm-metrics.csv"},
        file="dcgm-metrics.csv",
        env={"DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcgm-metrics.csv"},
    ),
    metrics_port=9400,
)

_VGPU_DEVICE_MANAGER = BuiltInOperand(
    OperandUse(
        operand.VGPU_DEVICE_MANAGER, "DriverClient", ("nvidia",), (VGPU,), creates_vgpus=True
    ),
    DefaultImage(
        "VGPU_DEVICE_MANAGER_IMAGE", f"{_REGISTRY}/cloud-native", "vgpu-device-manager", "v0.5.0"
    ),
    {
        "env": [
            _NODE_NAME,
            field_env("NAMESPACE", "metadata.namespace"),
            *env_vars({"CONFIG_FILE": f"/vgpu-config/{vgpu_boards.CONFIG_KEY}"}),
        ]
    },
    (_SYS, HostMount("host-root", "/", "/host", "Directory", _FROM_HOST), _DRIVER_ROOT),
    {"serviceAccountName": object_name(operand.VGPU_DEVICE_MANAGER)},
    ConfigMount(
        "vgpu-config",
        {"mountPath": "/vgpu-config"},
        variable="DEFAULT_VGPU_CONFIG",
        key=vgpu_boards.CONFIG_KEY,
        # Whoever makes the vGPUs, this operand or the agent, reads the same file.
        shared_setting=lambda policy: policy.nvidia.vgpu_config,
        fallback=OperandConfig(vgpu_boards.CONFIG_MAP, "default"),
        generate=vgpu_boards.default_config,
    ),
)

# It is not a DriverClient, as those are paused for a change of any GPU. The agent has it stop the
# daemon of just that GPU, and orders none before the driver is ready.
_MPS_DAEMON = BuiltInOperand(
    OperandUse(operand.MPS_DAEMON, "Independent", ("nvidia",), (CONTAINER,), runs_daemons=True),
    DefaultImage("MPS_CONTROL_DAEMON_IMAGE"),  # the agent's; the daemon itself is the driver's
    {
        "command": ["gpusteward", "supervise", "nvidia", "--root=/host"],
        "env": env_vars(NO_GPU_ENV),
        "securityContext": {"privileged": True, "runAsUser": 0},
    },
    (
        _HOST_ROOT,
        HostMount("mps", SHARING_FOLDER, f"/host{SHARING_FOLDER}", propagation="Bidirectional"),
    ),
    _NO_TOKEN | {"hostPID": True},  # or the MPS server cannot find itself in /proc
)

OPERANDS = (_DRIVER, _VGPU_MANAGER, _TOOLKIT, _DCGM_EXPORTER, _VGPU_DEVICE_MANAGER, _MPS_DAEMON)
