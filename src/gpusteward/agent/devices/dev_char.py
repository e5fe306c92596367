"""Keeps /dev/char links, without which a systemd reload takes devices from running containers."""

from gpusteward.agent.model import NodeState
from gpusteward.api.node import NodeSpec
from gpusteward.host.base import Host
from gpusteward.vendors.driver_registry import DRIVERS


def make_links(host: Host, node: NodeState, spec: NodeSpec) -> str:
    """Make the links of the devices that may be offered. Return what stays wrong. It blocks."""
    if spec.healing is None or spec.observe_only:
        return ""
    write = spec.healing.device_nodes and not spec.is_read_only
    problems: list[str] = []
    for name in node.installations:
        vendor = DRIVERS[name]
        device_nodes = dict.fromkeys(
            device_node
            for gpu, target in node.all_targets()
            if gpu.vendor is vendor and target.fingerprint and not target.problem
            if target.device and not target.device.vfio
            for device_node in gpu.edits(target.device).nodes
        )
        problems += vendor.dev_char_links(host, list(device_nodes), write=write)
    if not problems:
        return ""
    more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
    return f"{problems[0]}{more}, so a systemd reload can take GPUs from running containers"
