"""What keeps a GPU out whatever a probe would say: a drain, a quarantine, or its driver. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec import structs

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.health.attempts import is_on_probation
from gpusteward.agent.health.escalation import NEEDING_REPLACEMENT
from gpusteward.agent.health.state import GpuRemediation, RemediationState, record_key
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, fingerprint
from gpusteward.api.meta import timestamp_at
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Check, Healing
from gpusteward.api.profile import CONTAINER
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked


@dataclass(frozen=True)
class HealthOverrides:
    """The verdicts that stand against one GPU without a probe."""

    kept_out: CheckResult | None = None  # it is drained or quarantined
    driver: CheckResult | None = None  # its driver's pod is not as it should be
    logged_error: CheckResult | None = None

    @property
    def for_vfs(self) -> CheckResult | None:
        """Return what stands against the GPU's VFs too."""
        quarantined = self.kept_out and self.kept_out.reason == reasons.QUARANTINED
        return self.kept_out if quarantined else self.logged_error

    def over(self, problem: CheckResult | None) -> CheckResult | None:
        """Return the verdict that counts, given a target's own: the one to put right first."""
        failed_at = problem.depth if problem and problem.result == "Fault" else None
        lost = problem if failed_at == "bus" else None
        bad_nodes = problem if failed_at == "nodes" else None
        return self.kept_out or lost or self.driver or bad_nodes or self.logged_error or problem


def collect(
    node: NodeState, state: RemediationState, spec: NodeSpec, node_name: str
) -> dict[str, HealthOverrides]:
    """Return each GPU's overrides, by address."""
    direct = {
        gpu.address: HealthOverrides(
            _kept_out(gpu, state, spec, node_name),
            _driver_problem(gpu, node, spec),
            state.of(gpu).logged_error,
        )
        for gpu in node.gpus
    }
    overrides = dict(direct)
    for gpu in node.gpus:  # The kernel logs an error for a PF, and its VFs go down with it.
        if cause := direct.get(gpu.pci.parent, HealthOverrides()).for_vfs:
            message = f"its physical function {gpu.pci.parent}: {cause.message}"
            inherited = fault(cause.depth, cause.reason, message)
            overrides[gpu.address] = replace(direct[gpu.address], logged_error=inherited)
    return overrides


def apply(
    node: NodeState,
    overrides: Mapping[str, HealthOverrides],
    leaked: Mapping[str, CheckResult],
    checks: Sequence[Check],
) -> NodeState:
    """Make the overrides the problems of the probe targets, and add the administrator's checks.

    Either changes a target's fingerprint, which voids its verdict. `leaked` is by device id.
    """
    # The GPUs of one IOMMU group are one target, and what stands against one of them counts.
    verdicts = {
        target.key: verdict
        for gpu, target in node.all_targets()
        if (verdict := overrides[gpu.address].over(target.problem or leaked.get(target.key)))
        if verdict != target.problem
    }

    def overridden(gpu: Gpu) -> Gpu:
        vendor = gpu.vendor.name
        for_vendor = (check for check in checks if vendor in (check.vendors or [vendor]))
        due = tuple(for_vendor) if gpu.driver_mode == CONTAINER else ()
        targets = (_overridden(t, verdicts.get(t.key), due) for t in gpu.probe_targets)
        return replace(gpu, probe_targets=tuple(targets), config=replace(gpu.config, checks=due))

    return replace(node, gpus=tuple(map(overridden, node.gpus))) if verdicts or checks else node


def with_quarantines(
    records: Mapping[str, HealthRecord], node: NodeState, state: RemediationState, node_name: str
) -> dict[str, HealthRecord]:
    """Return the records to offer by. A GPU on probation is still probed, but is not offered."""
    result = dict(records)
    for gpu, target in node.all_targets():
        remediation, record = state.of(gpu), records.get(target.key)
        if remediation.quarantine and record and gpu.address not in state.drained:
            verdict = _quarantine(gpu, remediation, node_name)
            since = timestamp_at(remediation.quarantined_at)
            result[target.key] = structs.replace(record, verdict=verdict, since=since)
    return result


def _overridden(
    target: ProbeTarget, verdict: CheckResult | None, checks: Sequence[Check]
) -> ProbeTarget:
    if verdict:
        return replace(target, fingerprint=fingerprint(verdict), problem=verdict)
    if checks and target.fingerprint:
        return replace(target, fingerprint=fingerprint(target.fingerprint, checks))
    return target


def _kept_out(
    gpu: Gpu, state: RemediationState, spec: NodeSpec, node_name: str
) -> CheckResult | None:
    record = state.of(gpu)
    if gpu.address in state.drained:
        # A failing GPU is drained before it is replaced, so the drain must not hide the fault.
        for cause in (gpu.problem, record.logged_error):
            if cause and cause.reason in NEEDING_REPLACEMENT:
                return fault(cause.depth, cause.reason, f"{cause.message}; it is drained")
        message = f"it is drained for maintenance; {_release_hint(gpu, node_name)}"
        return unchecked("bus", reasons.DRAINED, message)
    if record.quarantine and not is_on_probation(record, spec.healing or Healing()):
        return _quarantine(gpu, record, node_name)
    return None


def _quarantine(gpu: Gpu, record: GpuRemediation, node_name: str) -> CheckResult:
    message = f"{record.quarantine}; {_release_hint(gpu, node_name)}"
    return fault("bus", reasons.QUARANTINED, message)


def _release_hint(gpu: Gpu, node_name: str) -> str:
    return f"`gpusteward release {node_name} --gpu {record_key(gpu)}` puts it back"


def _driver_problem(gpu: Gpu, node: NodeState, spec: NodeSpec) -> CheckResult | None:
    """Say what is wrong with the pod that brings a GPU's driver.

    Modules and device nodes outlive that pod, but its daemons and libraries do not.
    """
    installation = node.installations.get(gpu.vendor.name)
    if installation is None or installation.on_host or is_vfio(gpu.function.driver):
        return None
    for operand in spec.operands:
        is_driver = operand.role == "Driver" and operand.concerns(gpu.vendor.name)
        if not (is_driver and operand.name in spec.deployed):
            continue
        build = next((build for build in spec.builds if build.operand == operand.name), None)
        if not installation.ready and build and build.stalled:
            return unchecked("bus", reasons.STALLED, f"operand {operand.name}: {build.stalled}")
        if not installation.ready:
            message = f"the pod of operand {operand.name} has not started its driver"
            return unchecked("bus", reasons.NOT_READY, message)
        if build and installation.version and not build.describes(installation.version):
            message = f"version {installation.version} is loaded, and {build.version} is wanted"
            return unchecked("bus", reasons.WRONG_VERSION, message)
    return None
