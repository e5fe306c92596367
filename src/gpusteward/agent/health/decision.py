"""The health part of a pass: from errors and probe results to verdicts and repairs. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from gpusteward.agent.checkpoint import HealthRecord, Records
from gpusteward.agent.health import errors, maintenance, overrides, remediation, verdicts
from gpusteward.agent.health.state import RemediationState
from gpusteward.agent.model import NodeState
from gpusteward.agent.observed import Observed
from gpusteward.agent.plan.planner import Plan
from gpusteward.agent.state import AgentState, RemediationTimers
from gpusteward.api.node import NodeSpec
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.check_result import CheckResult, unchecked

_PARTITION_TRIES = 3  # before a GPU whose claims' partitions cannot be changed is withdrawn


@dataclass(frozen=True)
class Health:
    """The GPUs' health after one pass."""

    node: NodeState  # with the overrides as the problems of its probe targets
    effective: Records  # to offer by: `records`, with a quarantine in place of a pass
    records: dict[str, HealthRecord]  # these three are as in Checkpoint
    faults: dict[str, CheckResult]
    remediation: RemediationState
    timers: RemediationTimers
    # What the loop has to know.
    void: Collection[str] = ()  # the probe targets whose running probes count no longer
    rediscover: Collection[str] = ()  # vendors
    logged_errors: Sequence[HealthEvent] = ()
    released: Collection[str] = ()  # the devices whose leaked processes are to be forgotten
    warnings: Sequence[str] = ()


def update_health(
    node: NodeState, plan: Plan, spec: NodeSpec, observed: Observed, state: AgentState
) -> Health:
    """Enter what has happened since the last pass, reach the verdicts, and choose the repairs."""
    stored, timers = state.checkpoint.remediation, state.timers
    if not (node.boot_id and node.gpus):  # The records are kept for when the GPUs show again.
        records, faults = verdicts.update(node, state.checkpoint, observed, (), {})
        return Health(node, records, records, faults, stored, timers)

    stored = remediation.follow_gpus(stored, node)
    logged = errors.record_logged_errors(stored, node, spec, observed, timers.quiet_until)
    stored, repaired = errors.record_step_results(logged.state, node, observed)
    requested = maintenance.apply_requests(stored, node, spec.orders, observed)
    stored, undone = maintenance.forget_undone_causes(requested.state, node, plan, spec, observed)
    recheck = logged.recheck | repaired | requested.recheck | undone
    timers = replace(timers, quiet_until=logged.quiet_until)

    released = {device.id for gpu in requested.released for device in gpu.devices}
    leaked = {id: verdict for id, verdict in observed.leaked.items() if id not in released}
    by_address = overrides.collect(node, stored, spec, observed.node_name)
    node = overrides.apply(node, by_address, leaked, spec.checks)
    void = {target.key for gpu in node.at(recheck.gpus) for target in gpu.probe_targets}
    partition_failures = {
        address: unchecked("driver", "CarvingFailed", retry.error)
        for address, retry in state.retries.partitions.items()
        if retry.failures >= _PARTITION_TRIES
    }
    records, faults = verdicts.update(node, state.checkpoint, observed, void, partition_failures)

    if not observed.running_steps:
        worst = {
            gpu.address: remediation.gpu_verdict(
                gpu, by_address[gpu.address], records, at_once=bool(stored.of(gpu).quarantine)
            )
            for gpu in node.gpus
        }
        blocker = state.progress.repair_blocker
        stored, timers = remediation.update(
            stored, timers, node, plan, spec, observed, worst, by_address, blocker
        )
    return Health(
        node,
        overrides.with_quarantines(records, node, stored, observed.node_name),
        records,
        faults,
        stored,
        timers,
        void=void,
        rediscover=recheck.vendors,
        logged_errors=logged.counted,
        released=released,
        warnings=(observed.kernel_log.warning, *requested.warnings),
    )
