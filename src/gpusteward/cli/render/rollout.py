"""Summarises the rollouts of a cluster, and lays them out for `rollout status`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from gpusteward.api.meta import Model
from gpusteward.api.rollout import Halt
from gpusteward.cli.output import (
    BAD,
    CAUTION,
    GOOD,
    count_nodes,
    grouped,
    section,
    short_list,
    text,
)
from gpusteward.cli.view import ClusterView
from gpusteward.controller.rollout.halts import describe_halt, is_blocking


class HaltStatus(Model, frozen=True, omit_defaults=False):
    """A halt, with a message that explains it."""

    id: str
    kind: str
    what: str
    node: str
    cause: str
    since: str
    waiting: int
    as_asked: bool
    rolled_back: bool
    message: str


class TrialStatus(Model, frozen=True, omit_defaults=False):
    """A canary node, and the change that it tries."""

    node: str
    what: str
    waiting: int
    message: str  # what the canary is doing


class WaitingNodes(Model, frozen=True, omit_defaults=False):
    """The nodes that wait for the same thing."""

    awaits: str
    nodes: list[str]


class DriverProgress(Model, frozen=True, omit_defaults=False):
    """How far the rollout of one driver operand is."""

    operand: str
    versions: dict[str, list[str]]  # the nodes that run each; a revision, if no tag tells
    replacing: list[str]
    stalled: dict[str, str]  # why, by node


class RolloutStatus(Model, frozen=True, omit_defaults=False):
    """The result of `rollout status`."""

    halts: list[HaltStatus]
    latent_halts: list[HaltStatus]  # a node's own label was obeyed, and no other node waits
    trials: list[TrialStatus]
    waits: list[WaitingNodes]
    changing: list[str]
    queued: list[str]
    drivers: list[DriverProgress]
    warnings: list[str]


def halt_status(halt: Halt) -> HaltStatus:
    return HaltStatus(
        *(halt.id, halt.kind, halt.what, halt.node, halt.cause, halt.since, halt.waiting),
        as_asked=halt.as_asked,
        rolled_back=halt.returned_to is not None,
        message=describe_halt(halt),
    )


def rollout_status(view: ClusterView) -> RolloutStatus:
    specs = {name: view.gpu_nodes[name].spec for name in sorted(view.gpu_nodes)}
    waits = [(s.rollout.awaits, name) for name, s in specs.items() if not s.rollout.halted]
    waits += ((build.awaits, name) for name, spec in specs.items() for build in spec.builds)
    stages = {name: spec.grant.stage for name, spec in specs.items() if spec.grant}
    known, halts = view.nodes.keys() & specs.keys(), view.policy_status.halts
    return RolloutStatus(
        halts=[halt_status(halt) for halt in halts if is_blocking(halt)],
        latent_halts=[halt_status(halt) for halt in halts if not is_blocking(halt)],
        trials=[
            TrialStatus(
                trial.node,
                trial.what,
                trial.waiting,
                view.progress(trial.node).message if trial.node in known else "",
            )
            for trial in view.policy_status.trials
        ],
        waits=[WaitingNodes(awaits, nodes) for awaits, nodes in grouped(waits).items() if awaits],
        changing=[name for name, stage in stages.items() if stage != "Queued"],
        queued=[name for name, stage in stages.items() if stage == "Queued"],
        drivers=list(_driver_progress(view)),
        warnings=[view.controller_absence] if view.controller_absence else [],
    )


def render_rollout(status: RolloutStatus) -> RenderableType:
    replacing = any(driver.replacing for driver in status.drivers)
    under_way = status.trials or status.waits or status.changing or status.queued or replacing
    if status.halts:
        headline = text("A rollout is halted.", BAD)
    elif under_way:
        headline = text("A rollout is under way.", CAUTION)
    else:
        headline = text("Nothing is on trial, waiting or halted.", GOOD)
    halts = (
        f"{halt.id}, since {halt.since}, {count_nodes(halt.waiting)} waiting: {halt.message}"
        for halt in status.halts
    )
    latent = (
        f"{halt.id}: node {halt.node} has {halt.what} by its own label ({halt.cause})"
        for halt in status.latent_halts
    )
    trials = (
        f"node {trial.node} tries {trial.what}, {count_nodes(trial.waiting)} waiting"
        + (f"; {trial.message}" if trial.message else "")
        for trial in status.trials
    )
    budget = (("changing", status.changing), ("queued", status.queued))
    return Group(
        headline,
        *section("Halted", list(halts), BAD),
        *section("On trial", list(trials)),
        *section(
            "Waiting", [f"{short_list(wait.nodes)}: for {wait.awaits}" for wait in status.waits]
        ),
        *section("The budget", [f"{word}: {short_list(nodes)}" for word, nodes in budget if nodes]),
        *section("Drivers", [_driver_line(driver) for driver in status.drivers]),
        *section("Would halt if a second node asked for it", list(latent)),
        *section("Warnings", status.warnings, CAUTION),
    )


def _driver_progress(view: ClusterView) -> Iterator[DriverProgress]:
    builds = (
        (build.operand, (name, build))
        for name in sorted(view.gpu_nodes)
        for build in view.gpu_nodes[name].spec.builds
    )
    for operand, nodes in sorted(grouped(builds).items()):
        versions = (
            (build.version or f"revision {build.revision or 'unknown'}", name)
            for name, build in nodes
        )
        yield DriverProgress(
            operand,
            dict(sorted(grouped(versions).items())),
            replacing=[name for name, build in nodes if build.successor],
            stalled={
                name: why for name, build in nodes if (why := build.pull_error or build.stalled)
            },
        )


def _driver_line(driver: DriverProgress) -> str:
    versions = driver.versions.items()
    parts = [", ".join(f"{version} on {count_nodes(len(nodes))}" for version, nodes in versions)]
    if driver.replacing:
        parts.append(f"to be replaced now on {short_list(driver.replacing)}")
    for why, nodes in grouped((why, name) for name, why in driver.stalled.items()).items():
        parts.append(f"stalled on {short_list(nodes)}: {why}")
    return f"operand {driver.operand}: {'; '.join(parts)}"
