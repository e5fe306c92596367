"""Part of the public API."""

import re

# What an administrator sets.
MODE_LABEL = "gpusteward.io/mode"
PROFILE_LABEL = "gpusteward.io/profile"
PAUSED_LABEL = "gpusteward.io/paused"
CANARY_LABEL = "gpusteward.io/canary"
# The annotations behind the commands of the same names.
DRAIN_ANNOTATION = "gpusteward.io/drain"
RELEASE_ANNOTATION = "gpusteward.io/release"
REVALIDATE_ANNOTATION = "gpusteward.io/revalidate"
# Annotations of the GPUPolicy, which list ids of halts: to try again, and to go on regardless.
RETRY_ANNOTATION = "gpusteward.io/retry"
ACCEPT_ANNOTATION = "gpusteward.io/accept"

PRESENT_LABEL = "gpusteward.io/present"
READY_LABEL = "gpusteward.io/ready"
STATE_LABEL = "gpusteward.io/state"
APPLIED_MODE_LABEL = "gpusteward.io/applied-mode"
APPLIED_PROFILE_LABEL = "gpusteward.io/applied-profile"

# An annotation: the boot in which the agent found no GPU.
ABSENT_IN_BOOT_ANNOTATION = "gpusteward.io/absent-in-boot"

APP_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"

# Its value until the agent has looked. It is what brings the agent to a node.
PRESENT_UNKNOWN = "unknown"
MODEL_PREFIX = "gpusteward.io/model."
DEPLOY_PREFIX = "gpusteward.io/deploy."
# Holds a driver or the MPS daemon on a node, whatever its deploy label says, until it may go.
KEEP_PREFIX = "gpusteward.io/keep."
STARTUP_TAINT = "gpusteward.io/not-ready"
# The value of that taint when it is ours, and not one that the node joined with.
NO_USABLE_GPU = "no-usable-gpu"
# Stands for the moment in which GPUs are withdrawn, so that no pod is bound to one that is going.
CHANGING_TAINT = "gpusteward.io/changing"

NAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
LABEL_VALUE_PATTERN = rf"^({NAME_PATTERN})?$"
LABEL_KEY_PATTERN = rf"^([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{NAME_PATTERN}$"


def is_valid_label(key: str, value: str) -> bool:
    return bool(re.fullmatch(LABEL_KEY_PATTERN, key) and re.fullmatch(LABEL_VALUE_PATTERN, value))


def to_label_value(text: str) -> str:
    """Spell free text for a label as NVIDIA's labeller does: `Tesla T4` becomes `Tesla-T4`."""
    return "-".join(re.sub(r"[^A-Za-z0-9_.\- ]", "", text).split())


# With a driver's name, the node label that says which of its builds the node runs.
BUILD_PREFIX = "gpusteward.io/build."

STATE_LABELS = frozenset(
    {PRESENT_LABEL, READY_LABEL, STATE_LABEL, APPLIED_MODE_LABEL, APPLIED_PROFILE_LABEL}
    | {"nvidia.com/vgpu.config.state", "nvidia.com/mig.config.state"}
    | {"dcm.amd.com/gpu-config-profile-state"}
)
