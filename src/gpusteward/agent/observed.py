"""The input of `reconcile`: everything that one pass may depend on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusteward.agent.checkpoint import Claim
from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.devices.files import File
from gpusteward.agent.devices.injection import Injector
from gpusteward.agent.dra.slices import Pool
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.api.node import Depth, DraSupport
from gpusteward.api.steps import Step
from gpusteward.clock import Instant
from gpusteward.kubelet.types import ListStatus
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.check_result import CheckResult


class StepResult(NamedTuple):
    """How a step has ended."""

    step: Step
    at: Instant
    error: str = ""
    needs_reboot: bool = False  # the error says that only a reboot can finish the step


@dataclass(frozen=True)
class Probe:
    """A check of one device, which runs in a child process."""

    gpu: Gpu
    target: ProbeTarget
    depth: Depth
    idle: bool = True  # or it has a fault that only a full probe can clear


class ProbeResult(NamedTuple):
    """What a probe says of one target."""

    target: ProbeTarget
    verdict: CheckResult
    at: Instant
    shallow: bool = False  # these two are as in HealthRecord
    lacks_only_checks: bool = False


class KernelLog(NamedTuple):
    """The GPU errors that the kernel has logged since the last pass."""

    errors: Sequence[HealthEvent] = ()
    cursor: int | None = None  # as in RemediationState
    warning: str = ""


class ProcessScan(NamedTuple):
    """A question: which processes have these GPUs open?"""

    addresses: frozenset[str]
    leaving: frozenset[str]  # operands whose processes end with their pods, and do not count
    kept: frozenset[str]  # devices whose users may go on


class WriteErrors(NamedTuple):
    """What went wrong as a decision's files were written. Each is a sentence, or empty."""

    cdi_specs: str = ""
    links: str = ""
    claim_metadata: str = ""
    ready_files: str = ""
    host_setup: str = ""  # /dev/char links, and the isolation of tenants


class PendingClaim(NamedTuple):
    """A claim that the kubelet wants prepared. It outlasts a call, as a probe may take several."""

    number: int  # tells it from an earlier request for the same claim
    uid: str
    claim: Claim
    since: float


@dataclass(frozen=True)
class DraObserved:
    """The state of DRA: at the API server, and between the kubelet and the agent's plugin."""

    support: DraSupport | None = None  # the API server's; None until it has been asked
    active: bool = False  # the node offers devices through DRA, or has done so
    adopted: bool = False  # the kubelet has said which claims it has
    registered: bool = False
    registration_error: str = ""
    prepared: Mapping[str, Claim] = field(default_factory=dict)  # as in Checkpoint.claims
    pending: Sequence[PendingClaim] = ()  # oldest first
    released: frozenset[str] = frozenset()  # device names that were given back since the last pass
    slices_synced: bool = False
    shown: Collection[str] = ()  # the names of the devices that the scheduler can see
    published: tuple[Mapping[str, Pool], str] | None = None  # the last pools, and their owner
    confirmed: bool = False  # the API server has exactly those
    publish_error: str = ""


@dataclass(frozen=True)
class Observed:
    """The node at one moment. The defaults describe a host with no kubelet and no cluster."""

    now: Instant
    node: NodeState
    node_name: str = ""
    uid: str = ""  # these two are of the GPUNode that the spec is from
    generation: int = 0
    random_id: str = ""  # for a new disruption request

    # What runs beside the loop, and what has ended since the last pass.
    discovering: Collection[str] = ()  # vendors whose GPUs a discovery has open
    running_steps: Sequence[Step] = ()  # as before the node was observed
    step_results: Sequence[StepResult] = ()
    probe_results: Sequence[ProbeResult] = ()
    kernel_log: KernelLog = field(default_factory=KernelLog)

    # Who has the devices.
    allocations: Allocations = field(default_factory=Allocations)
    leaked: Mapping[str, CheckResult] = field(default_factory=dict)  # by device id
    vendor_dra: Mapping[str, str] = field(default_factory=dict)  # by vendor: why it has the GPUs
    stopped_plugins: Collection[str] = ()  # vendors whose own device plugin has gone lately

    # What has been published.
    lists: Mapping[str, ListStatus] = field(default_factory=dict)  # by resource
    dra: DraObserved = DraObserved()
    injector: Injector | None = None  # says where the node's CDI specs and links belong
    files: Collection[File] = ()  # those that exist
    runtime: str = ""
    cdi_obstacle: str = ""  # why a CDI device would not reach a container
    checkpoint_warning: str = ""

    # The loop fills these in when a decision needs them, and calls `reconcile` again.
    write_errors: WriteErrors = field(default_factory=WriteErrors)
    scan: ProcessScan | None = None
    processes: Mapping[str, str] = field(default_factory=dict)  # as in `processes_on`
    save_error: str = ""

    @property
    def is_current(self) -> bool:
        """Whether no step and no discovery can have outdated the node. Only then is a plan run."""
        return not (self.running_steps or self.node.stale)
