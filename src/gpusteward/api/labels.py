"""gpusteward's own labels, annotations and taints, and what makes a label valid.

Those of the vendors are in their manifests, and `vendors/names.py` has all of them together.
"""

import re

# The labels that an administrator puts on a Node.
MODE_LABEL = "gpusteward.io/mode"
PROFILE_LABEL = "gpusteward.io/profile"
PAUSED_LABEL = "gpusteward.io/paused"
CANARY_LABEL = "gpusteward.io/canary"

# The labels that the controller puts on a Node.
PRESENT_LABEL = "gpusteward.io/present"
PRESENT_UNKNOWN = "unknown"  # its value until the agent has looked, which brings the agent there
READY_LABEL = "gpusteward.io/ready"
STATE_LABEL = "gpusteward.io/state"
APPLIED_MODE_LABEL = "gpusteward.io/applied-mode"
APPLIED_PROFILE_LABEL = "gpusteward.io/applied-profile"
MODEL_PREFIX = "gpusteward.io/model."

# With an operand's name, these make the Node labels that its DaemonSets select.
DEPLOY_PREFIX = "gpusteward.io/deploy."
# Holds a driver or the MPS daemon on a node, whatever its deploy label says, until it may go.
KEEP_PREFIX = "gpusteward.io/keep."
BUILD_PREFIX = "gpusteward.io/build."  # says which of a driver's builds the node runs

# The labels of gpusteward's own pods and DaemonSets.
APP_LABEL = "app.kubernetes.io/name"
COMPONENT_LABEL = "app.kubernetes.io/component"

# The annotations of a Node. The first three are set by the commands of the same names.
DRAIN_ANNOTATION = "gpusteward.io/drain"
RELEASE_ANNOTATION = "gpusteward.io/release"
REVALIDATE_ANNOTATION = "gpusteward.io/revalidate"
ABSENT_IN_BOOT_ANNOTATION = "gpusteward.io/absent-in-boot"  # the boot in which it had no GPU

# The annotations of the GPUPolicy. Each lists ids of halts: to try again, and to go on regardless.
RETRY_ANNOTATION = "gpusteward.io/retry"
ACCEPT_ANNOTATION = "gpusteward.io/accept"

STARTUP_TAINT = "gpusteward.io/not-ready"
NO_USABLE_GPU = "no-usable-gpu"  # its value if the controller set it; a node may also join with it
# Set while GPUs are being withdrawn, so that no pod is bound to a GPU that is about to go.
CHANGING_TAINT = "gpusteward.io/changing"

NAME_PATTERN = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"  # what follows a key's slash
LABEL_VALUE_PATTERN = rf"^({NAME_PATTERN})?$"
LABEL_KEY_PATTERN = rf"^([a-z0-9]([a-z0-9.-]{{0,251}}[a-z0-9])?/)?{NAME_PATTERN}$"


def is_valid_label(key: str, value: str) -> bool:
    return bool(re.fullmatch(LABEL_KEY_PATTERN, key) and re.fullmatch(LABEL_VALUE_PATTERN, value))


def to_label_value(text: str) -> str:
    """Spell free text for a label as NVIDIA's labeller does: `Tesla T4` becomes `Tesla-T4`."""
    return "-".join(re.sub(r"[^A-Za-z0-9_.\- ]", "", text).split())
