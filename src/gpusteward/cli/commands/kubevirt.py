"""`kubevirt-config`: the permittedHostDevices stanza for what a cluster offers to VMs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import typer

from gpusteward.api import names
from gpusteward.api.node import GPUNode
from gpusteward.cli import output
from gpusteward.cli.cluster import connected, decode_gpu_node, listed
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.target import connects
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import GPU_NODE

# By whether the device is mediated: the list, and the field that selects.
_LISTS = {
    False: ("pciHostDevices", "pciVendorSelector"),
    True: ("mediatedDevices", "mdevNameSelector"),
}

Stanza = dict[str, list[dict[str, Any]]]


@connects
def kubevirt_config(cluster: ConnectionFlags, format: FormatOption = Format.yaml) -> None:
    """Print permittedHostDevices as a patch for the KubeVirt CR. Exits with 1 if it is empty."""
    stanza = permitted(connected(cluster, lambda api: listed(api, GPU_NODE, decode_gpu_node)))
    if not stanza:
        output.print_error(
            "no node offers a device for VMs; `gpusteward set` gives nodes a VM mode"
        )
        raise typer.Exit(output.NEGATIVE)
    for selector in shared_selectors(stanza):
        output.warn(
            f"several resources have the selector {selector}; KubeVirt accepts that, "
            "but a HyperConverged resource takes each selector only once"
        )
    patch = {"spec": {"configuration": {"permittedHostDevices": stanza}}}
    output.emit(patch, Format.json if format is Format.json else Format.yaml)


def permitted(gpu_nodes: Iterable[GPUNode]) -> Stanza:
    """KubeVirt permits by resource name, so each name needs an entry even if selectors repeat."""
    devices = {
        (device.mediated, device.resource, device.selector)
        for node in gpu_nodes
        for gpu in (node.status.gpus if node.status else ())
        for device in gpu.devices
        if device.selector and names.is_gpu_resource(device.resource)
    }
    stanza: Stanza = {}
    for mediated, resource, selector in sorted(devices):
        key, field = _LISTS[mediated]
        entry = {field: selector, "resourceName": resource, "externalResourceProvider": True}
        stanza.setdefault(key, []).append(entry)
    return stanza


def shared_selectors(stanza: Stanza) -> list[str]:
    counts = Counter(each[field] for key, field in _LISTS.values() for each in stanza.get(key, ()))
    return [selector for selector, count in counts.items() if count > 1]
