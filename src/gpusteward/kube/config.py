"""Finds the cluster and the user in kubeconfig files, by kubectl's rules."""

import base64
import difflib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import yaml
from msgspec.structs import replace

from gpusteward.api.meta import Model

T = TypeVar("T")

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class AccessError(Exception):
    """The kubeconfig, or a credential that it names, cannot be used."""


class _Section(msgspec.Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A part of a kubeconfig whose keys are in kebab case."""


class _Extension(_Section, frozen=True):
    name: str = ""
    extension: Any = None


class Cluster(_Section, frozen=True):
    """A kubeconfig's cluster: where the API server is, and how to trust it."""

    server: str = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    proxy_url: str = ""
    disable_compression: bool = False
    extensions: tuple[_Extension, ...] = ()


class _EnvVar(Model, frozen=True):
    name: str
    value: str = ""


class Exec(Model, frozen=True):
    """A credential plugin."""

    command: str = ""
    api_version: str = ""
    args: tuple[str, ...] = ()
    env: tuple[_EnvVar, ...] = ()
    install_hint: str = ""
    provide_cluster_info: bool = False
    interactive_mode: Literal["Never", "IfAvailable", "Always", ""] = ""


class _AuthProvider(_Section, frozen=True):
    name: str = ""
    config: dict[str, Any] = {}


class User(_Section, frozen=True):
    """A kubeconfig's user: the credentials, and whom to impersonate."""

    token: str = ""
    token_file: str = msgspec.field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    username: str = ""
    password: str = ""
    exec: Exec | None = None
    auth_provider: _AuthProvider | None = None
    as_user: str = msgspec.field(default="", name="as")
    as_uid: str = ""
    as_groups: tuple[str, ...] = ()
    as_user_extra: dict[str, tuple[str, ...]] = {}


class _Context(_Section, frozen=True):
    cluster: str = ""
    user: str = ""


class _NamedEntry(_Section, frozen=True):
    name: str = ""
    cluster: Cluster = Cluster()
    user: User = User()
    context: _Context = _Context()


class _File(_Section, frozen=True):
    current_context: str = ""
    clusters: tuple[_NamedEntry, ...] = ()
    users: tuple[_NamedEntry, ...] = ()
    contexts: tuple[_NamedEntry, ...] = ()


@dataclass
class Kubeconfig:
    """The merged kubeconfig files."""

    current_context: str = ""
    clusters: dict[str, Cluster] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    contexts: dict[str, _Context] = field(default_factory=dict)


@dataclass(frozen=True)
class ConnectionFlags:
    """What kubectl's connection flags say. Whatever is empty comes from the kubeconfig."""

    kubeconfig: Path | None = None
    context: str = ""
    cluster_name: str = ""
    user_name: str = ""
    cluster: Cluster = field(default_factory=Cluster)
    user: User = field(default_factory=User)
    timeout: float | None = 30
    unattended: bool = False  # a credential plugin may neither ask nor print


def load(explicit: Path | None) -> Kubeconfig:
    """Merge the kubeconfig files. The first file to give a name, or a current context, wins."""
    merged = Kubeconfig()
    for path in _kubeconfig_paths(explicit):
        if explicit or os.path.exists(path):
            file = _read(path)
            merged.current_context = merged.current_context or file.current_context
            merged.clusters = {item.name: item.cluster for item in file.clusters} | merged.clusters
            merged.users = {item.name: item.user for item in file.users} | merged.users
            merged.contexts = {item.name: item.context for item in file.contexts} | merged.contexts
    return merged


def resolve(flags: ConnectionFlags) -> tuple[Cluster, User]:
    """Return the cluster and the user: from the flags, the kubeconfig, or else the pod's account.

    Raises AccessError.
    """
    config = load(flags.kubeconfig)
    name = flags.context or config.current_context
    context = _lookup("context", name, config.contexts) if name else _Context()
    cluster, user = Cluster(), config.users.get(context.user, User())
    if name := flags.cluster_name or context.cluster:
        cluster = _lookup("cluster", name, config.clusters)
    if flags.user_name:
        user = _lookup("user", flags.user_name, config.users)
    if not (cluster.server or flags.cluster.server):
        if flags.kubeconfig or not (in_cluster := _in_cluster()):
            raise AccessError(_why_no_server(flags, config, name))
        cluster, user = in_cluster
    return _with_cluster_flags(cluster, flags.cluster), _with_user_flags(user, flags.user)


def read_file_or_data(what: str, path: str, data: str) -> bytes:
    """Return a certificate, key or token that is given as base64 `data` or else as a file."""
    try:
        return base64.b64decode(data) if data or not path else Path(path).read_bytes()
    except OSError as error:
        raise AccessError(f"cannot read the {what} {path}: {error.strerror}") from error
    except ValueError as error:
        raise AccessError(f"the kubeconfig's {what}-data is not base64: {error}") from error


def read_authority(cluster: Cluster) -> bytes:
    """Return the cluster's certificate authority. Empty if it names none."""
    return read_file_or_data(
        "certificate-authority", cluster.certificate_authority, cluster.certificate_authority_data
    )


def _kubeconfig_paths(explicit: Path | None) -> list[Path]:
    listed = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    paths = [explicit] if explicit else listed or ["~/.kube/config"]
    return [Path(os.path.expanduser(path)) for path in paths]


def _read(path: Path) -> _File:
    try:
        content = path.read_bytes()
        try:
            document = json.loads(content)  # first, since YAML allows no tabs
        except ValueError:
            document = next(filter(None, yaml.load_all(content, _LOADER)), {})
        return msgspec.convert(_normalized(document, path.absolute().parent), _File)
    except OSError as error:
        cause = error.strerror
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may be a secret
        cause = f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}"
    except (yaml.YAMLError, ValueError, RecursionError, msgspec.ValidationError) as error:
        cause = str(error).partition("\n")[0]
    raise AccessError(f"cannot use the kubeconfig {path}: {cause}; mend it, or give --kubeconfig")


def _normalized(value: Any, folder: Path, key: object = None) -> Any:
    """Leave out nulls, and make paths start from the folder of the file that has them."""
    if key == "extension":
        return value
    if isinstance(value, dict):
        return {
            name: _normalized(item, folder, name)
            for name, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_normalized(item, folder) for item in value]
    if (
        isinstance(value, str)
        and value
        and (key in _PATH_KEYS or (key == "command" and "/" in value))
    ):
        return str(folder / value)
    return value


def _lookup(kind: str, name: str, entries: Mapping[str, T]) -> T:
    if name in entries:
        return entries[name]
    close = difflib.get_close_matches(name, entries, 1)
    names = ", ".join(sorted(entries)[:10]) + ", ..." * (len(entries) > 10)
    hint = f"did you mean {close[0]}?" if close else f"give --{kind} one of: {names}"
    raise AccessError(
        f"the kubeconfig has no {kind} {name}; {hint if entries else 'check $KUBECONFIG'}"
    )


def _why_no_server(flags: ConnectionFlags, config: Kubeconfig, cluster: str) -> str:
    if cluster:
        return f"the kubeconfig's cluster {cluster} has no server; add one, or give --server"
    if config.contexts:
        return (
            "the kubeconfig selects no cluster; give --context, or run "
            f"`kubectl config use-context NAME`, with one of: {', '.join(sorted(config.contexts))}"
        )
    places = " or ".join(map(str, _kubeconfig_paths(flags.kubeconfig)))
    return f"found no kubeconfig with a context at {places}; set KUBECONFIG, or give --kubeconfig"


def _in_cluster() -> tuple[Cluster, User] | None:
    """Return the cluster and the service account of the pod that this runs in, if any."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port and os.path.exists(token := _SERVICE_ACCOUNT / "token")):
        return None
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    authority = str(_SERVICE_ACCOUNT / "ca.crt")
    return Cluster(server, certificate_authority=authority), User(token_file=str(token))


def _with_cluster_flags(cluster: Cluster, flags: Cluster) -> Cluster:
    if flags.server:
        cluster = replace(cluster, tls_server_name="")
    if flags.insecure_skip_tls_verify or flags.certificate_authority:
        cluster = replace(
            cluster,
            insecure_skip_tls_verify=False,
            certificate_authority="",
            certificate_authority_data="",
        )
    return replace(cluster, **_nonempty_fields(flags))


def _with_user_flags(user: User, flags: User) -> User:
    if flags.token:
        user = replace(user, token_file="")
    if flags.client_certificate:
        user = replace(user, client_certificate_data="")
    if flags.client_key:
        user = replace(user, client_key_data="")
    return replace(user, **_nonempty_fields(flags))


def _nonempty_fields(flags: _Section) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(flags).items() if value}
