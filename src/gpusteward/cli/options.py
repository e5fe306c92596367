"""The flags that several commands share, kubectl's connection flags among them."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from gpusteward.api.labels import MODE_LABEL, PROFILE_LABEL, is_valid_label
from gpusteward.api.meta import parse_duration
from gpusteward.api.profile import MODES, Mode
from gpusteward.cli import inputs, output
from gpusteward.cli.inputs import InputFiles
from gpusteward.config import values
from gpusteward.config.errors import ConfigError
from gpusteward.kube.config import Cluster, ConnectionFlags, User
from gpusteward.vendors.registry import CONFIG_FORMATS

CONNECTION_HEADING = "Connection options, as for kubectl"
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_TERM = r"([0-9]{1,6}(?:\.[0-9]+)?)(ms|s|m|h)"


class Label(StrEnum):
    """The labels that --unset can remove."""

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
    typer.Option("--label", help="A vendor's label, such as nvidia.com/mig.config=all-1g.10gb."),
]
Timeout = Annotated[str, typer.Option(help="How long to wait, such as 90s or 1h30m.")]


def parse_mode(name: str | None) -> Mode | None:
    if name is not None and name not in MODES:
        output.abort(f"there is no mode {name!r}; valid: {', '.join(MODES)}")
    return next((mode for mode in MODES if mode == name), None)


def check_profile(name: str | None, valid: Collection[str]) -> None:
    """End the command if --profile names none of the valid profiles."""
    if name is not None and name not in valid:
        listed = ", ".join(sorted(valid)) or "none exists yet"
        output.abort(f"there is no GPUProfile {name!r}; valid: {listed}")


def label_changes(
    mode: str | None, profile: str | None, unset: Sequence[Label] | None
) -> dict[str, str | None]:
    """Return the labels to set, and None for those to remove."""
    changes: dict[str, str | None] = {}
    given = ((Label.mode, MODE_LABEL, parse_mode(mode)), (Label.profile, PROFILE_LABEL, profile))
    for label, key, value in given:
        if label in (unset or ()) and value is not None:
            output.abort(f"--{label} and --unset {label} contradict each other")
        if label in (unset or ()) or value is not None:
            changes[key] = value
    return changes


def vendor_labels(
    pairs: Sequence[str] | None, configs: Sequence[str] | None, files: InputFiles
) -> dict[str, str]:
    """Return the labels that --label gives as `pairs`, and those that --config stands for."""
    try:
        labels = inputs.labels_for_configs(configs or (), files)
    except ConfigError as error:
        output.abort(str(error))
    valid = [format.label for format in CONFIG_FORMATS]
    for pair in pairs or ():
        key, _, value = pair.partition("=")
        if key not in valid:
            output.abort(str(values.invalid("--label", key, f"one of {', '.join(valid)}", valid)))
        if not (value and is_valid_label(key, value)):
            output.abort(f"--label must be {key}=NAME, with a name that fits a label: {pair!r}")
        if labels.setdefault(key, value) != value:
            output.abort(f"{key} is given as both {labels[key]} and {value}")
    return labels


def parse_timeout(duration: str) -> int:
    """Return --timeout in seconds."""
    if not (re.fullmatch("([0-9]{1,6}[hms])+", duration) and parse_duration(duration)):
        output.abort(f"--timeout must be a duration such as 90s, 5m or 1h30m, not {duration!r}")
    return parse_duration(duration)


def _flag(metavar: str | None, help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=help, rich_help_panel=CONNECTION_HEADING)


def target_from_flags(
    kubeconfig: Annotated[
        Path | None, _flag("FILE", "Default: the files in $KUBECONFIG, or ~/.kube/config.")
    ] = None,
    context: Annotated[str, _flag("NAME", "The kubeconfig's context to use.")] = "",
    cluster: Annotated[str, _flag("NAME", "The kubeconfig's cluster to use.")] = "",
    user: Annotated[str, _flag("NAME", "The kubeconfig's user to use.")] = "",
    server: Annotated[str, _flag("URL", "The API server's address.", "--server", "-s")] = "",
    tls_server_name: Annotated[str, _flag("NAME", "The name in the server's certificate.")] = "",
    certificate_authority: Annotated[str, _flag("FILE", "Who signed that certificate.")] = "",
    insecure: Annotated[
        bool, _flag(None, "Do not check that certificate.", "--insecure-skip-tls-verify")
    ] = False,
    token: Annotated[str, _flag("TEXT", "A bearer token to sign in with.")] = "",
    client_certificate: Annotated[str, _flag("FILE", "A certificate to sign in with.")] = "",
    client_key: Annotated[str, _flag("FILE", "The key of --client-certificate.")] = "",
    as_user: Annotated[str, _flag("USER", "A user to impersonate.", "--as")] = "",
    as_group: Annotated[list[str] | None, _flag("GROUP", "A group to impersonate.")] = None,
    as_uid: Annotated[str, _flag("ID", "A uid to impersonate.")] = "",
    request_timeout: Annotated[
        str, _flag("TIME", "How long the server may be silent; 0 is forever.")
    ] = "30s",
) -> ConnectionFlags:
    """Return the cluster to connect to. This signature declares the connection flags."""
    return ConnectionFlags(
        kubeconfig,
        context,
        cluster,
        user,
        Cluster(server, tls_server_name, insecure, certificate_authority),
        User(
            token,
            client_certificate=client_certificate,
            client_key=client_key,
            as_user=as_user,
            as_uid=as_uid,
            as_groups=tuple(as_group or ()),
        ),
        _parse_request_timeout(request_timeout) or None,
    )


CONNECTION_FLAGS = inspect.signature(target_from_flags).parameters


def with_connection_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the connection flags, in place of its parameter `target: Target`."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        target = target_from_flags(**{name: arguments.pop(name) for name in CONNECTION_FLAGS})
        command(target=target, **arguments)

    parameters = {**inspect.signature(command).parameters, **CONNECTION_FLAGS}
    del parameters["target"]
    run.__signature__ = inspect.Signature([*parameters.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return run


def _parse_request_timeout(duration: str) -> float:
    with_unit = f"{duration}s" if duration.isdecimal() else duration
    if not re.fullmatch(f"({_DURATION_TERM})+", with_unit):
        output.abort(f"--request-timeout must be a duration such as 10s or 2m, not {duration!r}")
    terms = re.findall(_DURATION_TERM, with_unit)
    return sum(float(count) * _SECONDS_PER_UNIT[unit] for count, unit in terms)
