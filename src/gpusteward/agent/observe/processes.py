"""Names the processes that keep GPUs busy although no pod has been given those GPUs."""

from collections.abc import Collection

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observed import ProcessScan
from gpusteward.host.base import Host
from gpusteward.host.devices import Numbers
from gpusteward.host.holders import holders, pod_names
from gpusteward.vendors.common.drm import drm_nodes

_OF_EVERY_VM = ("container", "iommufd")  # the keys of VFIO nodes that belong to no one device


def processes_on(host: Host, node: NodeState, scan: ProcessScan) -> dict[str, str]:
    """Return a sentence for each process that has one of the GPUs open, with that GPU's address.

    It blocks.
    """
    numbers = [(gpu, _device_numbers(host, gpu, scan.kept)) for gpu in node.at(scan.addresses)]
    managers = (gpu.vendor.driver_manager for gpu, _ in numbers if gpu.vendor.driver_manager)
    releasing = {name for manager in managers for name in manager.releasing_processes}
    # Reading every process's files is slow, so look for all of the GPUs at once first.
    everyone = holders(host, {number for _, of_gpu in numbers for number in of_gpu})
    if all(process.name in releasing for process in everyone):
        return {}
    pods, leaving = pod_names(host), tuple(f"gpusteward-{operand}-" for operand in scan.leaving)
    sentences = {}
    for gpu, of_gpu in numbers:
        harmless = releasing | _daemon_processes(gpu)
        for process in holders(host, of_gpu):
            pod_name = process.pod(pods).partition("/")[2]
            if process.name not in harmless and not pod_name.startswith(leaving):
                sentences[f"{process.described(pods)} to close {gpu.title}"] = gpu.address
    return sentences


def _daemon_processes(gpu: Gpu) -> set[str]:
    """Return the names of our own sharing daemon's processes, which end with the first step."""
    daemon, ordered = gpu.vendor.sharing_daemon, gpu.daemon is not None and gpu.daemon.replicas > 0
    return set(daemon.daemon_processes) if daemon and ordered else set()


def _device_numbers(host: Host, gpu: Gpu, kept: Collection[str]) -> set[Numbers]:
    """Return the nodes that must be closed. The users of a `kept` device may keep theirs open."""
    nodes = [node for device in gpu.devices for node in device.edits.nodes]
    staying = [node for device in gpu.devices if device.id in kept for node in device.edits.nodes]
    if not staying:
        nodes += (*gpu.nodes, *drm_nodes(host, gpu.function.path))
    closing = (n for n in nodes if n not in staying and not n.key.startswith(_OF_EVERY_VM))
    return {node.numbers for node in closing if node.numbers}
