"""Summarises each node for `status`, and lays out the table of nodes."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from gpusteward.api.conditions import (
    GPU_DEGRADED,
    GPU_READY,
    OBSERVING,
    ROLLOUT_HALTED,
    SETTLED,
    find_condition,
)
from gpusteward.api.health import GpuEvent
from gpusteward.api.labels import STATE_LABEL
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUNode, GPUStatus, NodeStatus
from gpusteward.api.node_operands import Build
from gpusteward.cli.layouts import gpu_layouts
from gpusteward.cli.output import BAD, CAUTION, GOOD, STATE_STYLES, section, table, text
from gpusteward.cli.render import health
from gpusteward.cli.render.gpus import gpu_details, gpu_table, has_vm_modes, mode_cell
from gpusteward.cli.render.layout_chart import draw_fleet
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_status import counts_differ


class NodeSummary(Model, frozen=True, omit_defaults=False):
    """What `status` says of one node."""

    name: str
    state: str
    ready: bool
    usable: int
    expected: int
    allocatable: dict[str, int]
    injection: str
    problems: tuple[str, ...]
    warnings: tuple[str, ...]
    gpus: tuple[GPUStatus, ...]
    notices: tuple[str, ...] = ()  # what is out of service or under way, but is no problem
    builds: tuple[Build, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    claimable: int = 0  # devices in its ResourceSlices
    paused: bool = False
    observe_only: bool = False

    def resources(self, *, with_zeros: bool) -> str:
        """List the allocatable resources with their counts, and the devices for claims."""
        counts = [f"{name}: {n}" for name, n in self.allocatable.items() if n or with_zeros]
        return ", ".join(counts + [f"for claims: {self.claimable}"] * bool(self.claimable))


def summarise(node: NodeRecord, gpu_node: GPUNode) -> NodeSummary:
    """Summarise a node. State and readiness come from the Node: only it shows a dead agent."""
    spec, status = gpu_node.spec, gpu_node.status or NodeStatus()
    ready = find_condition(node.conditions, GPU_READY)
    state = node.labels.get(STATE_LABEL, "pending")
    # With no controller at work, the Node goes on showing whatever it last showed.
    if status.boot_id != node.boot_id or any(counts_differ(node, r) for r in status.resources):
        state = "pending"
    problems = tuple(_condition_problems(node, status))
    if state != "success" and not problems:
        problems = (
            "the Node does not match its agent's last report; "
            "if this lasts, see whether the controller and the agent are running",
        )
    remarks = list(_remarks(gpu_node, status, " ".join(problems)))
    offering = bool(status.claimable) or any(free != "0" for _, free in node.counts.values())
    return NodeSummary(
        name=node.name,
        state=state,
        ready=ready is not None and ready.holds and (offering or spec.observe_only),
        usable=sum(gpu.usable for gpu in status.gpus),
        expected=sum(bool(gpu.mode) for gpu in status.gpus),
        allocatable={
            resource.name: int(count)
            for resource in status.resources
            if (count := node.counts.get(resource.name, ("0", "0"))[1]).isdecimal()
        },
        injection=status.injection,
        problems=(*problems, *(line for line, is_problem in remarks if is_problem)),
        warnings=(*status.warnings, *health.unmatched_drains(node.name, node.orders, status)),
        gpus=status.gpus,
        notices=tuple(line for line, is_problem in remarks if not is_problem),
        builds=spec.builds,
        news=status.news,
        claimable=status.claimable,
        paused=spec.paused,
        observe_only=spec.observe_only,
    )


def urgency(node: NodeSummary) -> tuple[int, str]:
    """Return a sort key: failed nodes first, then those that offer nothing, and fine ones last."""
    signs = (node.state == "failed", node.problems and not node.ready, node.problems, node.notices)
    return next((rank for rank, sign in enumerate(signs) if sign), len(signs)), node.name


def render_nodes(nodes: Sequence[NodeSummary], *, each_gpu: bool) -> RenderableType:
    """Lay out a row for each node, the nodes' problems, and with `each_gpu` a table of its GPUs."""
    modes = has_vm_modes(gpu for node in nodes for gpu in node.gpus)
    rows = (
        (
            node.name,
            text(node.state, STATE_STYLES.get(node.state, CAUTION)),
            text("yes", GOOD) if node.ready else text("no", BAD),
            f"{node.usable}/{node.expected}",
            _models_cell(node),
            *[_modes_cell(node)] * modes,
            node.resources(with_zeros=True) or "nothing" + " (observeOnly)" * node.observe_only,
        )
        for node in nodes
    )
    parts: list[RenderableType] = [
        table(("NODE", "STATE", "READY", "USABLE", "GPUS", *["MODE"] * modes, "ALLOCATABLE"), rows)
    ]
    if notes := [note for node in nodes for note in _notes(node, with_event=not each_gpu)]:
        parts += ["", *notes]
    if each_gpu:
        parts += (part for node in nodes for part in _node_details(node))
    elif chart := draw_fleet({node.name: gpu_layouts(node.gpus).values() for node in nodes}):
        parts += ["", *chart]
    return Group(*parts)


def _condition_problems(node: NodeRecord, status: NodeStatus) -> Iterator[str]:
    """Yield the problems that the node's conditions report, each of them once."""
    ready = find_condition(node.conditions, GPU_READY)
    settled = find_condition(status.conditions, SETTLED)
    degraded = find_condition(node.conditions, GPU_DEGRADED)
    if settled is None:
        yield "waiting for the first report of this node's gpusteward-agent pod"
        return
    cause = None if settled.holds else settled
    if ready and not ready.holds and ready.reason != settled.reason:
        cause = ready
    faults = degraded.message if degraded and degraded.holds else ""
    if cause and cause.reason == ROLLOUT_HALTED:  # which is spelt out once, above the nodes
        yield "its newest settings are halted; see `gpusteward rollout status`"
    elif cause and cause.message not in faults:
        yield f"{cause.message} (since {cause.last_transition_time})"
    if degraded and faults:
        times = [gpu.verdict.since for gpu in status.gpus if gpu.verdict and not gpu.usable]
        yield f"{faults} (since {max(times, default=degraded.last_transition_time)})"


def _remarks(gpu_node: GPUNode, status: NodeStatus, problems: str) -> Iterator[tuple[str, bool]]:
    """Yield a line for all that is held or under way on a node, and whether that is a problem.

    Advice that `problems` gives already is not repeated.
    """
    name, spec = gpu_node.metadata.name, gpu_node.spec
    if spec.paused:
        until = health.unpause_command(name)
        yield f"it is paused: nothing is changed, repaired or evicted until {until}", False
    if spec.rollout.trial:
        yield "it is the canary of a rollout; see `gpusteward rollout status`", False
    settled = find_condition(status.conditions, SETTLED)
    is_observing = settled and settled.reason == OBSERVING
    if settled and is_observing and not settled.message.endswith("change nothing"):
        yield settled.message, False
    for gpu in status.gpus:
        if gpu.repairs and (repairs := health.repair_line(gpu)):
            is_advised = health.release_command(name, gpu) in problems
            advice = "" if is_advised else health.release_advice(name, gpu, spec.healing)
            yield "; ".join(filter(None, (repairs, advice))), gpu.repairs.quarantined
    outlooks = " ".join(gpu.repairs.outlook for gpu in status.gpus if gpu.repairs)
    for hold in health.held_remedies(spec):
        if hold.awaits not in outlooks:
            yield health.hold_line(hold), False
    yield from ((line, False) for line in health.stranded_lines(status))
    for build in spec.builds:
        if build.successor or build.awaits or build.stalled:
            hint = f"; see `gpusteward explain {name}`" if build.stalled else ""
            yield health.build_line(build) + hint, bool(build.stalled)


def _models_cell(node: NodeSummary) -> str:
    physical = (gpu for gpu in node.gpus if not gpu.pci.parent)
    counts = Counter(gpu.model or f"unknown {gpu.vendor}" for gpu in physical)
    return ", ".join(f"{count}x {model}" for model, count in counts.items()) or "-"


def _modes_cell(node: NodeSummary) -> str:
    counts = Counter(mode_cell(gpu) for gpu in node.gpus if gpu.mode)
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{count}x {mode}" for mode, count in counts.items()) or "-"


def _notes(node: NodeSummary, *, with_event: bool) -> Iterator[Text]:
    for problem in node.problems:
        yield text(f"{node.name}: {problem}", CAUTION if node.state == "pending" else BAD)
    for notice in node.notices:
        yield text(f"{node.name}: {notice}", CAUTION)
    if with_event and (node.problems or node.notices):
        for event in health.event_lines(node.news, 1):
            yield text(f"{node.name}: latest: {event}")
    for warning in node.warnings:
        yield text(f"{node.name}: warning: {warning}", CAUTION)


def _node_details(node: NodeSummary) -> Iterator[RenderableType]:
    injection = f" (injection is {node.injection})" if node.injection else ""
    yield from ("", text(node.name + injection, "bold"), gpu_table(node.gpus, "being checked"))
    yield from gpu_details(node.gpus)
    yield from section("Drivers", [health.build_line(build) for build in node.builds])
    yield from section("Latest news", health.event_lines(node.news))
