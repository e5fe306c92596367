"""The steps that strike many nodes, or take several moves: whom each concerns. No I/O.

Each begins in a settled fleet and runs alone, so that all that follows can be charged to it.
"""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from gpusteward_lab.chaos.fleet import Kind

Name = Literal[
    "false-alarm",
    "empty-profile",
    "harmful-label",
    "failing-check",
    "missing-check",
    "empty-selector",
    "bad-driver",
    "missing-driver",
    "waiting-job",
    "dead-gpus",
]
DEAD = "xid:48"  # the fault of the last two


class Scenario(NamedTuple):
    concerns: Callable[[Kind], bool]
    cost: int | None = None  # how many nodes may lose pods or devices, if it is a mistake
    evicts: bool = False  # it is an edit that asks for GPUs to be emptied
    needs_idle_node: bool = False  # A check does not run on a GPU that a pod has.


def _is_probed(kind: Kind) -> bool:
    """Whether a kernel runs on its first GPU, which has a free instance or replica, or no pod."""
    return kind.name in ("mig", "vm", "driver", "found")


def _can_die(kind: Kind) -> bool:
    return bool(kind.layouts) and DEAD in kind.faults


SCENARIOS: Mapping[str, Scenario] = {
    "false-alarm": Scenario(_is_probed, cost=2),
    "empty-profile": Scenario(lambda kind: kind.name == "mig", cost=1, evicts=True),
    "harmful-label": Scenario(lambda kind: bool(kind.layouts), cost=1, evicts=True),
    "failing-check": Scenario(lambda _: True, cost=1, needs_idle_node=True),
    "missing-check": Scenario(lambda _: True, cost=1, needs_idle_node=True),
    "empty-selector": Scenario(lambda _: True, cost=0),
    "bad-driver": Scenario(lambda kind: kind.has_driver_pod, cost=1, evicts=True),
    "missing-driver": Scenario(lambda kind: kind.has_driver_pod, cost=0),
    "waiting-job": Scenario(lambda kind: kind.name == "mig"),
    "dead-gpus": Scenario(_can_die),
}


def targets(name: str, nodes: Mapping[str, Kind]) -> list[str]:
    """Return the nodes that a scenario concerns; none if it could show nothing in this fleet."""
    scenario = SCENARIOS[name]
    found = [node for node, kind in nodes.items() if scenario.concerns(kind)]
    has_idle_node = any(not kind.layouts for kind in nodes.values())
    enough = len(found) > (scenario.cost or 1)
    return found if enough and (has_idle_node or not scenario.needs_idle_node) else []
