"""The GPUPolicy's spec: the settings of the whole cluster."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import field

from gpusteward.api import placeholders
from gpusteward.api.labels import (
    DEPLOY_PREFIX,
    LABEL_KEY_PATTERN,
    LABEL_VALUE_PATTERN,
    MODEL_PREFIX,
    STARTUP_TAINT,
)
from gpusteward.api.layouts import DEVICE_PLUGIN, AllocationMethod
from gpusteward.api.meta import Model, doc, keyed_by, parse_duration, rule, schema
from gpusteward.api.operand import AgentOverrides, OperandDefaults, Operands, Overrides
from gpusteward.api.profile import Mode, VendorName
from gpusteward.api.vendor_settings import AmdSettings, IntelSettings, NvidiaSettings
from gpusteward.retry import RetryPolicy

POLICY_NAME = "default"


EvictOrWait = Literal["Evict", "Wait"]
Folder = Annotated[
    str,
    schema(maxLength=512, pattern="^/"),
    rule(
        "self.startsWith('/') && !self.contains('..') && !self.contains(':')",
        "must be an absolute path without '..' or ':'",
    ),
]
Duration = Annotated[
    str,
    schema(maxLength=20, pattern="^([0-9]+[hms])+$"),
    rule(
        "self.matches('^([0-9]{1,5}[hms])+$') && duration(self) >= duration('1s')",
        "must be a duration of at least 1s, such as 30s, 5m or 1h30m",
    ),
]
TaintKey = Annotated[
    str,
    schema(maxLength=317, pattern=LABEL_KEY_PATTERN),
    rule(
        "!self.matches('^node(-role|[.]cloudprovider)?[.]kubernetes[.]io/')",
        "must not be one of Kubernetes' own taints, which are not gpusteward's to lift",
    ),
]


class HostPaths(Model, frozen=True):
    """Where things are on each node."""

    root_fs: Annotated[Folder, doc("The root that holds the host's /sys, /dev and drivers.")] = (
        field(default="/", name="rootFS")
    )
    driver_root: Annotated[
        Folder, doc("Where a driver container publishes its root, under rootFS.")
    ] = "/run/nvidia/driver"
    kubelet_root: Annotated[Folder, doc("The kubelet's --root-dir.")] = "/var/lib/kubelet"
    device_plugins: Annotated[
        Folder, doc("The device plugin sockets. The kubelet does not move them with --root-dir.")
    ] = "/var/lib/kubelet/device-plugins"
    cdi: Annotated[Folder, doc("A folder that the runtime reads CDI specs from.")] = "/var/run/cdi"
    state: Annotated[Folder, doc("The agent's own folder. It should survive a reboot.")] = (
        "/var/lib/gpusteward"
    )

    @property
    def pod_resources(self) -> str:
        return f"{self.kubelet_root.rstrip('/')}/pod-resources"

    @property
    def plugin_registry(self) -> str:
        return f"{self.kubelet_root.rstrip('/')}/plugins_registry"


class Check(Model, frozen=True):
    """A program on the node that must succeed before a device is offered to containers."""

    name: Annotated[
        str,
        doc("Names it in verdicts."),
        schema(maxLength=63, pattern="^[a-z0-9]([a-z0-9-]*[a-z0-9])?$"),
    ]
    command: Annotated[
        tuple[Annotated[str, schema(maxLength=4096)], ...],
        doc(
            "It runs as root, with no shell. $(GPU_DEVICE), $(GPU_UUID), $(GPU_ADDRESS) and "
            "$(GPU_INDEX) are filled in."
        ),
        schema(minItems=1, maxItems=64),
    ]
    root: Annotated[
        Literal["host", "driver"], doc("Where it runs: the host's root, or that of the driver.")
    ] = "host"
    vendors: Annotated[tuple[VendorName, ...], doc("Whose GPUs it is for. Empty: anyone's.")] = ()
    timeout: Annotated[Duration, doc("How long it may take.")] = "1m"


Checks = Annotated[
    tuple[Check, ...],
    doc("Your own checks. They run in order, after the built-in ones have passed."),
    keyed_by("name"),
    schema(maxItems=16),
]


class Validation(Model, frozen=True):
    """How GPUs are proven."""

    interval: Annotated[Duration, doc("How often an idle GPU is proven again.")] = "5m"
    taint_key: Annotated[
        TaintKey, doc("The key of the start-up taint that is lifted once a node is proven.")
    ] = STARTUP_TAINT
    taint: Annotated[bool, doc("Also set that taint whenever a node has no usable GPU.")] = False
    between_tenants: Annotated[
        bool, doc("Prove a GPU before a new pod starts on it, if its proof is older than interval.")
    ] = True
    isolate_tenants: Annotated[
        bool, doc("Have the driver clear what one process leaves on a GPU, where it must be told.")
    ] = True
    checks: Checks = ()


_MAX_BACKOFF_FACTOR = 40  # of healing.backoff


class Healing(Model, frozen=True):
    """What is put right without a person."""

    device_nodes: Annotated[
        bool, doc("Load missing modules, and make device nodes and their /dev/char links.")
    ] = True
    driver_restart: Annotated[bool, doc("Replace a driver's pod, or reload amdgpu.")] = True
    reset: Annotated[bool, doc("Reset a GPU.")] = True
    reboot: Annotated[bool, doc("Reboot the node.")] = False
    attempts: Annotated[
        int, doc("How often each of these is tried for one fault."), schema(minimum=1, maximum=100)
    ] = 2
    backoff: Annotated[
        Duration, doc("The pause after the first attempt. It doubles, up to 40 times this.")
    ] = "15s"
    stall_after: Annotated[
        Duration,
        doc("How long a driver, or a repair, may be stuck before the next thing is tried."),
    ] = "1m"
    stable_after: Annotated[Duration, doc("How long a GPU must work to have a clean record.")] = (
        "10m"
    )
    max_flaps: Annotated[
        int,
        doc("How often a GPU may fail and recover before it is kept out. 0: without limit."),
        schema(minimum=0, maximum=1000),
    ] = 3
    canary: Annotated[
        bool, doc("If several nodes have the same trouble, try its remedy on one of them first.")
    ] = True
    probation: Annotated[
        bool, doc("A GPU that a probe or a check has kept out returns once it passes steadily.")
    ] = True
    retry_after: Annotated[
        Duration | None, doc("Start over with a GPU that has been kept out so long. Absent: never.")
    ] = None
    force_after: Annotated[
        Duration | None,
        doc(
            "Delete the pods of a GPU that has been dead so long, if they block its repair, "
            "whatever protects them. Absent: never."
        ),
    ] = None
    delete_rejected_pods: Annotated[
        bool,
        doc("Delete GPU pods that the kubelet refused at admission, if a controller owns them."),
    ] = False

    @property
    def retry_policy(self) -> RetryPolicy:
        """The back-off between attempts at a repair."""
        first = parse_duration(self.backoff)
        return RetryPolicy(first, first * _MAX_BACKOFF_FACTOR)


class Disruption(Model, frozen=True):
    """How GPUs are emptied before they are changed."""

    max_unavailable: Annotated[
        int | str,
        doc("How many nodes may change at once: a number, or a share of the GPU nodes."),
        schema(minimum=1, maxLength=4, pattern="^(100|[1-9][0-9]?)%$"),
    ] = "10%"
    canary: Annotated[
        Literal["All", "Drivers"], doc("Which edits are tried on one node before they spread.")
    ] = "All"
    gpu_pods: Annotated[EvictOrWait, doc("What happens to pods that hold the GPUs.")] = "Evict"
    jobs: Annotated[EvictOrWait, doc("The same for pods that run to completion.")] = "Wait"
    local_data: Annotated[EvictOrWait, doc("The same for pods with an emptyDir on disk.")] = "Wait"
    vms: Annotated[EvictOrWait, doc("The same for KubeVirt VMs, which eviction powers off.")] = (
        "Wait"
    )
    do_not_disrupt: Annotated[
        EvictOrWait, doc("The same for pods marked karpenter.sh/do-not-disrupt.")
    ] = "Wait"
    dead_gpus: Annotated[
        EvictOrWait,
        doc("Whether pods leave a GPU that is known to be dead. Wait: only to have it repaired."),
    ] = field(default="Evict", name="deadGPUs")
    force: Annotated[bool, doc("Also evict pods that no controller would replace.")] = False
    timeout: Annotated[
        Duration,
        doc(
            "How long a blocked node keeps its place before it queues anew, unless it waits for "
            "jobs or local data. Also how long a canary may take to serve again."
        ),
    ] = "30m"


class ResourceName(Model, frozen=True):
    """A resource name for one model of GPU."""

    model: Annotated[
        str,
        doc("The model as GPUNode shows it, in any letter case. * and ? are wildcards."),
        schema(minLength=1, maxLength=128),
    ]
    name: Annotated[
        str,
        doc(f"A name under {placeholders.RESOURCE_DOMAINS}."),
        schema(pattern=placeholders.RESOURCE_PATTERN),
    ]


ResourceNames = Annotated[
    tuple[ResourceName, ...],
    doc("Gives models their own resource names. The first match wins."),
    schema(maxItems=64),
]


def _cel_is_foreign_label(key: str) -> str:
    """Return CEL that is true unless `key` names a label that gpusteward sets."""
    return (
        f"!({key} in {placeholders.STATE_LABELS_CEL}) && !{key}.startsWith("
        f"'{MODEL_PREFIX}') && !{key}.startsWith('{DEPLOY_PREFIX}')"
    )


_LabelValue = Annotated[str, schema(maxLength=63, pattern=LABEL_VALUE_PATTERN)]

NodeSelector = Annotated[
    dict[str, _LabelValue],
    doc("Labels that a node must have to be managed. Empty: every Linux node."),
    schema(maxProperties=16),
    rule(
        f"self.all(key, key.matches(r'{LABEL_KEY_PATTERN}'))",
        "each key must be a label's, such as example.com/pool",
    ),
    rule(
        f"self.all(key, {_cel_is_foreign_label('key')})",
        "cannot use a label that gpusteward sets, since no node would ever get it",
    ),
]


class LabelExpression(Model, frozen=True):
    """As an entry of a label selector's matchExpressions."""

    key: Annotated[
        str,
        doc("A label's key."),
        schema(maxLength=317, pattern=LABEL_KEY_PATTERN),
        rule(_cel_is_foreign_label("self"), "cannot be a label that gpusteward sets"),
    ]
    operator: Annotated[
        Literal["In", "NotIn", "Exists", "DoesNotExist"],
        doc("NotIn also matches a node without the label."),
    ]
    values: Annotated[tuple[_LabelValue, ...], doc("For In and NotIn."), schema(maxItems=64)] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels matches the expression."""
        listed = labels.get(self.key) in self.values if self.values else self.key in labels
        return listed == (self.operator in ("In", "Exists"))


NodeSelectorExpressions = Annotated[
    tuple[
        Annotated[
            LabelExpression,
            rule(
                "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                "In and NotIn need values, and Exists and DoesNotExist take none",
            ),
        ],
        ...,
    ],
    doc("A node must also match all of these to be managed."),
    schema(maxItems=16),
]


class PolicySpec(Model, frozen=True):
    """The settings. Every one has a default."""

    observe_only: Annotated[
        bool, doc("Check and report beside another operator. Offer nothing, and change nothing.")
    ] = False
    node_selector: NodeSelector = field(default_factory=dict)
    node_selector_expressions: NodeSelectorExpressions = ()
    default_mode: Annotated[
        Mode | Literal[""], doc("The mode of a node with no mode label. Empty: as found.")
    ] = ""
    default_profile: Annotated[
        str, doc("The GPUProfile of a node with no profile label."), schema(maxLength=63)
    ] = ""
    allocation: Annotated[
        AllocationMethod,
        doc("How pods get a GPU whose rule does not say: by resource, or by claim."),
    ] = DEVICE_PLUGIN
    host_paths: Annotated[
        HostPaths,
        rule(
            # The server also tries the rule on the default, {}, before it has filled that in.
            "!has(self.state) || self.state != self.cdi && self.state != self.devicePlugins"
            " && self.cdi != self.devicePlugins"
            " && !('/' in [self.state, self.cdi, self.devicePlugins])",
            "state, cdi and devicePlugins must be three different folders, none of them /",
        ),
    ] = HostPaths()
    nvidia: NvidiaSettings = NvidiaSettings()
    amd: AmdSettings = AmdSettings()
    intel: IntelSettings = IntelSettings()
    validation: Validation = Validation()
    healing: Healing = Healing()
    disruption: Disruption = Disruption()
    resource_names: ResourceNames = ()
    operands: Operands = field(default_factory=dict)
    operand_defaults: OperandDefaults = field(default_factory=OperandDefaults)
    agent: AgentOverrides = field(default_factory=Overrides)

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels is to be managed."""
        return self.node_selector.items() <= labels.items() and all(
            expression.matches(labels) for expression in self.node_selector_expressions
        )
