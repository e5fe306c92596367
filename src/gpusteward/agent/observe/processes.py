"""Names the processes that keep GPUs busy when no pod has been given them."""

from collections.abc import Collection, Iterable

from gpusteward.agent.model import Gpu
from gpusteward.host.base import Host
from gpusteward.host.devices import Numbers
from gpusteward.host.holders import holders, pod_names
from gpusteward.vendors.common.drm import drm_nodes

_OF_EVERY_VM = ("container", "iommufd")


def processes_on(
    host: Host, cards: Iterable[Gpu], leaving: Collection[str], kept: Collection[str] = ()
) -> dict[str, str]:
    """Return a sentence for each process, with its GPU's address.

    Those of the `leaving` operands end with their pods.
    """
    numbers = [(card, _numbers(host, card, kept)) for card in cards]
    keepers = (
        card.vendor.driver_manager for card, _ in numbers if card.vendor.driver_manager is not None
    )
    releasing_processes = {name for vendor in keepers for name in vendor.releasing_processes}
    # Reading every process's files is slow, so look for all of the GPUs at once first.
    everyone = holders(host, {each for _, own in numbers for each in own})
    if all(process.name in releasing_processes for process in everyone):
        return {}
    pods, own_pods = pod_names(host), tuple(f"gpusteward-{operand}-" for operand in leaving)
    sentences = {}
    for card, own in numbers:
        ours = releasing_processes | _daemon_processes(card)
        for process in holders(host, own):
            pod = process.pod(pods)
            if process.name not in ours and not pod.partition("/")[2].startswith(own_pods):
                who = process.described(pods)
                sentences[f"{who} to close {card.described().title}"] = card.address
    return sentences


def _daemon_processes(card: Gpu) -> set[str]:
    """Those of a daemon that we ordered end with the first step. Any that stay are named then."""
    ordered = card.gpu.daemon is not None and card.gpu.daemon.replicas > 0
    vendor = card.vendor
    return (
        set(vendor.sharing_daemon.daemon_processes)
        if ordered and vendor.sharing_daemon is not None
        else set()
    )


def _numbers(host: Host, card: Gpu, kept: Collection[str]) -> set[Numbers]:
    """The users of a device that is kept have some of the GPU's nodes open, and may go on."""
    nodes = [node for device in card.gpu.devices for node in device.edits.nodes]
    staying = [node for each in card.gpu.devices if each.id in kept for node in each.edits.nodes]
    if not staying:
        nodes += (*card.gpu.nodes, *drm_nodes(host, card.gpu.function.path))
    own = (node for node in nodes if node not in staying and not node.key.startswith(_OF_EVERY_VM))
    return {node.numbers for node in own if node.numbers}
