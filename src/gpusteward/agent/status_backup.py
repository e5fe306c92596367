"""Copies the checkpoint into the GPUNode's status, and restores a lost one from there. No I/O.

That copy serves an agent whose state folder has been wiped. It has nothing that changes while the
node is idle, so it causes no writes of its own.
"""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from gpusteward.agent.checkpoint import (
    AppliedConfig,
    AppliedState,
    Checkpoint,
    Identity,
    Request,
    from_stored,
    to_stored,
)
from gpusteward.agent.plan.pause import with_settings_of
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUStatus, NodeSpec, NodeStatus

log = logging.getLogger(__name__)


class _Copy(Model, frozen=True):
    """All that the rest of the status does not say. Nothing in it grows with replicas."""

    state: dict[str, Any]  # part of a checkpoint, as it is stored
    settings: NodeSpec = NodeSpec()  # only those that a pause holds back
    setups: dict[str, str] = msgspec.field(default_factory=dict)  # of the GPUs in service


def encode(checkpoint: Checkpoint) -> str:
    """Return the value of `status.checkpoint`."""
    applied, request = checkpoint.applied, checkpoint.request
    part = Checkpoint(
        faults=checkpoint.faults,
        applied=AppliedState(
            reached=applied.reached,
            begun=applied.begun,
            refused=applied.refused,
            before_trial=applied.before_trial,
            mixed=applied.mixed,
            resource_names=applied.resource_names,
        ),
        remediation=replace(checkpoint.remediation, events=(), checks=None),
        dra=checkpoint.dra,
        claims=checkpoint.claims,
    )
    copy = _Copy(
        to_stored(part, order="deterministic"),
        with_settings_of(request.spec, NodeSpec()) if request else NodeSpec(),
        {address: config.setup for address, config in applied.gpus.items()},
    )
    return msgspec.json.encode(copy, order="deterministic").decode()


def recover(status: NodeStatus, request: Request, boot_id: str) -> Checkpoint | None:
    """Return the checkpoint that a status holds, if any. `request` is the latest.

    One from another boot may be that of another machine with this name, so its GPUs are not
    expected here. Their records go by UUID, and what they served as counts only for a GPU that is
    found at that address and set up alike.
    """
    if not status.checkpoint:
        return None
    try:
        copy = msgspec.json.decode(status.checkpoint, type=_Copy)
        part = from_stored(copy.state)
        # Records go by UUID, which a GPU that is off the bus cannot tell.
        identities = {
            g.address: _identity(g, status.boot_id) for g in status.gpus if not g.pci.parent
        }
    except (ValueError, msgspec.DecodeError) as error:
        log.warning("the checkpoint in the GPUNode's status cannot be used: %s", error)
        return None
    log.warning("no state is on disk, so that in the GPUNode's status is used")
    checkpoint = replace(
        part,
        request=replace(request, spec=with_settings_of(copy.settings, request.spec)),
        applied=replace(part.applied, gpus=_applied_configs(status, copy.setups)),
        remediation=replace(part.remediation, events=status.news, checks=copy.settings.checks),
    )
    if status.boot_id != boot_id:
        return checkpoint
    applied = replace(
        checkpoint.applied, rebound=frozenset(g.address for g in status.gpus if g.claimed)
    )
    return replace(checkpoint, identities=identities, applied=applied)


def _applied_configs(status: NodeStatus, setups: Mapping[str, str]) -> dict[str, AppliedConfig]:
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
        devices={id: resource for id, (resource, *_) in names.items()},
        mixed_names={id: by_size[0] for id, (_, *by_size) in names.items() if by_size},
        former_uuid=gpu.former_uuid,
    )
