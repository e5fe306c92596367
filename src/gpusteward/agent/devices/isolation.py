"""Keeps what one tenant leaves on a device from the next, where the driver must be told to."""

import asyncio
import logging
from collections.abc import Collection

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.api.node import NodeSpec
from gpusteward.api.profile import CONTAINER
from gpusteward.host import pci
from gpusteward.host.base import Host, HostError
from gpusteward.vendors.types import Device

log = logging.getLogger(__name__)


def reconcile(host: Host, picture: NodeState, spec: NodeSpec) -> str:
    """Bring each GPU's isolation of processes to what its sharing needs. Return a warning.

    It blocks. A paused node holds edits back, so there this only restores what a reboot has undone.
    """
    warnings = [_reconcile_gpu(host, card, spec) for card in picture.cards]
    return next(filter(None, warnings), "")


async def clear_for_tenant(
    host: Host, picture: NodeState, spec: NodeSpec, device_ids: Collection[str]
) -> None:
    """Clear the devices that a new pod is about to start on. Await it once their probes have ended.

    It never fails the pod: where clearing fails, the driver isolates the pod's processes instead.
    """
    devices = ((card, d) for card in picture.cards for d in card.gpu.devices if d.id in device_ids)
    await asyncio.gather(*(_clear(host, card, device, spec) for card, device in devices))


async def _clear(host: Host, card: Gpu, device: Device, spec: NodeSpec) -> None:
    vendor = card.vendor
    if not (spec.isolate_tenants and vendor.isolator is not None and _serves(card)):
        return
    # A shared device needs no clearing once it is isolated, but one that sleeps must be woken.
    if card.share(device).replicas == 1 or await asyncio.to_thread(_sleeps, host, card):
        try:
            await vendor.isolator.clear_device(host, card.gpu, device)
        except HostError as error:
            log.warning("cannot clear %s: %s", device.id, error, extra=card.log_fields)
    await asyncio.to_thread(_reconcile_gpu, host, card, spec)


def _reconcile_gpu(host: Host, card: Gpu, spec: NodeSpec) -> str:
    vendor, gpu = card.vendor, card.gpu
    if spec.observe_only or not (vendor.isolator is not None and _serves(card)):
        return ""
    try:
        if not spec.isolate_tenants:
            vendor.isolator.end_isolation(host, gpu)
            return ""
        shared = [device.id for device in gpu.devices if card.share(device).replicas > 1]
        failures = vendor.isolator.isolate_processes(host, gpu, shared)
    except HostError as error:
        return f"the isolation of tenants on {card.title} cannot be set: {error}"
    if not failures:
        return ""
    outcome = "so its processes take turns until the next"
    return f"{card.title} was not cleared before its latest pod, {outcome}: {failures[0]}"


def _serves(card: Gpu) -> bool:
    """Whether it has devices for containers, and its survey is up to date."""
    surveyed = any(s.device and s.fingerprint and not s.problem for s in card.subjects)
    return surveyed and card.gpu.driver_mode == CONTAINER


def _sleeps(host: Host, card: Gpu) -> bool:
    return pci.is_asleep(host, card.gpu.function.path)
