"""What is stored about faults and repairs. Times are on the wall clock, to outlast a reboot."""

from msgspec import field

from gpusteward.agent.model import Gpu
from gpusteward.api.health import GpuEvent, RepairAction
from gpusteward.api.meta import Model
from gpusteward.api.policy import Checks
from gpusteward.retry import Retry
from gpusteward.vendors.check_result import CheckResult


class GpuRemediation(Model, frozen=True):
    """One GPU's record, from its first failure until it has been healthy for long enough."""

    failure: CheckResult | None = field(default=None, name="trouble")  # None once it passes again
    since: float = 0.0  # when the failure began, or ended
    # From the kernel's log. It is kept, since no probe would find it again.
    logged_error: CheckResult | None = field(default=None, name="incident")
    pending_action: RepairAction | None = field(default=None, name="order")  # chosen, not begun
    attempts: dict[str, int] = field(default_factory=dict)  # by repair action
    tried_at: float = 0.0
    error: str = ""  # why the last attempt failed, if it said
    flaps: int = 0
    counted: bool = False  # the present failure is among the flaps
    quarantine: str = ""  # why it is kept out
    quarantined_at: float = 0.0
    quarantines: int = 0  # and relapses in them; each doubles the probation
    passing_since: float | None = None  # while it is on probation
    # Of the attempts, those at failures that have ended. They do not count against the limit.
    worked: dict[str, int] = field(default_factory=dict)
    unfinished_resets: int = 0  # begun in this boot, with no result seen: the agent died in them
    last_reason: str = ""  # of the failure that has ended
    helped: bool = False  # it ended after a repair that disrupts

    @property
    def reason(self) -> str:
        return self.failure.reason if self.failure else self.last_reason

    @property
    def retry(self) -> Retry:
        return Retry(sum(self.attempts.values()), self.tried_at, self.error)


class PendingReboot(Model, frozen=True):
    """A reboot that a change to one GPU needs. It is made once."""

    requests: int = 0
    requested_at: float = 0.0
    done: bool = False

    @property
    def retry(self) -> Retry:
        return Retry(self.requests, self.requested_at)


class RemediationState(Model, frozen=True):
    """The records of the node's GPUs, and what has been acted on already."""

    boot_id: str = ""
    log_cursor: int | None = None  # the line of the last GPU error that was read in this boot
    gpus: dict[str, GpuRemediation] = field(default_factory=dict, name="cases")  # by `record_key`
    pending_reboots: dict[str, PendingReboot] = field(default_factory=dict, name="errands")
    reboot_asked_at: float | None = None  # in this boot
    builds: dict[str, str] = field(default_factory=dict)  # that each driver operand last ran
    checks: Checks | None = None  # as they last were
    rollback: str = ""  # the last one that records were cleared for
    # The maintenance requests that have been acted on.
    drained: frozenset[str] = frozenset()
    released: tuple[str, ...] = ()
    revalidate: str = ""
    events: tuple[GpuEvent, ...] = field(default=(), name="news")

    def of(self, gpu: Gpu) -> GpuRemediation:
        return self.gpus.get(record_key(gpu), _CLEAN)

    @property
    def is_rebooting(self) -> bool:
        return self.reboot_asked_at is not None

    def cursor_in(self, boot_id: str) -> int | None:
        """Return where to go on in the kernel's log. None if the agent has never read one here."""
        if boot_id == self.boot_id:
            return self.log_cursor
        return -1 if self.boot_id else None


_CLEAN = GpuRemediation()


def record_key(gpu: Gpu) -> str:
    """Return the UUID, so that a replacement starts clean, or else the PCI address."""
    return gpu.uuid or gpu.address
