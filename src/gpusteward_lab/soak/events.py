"""What a soak does, which follows from its seed alone."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

_RACES = ("", "uvm-missing", "uvm-stale")
_POD_SHARE = 0.2
_TENANT_SHARE = 0.25


@dataclass(frozen=True)
class Event:
    number: int
    node: str
    reboot: bool  # or else the driver's pod is deleted
    race: str  # the fault that strikes as the driver starts, if any
    tenant: bool  # a pod has one replica meanwhile, and the driver is in use
    runs_pod: bool  # vectoradd follows
    round: int | None = None  # The events of one round begin together.

    def __str__(self) -> str:
        what = "a reboot" if self.reboot else "a new driver pod"
        circumstances = (self.race or "no race") + " and a tenant" * self.tenant
        return f"event {self.number} ({what} on {self.node}, with {circumstances})"


def schedule(seed: int, count: int, nodes: Sequence[str]) -> list[Event]:
    """Deal the events to the nodes in turn. Each node's last is followed by a pod."""
    dice = random.Random(seed)
    return [
        Event(
            number=index + 1,
            node=nodes[index % len(nodes)],
            reboot=(reboot := dice.random() < 0.5),
            race=dice.choice(_RACES),
            tenant=not reboot and dice.random() < _TENANT_SHARE,
            runs_pod=dice.random() < _POD_SHARE or index >= count - len(nodes),
        )
        for index in range(count)
    ]


def schedule_rounds(seed: int, count: int, nodes: Sequence[str]) -> list[Event]:
    """Reboot all nodes at once, over and over. In each round they all meet the same race."""
    return [
        Event(
            number=index + 1,
            node=nodes[index % len(nodes)],
            reboot=True,
            race=_RACES[1 + (seed + index // len(nodes)) % 2],
            tenant=False,
            runs_pod=index >= count - len(nodes),
            round=1 + index // len(nodes),
        )
        for index in range(count)
    ]
