"""Puts what the hardware cannot tell again into the GPUNode's status, and reads it back. No I/O.

That copy serves an agent whose state folder has been wiped. It has nothing that changes while the
node is idle, so it causes no writes of its own.
"""

import logging

import msgspec
from msgspec.structs import replace

from gpusteward.agent.memory import Course, Identity, Memory, Service
from gpusteward.api.node import GPUStatus, NodeStatus

log = logging.getLogger(__name__)


def encode(state: Memory) -> str:
    """Return the value of `status.checkpoint`. The status has the news already."""
    book = replace(state.book, news=(), checks=None)
    kept = Memory(faults=state.faults, book=book, claims=state.claims)
    return msgspec.json.encode(kept, order="deterministic").decode()


def recover(status: NodeStatus, boot_id: str) -> Memory | None:
    """Return the state that a status holds, if any.

    One from another boot may be that of another machine with this name, so its GPUs are not
    expected here. Their records go by UUID, and so do no harm.
    """
    if not status.checkpoint:
        return None
    try:
        state = msgspec.json.decode(status.checkpoint, type=Memory)
        # Records go by UUID, which a GPU that is off the bus cannot tell.
        identities = {
            gpu.address: _identity(gpu, status.boot_id) for gpu in status.gpus if not gpu.pci.parent
        }
    except (ValueError, msgspec.DecodeError) as error:
        log.warning("the checkpoint in the GPUNode's status cannot be used: %s", error)
        return None
    log.warning("no state is on disk, so that in the GPUNode's status is used")
    book = replace(state.book, news=status.news)
    if status.boot_id != boot_id:
        return replace(state, book=book)
    return replace(state, identities=identities, course=_course(status), book=book)


def _course(status: NodeStatus) -> Course:
    """A GPU that is on the bus shows by itself how it is set up."""
    return Course(
        served={
            gpu.address: Service(
                gpu.mode,
                shares={device.id: device.share for device in gpu.devices},
                naming=gpu.naming,
                merged=gpu.merged,
                allocation=gpu.allocation,
                on_demand=gpu.on_demand,
            )
            for gpu in status.gpus
            if gpu.pci.lost and gpu.in_service and gpu.mode
        },
        claimed=frozenset(gpu.address for gpu in status.gpus if gpu.claimed),
    )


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
