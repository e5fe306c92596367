"""The one reboot that a change may need, and how long any reboot may take to begin. No I/O."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpusteward.agent.health.state import GpuRemediation, PendingReboot, RemediationState
from gpusteward.agent.plan.assign import Assignment
from gpusteward.api.policy import Healing, seconds

_PATIENCE = 10  # times healing.stallAfter


def after_boot(book: RemediationState, boot_id: str) -> RemediationState:
    """Return the book less all that held only for an earlier boot."""
    made = book.reboot_asked_at is not None
    return replace(
        book,
        boot_id=boot_id,
        log_cursor=-1 if book.boot_id else None,
        cases={key: _case_after_boot(each) for key, each in book.cases.items()},
        errands={
            address: replace(each, done=each.done or made) for address, each in book.errands.items()
        },
        reboot_asked_at=None,
    )


def _case_after_boot(case: GpuRemediation) -> GpuRemediation:
    """Each boot has modules and nodes of its own to mend. A reset may have crashed the host."""
    attempts = {remedy: count for remedy, count in case.attempts.items() if remedy != "MendNodes"}
    tried_at = case.tried_at if case.trouble else 0.0  # a repair that worked delays no later boot's
    return replace(
        case, incident=None, order=None, attempts=attempts, tried_at=tried_at, unfinished_resets=0
    )


def requested(book: RemediationState, now: float) -> RemediationState:
    errands = {
        address: replace(each, requests=each.requests + 1, requested_at=now)
        for address, each in book.errands.items()
    }
    return replace(book, reboot_asked_at=now, errands=errands)


def is_overdue(asked_at: float, rules: Healing, now: float) -> bool:
    return abs(now - asked_at) > _PATIENCE * seconds(rules.stall_after)


def open_errands(errands: Mapping[str, PendingReboot], now: Assignment) -> dict[str, PendingReboot]:
    """An errand ends only when the GPU's own driver shows that nothing is left to change."""
    settled = {
        card.address
        for card in now.found.cards
        if card.gpu.usable_memory_mib
        and card.address not in now.plan.touched
        and not now.found.stale
    }
    return {address: each for address, each in errands.items() if address not in settled}


def is_due(errand: PendingReboot, rules: Healing, now: float) -> bool:
    resting = 0 <= now - errand.requested_at < rules.retry_policy.delay(errand.requests)
    return rules.reboot and not (errand.done or resting) and errand.requests < rules.attempts
