"""Lays out a whole cluster for `status`, so that problems stand out among any number of nodes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from gpusteward.api.policy import LabelExpression
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.cli.output import BAD, CAUTION, GOOD, count_nodes, text
from gpusteward.cli.render.nodes import NodeSummary, render_nodes
from gpusteward.cli.render.rollout import HaltStatus, halt_status
from gpusteward.controller.rollout.halts import is_blocking

_MAX_HALTS = 3
_MAX_NODES_WITHOUT_TOTALS = 10
_HEALTH_STYLES = {"failed": BAD, "pending": CAUTION, "degraded": BAD, "fine": GOOD}


@dataclass(frozen=True)
class NodeFilter:
    """Which nodes the user has asked for."""

    names: tuple[str, ...] = ()
    selector: str = ""
    problems_only: bool = False

    def shown(self, nodes: Sequence[NodeSummary]) -> list[NodeSummary]:
        """Apply --problems. The names and the selector are applied when the nodes are read."""
        return [node for node in nodes if not self.problems_only or node.problems or node.notices]


@dataclass(frozen=True)
class PolicySummary:
    """What `status` says of the GPUPolicy."""

    halts: tuple[HaltStatus, ...] = ()
    observe_only: bool = False
    selector: str = ""  # as kubectl spells it

    def banner(self) -> list[Text]:
        """Return the lines that go above the nodes."""
        lines = [text(f"Halted: {halt.message}", BAD) for halt in self.halts[:_MAX_HALTS]]
        if rest := len(self.halts[_MAX_HALTS:]):
            lines.append(text(f"Halted: {rest} more; see `gpusteward rollout status`", BAD))
        if self.observe_only:
            notice = "The policy has observeOnly: GPUs are checked, but not offered or changed."
            lines.append(text(notice, CAUTION))
        return lines


def summarise_policy(policy: GPUPolicy | None) -> PolicySummary:
    if policy is None:
        return PolicySummary()
    spec, halts = policy.spec, [*filter(is_blocking, policy.status.halts)]
    terms = [*map("=".join, spec.node_selector.items())]
    terms += map(_selector_term, spec.node_selector_expressions)
    observing = spec.observe_only and not any("observe_only" in halt.changes for halt in halts)
    return PolicySummary(tuple(map(halt_status, halts)), observing, ",".join(terms))


def render_cluster(
    nodes: Sequence[NodeSummary], node_filter: NodeFilter, policy: PolicySummary
) -> RenderableType:
    """Lay out the whole result. The totals come last, where a long list leaves them on screen."""
    banner = policy.banner()
    return Group(*banner, *[""] * bool(banner), _body(nodes, node_filter, policy.selector))


def for_programs(
    nodes: Sequence[NodeSummary], node_filter: NodeFilter, policy: PolicySummary
) -> dict[str, object]:
    """Return the result as `-o json` prints it."""
    shown = node_filter.shown(nodes)
    return {"nodes": shown, "halts": policy.halts, "nodeSelector": policy.selector}


def screenful(nodes: Sequence[NodeSummary], node_filter: NodeFilter, height: int) -> list[Text]:
    """Return at most `height` lines: the totals, and then a line a node, as far as they fit."""
    shown, rows = node_filter.shown(nodes), max(height - 1, 1)
    fitting = shown if len(shown) <= rows else shown[: rows - 1]
    width = max((len(node.name) for node in fitting), default=0)
    lines = [_totals(nodes), *(_node_line(node, width) for node in fitting)]
    if rest := shown[len(fitting) :]:
        count = sum(bool(node.problems) for node in rest)
        problems = f"{count:,} with problems" if count else "none with a problem"
        more = f"... and {len(rest):,} more, {problems}; -l SELECTOR narrows this"
        lines.append(text(more, "dim"))
    return lines


def changed_lines(
    before: Sequence[NodeSummary], after: Sequence[NodeSummary], node_filter: NodeFilter
) -> Iterator[Text]:
    """Yield the line of each node that has changed or gone, if it is shown now or was before."""
    earlier = {node.name: node for node in before}
    for node in after:
        old = earlier.pop(node.name, None)
        is_relevant = old is not node and node_filter.shown([node, old or node])
        if is_relevant and (old is None or _node_line(old) != _node_line(node)):
            yield _node_line(node)
    yield from (text(f"{node.name}  gone") for node in node_filter.shown(list(earlier.values())))


def _body(
    nodes: Sequence[NodeSummary], node_filter: NodeFilter, policy_selector: str
) -> RenderableType:
    if not nodes and policy_selector:
        also = f" and {node_filter.selector}" if node_filter.selector else ""
        return text(
            f"No node with GPUs matches the GPUPolicy's nodeSelector ({policy_selector}){also}. "
            "Nodes outside that selector are not looked at."
        )
    if not nodes:
        matching = f" that matches {node_filter.selector}" if node_filter.selector else ""
        return text(f"No node{matching} has GPUs.")
    if not (shown := node_filter.shown(nodes)):
        return _totals(nodes)
    table = render_nodes(shown, each_gpu=bool(node_filter.names))
    if len(nodes) > _MAX_NODES_WITHOUT_TOTALS or node_filter.problems_only:
        return Group(table, "", _totals(nodes))
    return table


def _totals(nodes: Sequence[NodeSummary]) -> Text:
    counts = Counter(map(_health, nodes))
    by_health = ", ".join(f"{counts[word]:,} {word}" for word in _HEALTH_STYLES if counts[word])
    usable, expected = sum(node.usable for node in nodes), sum(node.expected for node in nodes)
    gpus = f"{usable:,} of {expected:,} GPUs usable"
    return text(f"{count_nodes(len(nodes))}: {by_health}; {gpus}", "bold")


def _node_line(node: NodeSummary, name_width: int = 0) -> Text:
    health = _health(node)
    offered = node.resources(with_zeros=False) or "nothing offered"
    return Text("  ").join(
        (
            text(node.name.ljust(name_width)),
            text(health.ljust(8), _HEALTH_STYLES[health]),
            text(f"{node.usable}/{node.expected}"),
            text((*node.problems, *node.notices, offered)[0]),
        )
    )


def _health(node: NodeSummary) -> str:
    if node.state != "success":
        return "failed" if node.state == "failed" else "pending"
    return "degraded" if node.problems else "fine"


def _selector_term(expression: LabelExpression) -> str:
    if expression.values:
        return f"{expression.key} {expression.operator.lower()} ({','.join(expression.values)})"
    return "!" * (expression.operator == "DoesNotExist") + expression.key
