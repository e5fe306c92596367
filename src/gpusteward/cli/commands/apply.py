"""`apply`: changes one host's GPUs as the agent would, with no cluster."""

import asyncio
import socket
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Group, RenderableType

from gpusteward.agent import standalone
from gpusteward.api.desired_config import DesiredConfig, SharingRequest
from gpusteward.api.meta import Model
from gpusteward.api.node import GPUStatus, NodeSpec
from gpusteward.api.policy import PolicySpec
from gpusteward.api.profile import VGPU, Mode, Rule
from gpusteward.api.selectors import first_rule
from gpusteward.api.steps import Step
from gpusteward.cli import host, inputs, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.output import CAUTION, STATE_STYLES, Format, FormatOption, section, text
from gpusteward.cli.plan.preview import plan_warnings, scope_notes
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.cli.render.progress import ProgressDisplay
from gpusteward.config import formats
from gpusteward.config.errors import ConfigError
from gpusteward.controller.vendor_configs import apply_vendor_configs
from gpusteward.snapshot.replay import replay_context
from gpusteward.vendors.registry import CONFIG_FORMATS
from gpusteward.vendors.types import HostContext

_NO_KUBELET = (
    "sharing and resource names are not applied: they exist only in what an agent offers a "
    "kubelet, and on a bare host processes share a GPU as they please"
)


class ApplyResult(Model, frozen=True, omit_defaults=False):
    """The result of `apply`."""

    state: str  # success, failed, refused, or planned for a dry run
    message: str
    steps: tuple[Step, ...] = ()  # as first planned
    awaited: tuple[str, ...] = ()  # the processes that have a GPU open
    warnings: tuple[str, ...] = ()
    gpus: tuple[GPUStatus, ...] = ()


def apply(
    files: options.Files = None,
    mode: options.ModeOption = None,
    profile: Annotated[str | None, typer.Option(help="Which of the file's profiles.")] = None,
    config: options.Configs = None,
    label: options.VendorLabels = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the steps.")] = False,
    timeout: options.Timeout = "5m",
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
    snapshot: host.SnapshotFile = None,
    format: FormatOption = Format.table,
) -> None:
    """Change this host's GPUs, with no cluster. Exits with 1 if that is refused or fails."""
    if not (files or label) and mode is None:
        output.abort("give a profile or a vendor's file with -f, a --mode, or a --label")
    if snapshot and not dry_run:
        output.abort("a snapshot cannot be changed: add --dry-run, or try it with `lab up`")
    timeout_seconds = options.parse_timeout(timeout)
    given = inputs.read(files or ())
    options.check_profile(profile, given.profiles)
    labels = options.vendor_labels(label, config, given)
    try:
        desired, warnings = _desired_config(given, options.parse_mode(mode), profile, labels)
    except ConfigError as error:
        output.abort(str(error))
    if snapshot:
        context = replay_context(host.open_snapshot(snapshot, root, driver_root))
    else:
        context = host.open_host(root, driver_root)

    result = asyncio.run(_plan(context, desired, warnings))
    if format is Format.table:
        output.console().print(_render_plan(result), end="")
    if result.state == "planned" and not dry_run:
        result = asyncio.run(_carry_out(context, desired, result, timeout_seconds, format))
    output.show(result, _render_result(result), format)
    if result.state in ("failed", "refused"):
        raise typer.Exit(EXIT_FAILURE)


def _desired_config(
    files: InputFiles, mode: Mode | None, profile: str | None, labels: Mapping[str, str]
) -> tuple[DesiredConfig, tuple[str, ...]]:
    """Return what the files and flags ask of the host, and warnings. Raises ConfigError."""
    if profile is None and len(files.profiles) > 1:
        raise ConfigError(f"choose one with --profile: {', '.join(files.profiles)}")
    profile = profile or next(iter(files.profiles), "")
    if not (profile or labels) and files != InputFiles():
        labels = _labels_for_lone_configs(files)
    sources = inputs.sources_for_labels(labels, files)
    desired = DesiredConfig(mode, profile=profile, rules=files.profiles.get(profile, ()))
    desired, notes = apply_vendor_configs(desired, labels, PolicySpec(), sources)
    for kind in CONFIG_FORMATS:
        if problem := kind.request(desired).problem:
            raise ConfigError(problem)
    names_vgpus = any(kind.mode == VGPU and kind.label in labels for kind in CONFIG_FORMATS)
    if names_vgpus and VGPU not in (mode, *(rule.mode for rule in desired.rules)):
        raise ConfigError(f"vGPU config {desired.vgpu.config} needs --mode {VGPU}")

    rules = tuple(map(_without_sharing, desired.rules))
    unshared = replace(desired, rules=rules, sharing=SharingRequest())
    unused = [f"{title} is not taken into account" for title in _unused_inputs(files, sources)]
    return unshared, (*unused, *notes, *files.respelled, *[_NO_KUBELET] * (unshared != desired))


def _labels_for_lone_configs(files: InputFiles) -> dict[str, str]:
    """Return the labels that choose each file's only config. Raises ConfigError if it has more."""
    if not (sources := files.vendor_configs()):
        unused = ", ".join(_unused_inputs(files, {}))
        raise ConfigError(f"found no GPUProfile and no vendor's config, only {unused}")
    for _, source in sources:
        if len(source.configs) != 1:
            listed = ", ".join(list(source.configs)[:40]) + ", ..." * (len(source.configs) > 40)
            raise ConfigError(f"choose from {source.title} with --config: {listed}")
    return {format.label: next(iter(source.configs)) for format, source in sources}


def _unused_inputs(files: InputFiles, used: formats.Sources) -> Iterator[str]:
    """Yield the title of everything in the files but the profiles and the used configs."""
    titles = [source.title for source in files.bare.values()]
    titles += [f"ConfigMap {name}" for name in files.config_maps]
    used_titles = {source.title for source in used.values()}
    if files.policy is not None:
        yield "GPUPolicy default"
    yield from (title for title in titles if title not in used_titles)
    yield from files.others


def _without_sharing(rule: Rule) -> Rule:
    return replace(
        rule,
        replicas=None,
        sharing=None,
        resource_name="",
        fail_requests_greater_than_one=None,
        distinct_replicas=False,
    )


async def _plan(
    context: HostContext, desired: DesiredConfig, warnings: tuple[str, ...]
) -> ApplyResult:
    """Dry-run the planner on the host, and return a result that is planned or refused."""
    plan, awaited = await standalone.preview(context, desired)
    gpus = plan.inputs.gpus
    if plan.refusal or not gpus:
        why = plan.refusal.message if plan.refusal else f"this host has no {host.any_vendor()} GPU"
        return ApplyResult("refused", why, warnings=warnings)
    warnings += (
        *scope_notes(plan.steps, gpus),
        *plan_warnings(plan, gpus, NodeSpec()),
        *_unmatched_requests(desired, gpus),
    )
    message = "nothing was changed" if plan.steps else "nothing to do"
    return ApplyResult("planned", message, plan.steps, tuple(awaited), warnings)


def _unmatched_requests(desired: DesiredConfig, gpus: Sequence[GPUStatus]) -> Iterator[str]:
    """Yield a warning for each rule and config that applies to none of the GPUs."""
    matches = [first_rule(desired.rules, gpu) for gpu in gpus]
    for index, rule in enumerate(desired.rules):
        if not any(matched is rule for matched in matches):
            yield f"spec.gpus[{index}] of profile {desired.profile} applies to no GPU here"
    for kind in CONFIG_FORMATS:
        config = kind.request(desired).config
        if config and kind.mode != VGPU and all(gpu.vendor != kind.vendor for gpu in gpus):
            yield f"config {config} is for {kind.vendor} GPUs, and there is none here"


async def _carry_out(
    context: HostContext,
    desired: DesiredConfig,
    planned: ApplyResult,
    timeout: float,
    format: Format,
) -> ApplyResult:
    """Run the steps, and then probe the GPUs."""
    with ProgressDisplay(format) as display:

        def report(message: str) -> None:
            display.show({socket.gethostname(): ("pending", message)})

        decision, failure = await standalone.apply(context, desired, timeout, report)
        display.clear()
    if failure:
        message = f"{failure}. Steps already taken stay; apply again to go on or to go back"
        return replace(planned, state="failed", message=message, awaited=())
    gpus = decision.status.gpus
    managed = [gpu for gpu in gpus if gpu.mode]
    passed = sum(gpu.usable for gpu in managed)
    return replace(
        planned,
        state="success" if passed == len(managed) else "failed",
        message=f"{passed} of {len(managed)} GPUs passed" if managed else "every GPU is left alone",
        awaited=(),
        gpus=gpus,
    )


def _render_plan(result: ApplyResult) -> RenderableType:
    parts = [
        *section("Steps", output.numbered([step.text for step in result.steps])),
        *section("To be awaited", result.awaited),
        *section("Warnings", result.warnings, CAUTION),
    ]
    return Group(*parts[1:], *parts[:1])  # the blank line goes below


def _render_result(result: ApplyResult) -> RenderableType:
    gpus: list[RenderableType] = []
    if result.gpus:
        gpus = [gpu_table(result.gpus, "not probed"), *gpu_details(result.gpus), ""]
    style = STATE_STYLES.get(result.state, "")
    return Group(*gpus, text(f"{result.state}: {result.message}", style))
