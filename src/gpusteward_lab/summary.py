"""The summary that `lab up` prints when it is done."""

import json
import shlex
from typing import Literal

import msgspec

from gpusteward.api.labels import STATE_LABEL
from gpusteward.vendors.names import is_gpu_resource
from gpusteward_lab.lab import Lab


class NodeSummary(msgspec.Struct):
    """One node's state and what it offers."""

    name: str
    hardware: str
    state: str
    allocatable: dict[str, int]
    claimable: int = 0


class Summary(msgspec.Struct, rename="camel"):
    """The running lab, as `lab up -o json` prints it."""

    kind: Literal["full", "light"]
    why_light: str | None
    kubeconfig: str
    logs: str
    nodes: list[NodeSummary]


def gather(lab: Lab) -> Summary:
    """Read the summary from the lab's Nodes and GPUNodes."""
    items = json.loads(lab.kubectl("get", "nodes", "--output=json"))["items"]
    by_name = {node["metadata"]["name"]: node for node in items}
    gpu_nodes = json.loads(lab.kubectl("get", "gpunodes", "--output=json"))["items"]
    statuses = {gpu_node["metadata"]["name"]: gpu_node.get("status", {}) for gpu_node in gpu_nodes}
    nodes = []
    for name, hardware in lab.nodes.items():
        state = by_name[name]["metadata"]["labels"].get(STATE_LABEL, "no GPU")
        allocatable = by_name[name]["status"].get("allocatable", {})
        gpus = {key: int(count) for key, count in allocatable.items() if is_gpu_resource(key)}
        claimable = statuses.get(name, {}).get("claimable", 0)
        nodes.append(NodeSummary(name, hardware, state, gpus, claimable))
    kind: Literal["full", "light"] = "light" if lab.light else "full"
    return Summary(kind, lab.why_light, str(lab.kubeconfig), str(lab.logs), nodes)


def render(summary: Summary) -> str:
    """Format the summary as a table, with the commands to use next."""
    rows = [("NODE", "HARDWARE", "STATE", "ALLOCATABLE")]
    for node in summary.nodes:
        counts = node.allocatable | ({"for claims": node.claimable} if node.claimable else {})
        offered = ", ".join(f"{name}: {count}" for name, count in counts.items())
        rows.append((node.name, node.hardware, node.state, offered or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    because = f", because {summary.why_light}" if summary.why_light else ""
    return "\n".join(
        [
            f"The lab is up with {summary.kind} nodes{because}.",
            "",
            *table,
            "",
            f"Use it:  export KUBECONFIG={shlex.quote(summary.kubeconfig)}",
            "See it:  gpusteward status  # says why, if a node has failed",
            "End it:  gpusteward lab down",
        ]
    )
