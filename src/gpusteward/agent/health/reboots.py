"""The one reboot that a change may need, and what any reboot does to the records. No I/O."""

from collections.abc import Mapping

from msgspec.structs import replace

from gpusteward.agent.health.state import GpuRemediation, PendingReboot, RemediationState
from gpusteward.agent.model import NodeState
from gpusteward.agent.plan.planner import Plan
from gpusteward.api.meta import parse_duration
from gpusteward.api.policy import Healing

_SHUTDOWN_TIMEOUT = 10  # times healing.stallAfter


def after_boot(state: RemediationState, boot_id: str) -> RemediationState:
    """Return the state less all that held only for an earlier boot."""
    return replace(
        state,
        boot_id=boot_id,
        log_cursor=state.cursor_in(boot_id),
        gpus={key: _record_after_boot(record) for key, record in state.gpus.items()},
        pending_reboots={
            address: replace(pending, done=pending.done or state.is_rebooting)
            for address, pending in state.pending_reboots.items()
        },
        reboot_asked_at=None,
    )


def requested(state: RemediationState, now: float) -> RemediationState:
    """Return the state once the host has been asked to reboot."""
    pending_reboots = {
        address: replace(pending, requests=pending.requests + 1, requested_at=now)
        for address, pending in state.pending_reboots.items()
    }
    return replace(state, reboot_asked_at=now, pending_reboots=pending_reboots)


def is_overdue(asked_at: float, rules: Healing, now: float) -> bool:
    """Whether the host has had long enough to go down."""
    return abs(now - asked_at) > _SHUTDOWN_TIMEOUT * parse_duration(rules.stall_after)


def still_needed(
    pending: Mapping[str, PendingReboot], node: NodeState, plan: Plan
) -> dict[str, PendingReboot]:
    """Drop each pending reboot whose GPU's own driver shows that nothing is left to change."""
    described = {gpu.address for gpu in node.gpus if gpu.usable_memory_mib and not node.stale}
    settled = described - plan.touched
    return {address: reboot for address, reboot in pending.items() if address not in settled}


def is_due(pending: PendingReboot, rules: Healing, now: float) -> bool:
    allowed = rules.reboot and not pending.done and pending.requests < rules.attempts
    return allowed and rules.retry_policy.is_due(pending.retry, now)


def _record_after_boot(record: GpuRemediation) -> GpuRemediation:
    """Forget the attempts to mend nodes, which each boot makes anew, and the kernel's errors.

    An unfinished reset counts as an attempt from now on: it may have crashed the host.
    """
    return replace(
        record,
        logged_error=None,
        pending_action=None,
        attempts={action: n for action, n in record.attempts.items() if action != "MendNodes"},
        tried_at=record.tried_at if record.failure else 0.0,  # one that worked delays no later one
        unfinished_resets=0,
    )
