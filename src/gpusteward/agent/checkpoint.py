"""What the agent keeps on disk, so that a restart or an absent API server changes nothing."""

import os
from pathlib import Path

import msgspec

from gpusteward.agent.health.state import RemediationState
from gpusteward.api.change import DesiredConfig, DisruptionRequest
from gpusteward.api.layout import PLUGIN, Allocation, Naming, Share
from gpusteward.api.meta import Model
from gpusteward.api.node import DraSupport, LayoutCapabilities, NodeSpec
from gpusteward.api.policy import ResourceNames
from gpusteward.api.profile import Mode, Rule
from gpusteward.vendors.check_result import CheckResult

FORMAT = 1


class Identity(Model, frozen=True):
    """Who was last seen at a PCI address."""

    vendor: str
    boot_id: str
    device_id: int | None = None
    uuid: str = ""
    model: str = ""
    layout: str = ""
    devices: dict[str, str] = msgspec.field(default_factory=dict)  # the resource of each device id
    mixed_names: dict[str, str] = msgspec.field(default_factory=dict)  # and any that tells its size
    vgpus: dict[str, int] = msgspec.field(default_factory=dict)
    vgpu_types: dict[str, int] | None = None
    description: LayoutCapabilities | None = None
    architecture: str = ""
    former_uuid: str | None = None  # as in GPUStatus. None: `uuid` may be a partition's.


class HealthRecord(Model, frozen=True):
    """A finding, and the fingerprint that it holds for."""

    fingerprint: str
    verdict: CheckResult = msgspec.field(name="finding")
    since: str
    checked_at: float = 0.0  # on the monotonic clock, which is as long-lived as a fingerprint
    setbacks: int = 0  # checks in a row that were not a full pass
    shallow: bool = False  # its kernel or its checks were left out, as a pod held the device
    lacks_only_checks: bool = False  # it is shallow, but as deep as a probe goes beside tenants


class Request(Model, frozen=True):
    """The last GPUNode that was seen."""

    uid: str
    generation: int
    spec: NodeSpec


class AppliedConfig(Model, frozen=True):
    """What a GPU was last set up for. It serves as that until a change takes it."""

    mode: Mode
    setup: str = ""  # its binding, its vGPUs or its partitions
    shares: dict[str, Share] = msgspec.field(default_factory=dict)  # by device id
    naming: Naming = "auto"
    merged: bool = False
    allocation: Allocation = PLUGIN
    on_demand: bool = False


class Refused(Model, frozen=True):
    """A request whose flaw showed only once its GPUs had left VFIO."""

    purpose: DesiredConfig
    message: str


class BeforeTrial(Model, frozen=True):
    """The last good request, and the layouts that the GPUs had under it."""

    purpose: DesiredConfig
    layouts: tuple[Rule, ...] = ()


class Course(Model, frozen=True):
    """What the hardware cannot tell about a change. It is saved before each write."""

    reached: DesiredConfig | None = None  # the last request that was met
    begun: DesiredConfig | None = None  # a later one that GPUs were changed for, or lost during
    refused: Refused | None = None
    before_trial: BeforeTrial | None = None
    served: dict[str, AppliedConfig] = msgspec.field(default_factory=dict)  # by PCI address
    claimed: frozenset[str] = frozenset()  # GPUs whose binding we changed
    withheld: frozenset[str] = frozenset()  # GPUs that are being emptied
    keeps: dict[str, int] = msgspec.field(default_factory=dict)  # what serves on of those
    ask: DisruptionRequest | None = None
    changed: frozenset[str] = frozenset()  # GPUs that were changed under that ask
    ahead: bool = False  # the ask was used for resets that went ahead of a change
    kept_out: frozenset[str] = frozenset()  # GPUs that were in quarantine before it began
    operands: tuple[str, ...] | None = None  # as last asked of the controller
    spoilt: frozenset[str] = frozenset()  # drivers stopped for a repair: their modules must go
    mixed: frozenset[str] = frozenset()  # vendors whose devices are named after their sizes
    resource_names: ResourceNames | None = None  # the policy's last that were not refused
    # The vendor of each overview that is offered, or that a pod still has.
    overviews: dict[str, str] = msgspec.field(default_factory=dict)


class AllocatedDevice(Model, frozen=True):
    """One device that the scheduler has given to a claim."""

    request: str
    pool: str
    name: str
    admin: bool = False  # other claims may have it too
    id: str = ""  # by which it is still known when its GPU cannot name its devices


class Claim(Model, frozen=True):
    key: str  # namespace/name
    picks: tuple[AllocatedDevice, ...]
    pods: dict[str, str] = msgspec.field(default_factory=dict)  # by UID, as when it was prepared
    boot_id: str = ""  # the boot that it was prepared in
    pod_claim_name: str = ""  # its pod's name for it, if it was made from a template


class Checkpoint(Model, frozen=True):
    request: Request | None = None
    identities: dict[str, Identity] = msgspec.field(default_factory=dict)  # by PCI address
    proofs: dict[str, HealthRecord] = msgspec.field(default_factory=dict)  # by subject
    faults: dict[str, CheckResult] = msgspec.field(
        default_factory=dict
    )  # not yet cleared by a probe
    course: Course = Course()
    listed: frozenset[str] = frozenset()  # resources that the kubelet may still count devices of
    book: RemediationState = RemediationState()
    dra: DraSupport | None = None  # the API server's
    claims: dict[str, Claim] = msgspec.field(default_factory=dict)  # by UID
    unstarted: frozenset[str] = frozenset()  # the kubelet's ids whose new pod has yet to start


class _File(Model, frozen=True):
    format: int
    memory: msgspec.Raw


def load(path: Path) -> tuple[Checkpoint, str]:
    """Return the memory and a warning. A file that cannot be used is set aside, not overwritten."""
    try:
        file = msgspec.json.decode(path.read_bytes(), type=_File)
        if file.format == FORMAT:
            return msgspec.json.decode(file.memory, type=Checkpoint), ""
        cause = f"it has format {file.format}, and this version reads {FORMAT}"
    except FileNotFoundError:
        return Checkpoint(), ""
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = str(error)
    warning = f"{path} could not be used ({cause})"
    try:
        return (
            Checkpoint(),
            f"{warning}, and was kept as {path.replace(path.with_suffix('.unused'))}",
        )
    except OSError:
        return Checkpoint(), warning


def has_other_format(path: Path) -> bool:
    """Whether the file is whole, and was written by a release with another format."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File).format != FORMAT
    except (OSError, ValueError, msgspec.DecodeError):
        return False


def save(path: Path, memory: Checkpoint) -> None:
    replace_file(path, msgspec.json.encode({"format": FORMAT, "memory": memory}))


def replace_file(path: Path, content: bytes) -> None:
    """Write so that a reader, or a power cut, finds either the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    with draft.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)  # or a reboot that follows could undo the renaming
    finally:
        os.close(folder)
