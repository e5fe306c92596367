"""`convert`: turns the settings of a vendor's operator into gpusteward's."""

import functools
import re
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import typer

from gpusteward.cli import output
from gpusteward.cli.convert import classify, conversion
from gpusteward.cli.inputs import read_each
from gpusteward.cli.output import Format
from gpusteward.config.errors import ConfigError
from gpusteward.convert.inputs import Inputs
from gpusteward.convert.report import CARRIED


class ObjectFormat(StrEnum):
    """The values of --output. Kubernetes objects have no table."""

    yaml = "yaml"
    json = "json"


def convert(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[FILE]...", help="YAML or JSON. Default, or -: standard input."),
    ] = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", help="gpusteward's, for the ConfigMaps.")
    ] = "gpusteward",
    profiles: Annotated[
        bool, typer.Option(help="Also make a GPUProfile of each config that the policy keeps.")
    ] = True,
    format: Annotated[
        ObjectFormat, typer.Option("--output", "-o", help="How to print them.")
    ] = ObjectFormat.yaml,
) -> None:
    """Turn a vendor's settings into a GPUPolicy and GPUProfiles.

    The objects go to standard output, and each field that they lack to standard error.
    """
    if not files and sys.stdin.isatty():
        output.abort("name a FILE, or pipe in `kubectl get clusterpolicy -o yaml` or the like")
    if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
        output.abort(f"--namespace must be lower-case letters, digits and -, not {namespace!r}")
    inputs = Inputs()
    read_each(files or ["-"], functools.partial(classify.add_file, inputs))
    try:
        result = conversion.convert(inputs, namespace, profiles=profiles)
    except ConfigError as error:
        output.abort(str(error))
    if format is ObjectFormat.json:
        output.emit({"apiVersion": "v1", "kind": "List", "items": result.objects}, Format.json)
    else:
        for obj in result.objects:
            print("---")
            output.emit(obj, Format.yaml)
    for line in _report_lines(result):
        print(output.text(line), file=sys.stderr)


def _report_lines(result: conversion.Conversion) -> Iterator[str]:
    """Yield what became of each document's fields, and what is left for the user to do."""
    for title, report in result.reports:
        yield f"{title}: {len(report.get(CARRIED, ()))} carried over"
        omitted = (outcome for outcome in report if outcome != CARRIED)
        for outcome in sorted(omitted, key=lambda outcome: outcome.verdict == "not needed"):
            yield f"  {outcome.verdict}: {', '.join(report[outcome])}: {outcome.reason}"
    if result.todo:
        yield "To do:"
        yield from (f"  {task}" for task in dict.fromkeys(result.todo))
