"""`images`: what a site without access to the registries must mirror."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

from gpusteward.api.operand import BUILT_IN
from gpusteward.cli import installation, output
from gpusteward.cli.output import Format, FormatOption
from gpusteward.config.values import suggestion
from gpusteward.controller.operands.image_list import SystemNeededError, list_images
from gpusteward.controller.operands.images import validated, with_registry
from gpusteward.controller.operands.operating_systems import System, has_os_suffix, parse_system
from gpusteward.vendors.common.pod_templates import OperandError

_WHERE = "`kubectl get nodes -o wide` shows it"
_SPELLINGS = {"ubuntu": r"ubuntu\d\d\.\d\d", "debian": r"debian\d+"}  # no point release
_FLAGS = {"OS": "--os, such as ubuntu24.04", "kernel": "--kernel, such as 6.8.0-60-generic"}


def images(
    files: Annotated[
        list[str],
        typer.Option(
            "--filename", "-f", help="The chart's values, or a GPUPolicy; - is standard input."
        ),
    ],
    os: Annotated[
        list[str] | None,
        typer.Option("--os", help="The nodes' OS, such as ubuntu24.04 or rhel9. Repeatable."),
    ] = None,
    kernel: Annotated[
        list[str] | None,
        typer.Option(help="A kernel release of that OS, for a precompiled driver. Repeatable."),
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """List the images that an air-gapped site must mirror, one a line. Needs no cluster."""
    systems, given = _systems(os or (), kernel or ()), installation.read(files)
    for name, each in given.policy.operands.items():
        if name not in BUILT_IN and not each.template:
            hint = suggestion(name, BUILT_IN) or f"; built in: {', '.join(BUILT_IN)}"
            output.abort(f"operand {name} is not built in, and has no template{hint}")
    try:
        own = given.image and validated(given.image, " (from the chart's image values)")
        found = list_images(given.policy, own, given.environ, systems)
    except SystemNeededError as error:
        output.abort(f"{error}: give {_FLAGS[error.part]} ({_WHERE})")
    except OperandError as error:
        output.abort(str(error))

    if not own:
        output.warn("gpusteward's own image is not listed: add -f with image.repository in values")
    registry = given.policy.operand_defaults.registry
    for image in found:
        if with_registry(image.pulled_as, registry) != image.pulled_as:
            users = ", ".join(image.used_by)
            output.warn(f"{users} will pull {image.pulled_as} as written, not from {registry}")
    if format is Format.table:
        for source in dict.fromkeys(image.source for image in found):
            print(source)
    else:
        output.emit(found, format)


def _systems(names: Sequence[str], kernels: Sequence[str]) -> list[System]:
    if len(names) > 1 and kernels:
        output.abort("a kernel belongs to one OS: with --kernel, run this once for each --os")
    for name in names:
        system = parse_system(name.strip(), "")
        if not re.fullmatch(_SPELLINGS.get(system.distribution, ".+"), system.os):
            output.abort(
                f"--os {name!r} is not known: give ID and VERSION_ID of /etc/os-release, "
                "as in ubuntu24.04 or rhel9"
            )
        if not has_os_suffix(f"-{system.os}"):
            output.warn(f"{system.distribution} is not a known OS; it is used as written")
    return [parse_system(os.strip(), each) for os in names or [""] for each in kernels or [""]]
