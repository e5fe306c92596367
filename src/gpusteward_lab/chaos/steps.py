"""What a seed does to a fleet. No I/O: the seed decides every step, but not the timing."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, get_args

from gpusteward_lab.chaos import scenarios
from gpusteward_lab.chaos.fleet import BAD, SLOTS, Kind

Action = Literal[
    "relabel",
    "edit-profile",
    "delete-profile",
    "fault",
    "reboot",
    "delete-pods",
    "kill-agent",
    "kill-kubelet",
    "cut-watches",
    "partition",
    "state-full",
    "state-read-only",
    "recreate-node",
    "kill-leader",
    "freeze-leader",
    "restart-api-server",
    "restart-etcd",
    scenarios.Name,
]

_ONCE_AT_MOST: tuple[Action, ...] = (
    "kill-leader",
    "freeze-leader",
    "restart-api-server",
    "restart-etcd",
)
_MISHAPS: tuple[Action, ...] = (
    "reboot",
    "delete-pods",
    "kill-agent",
    "kill-kubelet",
    "partition",
    "state-read-only",
    "recreate-node",
)
_LIGHT_MISHAPS: tuple[Action, ...] = ("cut-watches", "state-full")


class Step(NamedTuple):
    action: Action
    node: str = ""  # or the profile
    detail: str = ""  # a profile, a layout or a fault; for a scenario, kill-leader or nothing
    lasts: float = 0  # seconds, for what is undone later
    pause: float = 0  # before the next step

    def __str__(self) -> str:
        return " ".join(filter(None, (self.action, self.node, self.detail)))


def schedule(seed: int, count: int, nodes: Mapping[str, Kind], *, light: bool) -> list[Step]:
    dice = random.Random(seed)
    outages = dice.sample(_ONCE_AT_MOST, min(2, count // 8))
    steps = _node_steps(dice, nodes, _MISHAPS + _LIGHT_MISHAPS * light)
    chosen = [next(steps) for _ in range(count - len(outages))]
    for each in outages:
        chosen.insert(dice.randrange(1, len(chosen)), Step(each))
    return [
        each._replace(lasts=dice.uniform(2, 12), pause=dice.choice((0, 0.1, 0.3, 1, 2)))
        for each in chosen
    ]


def schedule_scenarios(
    seed: int, count: int, nodes: Mapping[str, Kind], only: Sequence[scenarios.Name] = ()
) -> list[Step]:
    """Choose among those that fit the fleet. In one of three, the leader is killed midway."""
    dice = random.Random(f"scenarios {seed}")
    names = [name for name in only or get_args(scenarios.Name) if scenarios.targets(name, nodes)]
    chosen = dice.sample(names, min(count, len(names)))
    return [Step(name, detail=dice.choice(("", "", "kill-leader"))) for name in chosen]


def _node_steps(
    dice: random.Random, nodes: Mapping[str, Kind], mishaps: tuple[Action, ...]
) -> Iterator[Step]:
    """Yield requests and faults, most with a mishap on their heels, to strike in mid-change."""
    while True:
        node = dice.choice(list(nodes))
        kind, roll = nodes[node], dice.random()
        if roll < 0.3 or not kind.layouts:
            yield Step("fault", node, dice.choice(kind.faults))
        elif roll < 0.7:
            yield Step("relabel", node, kind.profile(dice.choice((*SLOTS, SLOTS[1], BAD))))
        elif roll < 0.82:
            yield Step(
                "edit-profile", kind.profile(dice.choice(SLOTS)), dice.choice([*kind.layouts])
            )
        elif roll < 0.86:
            yield Step("delete-profile", kind.profile(dice.choice(SLOTS)))
        while dice.random() < 0.5:
            yield Step(dice.choice(mishaps), node)
