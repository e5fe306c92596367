"""Sums up a node for `status`, from the Node and its GPUNode. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from gpusteward.api import names
from gpusteward.api.change import Build
from gpusteward.api.health import GpuEvent
from gpusteward.api.meta import Model, find_condition
from gpusteward.api.node import GPUNode, GPUStatus, NodeStatus
from gpusteward.cli import node_rollout
from gpusteward.cli.layouts import gpu_layouts
from gpusteward.cli.output import BAD, CAUTION, GOOD, STATE_STYLES, section, table, text
from gpusteward.cli.render import health
from gpusteward.cli.render.gpus import gpu_details, gpu_table, has_vm_modes, mode_of
from gpusteward.cli.render.layout_chart import draw_fleet
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_status import counts_differ


class NodeSummary(Model, frozen=True, omit_defaults=False):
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
    notices: tuple[str, ...] = ()  # what is out or under way, but is no problem in itself
    builds: tuple[Build, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    claimable: int = 0  # devices in its ResourceSlices
    paused: bool = False
    observe_only: bool = False

    def offers(self, *, none_too: bool) -> str:
        counts = [f"{name}: {n}" for name, n in self.allocatable.items() if n or none_too]
        return ", ".join(counts + [f"for claims: {self.claimable}"] * bool(self.claimable))


def summarise(node: NodeRecord, gpu_node: GPUNode) -> NodeSummary:
    """State and readiness come from the Node, since only it shows that an agent has died."""
    status = gpu_node.status or NodeStatus()
    ready = find_condition(node.conditions, names.GPU_READY)
    state = node.labels.get(names.STATE, "pending")
    problems = tuple(_problems(node, status))
    # With no controller at work, the Node goes on showing whatever it last showed.
    outdated = status.boot_id != node.boot_id or any(
        counts_differ(node, each) for each in status.resources
    )
    if outdated:
        state = "pending"
    if state != "success" and not problems:
        problems = (
            "the Node does not match its agent's last report; "
            "if this lasts, see whether the controller and the agent are running",
        )
    spec, concerns = gpu_node.spec, list(_concerns(gpu_node, status, " ".join(problems)))
    offering = bool(status.claimable) or any(free != "0" for _, free in node.counts.values())
    return NodeSummary(
        name=node.name,
        state=state,
        ready=ready is not None and ready.holds and (offering or spec.observe_only),
        usable=sum(gpu.usable for gpu in status.gpus),
        expected=sum(bool(gpu.mode) for gpu in status.gpus),
        allocatable={
            each.name: int(count)
            for each in status.resources
            if (count := node.counts.get(each.name, ("0", "0"))[1]).isdecimal()
        },
        injection=status.injection,
        problems=(*problems, *(line for line, grave in concerns if grave)),
        warnings=(*status.warnings, *health.strays(node.name, node.orders, status)),
        gpus=status.gpus,
        notices=tuple(line for line, grave in concerns if not grave),
        builds=spec.builds,
        news=status.news,
        claimable=status.claimable,
        paused=spec.paused,
        observe_only=spec.observe_only,
    )


def _concerns(gpu_node: GPUNode, status: NodeStatus, said: str) -> Iterator[tuple[str, bool]]:
    """Yield a line for all that is held or in motion, and whether it is a problem.

    `said` has the node's problems, which are not repeated.
    """
    name, spec = gpu_node.metadata.name, gpu_node.spec
    if spec.paused:
        until = node_rollout.unpause(name)
        yield f"it is paused: nothing is changed, repaired or evicted until {until}", False
    if spec.rollout.trial:
        yield "it is the canary of a rollout; see `gpusteward rollout status`", False
    settled = find_condition(status.conditions, names.SETTLED)
    observes = settled and settled.reason == names.OBSERVING
    if settled and observes and not settled.message.endswith("change nothing"):
        yield settled.message, False
    for gpu in status.gpus:
        if gpu.repairs and (record := health.record(gpu)):
            hinted = health.release_command(name, gpu) in said
            way_back = "" if hinted else health.way_back(name, gpu, spec.healing)
            yield "; ".join(filter(None, (record, way_back))), gpu.repairs.quarantined
    outlooks = " ".join(gpu.repairs.outlook for gpu in status.gpus if gpu.repairs)
    for hold in node_rollout.held_remedies(spec):
        if hold.awaits not in outlooks:
            yield node_rollout.hold_line(hold), False
    yield from ((line, False) for line in node_rollout.stranded_lines(status))
    for build in spec.builds:
        if not health.is_steady(build):
            hint = f"; see `gpusteward explain {name}`" if build.stalled else ""
            yield health.build_line(build) + hint, bool(build.stalled)


def _problems(node: NodeRecord, status: NodeStatus) -> Iterator[str]:
    ready = find_condition(node.conditions, names.GPU_READY)
    settled = find_condition(status.conditions, names.SETTLED)
    degraded = find_condition(node.conditions, names.GPU_DEGRADED)
    if settled is None:
        yield "waiting for the first report of this node's gpusteward-agent pod"
        return
    causes = [settled] * (not settled.holds)
    if ready and not ready.holds and ready.reason != settled.reason:
        causes = [ready]
    flaws = degraded.message if degraded and degraded.holds else ""
    for each in causes:
        if each.reason == names.ROLLOUT_HALTED:  # which is spelt out once, above the nodes
            yield "its newest settings are halted; see `gpusteward rollout status`"
        elif each.message not in flaws:
            yield f"{each.message} (since {each.last_transition_time})"
    if degraded and flaws:
        dates = [gpu.verdict.since for gpu in status.gpus if gpu.verdict and not gpu.usable]
        yield f"{flaws} (since {max(dates, default=degraded.last_transition_time)})"


def urgency(node: NodeSummary) -> tuple[int, str]:
    """Sorts failures first, then nodes that offer nothing, and fine ones last."""
    signs = (node.state == "failed", node.problems and not node.ready, node.problems, node.notices)
    return next((rank for rank, sign in enumerate(signs) if sign), len(signs)), node.name


def render_nodes(nodes: Sequence[NodeSummary], *, each_gpu: bool) -> RenderableType:
    modes = has_vm_modes(gpu for node in nodes for gpu in node.gpus)
    rows = (
        (
            node.name,
            text(node.state, STATE_STYLES.get(node.state, CAUTION)),
            text("yes", GOOD) if node.ready else text("no", BAD),
            f"{node.usable}/{node.expected}",
            _models(node),
            *[_modes(node)] * modes,
            node.offers(none_too=True) or "nothing" + " (observeOnly)" * node.observe_only,
        )
        for node in nodes
    )
    parts: list[RenderableType] = [
        table(("NODE", "STATE", "READY", "USABLE", "GPUS", *["MODE"] * modes, "ALLOCATABLE"), rows)
    ]
    if notes := [note for node in nodes for note in _notes(node, with_news=not each_gpu)]:
        parts += ["", *notes]
    if not each_gpu and (bars := draw_fleet({n.name: gpu_layouts(n.gpus).values() for n in nodes})):
        parts += ["", *bars]
    for node in nodes if each_gpu else ():
        injection = f" (injection is {node.injection})" if node.injection else ""
        parts += ["", text(node.name + injection, "bold"), gpu_table(node.gpus, "being checked")]
        parts += gpu_details(node.gpus)
        parts += section("Drivers", [health.build_line(each) for each in node.builds])
        parts += section("Latest news", health.latest(node.news))
    return Group(*parts)


def _models(node: NodeSummary) -> str:
    physical = (gpu for gpu in node.gpus if not gpu.pci.parent)
    counts = Counter(gpu.model or f"unknown {gpu.vendor}" for gpu in physical)
    return ", ".join(f"{count}x {model}" for model, count in counts.items()) or "-"


def _modes(node: NodeSummary) -> str:
    counts = Counter(mode_of(gpu) for gpu in node.gpus if gpu.mode)
    if len(counts) == 1:
        return next(iter(counts))
    return ", ".join(f"{count}x {mode}" for mode, count in counts.items()) or "-"


def _notes(node: NodeSummary, *, with_news: bool) -> Iterator[Text]:
    for problem in node.problems:
        yield text(f"{node.name}: {problem}", CAUTION if node.state == "pending" else BAD)
    for notice in node.notices:
        yield text(f"{node.name}: {notice}", CAUTION)
    if with_news and (node.problems or node.notices):
        yield from (text(f"{node.name}: latest: {each}") for each in health.latest(node.news, 1))
    for warning in node.warnings:
        yield text(f"{node.name}: warning: {warning}", CAUTION)
