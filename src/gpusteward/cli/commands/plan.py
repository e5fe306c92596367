"""`plan`: shows what a change would do, before it is made."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import typer
from msgspec import structs

from gpusteward.api.labels import PROFILE_LABEL
from gpusteward.cli import cluster, inputs, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.drivers import read_drivers
from gpusteward.cli.plan.evictions import with_pods
from gpusteward.cli.plan.report import PlanReport, build_report
from gpusteward.cli.render.plan import render_plan
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.config.errors import ConfigError
from gpusteward.kube.api import Api
from gpusteward.kube.config import ConnectionFlags


@options.with_connection_flags
def plan(
    target: ConnectionFlags,
    nodes: Annotated[list[str] | None, typer.Argument(help="Default: every GPU node.")] = None,
    selector: options.Selector = None,
    mode: options.ModeOption = None,
    profile: options.Profile = None,
    unset: options.Unset = None,
    files: options.Files = None,
    config: options.Configs = None,
    label: options.VendorLabels = None,
    format: FormatOption = Format.table,
) -> None:
    """Show a change's canary, steps and evictions. Exits with 1 if it is refused.

    Nothing is written.
    """
    labels, given = options.label_changes(mode, profile, unset), inputs.read(files or ())
    if files and not (given.profiles or given.policy or given.config_maps or given.bare):
        output.abort(f"found no GPUProfile, GPUPolicy or ConfigMap, only {', '.join(given.others)}")
    # If the user has chosen nodes, a lone profile or config in the files is meant for them.
    if len(given.profiles) == 1 and (nodes or selector):
        labels.setdefault(PROFILE_LABEL, *given.profiles)
    labels |= options.vendor_labels(label, config, given)
    for config_format, source in given.bare.items():
        if len(source.configs) == 1 and (nodes or selector):
            labels.setdefault(config_format.label, *source.configs)

    async def work(api: Api) -> PlanReport:
        before = await cluster.read_view(api)
        chosen = await cluster.choose_nodes(api, before, nodes or (), selector)
        after = (await _with_files(api, before, given, labels)).relabelled(labels, chosen)
        options.check_profile(profile, after.catalog.profiles)
        if after.catalog.policy is None:
            output.abort(NO_POLICY)
        after = await read_drivers(api, after, given)
        report = build_report(before, after, given, chosen, time.time())
        return structs.replace(report, nodes=await with_pods(api, after, report.nodes))

    report = cluster.run(target, work)
    output.show(report, render_plan(report, every_node=bool(nodes)), format)
    if report.is_failure:
        raise typer.Exit(EXIT_FAILURE)


async def _with_files(
    api: Api, view: ClusterView, files: InputFiles, labels: Mapping[str, str | None]
) -> ClusterView:
    if files.policy:  # it may name another of the cluster's ConfigMaps
        sources = await cluster.read_configs(api, view.namespace, files.policy)
        view = replace(view, catalog=replace(view.catalog, sources=sources))
    try:
        return proposal.with_files(view, files, labels)
    except ConfigError as error:
        output.abort(str(error))
