"""The actions that a step can have, in the order in which they run, and what each implies."""

from collections.abc import Mapping
from enum import Flag, auto
from typing import Literal

Action = Literal[
    "MendNodes",
    "StopOperands",
    "StopServices",
    "Reboot",
    "Drain",
    "Retire",
    "Share",
    "StopDaemon",
    "RemoveVGPUs",
    "RemoveVFs",
    "StopDriver",
    "ClearDriver",
    "Restore",
    "Bind",
    "StartDriver",
    "ResetGPU",
    "ReloadDriver",
    "Partition",
    "Carve",
    "SetVFs",
    "SetVGPUs",
    "AwaitVGPUs",
    "StartDaemon",
    "AwaitDaemon",
    "StartServices",
    "StartOperands",
]


class Trait(Flag):
    """Something that a step's action implies. `ACTIONS` gives each action's traits."""

    ON_HOST = auto()  # the agent's executor runs it; the others change only what is reported
    NO_IDLE_GPU = auto()  # no process has to close a GPU first
    ALONE = auto()  # no other step runs beside it
    STOPS_CLIENTS = auto()  # it ends processes that would keep GPUs busy, so it comes early
    PER_GPU = auto()  # it concerns only its own GPUs, so one that is stuck holds up no other
    KEEPS_LAYOUT = auto()  # it leaves a GPU set up as it was
    UNBINDS = auto()  # it takes its PCI functions off their driver, or removes them
    BLOCKS_REPAIR = auto()  # a repair that waits for it to work may wait for ever
    REDISCOVER = auto()  # a poll may not show what it has changed
    SLOW = auto()  # it may reload a driver, which stops and starts all its GPUs
    MAINTENANCE = auto()  # a repair or a drain calls for it, never the desired configuration
    REMOVES_DRIVER = auto()  # it takes a vendor's driver away from all its GPUs
    REPLACES_DRIVER = auto()  # it is part of a driver's restart or upgrade
    CHANGES_VFS = auto()  # it changes how many virtual functions a GPU has


ACTIONS: Mapping[Action, Trait] = {
    "MendNodes": Trait.ON_HOST | Trait.ALONE | Trait.REDISCOVER | Trait.MAINTENANCE,
    "StopOperands": Trait.ALONE | Trait.STOPS_CLIENTS,
    "StopServices": Trait.ON_HOST | Trait.ALONE | Trait.STOPS_CLIENTS,
    "Reboot": (
        Trait.ON_HOST | Trait.NO_IDLE_GPU | Trait.ALONE | Trait.KEEPS_LAYOUT | Trait.MAINTENANCE
    ),
    "Drain": Trait.NO_IDLE_GPU | Trait.KEEPS_LAYOUT | Trait.MAINTENANCE,
    "Retire": Trait.NO_IDLE_GPU,
    "Share": Trait.NO_IDLE_GPU,
    "StopDaemon": Trait.ON_HOST | Trait.BLOCKS_REPAIR,
    "RemoveVGPUs": Trait.ON_HOST | Trait.BLOCKS_REPAIR,
    "RemoveVFs": Trait.ON_HOST | Trait.UNBINDS | Trait.CHANGES_VFS,
    "StopDriver": Trait.REMOVES_DRIVER | Trait.REPLACES_DRIVER,
    "ClearDriver": (
        Trait.ON_HOST | Trait.BLOCKS_REPAIR | Trait.REMOVES_DRIVER | Trait.REPLACES_DRIVER
    ),
    "Restore": Trait.ON_HOST,
    "Bind": Trait.ON_HOST | Trait.UNBINDS,
    "StartDriver": Trait.REPLACES_DRIVER,
    "ResetGPU": (
        Trait.ON_HOST
        | Trait.PER_GPU
        | Trait.KEEPS_LAYOUT
        | Trait.REDISCOVER
        | Trait.SLOW
        | Trait.MAINTENANCE
    ),
    "ReloadDriver": Trait.ON_HOST | Trait.REDISCOVER | Trait.SLOW,
    "Partition": Trait.ON_HOST | Trait.PER_GPU | Trait.REDISCOVER,
    "Carve": Trait.ON_HOST,
    "SetVFs": Trait.ON_HOST | Trait.PER_GPU | Trait.UNBINDS | Trait.CHANGES_VFS,
    "SetVGPUs": Trait.ON_HOST,
    "AwaitVGPUs": Trait(0),
    "StartDaemon": Trait.ON_HOST | Trait.PER_GPU,
    "AwaitDaemon": Trait(0),
    "StartServices": Trait.ON_HOST,
    "StartOperands": Trait(0),
}
