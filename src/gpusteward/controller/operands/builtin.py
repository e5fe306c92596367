"""The built-in operands, as data: what each vendor's image expects to find."""

from dataclasses import dataclass

from gpusteward.api import names, operand
from gpusteward.api.change import OperandUse
from gpusteward.api.operand import Config
from gpusteward.api.policy import HostPaths
from gpusteward.api.profile import CONTAINER, VGPU
from gpusteward.controller.operands import vgpu_boards
from gpusteward.vendors.common.pod_templates import (
    ConfigMount,
    DefaultImage,
    Object,
    OperandError,
    PodTemplate,
    env_vars,
    field_env,
    object_name,
    under_root,
)


@dataclass(frozen=True)
class _Mount:
    """A host path. `source` is under rootFS, and may name fields of the policy's hostPaths."""

    name: str
    source: str
    target: str = ""  # default: the same
    type: str = "DirectoryOrCreate"
    propagation: str = "None"
    read_only: bool = False
    of_kubelet: bool = False  # The kubelet's folders do not move with rootFS.

    def volume(self, paths: HostPaths) -> Object:
        path = self.source.format(paths)
        path = path if self.of_kubelet else under_root(paths.root_fs, path)
        return {"name": self.name, "hostPath": {"path": path, "type": self.type}}

    def mount(self) -> Object:
        return {
            "name": self.name,
            "mountPath": self.target or self.source,
            "mountPropagation": self.propagation,
            "readOnly": self.read_only,
        }


@dataclass(frozen=True)
class BuiltIn:
    use: OperandUse
    image: DefaultImage
    container: Object
    mounts: tuple[_Mount, ...]
    pod: Object
    config: ConfigMount | None = None
    metrics_port: int = 0
    publishes: str = ""  # where a driver puts its root, which its image does not let us choose

    def blueprint(self, paths: HostPaths) -> PodTemplate:
        name = self.use.name
        if self.publishes not in ("", paths.driver_root.rstrip("/")):
            raise OperandError(f"hostPaths.driverRoot must be {self.publishes} for this driver")
        container = {
            "name": name,
            "securityContext": {"privileged": True, "seLinuxOptions": {"level": "s0"}},
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": [each.mount() for each in self.mounts],
        } | self.container
        annotations = {}
        if port := self.metrics_port:
            container["ports"] = [{"name": "metrics", "containerPort": port}]
            annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}
        pod = self.pod | {
            "containers": [container],
            "volumes": [each.volume(paths) for each in self.mounts],
        }
        template = {"metadata": {"annotations": annotations}, "spec": pod}
        return PodTemplate(name, template, self.image, self.config)


_NVIDIA = "nvcr.io/nvidia"
_VALIDATIONS = "/run/nvidia/validations"
_NODE_NAME = field_env("NODE_NAME", "spec.nodeName")
_NO_TOKEN = {"automountServiceAccountToken": False}
_FOLLOW = "HostToContainer"

_HOST = _Mount("host-root", "/", "/host", "Directory", _FOLLOW, read_only=True)
_SYS = _Mount("host-sys", "/sys", type="Directory")
_DRIVER_ROOT = _Mount("driver-root", "{.driver_root}", "/driver-root", propagation=_FOLLOW)
_POD_RESOURCES = _Mount(
    "pod-resources",
    "{.pod_resources}",
    "/var/lib/kubelet/pod-resources",
    read_only=True,
    of_kubelet=True,
)

_DRIVER_COMMAND = {"command": ["nvidia-driver"], "args": ["init"]}
# The nvidia runtime must not inject a driver into the container that brings it.
_DRIVER_ENV = [_NODE_NAME, *env_vars({"NVIDIA_VISIBLE_DEVICES": "void"})]
_DRIVER_MOUNTS = (
    _Mount("run-nvidia", "/run/nvidia", propagation="Bidirectional"),
    _Mount("os-release", "/etc/os-release", "/host-etc/os-release", "", read_only=True),
    _Mount("var-log", "/var/log"),
    _Mount("dev-log", "/dev/log", type=""),
    _Mount("firmware-path", "/sys/module/firmware_class/parameters/path", type=""),
    _Mount("firmware", "/run/nvidia/driver/lib/firmware", "/lib/firmware"),
)
_MODULE_PARAMETERS = ConfigMount(
    "kernel-module-config",
    {"mountPath": "/drivers/nvidia.conf", "subPath": "nvidia.conf"},
    file="nvidia.conf",
)
_MARKER, _DAEMONS = f"{_VALIDATIONS}/.driver-ctr-ready", f"{_VALIDATIONS}/.driver-daemons-status"
# nvidia-smi also makes the device nodes. Its exit status is of no use: it fails if any one GPU is
# lost, though it lists the others, and it succeeds if it finds none.
_A_GPU_ANSWERS = '{ gpus=$(nvidia-smi -L); echo "$gpus"; echo "$gpus" | grep -q "^GPU [0-9]"; }'
# The module comes first, because nvidia-smi would try to load one that is still being installed.
_DRIVER_STARTED = (
    f"test -e /sys/module/nvidia/refcnt && (test ! -e {_DAEMONS} || grep -qx Ready {_DAEMONS})"
    f" && {_A_GPU_ANSWERS} && mkdir -p {_VALIDATIONS} && touch {_MARKER}"
)

_DRIVER = BuiltIn(
    OperandUse(operand.NVIDIA_DRIVER, "Driver", ("nvidia",), (CONTAINER,)),
    DefaultImage("DRIVER_IMAGE", _NVIDIA, "driver"),  # its tag depends on the nodes' system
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
        "lifecycle": {"preStop": {"exec": {"command": ["rm", "-f", _MARKER, _DAEMONS]}}},
    },
    (
        *_DRIVER_MOUNTS,
        _Mount("fabric-manager", "/run/nvidia-fabricmanager"),
        _Mount("topologyd", "/run/nvidia-topologyd"),
        _Mount("mellanox", "/run/mellanox/drivers", propagation=_FOLLOW),
        _Mount("system-devices", "/sys/devices/system", type="Directory"),
    ),
    _NO_TOKEN | {"hostPID": True},
    _MODULE_PARAMETERS,
    publishes="/run/nvidia/driver",
)

_VGPU_MANAGER = BuiltIn(
    OperandUse(operand.VGPU_MANAGER, "Driver", ("nvidia",), (VGPU,)),
    DefaultImage("VGPU_MANAGER_IMAGE", image="vgpu-manager"),  # licensed, so users build their own
    _DRIVER_COMMAND | {"env": _DRIVER_ENV},
    (
        *_DRIVER_MOUNTS,
        _Mount("vfio", "/dev/vfio"),
        _Mount("cgroup", "/sys/fs/cgroup", type="Directory"),
    ),
    _NO_TOKEN | {"hostPID": True, "hostIPC": True, "terminationGracePeriodSeconds": 120},
    _MODULE_PARAMETERS,
    publishes="/run/nvidia/driver",
)

# The file's variables say where the driver is. The policy's args arrive as "$@".
_INSTALL_TOOLKIT = f'set -ae; . {_VALIDATIONS}/driver-ready; exec nvidia-toolkit "$@"'
_TOOLKIT = BuiltIn(
    OperandUse(operand.TOOLKIT, "DriverClient", ("nvidia",), (CONTAINER,)),
    DefaultImage("CONTAINER_TOOLKIT_IMAGE", f"{_NVIDIA}/k8s", "container-toolkit", "v1.20.0"),
    {
        "command": ["/bin/sh", "-c", _INSTALL_TOOLKIT, "sh"],
        "env": env_vars(
            {
                "ROOT": "/usr/local/nvidia",
                "NO_RUNTIME_CONFIG": "true",  # or it would edit and restart the runtime
                "NVIDIA_VISIBLE_DEVICES": "void",
            }
        ),
    },
    (
        _HOST,
        _DRIVER_ROOT,
        _Mount("validations", _VALIDATIONS),
        _Mount("run-toolkit", "/run/nvidia/toolkit"),
        _Mount("install-dir", "/usr/local/nvidia"),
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
        f"/host{names.DRIVER_LIBRARIES_FOLDER}/nvidia",
        *(root + folder for root in ("/driver-root", "/host") for folder in _USUAL_FOLDERS),
    )
)
_DCGM_EXPORTER = BuiltIn(
    OperandUse(operand.DCGM_EXPORTER, "DriverClient", ("nvidia",), (CONTAINER,)),
    DefaultImage(
        "DCGM_EXPORTER_IMAGE", f"{_NVIDIA}/k8s", "dcgm-exporter", "4.6.0-4.8.3-distroless"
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
    (_HOST, _DRIVER_ROOT, _POD_RESOURCES),
    _NO_TOKEN,
    ConfigMount(
        "metrics-config",
        {"mountPath": "/etc/dcgm-exporter/dcgm-metrics.csv", "subPath": "dcgm-metrics.csv"},
        file="dcgm-metrics.csv",
        env={"DCGM_EXPORTER_COLLECTORS": "/etc/dcgm-exporter/dcgm-metrics.csv"},
    ),
    metrics_port=9400,
)

_AMD_EXPORTER = BuiltIn(
    OperandUse(operand.AMD_EXPORTER, "DriverClient", ("amd",), (CONTAINER,)),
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
        _POD_RESOURCES,
        _Mount("health", "/var/lib/amd-metrics-exporter"),
        _Mount("jobs", "/run/exporter", "/var/run/exporter"),
    ),
    {"serviceAccountName": object_name(operand.AMD_EXPORTER), "terminationGracePeriodSeconds": 1},
    ConfigMount("metrics-config", {"mountPath": "/etc/metrics"}, file="config.json"),
    metrics_port=5000,
)

_VGPU_DEVICE_MANAGER = BuiltIn(
    OperandUse(
        operand.VGPU_DEVICE_MANAGER, "DriverClient", ("nvidia",), (VGPU,), creates_vgpus=True
    ),
    DefaultImage(
        "VGPU_DEVICE_MANAGER_IMAGE", f"{_NVIDIA}/cloud-native", "vgpu-device-manager", "v0.5.0"
    ),
    {
        "env": [
            _NODE_NAME,
            field_env("NAMESPACE", "metadata.namespace"),
            *env_vars({"CONFIG_FILE": f"/vgpu-config/{vgpu_boards.CONFIG_KEY}"}),
        ]
    },
    (_SYS, _Mount("host-root", "/", "/host", "Directory", _FOLLOW), _DRIVER_ROOT),
    {"serviceAccountName": object_name(operand.VGPU_DEVICE_MANAGER)},
    ConfigMount(
        "vgpu-config",
        {"mountPath": "/vgpu-config"},
        variable="DEFAULT_VGPU_CONFIG",
        key=vgpu_boards.CONFIG_KEY,
        fallback=Config(vgpu_boards.CONFIG_MAP, "default"),
    ),
)

# It is not a DriverClient, as those are paused for a change of any GPU. The agent has it stop the
# daemon of just that GPU, and orders none before the driver is ready.
_MPS_DAEMON = BuiltIn(
    OperandUse(operand.MPS_DAEMON, "Independent", ("nvidia",), (CONTAINER,), runs_daemons=True),
    DefaultImage("MPS_CONTROL_DAEMON_IMAGE"),  # the agent's; the daemon itself is the driver's
    {
        "command": ["gpusteward", "supervise", "nvidia", "--root=/host"],
        "env": env_vars({"NVIDIA_VISIBLE_DEVICES": "void"}),
        "securityContext": {"privileged": True, "runAsUser": 0},
    },
    (
        _HOST,
        _Mount(
            "mps", names.SHARING_FOLDER, f"/host{names.SHARING_FOLDER}", propagation="Bidirectional"
        ),
    ),
    _NO_TOKEN | {"hostPID": True},  # or the MPS server cannot find itself in /proc
)

BUILT_INS = {
    each.use.name: each
    for each in (
        _DRIVER,
        _VGPU_MANAGER,
        _TOOLKIT,
        _DCGM_EXPORTER,
        _AMD_EXPORTER,
        _VGPU_DEVICE_MANAGER,
        _MPS_DAEMON,
    )
}
