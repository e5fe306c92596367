"""Puts what the hardware cannot tell again into the GPUNode's status, and reads it back. No I/O.

That copy serves an agent whose state folder has been wiped. It has nothing that changes while the
node is idle, so it causes no writes of its own.
"""

import logging

import msgspec
from msgspec.structs import replace

from gpusteward.agent.checkpoint import AppliedConfig, Checkpoint, Course, Identity, Request
from gpusteward.agent.plan.pause import with_settings_of
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUStatus, NodeSpec, NodeStatus

log = logging.getLogger(__name__)


class _Copy(Model, frozen=True):
    """All that the rest of the status does not say. Nothing in it grows with replicas."""

    state: Checkpoint
    settings: NodeSpec = NodeSpec()  # only those that a pause holds back
    setups: dict[str, str] = msgspec.field(default_factory=dict)  # of the served GPUs, by address


def encode(state: Checkpoint) -> str:
    """Return the value of `status.checkpoint`."""
    course = Course(
        reached=state.course.reached,
        begun=state.course.begun,
        refused=state.course.refused,
        before_trial=state.course.before_trial,
        mixed=state.course.mixed,
        resource_names=state.course.resource_names,
    )
    book = replace(state.book, news=(), checks=None)
    copy = _Copy(
        Checkpoint(
            faults=state.faults, course=course, book=book, dra=state.dra, claims=state.claims
        ),
        with_settings_of(state.request.spec, NodeSpec()) if state.request else NodeSpec(),
        {address: service.setup for address, service in state.course.served.items()},
    )
    return msgspec.json.encode(copy, order="deterministic").decode()


def recover(status: NodeStatus, request: Request, boot_id: str) -> Checkpoint | None:
    """Return the state that a status holds, if any. `request` is the latest.

    One from another boot may be that of another machine with this name, so its GPUs are not
    expected here. Their records go by UUID, and what they served as counts only for a GPU that is
    found at that address and set up alike.
    """
    if not status.checkpoint:
        return None
    try:
        copy = msgspec.json.decode(status.checkpoint, type=_Copy)
        # Records go by UUID, which a GPU that is off the bus cannot tell.
        identities = {
            gpu.address: _identity(gpu, status.boot_id) for gpu in status.gpus if not gpu.pci.parent
        }
    except (ValueError, msgspec.DecodeError) as error:
        log.warning("the checkpoint in the GPUNode's status cannot be used: %s", error)
        return None
    log.warning("no state is on disk, so that in the GPUNode's status is used")
    state = replace(
        copy.state,
        request=replace(request, spec=with_settings_of(copy.settings, request.spec)),
        course=replace(copy.state.course, served=_served(status, copy.setups)),
        book=replace(copy.state.book, news=status.news, checks=copy.settings.checks),
    )
    if status.boot_id != boot_id:
        return state
    claimed = frozenset(gpu.address for gpu in status.gpus if gpu.claimed)
    return replace(state, identities=identities, course=replace(state.course, claimed=claimed))


def _served(status: NodeStatus, setups: dict[str, str]) -> dict[str, AppliedConfig]:
    return {
        gpu.address: AppliedConfig(
            gpu.mode,
            setups[gpu.address],
            shares={device.id: device.share for device in gpu.devices if not device.selector},
            naming=gpu.naming,
            merged=gpu.merged,
            allocation=gpu.allocation,
            on_demand=gpu.on_demand,
        )
        for gpu in status.gpus
        if gpu.address in setups and gpu.mode
    }


def _identity(gpu: GPUStatus, boot_id: str) -> Identity:
    names = {device.id: device.names for device in gpu.devices if device.names}
    return Identity(
        vendor=gpu.vendor,
        boot_id=boot_id,
        device_id=int(gpu.device_id, 16) if gpu.device_id else None,
        uuid=gpu.uuid,
        model=gpu.model,
        layout=gpu.layout if gpu.in_service else "",
        devices={device_id: own[0] for device_id, own in names.items()},
        mixed_names={device_id: own[1] for device_id, own in names.items() if own[1:]},
        former_uuid=gpu.former_uuid,
    )
