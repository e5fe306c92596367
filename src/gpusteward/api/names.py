"""The names that gpusteward puts on Nodes, and the limits on what an agent may ask for."""

import re

# What an administrator sets.
MODE = "gpusteward.io/mode"
PROFILE = "gpusteward.io/profile"
PAUSED = "gpusteward.io/paused"
CANARY = "gpusteward.io/canary"
WORKLOAD_CONFIG = "nvidia.com/gpu.workload.config"
VGPU_CONFIG = "nvidia.com/vgpu.config"
MIG_CONFIG = "nvidia.com/mig.config"
PLUGIN_CONFIG = "nvidia.com/device-plugin.config"
PARTITION_CONFIG = "dcm.amd.com/gpu-config-profile"
REQUEST_LABELS = frozenset(
    {
        MODE,
        PROFILE,
        PAUSED,
        WORKLOAD_CONFIG,
        VGPU_CONFIG,
        MIG_CONFIG,
        PLUGIN_CONFIG,
        PARTITION_CONFIG,
    }
)
MAX_CONFIG_NAME = 253
# The MIG config that NVIDIA's operator labels every capable node with, those for VMs too.
MIG_OFF = "all-disabled"
# The annotations behind the commands of the same names.
DRAIN = "gpusteward.io/drain"
RELEASE = "gpusteward.io/release"
REVALIDATE = "gpusteward.io/revalidate"
# Annotations of the GPUPolicy, which list ids of halts: to try again, and to go on regardless.
RETRY = "gpusteward.io/retry"
ACCEPT = "gpusteward.io/accept"

PRESENT = "gpusteward.io/present"
# Its value until the agent has looked. It is what brings the agent to a node.
UNSEEN = "unknown"
READY = "gpusteward.io/ready"
STATE = "gpusteward.io/state"
APPLIED_MODE = "gpusteward.io/applied-mode"
APPLIED_PROFILE = "gpusteward.io/applied-profile"
MODEL_PREFIX = "gpusteward.io/model."
DEPLOY_PREFIX = "gpusteward.io/deploy."
# Holds a driver or the MPS daemon on a node, whatever its deploy label says, until it may go.
KEEP_PREFIX = "gpusteward.io/keep."
VGPU_CONFIG_STATE = "nvidia.com/vgpu.config.state"
MIG_CONFIG_STATE = "nvidia.com/mig.config.state"
PARTITION_CONFIG_STATE = "dcm.amd.com/gpu-config-profile-state"
STATE_LABELS = frozenset(
    {PRESENT, READY, STATE, APPLIED_MODE, APPLIED_PROFILE}
    | {VGPU_CONFIG_STATE, MIG_CONFIG_STATE, PARTITION_CONFIG_STATE}
)

# An annotation: the boot in which the agent found no GPU.
ABSENT_IN_BOOT = "gpusteward.io/absent-in-boot"
# An annotation that an agent may ask for: the Intel cards on offer.
INTEL_REGISTER = "bytetrade.io/node-intel-register"
AGENT_ANNOTATIONS = frozenset({INTEL_REGISTER})
STARTUP_TAINT = "gpusteward.io/not-ready"
# The value of that taint when it is ours, and not one that the node joined with.
NO_USABLE_GPU = "no-usable-gpu"
# Stands for the moment in which GPUs are withdrawn, so that no pod is bound to one that is going.
CHANGING_TAINT = "gpusteward.io/changing"

# Under the host's root. It holds an empty file for each vendor whose driver is ready.
DRIVER_READY_FOLDER = "/run/gpusteward/driver-ready"
# A link for each vendor, to the folder of its driver's libraries.
DRIVER_LIBRARIES_FOLDER = "/run/gpusteward/driver-libraries"
SHARING_FOLDER = "/run/gpusteward/mps"

DRA_DRIVER = "gpusteward.io"
# The chart's DeviceClasses for any container's device, and for any VM's.
GPU_CLASS, VM_CLASS = "gpu.gpusteward.io", "vm.gpusteward.io"

GPU_READY = "GPUReady"
GPU_DEGRADED = "GPUDegraded"
SETTLED = "Settled"
HALTED = "Halted"
DRIVER_READY = "DriverReady"
DRA_READY = "DRAReady"
# The reasons that the controller acts on.
NO_GPU = "NoGPU"
NO_MANAGED_GPU = "NoManagedGPU"
HOST_UNREADABLE = "HostUnreadable"
KUBELET_UNREACHABLE = "KubeletUnreachable"
REBOOTING = "Rebooting"
AWAITING_ROLLOUT = "AwaitingRollout"
ROLLOUT_HALTED = "RolloutHalted"
ROLLED_BACK = "RolledBack"
HELD = "Held"
OBSERVING = "Observing"
# And those that it gives in an agent's place.
NO_AGENT = "AgentNotReady"
NO_REPORT = "AwaitingReport"

APP = "app.kubernetes.io/name"
COMPONENT = "app.kubernetes.io/component"

_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
RESOURCE_PATTERN = rf"^(nvidia\.com|amd\.com|gpu\.intel\.com|gpusteward\.io)/{_NAME}$"
LABEL_VALUE_PATTERN = rf"^({_NAME})?$"
LABEL_KEY_PATTERN = rf"^([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{_NAME}$"

# Only labels that describe hardware. The vendors keep requests under the same prefixes
# (nvidia.com/gpu.workload.config, nvidia.com/mig.config), and an agent must not make those.
_DESCRIPTIVE = re.compile(
    r"""
      gpusteward\.io/model\..+
    | nvidia\.com/gpu\.(present|product|count|memory|replicas|sharing-strategy|family|machine
                       |mode|clique|compute\.(major|minor)|multiprocessors|(slices|engines)\..+)
    | nvidia\.com/(mig\.strategy|mig-[0-9].+)
    | nvidia\.com/(cuda\..+|(mig|mps)\.capable|vgpu\.(present|host-driver-(version|branch)))
    | (beta\.)?amd\.com/gpu\..+
    | feature\.node\.kubernetes\.io/amd-(gpu|vgpu|gpu-mi210|gpu-mi300x)
    | gpu\.intel\.com/.+
    | intel\.feature\.node\.kubernetes\.io/gpu
    """,
    re.VERBOSE,
)


def is_descriptive(key: str) -> bool:
    return _DESCRIPTIVE.fullmatch(key) is not None


def is_valid_label(key: str, value: str) -> bool:
    return bool(re.fullmatch(LABEL_KEY_PATTERN, key) and re.fullmatch(LABEL_VALUE_PATTERN, value))


def is_gpu_resource(name: str) -> bool:
    return re.fullmatch(RESOURCE_PATTERN, name) is not None


def label_words(text: str) -> str:
    """Spell free text for a label as NVIDIA's labeller does: `Tesla T4` becomes `Tesla-T4`."""
    return "-".join(re.sub(r"[^A-Za-z0-9_.\- ]", "", text).split())
