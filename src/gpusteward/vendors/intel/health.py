"""The errors that i915 and xe log, and the repairs for them. This module is Intel's `Repairer`."""

import asyncio
from collections.abc import Sequence

from gpusteward.host import pci, sriov
from gpusteward.host.base import Host
from gpusteward.vendors.common import repair
from gpusteward.vendors.common.drm import drm_nodes
from gpusteward.vendors.common.log_patterns import APPLICATION_FAULT, LogPattern
from gpusteward.vendors.intel.discovery import KERNEL_DRIVERS
from gpusteward.vendors.reasons import DRIVER_RESET, START_FAILED, WEDGED
from gpusteward.vendors.types import DiscoveredGpu, HostContext

# The first pattern that matches counts.
LOG_PATTERNS = (
    # The host's missing firmware causes these as well. The probe tells whether the GPU is wedged.
    LogPattern(
        r"(\w+) firmware (\S+): fetch failed",
        "passing",
        START_FAILED,
        "{0} cannot load its {1} firmware from {2}",
    ),
    LogPattern(r"Failed to initialize GPU", "passing", START_FAILED, "{0} could not start it"),
    LogPattern(
        r"declared device \S+ as wedged|device wedged, needs recovery",
        "recoverable",
        WEDGED,
        "{0} has declared it wedged",
    ),
    # Before Linux 6.15, i915 wedges a device after these without saying so.
    LogPattern(
        r"Failed to reset chip|Failed to initialise HW following reset|GPU reset not supported"
        r"|timed out, cancelling all in-flight rendering|GT\d+: reset failed",
        "recoverable",
        WEDGED,
        "{0} has failed to reset it",
    ),
    # i915 logs only the beginning, and makes a probe wait for the end.
    LogPattern(
        r"Resetting chip for|GT\d+: reset done", "passing", DRIVER_RESET, "{0} has reset it"
    ),
    LogPattern(
        r"(?:GPU HANG: ecode [\w:]+|Timedout job: )(?:.*?( in .+? \[[1-9]\d*\]))?",
        "application",
        APPLICATION_FAULT,
        "a job hung{1}",
    ),
    LogPattern(
        r"(?:Resetting (?=\w+\d for )|Engine reset: engine_class=)(\w+)",
        "application",
        APPLICATION_FAULT,
        "{0} has reset engine {1} to end a process's job",
    ),
)


async def mend_nodes(context: HostContext, functions: Sequence[pci.Function]) -> None:
    """Bind the GPUs that have no driver, make their device nodes, and restore their VFs."""
    try:
        await repair.bind_drivers(context.host, functions, KERNEL_DRIVERS)
    finally:
        await asyncio.to_thread(_recreate_nodes, context.host, functions)
    for function in functions:
        await sriov.restore_vfs(context.host, function.address)


async def reset(context: HostContext, gpu: DiscoveredGpu) -> None:
    """Unbind an idle GPU, reset its PCI function, and bind it again."""
    await repair.rebind(context.host, gpu.function)


def _recreate_nodes(host: Host, functions: Sequence[pci.Function]) -> None:
    addresses = [function.address for function in functions]
    for function in pci.read_bound_functions(host, addresses, KERNEL_DRIVERS):
        repair.recreate_nodes(host, drm_nodes(host, function.path))
