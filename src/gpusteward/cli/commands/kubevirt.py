"""`kubevirt-config`: prints the permittedHostDevices stanza for what a cluster offers to VMs."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import typer

from gpusteward.api.node import GPUNode
from gpusteward.cli import cluster, options, output
from gpusteward.cli.cluster import decode_gpu_node, list_objects
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import Format, FormatOption
from gpusteward.kube.config import ConnectionFlags
from gpusteward.kube.kinds import GPU_NODE
from gpusteward.vendors.names import is_gpu_resource

# By whether the device is mediated: the list, and the field that selects.
_LISTS = {
    False: ("pciHostDevices", "pciVendorSelector"),
    True: ("mediatedDevices", "mdevNameSelector"),
}

Stanza = dict[str, list[dict[str, Any]]]


@options.with_connection_flags
def kubevirt_config(target: ConnectionFlags, format: FormatOption = Format.yaml) -> None:
    """Print permittedHostDevices as a patch for the KubeVirt CR. Exits with 1 if it is empty."""
    gpu_nodes = cluster.run(target, lambda api: list_objects(api, GPU_NODE, decode_gpu_node))
    stanza = permitted(gpu_nodes)
    if not stanza:
        output.print_error(
            "no node offers a device for VMs; `gpusteward set` gives nodes a VM mode"
        )
        raise typer.Exit(EXIT_FAILURE)
    for selector in shared_selectors(stanza):
        output.warn(
            f"several resources have the selector {selector}; KubeVirt accepts that, "
            "but a HyperConverged resource takes each selector only once"
        )
    patch = {"spec": {"configuration": {"permittedHostDevices": stanza}}}
    output.emit(patch, Format.json if format is Format.json else Format.yaml)


def permitted(gpu_nodes: Iterable[GPUNode]) -> Stanza:
    """Return permittedHostDevices for every device that the nodes offer to VMs.

    KubeVirt permits by resource name, so each name needs an entry even if selectors repeat.
    """
    devices = {
        (device.mediated, device.resource, device.selector)
        for node in gpu_nodes
        for gpu in (node.status.gpus if node.status else ())
        for device in gpu.devices
        if device.selector and is_gpu_resource(device.resource)
    }
    stanza: Stanza = {}
    for mediated, resource, selector in sorted(devices):
        key, field = _LISTS[mediated]
        entry = {field: selector, "resourceName": resource, "externalResourceProvider": True}
        stanza.setdefault(key, []).append(entry)
    return stanza


def shared_selectors(stanza: Stanza) -> list[str]:
    """Return the selectors that more than one resource has."""
    counts = Counter(
        entry[field] for key, field in _LISTS.values() for entry in stanza.get(key, ())
    )
    return [selector for selector, count in counts.items() if count > 1]
