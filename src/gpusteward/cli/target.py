"""kubectl's connection flags, which every command that talks to a cluster takes."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from gpusteward.cli import output
from gpusteward.kube.config import Cluster, ConnectionFlags, User

HEADING = "Connection options, as for kubectl"

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_SPAN = r"([0-9]{1,6}(?:\.[0-9]+)?)(ms|s|m|h)"


def _flag(metavar: str | None, help: str, *spellings: str) -> Any:
    return typer.Option(*spellings, metavar=metavar, help=help, rich_help_panel=HEADING)


def from_flags(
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
        _seconds(request_timeout) or None,
    )


FLAGS = inspect.signature(from_flags).parameters


def connects(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command those flags, in place of its parameter `cluster: Target`."""
    own = [
        each for each in inspect.signature(command).parameters.values() if each.name != "cluster"
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        target = from_flags(**{name: given.pop(name) for name in FLAGS})
        command(cluster=target, **given)

    parameters = [*own, *FLAGS.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _seconds(given: str) -> float:
    spelled = f"{given}s" if given.isdecimal() else given
    if not re.fullmatch(f"({_SPAN})+", spelled):
        output.abort(f"--request-timeout must be a duration such as 10s or 2m, not {given!r}")
    return sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, spelled))
