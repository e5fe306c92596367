"""The options that several commands share."""

import re
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Annotated

import typer

from gpusteward.api import names
from gpusteward.api.policy import seconds
from gpusteward.api.profile import MODES, Mode
from gpusteward.cli import choices, output
from gpusteward.cli.inputs import InputFiles
from gpusteward.config import values
from gpusteward.config.errors import ConfigError
from gpusteward.config.formats import FORMATS


class Label(StrEnum):
    mode = "mode"
    profile = "profile"


Selector = Annotated[
    str | None, typer.Option("--selector", "-l", help="Choose the nodes by label, as for kubectl.")
]
ModeOption = Annotated[
    str | None,
    typer.Option("--mode", help=f"One of {', '.join(MODES)}.", autocompletion=lambda: list(MODES)),
]
Profile = Annotated[str | None, typer.Option(help="A GPUProfile's name.")]
Unset = Annotated[
    list[Label] | None, typer.Option(help="Remove this label, so that the default applies.")
]
Files = Annotated[
    list[str] | None,
    typer.Option("--filename", "-f", help="YAML or JSON manifests; - is standard input."),
]
Configs = Annotated[
    list[str] | None, typer.Option("--config", help="A config's name in a vendor's file.")
]
VendorLabels = Annotated[
    list[str] | None,
    typer.Option("--label", help=f"A vendor's label, such as {names.MIG_CONFIG}=all-1g.10gb."),
]
Timeout = Annotated[str, typer.Option(help="How long to wait, such as 90s or 1h30m.")]


def mode_named(name: str | None) -> Mode | None:
    if name is not None and name not in MODES:
        output.abort(f"there is no mode {name!r}; valid: {', '.join(MODES)}")
    return next((each for each in MODES if each == name), None)


def check_profile(name: str | None, valid: Collection[str]) -> None:
    if name is not None and name not in valid:
        listed = ", ".join(sorted(valid)) or "none exists yet"
        output.abort(f"there is no GPUProfile {name!r}; valid: {listed}")


def label_changes(
    mode: str | None, profile: str | None, unset: Sequence[Label] | None
) -> dict[str, str | None]:
    """Return the labels to set, and None for those to remove."""
    changes: dict[str, str | None] = {}
    given = ((Label.mode, names.MODE, mode_named(mode)), (Label.profile, names.PROFILE, profile))
    for label, key, value in given:
        if label in (unset or ()) and value is not None:
            output.abort(f"--{label} and --unset {label} contradict each other")
        if label in (unset or ()) or value is not None:
            changes[key] = value
    return changes


def vendor_labels(
    labels: Sequence[str] | None, configs: Sequence[str] | None, file: InputFiles
) -> dict[str, str]:
    """Return the labels that --label gives, and those that --config stands for."""
    try:
        found = choices.labels_for(configs or (), file)
    except ConfigError as error:
        output.abort(str(error))
    valid = [each.label for each in FORMATS]
    for given in labels or ():
        key, _, value = given.partition("=")
        if key not in valid:
            output.abort(str(values.invalid("--label", key, f"one of {', '.join(valid)}", valid)))
        if not (value and names.is_valid_label(key, value)):
            output.abort(f"--label must be {key}=NAME, with a name that fits a label: {given!r}")
        if found.setdefault(key, value) != value:
            output.abort(f"{key} is given as both {found[key]} and {value}")
    return found


def timeout_seconds(given: str) -> int:
    if not (re.fullmatch("([0-9]{1,6}[hms])+", given) and seconds(given)):
        output.abort(f"--timeout must be a duration such as 90s, 5m or 1h30m, not {given!r}")
    return seconds(given)
