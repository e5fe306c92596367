"""`burn-in`: runs load tests on one host's idle GPUs, with no cluster."""

import asyncio
from pathlib import Path

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from gpusteward.agent.standalone import examine
from gpusteward.burn_in.results import Result
from gpusteward.burn_in.run import Job, plan_jobs, run_jobs
from gpusteward.cli import host, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import Format, FormatOption
from gpusteward.cli.render import burn_in as render
from gpusteward.vendors.types import HostContext


def burn_in(
    root: host.Root = Path("/"),
    driver_root: host.DriverRoot = host.DRIVER_ROOT,
    format: FormatOption = Format.table,
) -> None:
    """Load-test this host's idle GPUs. Exits with 1 if one fails or is slow, or none is tested."""
    results, skipped = asyncio.run(_run(host.open_host(root, driver_root)))
    output.show({"results": results, "skipped": skipped}, render.report(results, skipped), format)
    if {result.outcome for result in results} - {"NotRun"} != {"Pass"}:
        raise typer.Exit(EXIT_FAILURE)


async def _run(context: HostContext) -> tuple[list[Result], list[str]]:
    decision = await examine(context, probe=True)
    jobs, skipped = plan_jobs(decision)
    console = output.console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=len(jobs))

        def on_start(job: Job) -> None:
            title = render.title(job.test, [subject.name for subject in job.subjects])
            progress.update(bar, completed=jobs.index(job), description=title)

        return await run_jobs(context.host, decision.health.node, jobs, on_start), skipped
