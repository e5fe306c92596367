"""Lays over the picture what keeps a GPU out whatever a probe would say. No I/O."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from gpusteward.agent.health.attempts import is_on_probation
from gpusteward.agent.health.escalation import NEEDING_REPLACEMENT
from gpusteward.agent.health.state import GpuRemediation
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, digest
from gpusteward.api.gpu_ids import named_gpu
from gpusteward.api.node import NodeSpec
from gpusteward.api.policy import Healing
from gpusteward.api.profile import CONTAINER
from gpusteward.host.vfio import is_vfio
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked


@dataclass(frozen=True)
class Bars:
    """What stands against one GPU."""

    decided: CheckResult | None = None  # it is drained or quarantined
    driver: CheckResult | None = None
    incident: CheckResult | None = None

    @property
    def hereditary(self) -> CheckResult | None:
        """Return what stands against its VFs too."""
        quarantined = self.decided and self.decided.reason == reasons.QUARANTINED
        return self.decided if quarantined else self.incident

    def against(self, own: CheckResult | None) -> CheckResult | None:
        """Return the finding that counts. What must be put right first comes first."""
        is_fault = own is not None and own.result == "Fault"
        lost = own if is_fault and own and own.depth == "bus" else None
        nodes = own if is_fault and own and own.depth == "nodes" else None
        return self.decided or lost or self.driver or nodes or self.incident or own


def case_key(card: Gpu) -> str:
    return card.gpu.uuid or card.address


def named(cards: Collection[Gpu], id: str) -> list[Gpu]:
    """Return the GPU that an administrator means, if the id fits exactly one."""
    gpu = named_gpu(id, [card.described() for card in cards])
    return [card for card in cards if gpu and card.address == gpu.address]


def bars_of(
    card: Gpu, case: GpuRemediation, picture: NodeState, spec: NodeSpec, node: str, *, drained: bool
) -> Bars:
    decided = None
    if drained:
        message = f"it is drained for maintenance; {_release_hint(card, node)}"
        causes = (card.gpu.problem, case.incident)
        worn = next((c for c in causes if c and c.reason in NEEDING_REPLACEMENT), None)
        if worn:  # a drain is how such a card is made ready to be pulled, and must not hide why
            decided = fault(worn.depth, worn.reason, f"{worn.message}; it is drained")
        else:
            decided = unchecked("bus", reasons.DRAINED, message)
    elif case.quarantine and not is_on_probation(case, spec.healing or Healing()):
        decided = quarantine_of(card, case, node)
    return Bars(decided, _of_driver(card, picture, spec), case.incident)


def quarantine_of(card: Gpu, case: GpuRemediation, node: str) -> CheckResult:
    return fault("bus", reasons.QUARANTINED, f"{case.quarantine}; {_release_hint(card, node)}")


def _release_hint(card: Gpu, node: str) -> str:
    return f"`gpusteward release {node} --gpu {case_key(card)}` puts it back"


def inherited(bars: Mapping[str, Bars], picture: NodeState) -> dict[str, Bars]:
    """The kernel logs an error for a physical function, and its VFs go down with it."""
    found = dict(bars)
    for card in picture.cards:
        if cause := bars.get(card.wiring.parent, Bars()).hereditary:
            message = f"its physical function {card.wiring.parent}: {cause.message}"
            theirs = fault(cause.depth, cause.reason, message)
            found[card.address] = replace(bars[card.address], incident=theirs)
    return found


def barred(
    picture: NodeState,
    bars: Mapping[str, Bars],
    leftovers: Mapping[str, CheckResult],
    spec: NodeSpec,
) -> NodeState:
    """`bars` is by address, and `leftovers` by subject."""
    # The GPUs of one IOMMU group are one subject, and what bars one of them bars it.
    verdicts = {
        subject.key: verdict
        for card, subject in picture.subjects()
        if (verdict := bars[card.address].against(subject.problem or leftovers.get(subject.key)))
        if verdict != subject.problem
    }

    def marked(card: Gpu) -> Gpu:
        checks = tuple(
            each
            for each in spec.checks
            if card.gpu.driver_mode == CONTAINER
            and card.vendor.name in (each.vendors or [card.vendor.name])
        )
        subjects = (_marked(each, verdicts.get(each.key), checks) for each in card.subjects)
        return replace(card, subjects=tuple(subjects), checks=checks)

    return replace(picture, cards=tuple(map(marked, picture.cards)))


def _marked(
    subject: ProbeTarget, verdict: CheckResult | None, checks: Iterable[object]
) -> ProbeTarget:
    if verdict:
        return replace(subject, fingerprint=digest(verdict), problem=verdict)
    if checks and subject.fingerprint:
        return replace(subject, fingerprint=digest(subject.fingerprint, checks))
    return subject


def _of_driver(card: Gpu, picture: NodeState, spec: NodeSpec) -> CheckResult | None:
    """Modules and nodes outlive a driver's pod, but its daemons and libraries do not."""
    installation = picture.installations.get(card.vendor.name)
    if installation is None or installation.on_host or is_vfio(card.gpu.function.driver):
        return None
    for operand in spec.operands:
        if operand.role != "Driver" or not operand.concerns(card.vendor.name):
            continue
        if operand.name not in spec.deployed:
            continue
        build = next((each for each in spec.builds if each.operand == operand.name), None)
        if not installation.ready and build and build.stalled:
            return unchecked("bus", reasons.STALLED, f"operand {operand.name}: {build.stalled}")
        if not installation.ready:
            message = f"the pod of operand {operand.name} has not started its driver"
            return unchecked("bus", reasons.NOT_READY, message)
        if build and installation.version and not build.describes(installation.version):
            message = f"version {installation.version} is loaded, and {build.version} is wanted"
            return unchecked("bus", reasons.WRONG_VERSION, message)
    return None
