"""What is stored about troubles. Times are on the wall clock, as they must outlast a reboot."""

import msgspec

from gpusteward.api.health import GpuEvent, RepairAction
from gpusteward.api.meta import Model
from gpusteward.api.policy import Checks
from gpusteward.vendors.check_result import CheckResult


class GpuRemediation(Model, frozen=True):
    """One GPU's record, from its first trouble until it has been well for long enough."""

    trouble: CheckResult | None = None  # None once it has passed again
    since: float = 0.0  # when the trouble began, or ended
    incident: CheckResult | None = None  # from the kernel's log: no probe would find it again
    order: RepairAction | None = None  # chosen, and not yet begun
    attempts: dict[str, int] = msgspec.field(default_factory=dict)  # by remedy
    tried_at: float = 0.0
    error: str = ""  # why the last attempt failed, if it said
    flaps: int = 0
    counted: bool = False  # the present trouble is among the flaps
    quarantine: str = ""  # why it is kept out
    quarantined_at: float = 0.0
    quarantines: int = 0  # and relapses in them; each doubles the probation
    passing_since: float | None = None  # while it is on probation
    # Of the attempts, those at troubles that have ended. They do not count against the limit.
    worked: dict[str, int] = msgspec.field(default_factory=dict)
    unfinished_resets: int = 0  # begun in this boot, with no outcome seen: the agent died in them
    last_reason: str = ""  # of the trouble that has ended
    helped: bool = False  # it ended after a remedy that disrupts

    @property
    def reason(self) -> str:
        return self.trouble.reason if self.trouble else self.last_reason


class PendingReboot(Model, frozen=True):
    """A reboot that a change to one GPU needs. It is made once."""

    requests: int = 0
    requested_at: float = 0.0
    done: bool = False


class RemediationState(Model, frozen=True):
    boot_id: str = ""
    log_cursor: int | None = None  # the last incident that was read in this boot
    # By UUID, so that a replacement starts clean; by PCI address if the GPU has none.
    cases: dict[str, GpuRemediation] = msgspec.field(default_factory=dict)
    errands: dict[str, PendingReboot] = msgspec.field(default_factory=dict)  # by PCI address
    reboot_asked_at: float | None = None  # in this boot
    builds: dict[str, str] = msgspec.field(default_factory=dict)  # that each operand last ran
    checks: Checks | None = None  # as they last were
    rollback: str = ""  # the last one that records were cleared for
    # The orders that have been acted on.
    drained: frozenset[str] = frozenset()
    released: tuple[str, ...] = ()
    revalidate: str = ""
    news: tuple[GpuEvent, ...] = ()
