"""Turns a seed into steps, scenarios or reboot events. A seed fixes them, but not their timing."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpusteward_lab.soak.fleet import BAD_SLOT, SLOTS, NodeKind

CHANGES = ("relabel", "edit-profile", "delete-profile", "fault")
CLUSTER_OUTAGES = ("kill-leader", "freeze-leader", "restart-api-server", "restart-etcd")
NODE_OUTAGES = (
    *("reboot", "delete-pods", "kill-agent", "kill-kubelet"),
    *("partition", "state-read-only", "recreate-node"),
)
LIGHT_NODE_OUTAGES = ("cut-watches", "state-full")
FATAL_FAULT = "xid:48"  # of the scenarios waiting-job and dead-gpus
_RACES = ("", "uvm-missing", "uvm-stale")


class Step(NamedTuple):
    """One thing to inject: a change, an outage or a scenario."""

    action: str
    target: str = ""  # a node or a profile
    detail: str = ""  # a profile, a layout or a fault; for a scenario, kill-leader or nothing
    duration: float = 0  # seconds until the step is undone, if it is
    pause: float = 0  # seconds before the next step

    def __str__(self) -> str:
        return " ".join(filter(None, (self.action, self.target, self.detail)))


class Scenario(NamedTuple):
    """A step with several moves or many nodes. It runs alone, so all that follows is its doing."""

    applies_to: Callable[[NodeKind], bool] = lambda _: True
    max_nodes: int | None = None  # that may lose pods or devices, if the scenario is a mistake
    evicts: bool = False  # The scenario is an edit that asks for GPUs to be drained.
    needs_idle_node: bool = False  # A check does not run on a GPU that a pod has.


SCENARIOS: Mapping[str, Scenario] = {
    # On these kinds the first GPU has a free instance or replica, or no pod, so a probe runs.
    "false-alarm": Scenario(
        lambda kind: kind.name in ("mig", "vm", "driver", "found"), max_nodes=2
    ),
    "empty-profile": Scenario(lambda kind: kind.name == "mig", max_nodes=1, evicts=True),
    "harmful-label": Scenario(lambda kind: bool(kind.layouts), max_nodes=1, evicts=True),
    "failing-check": Scenario(max_nodes=1, needs_idle_node=True),
    "missing-check": Scenario(max_nodes=1, needs_idle_node=True),
    "empty-selector": Scenario(max_nodes=0),
    "bad-driver": Scenario(lambda kind: kind.has_driver_pod, max_nodes=1, evicts=True),
    "missing-driver": Scenario(lambda kind: kind.has_driver_pod, max_nodes=0),
    "waiting-job": Scenario(lambda kind: kind.name == "mig"),
    "dead-gpus": Scenario(lambda kind: bool(kind.layouts) and FATAL_FAULT in kind.faults),
}


def scenario_nodes(name: str, nodes: Mapping[str, NodeKind]) -> list[str]:
    """Return the nodes that a scenario applies to; none if it could show nothing in this fleet."""
    scenario = SCENARIOS[name]
    matching = [node for node, kind in nodes.items() if scenario.applies_to(kind)]
    has_idle_node = any(not kind.layouts for kind in nodes.values())
    enough = len(matching) > (scenario.max_nodes or 1)
    return matching if enough and (has_idle_node or not scenario.needs_idle_node) else []


def scenario_steps(
    seed: int, count: int, nodes: Mapping[str, NodeKind], only: Sequence[str] = ()
) -> list[Step]:
    """Choose scenarios that fit the fleet. In one of three, the leader is killed midway."""
    rng = random.Random(f"scenarios {seed}")
    fitting = [name for name in only or SCENARIOS if scenario_nodes(name, nodes)]
    chosen = rng.sample(fitting, min(count, len(fitting)))
    return [Step(name, detail=rng.choice(("", "", "kill-leader"))) for name in chosen]


def random_steps(
    seed: int, count: int, nodes: Mapping[str, NodeKind], *, light: bool
) -> list[Step]:
    """Choose changes and outages of nodes, with up to two outages of the cluster among them."""
    rng = random.Random(seed)
    cluster_outages = rng.sample(CLUSTER_OUTAGES, min(2, count // 8))
    source = _node_steps(rng, nodes, NODE_OUTAGES + LIGHT_NODE_OUTAGES * light)
    steps = [next(source) for _ in range(count - len(cluster_outages))]
    for outage in cluster_outages:
        steps.insert(rng.randrange(1, len(steps)), Step(outage))
    return [
        step._replace(duration=rng.uniform(2, 12), pause=rng.choice((0, 0.1, 0.3, 1, 2)))
        for step in steps
    ]


def _node_steps(
    rng: random.Random, nodes: Mapping[str, NodeKind], outages: Sequence[str]
) -> Iterator[Step]:
    """Yield changes, half of them followed by outages that hit the node in mid-change."""
    while True:
        node = rng.choice(list(nodes))
        kind, roll = nodes[node], rng.random()
        if roll < 0.3 or not kind.layouts:
            yield Step("fault", node, rng.choice(kind.faults))
        elif roll < 0.7:
            yield Step("relabel", node, kind.profile(rng.choice((*SLOTS, SLOTS[1], BAD_SLOT))))
        elif roll < 0.82:
            yield Step("edit-profile", kind.profile(rng.choice(SLOTS)), rng.choice([*kind.layouts]))
        elif roll < 0.86:
            yield Step("delete-profile", kind.profile(rng.choice(SLOTS)))
        while rng.random() < 0.5:
            yield Step(rng.choice(outages), node)


class RebootEvent(NamedTuple):
    """A reboot of a node or the deletion of its driver pod, and what surrounds that."""

    number: int
    node: str
    reboot: bool  # or else the driver pod is deleted
    race: str  # the fault that appears as the driver starts, if any
    tenant: bool  # A pod has one replica meanwhile, and the driver is in use.
    runs_pod: bool  # A vectoradd pod follows.
    round: int = 0  # The events of one round begin together.

    def __str__(self) -> str:
        what = "a reboot" if self.reboot else "a new driver pod"
        circumstances = (self.race or "no race") + " and a tenant" * self.tenant
        return f"event {self.number} ({what} on {self.node}, with {circumstances})"


def reboot_events(
    seed: int, count: int, nodes: Sequence[str], *, together: bool = False
) -> list[RebootEvent]:
    """Assign events to the nodes in turn. A pod follows each node's last event.

    With `together`, all nodes reboot at once in rounds, and into the same race.
    """
    rng, events = random.Random(seed), []
    for index in range(count):
        lap, node = index // len(nodes), nodes[index % len(nodes)]
        if together:
            reboot, race, tenant, runs_pod = True, _RACES[1 + (seed + lap) % 2], False, False
        else:
            reboot, race = rng.random() < 0.5, rng.choice(_RACES)
            tenant, runs_pod = not reboot and rng.random() < 0.25, rng.random() < 0.2
        runs_pod |= index >= count - len(nodes)
        round_number = lap + 1 if together else 0
        events.append(RebootEvent(index + 1, node, reboot, race, tenant, runs_pod, round_number))
    return events
