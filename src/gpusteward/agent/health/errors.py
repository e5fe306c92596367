"""Enters the kernel's GPU errors, and the results of repairs, into the GPUs' records. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpusteward.agent.health import attempts
from gpusteward.agent.health.escalation import NEEDING_RESET, repair_begun_by
from gpusteward.agent.health.events import RemediationEditor
from gpusteward.agent.health.state import GpuRemediation, PendingReboot, RemediationState
from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import Observed
from gpusteward.api.meta import parse_duration
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing
from gpusteward.vendors import reasons
from gpusteward.vendors.abilities import HealthEvent
from gpusteward.vendors.check_result import fault

# No reset, and no new driver, ends these.
_FATAL = (reasons.FATAL_XID, reasons.OFF_BUS, reasons.REMAP_FAILED, reasons.BAD_PAGE_LIMIT)


@dataclass(frozen=True)
class Recheck:
    """What must be looked at again."""

    gpus: frozenset[str] = frozenset()  # the addresses of GPUs whose verdicts are void
    vendors: frozenset[str] = frozenset()  # vendors to discover again

    def __or__(self, other: "Recheck") -> "Recheck":
        return Recheck(self.gpus | other.gpus, self.vendors | other.vendors)

    @staticmethod
    def of(gpu: Gpu) -> "Recheck":
        return Recheck(frozenset([gpu.address]), frozenset([gpu.vendor.name]))


class LoggedErrors(NamedTuple):
    """What the kernel's log has brought in one pass."""

    state: RemediationState
    recheck: Recheck
    counted: Sequence[HealthEvent]  # the errors of managed GPUs, less repeats
    quiet_until: Mapping[str, float]  # as in RemediationTimers


def record_logged_errors(
    state: RemediationState,
    node: NodeState,
    spec: NodeSpec,
    observed: Observed,
    quiet_until: Mapping[str, float],
) -> LoggedErrors:
    """Keep each serious error on its GPU's record. A lesser one only has the GPU checked again."""
    editor = RemediationEditor(replace(state, log_cursor=observed.kernel_log.cursor), observed)
    recheck, counted, quiet_until = Recheck(), [], dict(quiet_until)
    for error in observed.kernel_log.errors:
        gpu = next(iter(node.at([error.address])), None)
        if gpu is None or not (managed := node.managed_on(gpu)):
            continue
        known = editor.get(gpu).logged_error
        if known and known.reason == error.reason == reasons.OFF_BUS:
            continue  # the driver logs one fall in two lines
        counted.append(error)
        editor.emit(gpu, "GPUError", f"has logged an error: {error.message}")
        if error.reason == reasons.DRIVER_RESET:
            recheck |= _record_driver_reset(editor, gpu, spec.healing or Healing())
        record, rediscover = editor.get(gpu), Recheck(vendors=frozenset([gpu.vendor.name]))
        if error.severity == "passing":
            recheck |= rediscover
            # A run of corrected errors must not keep a GPU that works off the list.
            if observed.now.monotonic >= quiet_until.get(gpu.address, 0):
                quiet_until[gpu.address] = observed.now.monotonic + parse_duration(
                    spec.probe_interval
                )
                recheck |= Recheck(gpus=frozenset(other.address for other in managed))
        elif error.severity != "application" and not _is_fatal(record):
            recheck |= rediscover
            # The first error is the cause of those that follow, unless one of them is worse.
            if record.logged_error is None or error.severity == "fatal":
                verdict = fault("driver", error.reason, error.message)
                editor.put(gpu, replace(record, logged_error=verdict))
    return LoggedErrors(editor.state, recheck, counted, quiet_until)


def record_step_results(
    state: RemediationState, node: NodeState, observed: Observed
) -> tuple[RemediationState, Recheck]:
    """Note how each repair has ended, and which steps have turned out to need a reboot."""
    editor, recheck = RemediationEditor(state, observed), Recheck()
    for step, _, error, needs_reboot in observed.step_results:
        if needs_reboot and step.action != "ResetGPU":
            reboots = {step.gpus[0]: PendingReboot()} | editor.state.pending_reboots
            editor.update(pending_reboots=reboots)
        if step.action == "Reboot" and error:
            editor.reboot_failed(node.gpus, error)
        for gpu in node.gpus:
            record, action = editor.get(gpu), repair_begun_by(step, gpu)
            was_tried = step.action in ("MendNodes", "ReloadDriver") and action in record.attempts
            if action == "ResetGPU":
                record = replace(record, unfinished_resets=max(record.unfinished_resets - 1, 0))
                record = record if error else without_logged_error(record)
            if action == "ResetGPU" or was_tried:
                recheck |= Recheck.of(gpu)
                editor.put(gpu, replace(record, error=error if record.failure else ""))
    return editor.state, recheck


def without_logged_error(record: GpuRemediation) -> GpuRemediation:
    """Return the record of a GPU that has been reset. That ends any error that is not fatal."""
    return record if _is_fatal(record) else replace(record, logged_error=None)


def _record_driver_reset(editor: RemediationEditor, gpu: Gpu, rules: Healing) -> Recheck:
    """End the errors before a reset that the driver has made by itself, as one of ours would."""
    record, recheck = editor.get(gpu), Recheck()
    if _is_fatal(record):
        return recheck
    if record.logged_error:
        # It is a failure all the same, so a GPU that keeps having them is quarantined.
        record = attempts.after_verdict(record, record.logged_error, (), rules, editor.now)
        record, recheck = without_logged_error(record), Recheck.of(gpu)
    failure = record.failure
    if record.pending_action == "ResetGPU" and failure and failure.reason in NEEDING_RESET:
        record = replace(record, pending_action=None)
    editor.put(gpu, record)
    return recheck


def _is_fatal(record: GpuRemediation) -> bool:
    return record.logged_error is not None and record.logged_error.reason in _FATAL
