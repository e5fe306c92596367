"""Keeps /dev/char links, without which a systemd reload takes devices from running containers."""

from gpusteward.agent.devices import isolation
from gpusteward.agent.model import NodeState
from gpusteward.api.node import NodeSpec
from gpusteward.host.base import Host
from gpusteward.vendors.drivers import DRIVERS


def tend(host: Host, picture: NodeState, spec: NodeSpec) -> str:
    """Set the host up for the devices that may be offered. Return what stays wrong. It blocks."""
    warnings = _make_links(host, picture, spec), isolation.reconcile(host, picture, spec)
    return "; ".join(filter(None, warnings))


def _make_links(host: Host, picture: NodeState, spec: NodeSpec) -> str:
    if spec.healing is None or spec.observe_only:
        return ""
    flaws: list[str] = []
    for name in picture.installations:
        if vendor := DRIVERS[name]:
            nodes = {
                node: None
                for card, subject in picture.subjects()
                if card.vendor is vendor and subject.fingerprint and not subject.problem
                if subject.device and not subject.device.vfio
                for node in card.access(subject.device).nodes
            }
            write = spec.healing.device_nodes and not spec.is_read_only
            flaws += vendor.dev_char_links(host, list(nodes), write=write)
    if not flaws:
        return ""
    more = f" (and {len(flaws) - 1} more)" if len(flaws) > 1 else ""
    return f"{flaws[0]}{more}, so a systemd reload can take GPUs from running containers"
