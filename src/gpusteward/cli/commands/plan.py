"""`plan`: what a change would do, before it is made."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated

import typer
from msgspec import structs

from gpusteward.api import names
from gpusteward.cli import inputs, options, output
from gpusteward.cli.cluster import choose, connected, read_configs, read_view
from gpusteward.cli.inputs import InputFiles
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.plan import proposal
from gpusteward.cli.plan.drivers import read_drivers
from gpusteward.cli.plan.evictions import with_pods
from gpusteward.cli.plan.report import PlanReport, build_report, render_plan
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_POLICY, ClusterView
from gpusteward.config.errors import ConfigError
from gpusteward.kube.api import Api
from gpusteward.kube.config import ConnectionFlags


@connects
def plan(
    cluster: ConnectionFlags,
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
    changes, file = options.label_changes(mode, profile, unset), inputs.read(files or ())
    if files and not (file.profiles or file.policy or file.config_maps or file.bare):
        output.abort(f"found no GPUProfile, GPUPolicy or ConfigMap, only {', '.join(file.others)}")
    if len(file.profiles) == 1 and (nodes or selector):
        changes.setdefault(names.PROFILE, *file.profiles)
    changes |= options.vendor_labels(label, config, file)
    for kind, source in file.bare.items():
        if len(source.configs) == 1 and (nodes or selector):
            changes.setdefault(kind.label, *source.configs)

    async def work(api: Api) -> PlanReport:
        before = await read_view(api)
        chosen = await choose(api, before, nodes or (), selector)
        after = (await _tried(api, before, file, changes)).relabelled(changes, chosen)
        options.check_profile(profile, after.catalog.profiles)
        if after.catalog.policy is None:
            output.abort(NO_POLICY)
        after = await read_drivers(api, after, file)
        answer = build_report(before, after, file, chosen)
        return structs.replace(answer, nodes=await with_pods(api, after, answer.nodes))

    answer = connected(cluster, work)
    output.show(answer, render_plan(answer, every_node=bool(nodes)), format)
    if answer.is_negative:
        raise typer.Exit(output.NEGATIVE)


async def _tried(
    api: Api, view: ClusterView, file: InputFiles, labels: Mapping[str, str | None]
) -> ClusterView:
    if file.policy:  # it may name another of the cluster's ConfigMaps
        configs = await read_configs(api, view.namespace, file.policy)
        view = replace(view, catalog=replace(view.catalog, sources=configs))
    try:
        return proposal.with_files(view, file, labels)
    except ConfigError as error:
        output.abort(str(error))
