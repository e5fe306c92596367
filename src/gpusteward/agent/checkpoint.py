"""What the agent keeps on disk, so that a restart or an absent API server changes nothing.

Format 1 is released, so a field whose name differs from its key in the file pins that key.
"""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import field

from gpusteward.agent.devices.files import replace_file
from gpusteward.agent.health.state import RemediationState
from gpusteward.agent.model import ProbeTarget
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import DEVICE_PLUGIN, AllocationMethod, NamingStrategy, Share
from gpusteward.api.meta import Model
from gpusteward.api.node import DraSupport, LayoutCapabilities, NodeSpec
from gpusteward.api.policy import ResourceNames
from gpusteward.api.profile import Mode, Rule
from gpusteward.api.steps import DisruptionRequest
from gpusteward.retry import Retry
from gpusteward.vendors.check_result import CheckResult

log = logging.getLogger(__name__)

FORMAT = 1


class Identity(Model, frozen=True):
    """The GPU that was last seen at a PCI address."""

    vendor: str
    boot_id: str
    device_id: int | None = None
    uuid: str = ""
    model: str = ""
    layout: str = ""
    devices: dict[str, str] = field(default_factory=dict)  # the resource of each device id
    mixed_names: dict[str, str] = field(default_factory=dict)  # and any name that tells its size
    vgpus: dict[str, int] = field(default_factory=dict)
    vgpu_types: dict[str, int] | None = None
    capabilities: LayoutCapabilities | None = field(default=None, name="description")
    architecture: str = ""
    former_uuid: str | None = None  # as in GPUStatus. None: `uuid` may be a partition's.


class HealthRecord(Model, frozen=True):
    """A probe target's verdict, and the fingerprint that it holds for."""

    fingerprint: str
    verdict: CheckResult = field(name="finding")
    since: str
    checked_at: float = 0.0  # on the monotonic clock, which is as long-lived as a fingerprint
    consecutive_failures: int = field(default=0, name="setbacks")  # all but a full pass count
    shallow: bool = False  # its kernel or its checks were left out, as a pod held the device
    lacks_only_checks: bool = False  # it is shallow, but as deep as a probe goes beside tenants

    @property
    def retry(self) -> Retry:
        return Retry(self.consecutive_failures, self.checked_at)


Records = Mapping[str, HealthRecord]  # by the key of the probe target


def current_record(target: ProbeTarget, records: Records) -> HealthRecord | None:
    """Return a target's record, unless it is for another fingerprint."""
    record = records.get(target.key)
    return record if record and record.fingerprint == target.fingerprint else None


class Request(Model, frozen=True):
    """A GPUNode's spec, with the UID and the generation of its object."""

    uid: str
    generation: int
    spec: NodeSpec


class AppliedConfig(Model, frozen=True):
    """What a GPU was last set up for. It serves as that until a step changes it."""

    mode: Mode
    setup: str = ""  # its binding, its vGPUs or its partitions
    shares: dict[str, Share] = field(default_factory=dict)  # by device id
    naming: NamingStrategy = "auto"
    merged: bool = False
    allocation: AllocationMethod = DEVICE_PLUGIN
    on_demand: bool = False


class RefusedConfig(Model, frozen=True):
    """A desired config whose flaw showed only once its GPUs had left VFIO."""

    desired: DesiredConfig = field(name="purpose")
    message: str


class BeforeTrial(Model, frozen=True):
    """A canary's last good config, and the layouts that its GPUs had under it."""

    desired: DesiredConfig = field(name="purpose")
    layouts: tuple[Rule, ...] = ()


class AppliedState(Model, frozen=True):
    """What has been applied to the node, as far as the hardware cannot tell it."""

    reached: DesiredConfig | None = None  # the last config that was met
    begun: DesiredConfig | None = None  # a later one that GPUs were changed for, or lost during
    refused: RefusedConfig | None = None
    before_trial: BeforeTrial | None = None
    gpus: dict[str, AppliedConfig] = field(default_factory=dict, name="served")  # by address
    rebound: frozenset[str] = field(default=frozenset(), name="claimed")  # as in ServingConfig
    operands: tuple[str, ...] | None = None  # as last asked of the controller
    # Driver operands that were stopped for a repair, so that their modules must be unloaded.
    needs_unload: frozenset[str] = field(default=frozenset(), name="spoilt")
    mixed: frozenset[str] = frozenset()  # vendors whose devices are named after their sizes
    resource_names: ResourceNames | None = None  # the policy's last that were not refused
    # The vendor of each monitor device that is offered, or that a pod still has.
    monitor_devices: dict[str, str] = field(default_factory=dict, name="overviews")


class DisruptionState(Model, frozen=True):
    """How far the node has come in taking GPUs out of service. The sets hold PCI addresses."""

    request: DisruptionRequest | None = field(default=None, name="ask")
    withdrawn: frozenset[str] = field(default=frozenset(), name="withheld")  # from new pods
    keeps: dict[str, int] = field(default_factory=dict)  # the replicas that serve on, by device
    changed: frozenset[str] = frozenset()  # under this request
    # The request was used for resets that went ahead of a change.
    resets_first: bool = field(default=False, name="ahead")
    quarantined_before: frozenset[str] = field(default=frozenset(), name="keptOut")


class AllocatedDevice(Model, frozen=True):
    """One device that the scheduler has given to a claim."""

    request: str
    pool: str
    name: str
    admin: bool = False  # other claims may have it too
    id: str = ""  # by which it is still known when its GPU cannot name its devices


class Claim(Model, frozen=True):
    """A ResourceClaim that has some of this node's devices."""

    key: str  # namespace/name
    devices: tuple[AllocatedDevice, ...] = field(name="picks")
    pods: dict[str, str] = field(default_factory=dict)  # by UID, as when it was prepared
    boot_id: str = ""  # the boot that it was prepared in
    pod_claim_name: str = ""  # its pod's name for it, if it was made from a template


class Checkpoint(Model, frozen=True):
    """The content of state.json."""

    request: Request | None = None  # the last one that was served
    identities: dict[str, Identity] = field(default_factory=dict)  # by PCI address
    # These two are by probe target. A fault stays open until a probe as deep has cleared it.
    records: dict[str, HealthRecord] = field(default_factory=dict, name="proofs")
    faults: dict[str, CheckResult] = field(default_factory=dict)
    applied: AppliedState = AppliedState()
    disruption: DisruptionState = DisruptionState()
    listed: frozenset[str] = frozenset()  # resources that the kubelet may still count devices of
    remediation: RemediationState = field(default=RemediationState(), name="book")
    dra: DraSupport | None = None  # the API server's
    claims: dict[str, Claim] = field(default_factory=dict)  # by UID
    unstarted: frozenset[str] = frozenset()  # the kubelet's ids whose new pod has yet to start


def to_stored(
    checkpoint: Checkpoint, order: Literal["deterministic"] | None = None
) -> dict[str, Any]:
    """Return a checkpoint as format 1 has it: with `applied` and `disruption` in one object."""
    stored: dict[str, Any] = msgspec.to_builtins(checkpoint, order=order)
    if course := stored.pop("applied", {}) | stored.pop("disruption", {}):
        stored["course"] = course
    return stored


def from_stored(stored: dict[str, Any]) -> Checkpoint:
    """Undo `to_stored`. Raises msgspec.ValidationError."""
    course = stored.get("course", {})
    return msgspec.convert(stored | {"applied": course, "disruption": course}, Checkpoint)


class _File(Model, frozen=True):
    format: int
    memory: msgspec.Raw


def load(path: Path) -> tuple[Checkpoint, str]:
    """Return a file's checkpoint, and a warning. An unusable file is set aside, not overwritten."""
    try:
        file = msgspec.json.decode(path.read_bytes(), type=_File)
        if file.format == FORMAT:
            return from_stored(msgspec.json.decode(file.memory, type=dict)), ""
        cause = f"it has format {file.format}, and this version reads {FORMAT}"
    except FileNotFoundError:
        return Checkpoint(), ""
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = str(error)
    warning = f"{path} could not be used ({cause})"
    with contextlib.suppress(OSError):
        warning += f", and was kept as {path.replace(path.with_suffix('.unused'))}"
    return Checkpoint(), warning


def save(path: Path, checkpoint: Checkpoint) -> None:
    replace_file(path, msgspec.json.encode({"format": FORMAT, "memory": to_stored(checkpoint)}))


def _has_other_format(path: Path) -> bool:
    """Whether the file is whole, and was written by a release with another format."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=_File).format != FORMAT
    except (OSError, ValueError, msgspec.DecodeError):
        return False


class CheckpointStore:
    """Keeps the checkpoint in two files, so that losing either of them loses nothing.

    The backup is read only if state.json is lost: earlier releases write state.json alone.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self._backup = folder / "state.backup.json"
        self._saved = Checkpoint()
        self._versions: list[tuple[int, int, int]] = []  # of the files, when both held `_saved`

    def load(self) -> tuple[Checkpoint, str]:
        """Return the checkpoint, and a warning."""
        is_newer_format = _has_other_format(self.path)
        checkpoint, warning = load(self.path)
        backup, _ = load(self._backup)
        if checkpoint != Checkpoint() or backup == Checkpoint() or is_newer_format:
            if checkpoint == backup:
                self._saved, self._versions = checkpoint, self._stat()
            return checkpoint, warning and f"{warning}; every GPU is proven afresh"
        log.warning("%s is lost, so %s is used", self.path, self._backup)
        return backup, warning and f"{warning}; its backup was used, and nothing is lost"

    def is_saved(self, checkpoint: Checkpoint) -> bool:
        """Whether both files hold this checkpoint, and neither was removed or damaged since."""
        unchanged = len(self._versions) == 2 and self._stat() == self._versions
        return unchanged and checkpoint == self._saved

    def save(self, checkpoint: Checkpoint) -> str:
        """Write one file, and the other once that is on disk. Return any error. It blocks."""
        self._versions = []
        try:
            save(self.path, checkpoint)
            save(self._backup, checkpoint)
        except OSError as error:
            return f"cannot write {self.path}: {error.strerror}"
        self._saved, self._versions = checkpoint, self._stat()
        return ""

    def _stat(self) -> list[tuple[int, int, int]]:
        try:
            files = [path.stat() for path in (self.path, self._backup)]
        except OSError:
            return []
        return [(file.st_ino, file.st_mtime_ns, file.st_size) for file in files]
