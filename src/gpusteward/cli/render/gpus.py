"""Lays out one node's GPUs, for the commands on a host and against a cluster alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.cli.layouts import gpu_layouts
from gpusteward.cli.maintenance import out_of_service
from gpusteward.cli.output import BAD, CAUTION, GOOD, table, text
from gpusteward.cli.render.layout_chart import draw_node

_RESULTS = {
    "Pass": ("pass", GOOD),
    "Fault": ("fault", BAD),
    "CouldNotCheck": ("could not check", CAUTION),
}


def gpu_table(gpus: Sequence[GPUStatus], no_verdict: str, *, modes: bool = False) -> Table:
    """Return a row for each GPU. `no_verdict` is what to show for a GPU that has none.

    The MODE column is there with `modes`, or if any GPU is for VMs.
    """
    modes = modes or has_vm_modes(gpus)
    return table(
        ("GPU", "ADDRESS", "MODEL", "MEMORY", "DRIVER", *["MODE"] * modes, "DEVICES", "VERDICT"),
        (
            (
                f"{gpu.vendor} {gpu.index}",
                gpu.address,
                gpu.model or "unknown",
                _memory_cell(gpu),
                f"{gpu.driver or 'none'} {gpu.driver_version}".strip(),
                *[mode_cell(gpu)] * modes,
                _devices_cell(gpu),
                _verdict_cell(gpu, no_verdict),
            )
            for gpu in gpus
        ),
    )


def gpu_details(gpus: Sequence[GPUStatus]) -> Iterator[RenderableType]:
    """Yield a line for whatever does not fit the table, and a bar for each divided GPU."""
    layouts = gpu_layouts(gpus)
    drawn = {address for address, layout in layouts.items() if not layout.is_whole}
    drawn_pods = {pod for address in drawn for part in layouts[address].parts for pod in part.pods}
    for gpu in gpus:
        if gpu.left_alone:
            yield text(f"{gpu.title} is left alone: {gpu.left_alone}")
        if (verdict := gpu.verdict) and verdict.reason != "Proven":
            _, style = _RESULTS[verdict.result]
            yield text(f"{gpu.title}: {verdict.reason}: {verdict.message}", style)
        in_a_bar = drawn_pods if drawn & {gpu.address, gpu.pci.parent} else ()
        if others := [pod for pod in gpu.holders if pod not in in_a_bar]:
            yield text(f"{gpu.title} is held by {', '.join(others)}")
    if drawn:
        yield from ("", *draw_node(layouts.values()))


def has_vm_modes(gpus: Iterable[GPUStatus]) -> bool:
    return any(gpu.mode not in (None, CONTAINER) for gpu in gpus)


def mode_cell(gpu: GPUStatus) -> str:
    if gpu.mode is None:
        return "-"
    return gpu.mode if gpu.in_service else f"going to {gpu.mode}"


def _devices_cell(gpu: GPUStatus) -> str:
    counts: Counter[str] = Counter()
    for device in gpu.devices[:1] if gpu.merged else gpu.devices:
        counts[device.resource] += device.share.replicas
    listed = ", ".join(f"{count} {resource}" for resource, count in counts.items()) or "none"
    if gpu.on_demand:
        return f"{listed}, made on demand" if counts else "made on demand"
    has_bar = len(gpu.slices) > 1  # beside which the layout is named
    return f"{listed} ({gpu.layout})" if gpu.layout and not has_bar else listed


def _verdict_cell(gpu: GPUStatus, no_verdict: str) -> Text:
    if gpu.repairs and (why := out_of_service(gpu)):
        if not gpu.repairs.quarantined and gpu.verdict and gpu.verdict.result == "Fault":
            return text(f"{why}, fault", BAD)
        return text(why, BAD if gpu.repairs.quarantined else CAUTION)
    if gpu.verdict is None:
        return text("left alone" if gpu.left_alone else no_verdict)
    result, style = _RESULTS[gpu.verdict.result]
    deferred = "".join(f", next {depth} check deferred" for depth in gpu.verdict.deferred)
    return text(f"{result} ({gpu.verdict.depth}){deferred}", style)


def _memory_cell(gpu: GPUStatus) -> str:
    if gpu.unified_memory_mib:
        return f"{gpu.unified_memory_mib / 1024:.0f} GiB unified"
    return f"{gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else "-"
