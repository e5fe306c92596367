"""Keeps a pod from reading what another has left on a device, where the driver must be asked to."""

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


def apply(host: Host, node: NodeState, spec: NodeSpec) -> str:
    """Bring each GPU's isolation of processes to what its sharing needs. Return a warning.

    It blocks. A paused node holds edits back, so there this only restores what a reboot has undone.
    """
    warnings = [_set_isolation(host, gpu, spec) for gpu in node.gpus]
    return next(filter(None, warnings), "")


async def clear_for_tenant(
    host: Host, node: NodeState, spec: NodeSpec, device_ids: Collection[str]
) -> None:
    """Clear the devices that a new pod is about to start on. Await it once their probes have ended.

    It never fails the pod: where clearing fails, the driver isolates the pod's processes instead.
    """
    devices = ((gpu, d) for gpu in node.gpus for d in gpu.devices if d.id in device_ids)
    await asyncio.gather(*(_clear(host, gpu, device, spec) for gpu, device in devices))


async def _clear(host: Host, gpu: Gpu, device: Device, spec: NodeSpec) -> None:
    isolator = gpu.vendor.isolator
    if not (spec.isolate_tenants and isolator and _serves_containers(gpu)):
        return
    # A shared device needs no clearing once it is isolated, but one that sleeps must be woken.
    if gpu.share(device).replicas == 1 or await asyncio.to_thread(_is_asleep, host, gpu):
        try:
            await isolator.clear_device(host, gpu, device)
        except HostError as error:
            log.warning("cannot clear %s: %s", device.id, error, extra=gpu.log_fields)
    await asyncio.to_thread(_set_isolation, host, gpu, spec)


def _set_isolation(host: Host, gpu: Gpu, spec: NodeSpec) -> str:
    """Turn the isolation of processes on or off for one GPU. Return a warning. It blocks."""
    isolator = gpu.vendor.isolator
    if spec.observe_only or not (isolator and _serves_containers(gpu)):
        return ""
    try:
        if not spec.isolate_tenants:
            isolator.end_isolation(host, gpu)
            return ""
        shared = [device.id for device in gpu.devices if gpu.share(device).replicas > 1]
        failures = isolator.isolate_processes(host, gpu, shared)
    except HostError as error:
        return f"the isolation of tenants on {gpu.title} cannot be set: {error}"
    if not failures:
        return ""
    outcome = "so its processes take turns until the next"
    return f"{gpu.title} was not cleared before its latest pod, {outcome}: {failures[0]}"


def _serves_containers(gpu: Gpu) -> bool:
    """Whether a GPU has devices for containers, and its discovery is up to date."""
    is_current = any(t.device and t.fingerprint and not t.problem for t in gpu.probe_targets)
    return is_current and gpu.driver_mode == CONTAINER


def _is_asleep(host: Host, gpu: Gpu) -> bool:
    return pci.is_asleep(host, gpu.function.path)
