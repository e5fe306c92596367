"""Shows GPUs, for the commands on a host and against a cluster alike."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import CONTAINER
from gpusteward.cli.layouts import gpu_layouts
from gpusteward.cli.output import BAD, CAUTION, GOOD, table, text
from gpusteward.cli.render.health import kept_out
from gpusteward.cli.render.layout_chart import draw

_RESULTS = {
    "Pass": ("pass", GOOD),
    "Fault": ("fault", BAD),
    "CouldNotCheck": ("could not check", CAUTION),
}


def gpu_table(gpus: Sequence[GPUStatus], no_verdict: str, *, modes: bool = False) -> Table:
    modes = modes or has_vm_modes(gpus)
    return table(
        ("GPU", "ADDRESS", "MODEL", "MEMORY", "DRIVER", *["MODE"] * modes, "DEVICES", "VERDICT"),
        (
            (
                f"{gpu.vendor} {gpu.index}",
                gpu.address,
                gpu.model or "unknown",
                _memory(gpu),
                f"{gpu.driver or 'none'} {gpu.driver_version}".strip(),
                *[mode_of(gpu)] * modes,
                _devices(gpu),
                _verdict(gpu, no_verdict),
            )
            for gpu in gpus
        ),
    )


def has_vm_modes(gpus: Iterable[GPUStatus]) -> bool:
    return any(gpu.mode not in (None, CONTAINER) for gpu in gpus)


def mode_of(gpu: GPUStatus) -> str:
    if gpu.mode is None:
        return "-"
    return gpu.mode if gpu.in_service else f"going to {gpu.mode}"


def gpu_details(gpus: Sequence[GPUStatus]) -> Iterator[RenderableType]:
    """Yield a line for whatever does not fit the table, and a bar for each divided GPU."""
    found = gpu_layouts(gpus)
    drawn = {address for address, each in found.items() if not each.plain}
    named = {pod for address in drawn for part in found[address].parts for pod in part.pods}
    for gpu in gpus:
        if gpu.left_alone:
            yield text(f"{gpu.title} is left alone: {gpu.left_alone}")
        if (verdict := gpu.verdict) and verdict.reason != "Proven":
            yield text(
                f"{gpu.title}: {verdict.reason}: {verdict.message}", _RESULTS[verdict.result][1]
            )
        in_a_bar = named if drawn & {gpu.address, gpu.pci.parent} else ()
        if others := [pod for pod in gpu.holders if pod not in in_a_bar]:
            yield text(f"{gpu.title} is held by {', '.join(others)}")
    if drawn:
        yield from ("", *draw(found.values()))


def _devices(gpu: GPUStatus) -> str:
    counts: Counter[str] = Counter()
    for device in gpu.devices[:1] if gpu.merged else gpu.devices:
        counts[device.resource] += device.share.replicas
    listed = ", ".join(f"{count} {resource}" for resource, count in counts.items()) or "none"
    if gpu.on_demand:
        return f"{listed}, made on demand" if counts else "made on demand"
    drawn = len(gpu.slices) > 1  # and named beside its bar
    return f"{listed} ({gpu.layout})" if gpu.layout and not drawn else listed


def _verdict(gpu: GPUStatus, no_verdict: str) -> Text:
    if gpu.repairs and (why := kept_out(gpu)):
        if not gpu.repairs.quarantined and gpu.verdict and gpu.verdict.result == "Fault":
            return text(f"{why}, fault", BAD)
        return text(why, BAD if gpu.repairs.quarantined else CAUTION)
    if gpu.verdict is None:
        return text("left alone" if gpu.left_alone else no_verdict)
    word, style = _RESULTS[gpu.verdict.result]
    deferred = "".join(f", next {each} check deferred" for each in gpu.verdict.deferred)
    return text(f"{word} ({gpu.verdict.depth}){deferred}", style)


def _memory(gpu: GPUStatus) -> str:
    if gpu.unified_memory_mib:
        return f"{gpu.unified_memory_mib / 1024:.0f} GiB unified"
    return f"{gpu.memory_mib / 1024:.0f} GiB" if gpu.memory_mib else "-"
