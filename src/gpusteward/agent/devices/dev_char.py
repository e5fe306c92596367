"""Keeps /dev/char links, without which a systemd reload takes devices from running containers."""

from gpusteward.agent.model import NodeState
from gpusteward.api.node import NodeSpec
from gpusteward.host.base import Host
from gpusteward.vendors.drivers import DRIVERS


def make_links(host: Host, node_state: NodeState, spec: NodeSpec) -> str:
    """Make the links of the devices that may be offered. Return what stays wrong. It blocks."""
    if spec.healing is None or spec.observe_only:
        return ""
    flaws: list[str] = []
    for name in node_state.installations:
        if vendor := DRIVERS[name]:
            nodes = {
                node: None
                for gpu, target in node_state.all_targets()
                if gpu.vendor is vendor and target.fingerprint and not target.problem
                if target.device and not target.device.vfio
                for node in gpu.edits(target.device).nodes
            }
            write = spec.healing.device_nodes and not spec.is_read_only
            flaws += vendor.dev_char_links(host, list(nodes), write=write)
    if not flaws:
        return ""
    more = f" (and {len(flaws) - 1} more)" if len(flaws) > 1 else ""
    return f"{flaws[0]}{more}, so a systemd reload can take GPUs from running containers"
