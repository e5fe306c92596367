"""Lays out many nodes, so that what matters is seen whatever their number. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from gpusteward.cli.banner import NO_BANNER, Banner
from gpusteward.cli.output import BAD, CAUTION, GOOD, text
from gpusteward.cli.render.nodes import NodeSummary, render_nodes

_MANY = 10  # Fewer nodes can be counted at a glance.
_STYLES = {"failed": BAD, "pending": CAUTION, "degraded": BAD, "fine": GOOD}


@dataclass(frozen=True)
class Scope:
    """Which nodes were asked for."""

    names: tuple[str, ...] = ()
    selector: str = ""
    problems_only: bool = False

    def shown(self, nodes: Sequence[NodeSummary]) -> list[NodeSummary]:
        return [each for each in nodes if not (self.problems_only and _is_fine(each))]


def report(
    nodes: Sequence[NodeSummary], scope: Scope, banner: Banner = NO_BANNER
) -> RenderableType:
    """Return the whole answer. The totals come last, where a long one leaves them on the screen."""
    top = banner.lines()
    return Group(*top, *[""] * bool(top), _nodes(nodes, scope, banner.selector))


def answer(nodes: Sequence[NodeSummary], scope: Scope, banner: Banner) -> dict[str, object]:
    """Return the same for programs."""
    return {"nodes": scope.shown(nodes), "halts": banner.halts, "nodeSelector": banner.selector}


def _nodes(nodes: Sequence[NodeSummary], scope: Scope, managed: str) -> RenderableType:
    if not nodes and managed:
        also = f" and {scope.selector}" if scope.selector else ""
        return text(
            f"No node with GPUs matches the GPUPolicy's nodeSelector ({managed}){also}. "
            "Nodes outside that selector are not looked at."
        )
    if not nodes:
        matching = f" that matches {scope.selector}" if scope.selector else ""
        return text(f"No node{matching} has GPUs.")
    if not (shown := scope.shown(nodes)):
        return totals(nodes)
    tail: list[RenderableType]
    tail = ["", totals(nodes)] if len(nodes) > _MANY or scope.problems_only else []
    return Group(render_nodes(shown, each_gpu=bool(scope.names)), *tail)


def screenful(nodes: Sequence[NodeSummary], scope: Scope, height: int) -> list[Text]:
    """Return at most `height` lines: the totals, and then a line a node, as far as they fit."""
    shown, room = scope.shown(nodes), max(height - 1, 1)
    fitting = shown if len(shown) <= room else shown[: room - 1]
    width = max((len(each.name) for each in fitting), default=0)
    lines = [totals(nodes), *(line(each, width) for each in fitting)]
    if rest := shown[len(fitting) :]:
        troubled = sum(bool(each.problems) for each in rest)
        said = f"{troubled:,} with problems" if troubled else "none with a problem"
        lines.append(text(f"... and {len(rest):,} more, {said}; -l SELECTOR narrows this", "dim"))
    return lines


def totals(nodes: Sequence[NodeSummary]) -> Text:
    counts = Counter(map(_standing, nodes))
    kinds = [kind for kind in _STYLES if counts[kind]]
    usable, expected = sum(each.usable for each in nodes), sum(each.expected for each in nodes)
    parts = [
        f"{len(nodes):,} node{'s' * (len(nodes) != 1)}: "
        + ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds),
        f"{usable:,} of {expected:,} GPUs usable",
    ]
    return text("; ".join(parts), "bold")


def line(node: NodeSummary, width: int = 0) -> Text:
    standing = _standing(node)
    offered = node.offers(none_too=False)
    return Text("  ").join(
        (
            text(node.name.ljust(width)),
            text(standing.ljust(8), _STYLES[standing]),
            text(f"{node.usable}/{node.expected}"),
            text(next(iter((*node.problems, *node.notices)), offered or "nothing offered")),
        )
    )


def changes(
    before: Sequence[NodeSummary], after: Sequence[NodeSummary], scope: Scope
) -> Iterator[Text]:
    """Yield each line that is new, where the node is shown now or was shown before."""
    earlier = {each.name: each for each in before}
    for node in after:
        old = earlier.pop(node.name, None)
        concerned = old is not node and scope.shown([node, old or node])
        if concerned and (old is None or line(old) != line(node)):
            yield line(node)
    yield from (text(f"{each.name}  gone") for each in scope.shown(list(earlier.values())))


def _standing(node: NodeSummary) -> str:
    if node.state != "success":
        return "failed" if node.state == "failed" else "pending"
    return "degraded" if node.problems else "fine"


def _is_fine(node: NodeSummary) -> bool:
    return not (node.problems or node.notices)
