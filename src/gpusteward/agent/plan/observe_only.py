"""The GPUs as `observeOnly` checks them: as they are, whatever the request asks for. No I/O."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from gpusteward.agent.checkpoint import Course
from gpusteward.agent.devices.replicas import held_devices, slots_among
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, digest
from gpusteward.agent.plan.assign import Assignment
from gpusteward.agent.plan.inputs import Target
from gpusteward.api.names import MODEL_PREFIX
from gpusteward.api.profile import CONTAINER
from gpusteward.kubelet.podresources import KubeletView
from gpusteward.vendors.check_result import proven

_NOT_OPENED = proven("nodes", "its nodes are right; it is not opened, as a VM may be starting")


def as_found(planned: Assignment, course: Course) -> Assignment:
    """Keep the plan, which is only reported, and the course from before it was made."""
    found, targets = planned.found, planned.plan.targets
    labels = found.labels and {
        key: value for key, value in found.labels.items() if key.startswith(MODEL_PREFIX)
    }
    cards = tuple(
        _as_found(replace(card, claimed=card.address in course.claimed), targets[card.address])
        for card in found.cards
    )
    warnings = (*planned.plan.warnings, *found.warnings)
    picture = replace(found, cards=cards, labels=labels, warnings=warnings)
    return replace(planned, picture=picture, course=course)


def _as_found(card: Gpu, target: Target) -> Gpu:
    gpu = card.gpu
    if target.excluded or (target.unreported and (card.wiring.vfs or card.wiring.parent)):
        return replace(card, subjects=(), left_alone=target.why_not)
    if gpu.driver_mode == CONTAINER:
        return replace(card, mode=CONTAINER, in_service=True)
    if not (gpu.devices or gpu.problem):
        return replace(card, subjects=(), left_alone="it has no device for VMs")
    subjects = tuple(map(_unopened, card.subjects))
    return replace(card, mode=gpu.driver_mode, in_service=True, subjects=subjects)


def _unopened(subject: ProbeTarget) -> ProbeTarget:
    """Pass a VM's device on the cheap checks, under a fingerprint that no probe's proof has."""
    if subject.problem or not subject.fingerprint:
        return subject
    return replace(
        subject, fingerprint=digest(subject.fingerprint, "unopened"), problem=_NOT_OPENED
    )


def devices_in_use(picture: NodeState, kubelet: KubeletView) -> set[str]:
    """Return the ids of the devices that pods have, or may have for all that the kubelet says."""
    known = {slot.id for card in picture.cards for slot in slots_among(card, kubelet.holders)}
    unknown = {id: each.resource for id, each in kubelet.holders.items() if id not in known}
    doubtful = (
        subject.key
        for card, subject in picture.subjects()
        if kubelet.silent or _may_be_among(card, unknown, kubelet.other_drivers)
    )
    return held_devices(picture, kubelet.holders).union(doubtful)


def _may_be_among(card: Gpu, unknown: Mapping[str, str], dra_drivers: Collection[str]) -> bool:
    """`unknown` has the resource of each held id that names no GPU."""
    vendor = card.vendor.name
    resources = (resource.partition("/") for resource in unknown.values())
    return card.vendor.dra_driver in dra_drivers or any(
        vendor in domain and name.startswith(("gpu", "mig")) for domain, _, name in resources
    )
