"""Gets a user's token or certificate from the kubeconfig, a file or a credential plugin."""

import asyncio
import base64
import contextlib
import math
import os
import time
from dataclasses import dataclass, field
from datetime import datetime
from subprocess import DEVNULL, PIPE
from typing import Any

import msgspec

from gpusteward.api.meta import Model
from gpusteward.kube.config import (
    AccessError,
    Cluster,
    Exec,
    User,
    read_authority,
    read_file_or_data,
)

_GROUP = "client.authentication.k8s.io"
_V1, _V1BETA1 = f"{_GROUP}/v1", f"{_GROUP}/v1beta1"
_TOKEN_FILE_REREAD_INTERVAL = 60  # the kubelet renews a pod's token long before it runs out


@dataclass(frozen=True, repr=False)
class Credential:
    """What authenticates a request: an Authorization header, a client certificate, or both."""

    authorization: str = ""
    pem: bytes = b""  # a client certificate, and its key
    expires: float = field(default=math.inf, compare=False)


class _ExecStatus(Model, frozen=True):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(Model, frozen=True):
    api_version: str = ""
    status: _ExecStatus | None = None


class Credentials:
    """Caches one user's credential, and renews it."""

    def __init__(self, cluster: Cluster, user: User, *, unattended: bool = False) -> None:
        self._cluster = cluster
        self._user = user
        self._unattended = unattended
        self._current: Credential | None = None
        self._renewal = asyncio.Lock()  # a plugin may ask for a password, so one runs at a time

    async def get(self, rejected: Credential | None = None) -> Credential:
        """Return the credential, renewed if it has expired or is `rejected`. Raises AccessError."""
        async with self._renewal:
            current = self._current
            if current is None or current is rejected or current.expires <= time.time():
                current = _static_credential(self._user)
                if self._user.exec and current == Credential():
                    current = await self._run_plugin(self._user.exec)
                self._current = current
            return current

    async def _run_plugin(self, plugin: Exec) -> Credential:
        subject = f"the kubeconfig's credential plugin {plugin.command}"
        if plugin.api_version not in (_V1, _V1BETA1):
            raise AccessError(
                f"{subject} has the apiVersion {plugin.api_version!r}; make it {_V1} or {_V1BETA1}"
            )
        at_terminal = os.isatty(0) and not self._unattended
        if plugin.interactive_mode == "Always" and not at_terminal:
            raise AccessError(f"{subject} needs a terminal on standard input; run this from one")
        interactive = at_terminal and plugin.interactive_mode != "Never"
        spec: dict[str, Any] = {"interactive": interactive}
        if plugin.provide_cluster_info:
            spec["cluster"] = _cluster_info(self._cluster)
        info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        env = os.environ | {variable.name: variable.value for variable in plugin.env}
        try:
            process = await asyncio.create_subprocess_exec(
                plugin.command,
                *plugin.args,
                env=env | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(info).decode()},
                stdin=None if interactive else DEVNULL,
                stdout=PIPE,
                stderr=DEVNULL if self._unattended else None,
            )
        except FileNotFoundError as error:
            hint = " ".join(plugin.install_hint.split()) or "Install it, or put it on your PATH."
            raise AccessError(f"{subject} was not found. {hint}") from error
        except (OSError, ValueError) as error:
            raise AccessError(f"cannot run {subject}: {error}") from error
        try:
            stdout, _ = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            with contextlib.suppress(TimeoutError):  # its own children may keep the pipe open
                async with asyncio.timeout(1):
                    await process.wait()
            raise
        if process.returncode:
            raise AccessError(
                f"{subject} failed with exit code {process.returncode}; sign in again"
            )
        return _parse_exec_credential(stdout, plugin.api_version, subject)


def _static_credential(user: User) -> Credential:
    """Return the credential that needs no plugin. Empty if the user has none."""
    pem = read_file_or_data(
        "client-certificate", user.client_certificate, user.client_certificate_data
    )
    if pem:
        pem += b"\n" + read_file_or_data("client-key", user.client_key, user.client_key_data)
    if user.token_file and (not user.token or os.path.exists(user.token_file)):
        token = read_file_or_data("tokenFile", user.token_file, "").decode("utf-8-sig", "replace")
        return Credential(_bearer(token), pem, time.time() + _TOKEN_FILE_REREAD_INTERVAL)
    if user.token:
        return Credential(_bearer(user.token), pem)
    if user.username:
        pair = base64.b64encode(f"{user.username}:{user.password}".encode()).decode()
        return Credential(f"Basic {pair}", pem)
    if provider := user.auth_provider:
        if not (provider.name == "oidc" and provider.config.get("id-token")):
            raise AccessError(
                f"the kubeconfig's auth-provider {provider.name} has no id-token to use; "
                "run `kubectl version` to fetch one, or change to a credential plugin"
            )
        return Credential(_bearer(str(provider.config["id-token"])), pem)
    return Credential(pem=pem)


def _bearer(token: str) -> str:
    token = token.strip()
    if not (token.isascii() and token.isprintable()):  # the HTTP library's error would quote it
        raise AccessError("the token is not one line of ASCII; copy it again")
    return token and f"Bearer {token}"


def _parse_exec_credential(stdout: bytes, version: str, subject: str) -> Credential:
    try:
        try:
            exec_credential = msgspec.json.decode(stdout, type=_ExecCredential)
        except msgspec.DecodeError:
            exec_credential = msgspec.yaml.decode(stdout, type=_ExecCredential)
    except msgspec.DecodeError:  # its text may quote a secret
        raise AccessError(f"{subject} printed no ExecCredential; run it by hand to see") from None
    if exec_credential.api_version != version:
        raise AccessError(
            f"{subject} answers in {exec_credential.api_version or 'no apiVersion'}, "
            f"but the kubeconfig asks for {version}; make them agree"
        )
    status = exec_credential.status or _ExecStatus()
    pair = [pem for pem in (status.client_certificate_data, status.client_key_data) if pem]
    if len(pair) == 1 or not (pair or status.token):
        raise AccessError(f"{subject} gave neither a token nor a certificate with its key")
    expiry = status.expiration_timestamp
    return Credential(
        _bearer(status.token), "\n".join(pair).encode(), expiry.timestamp() if expiry else math.inf
    )


def _cluster_info(cluster: Cluster) -> dict[str, Any]:
    """Return what a plugin with provideClusterInfo is told of the cluster."""
    extensions = {item.name: item.extension for item in cluster.extensions}
    info = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": read_authority(cluster),
        "proxy-url": cluster.proxy_url,
        "disable-compression": cluster.disable_compression,
    }
    nonempty = {key: value for key, value in info.items() if value}
    return nonempty | {"config": extensions.get(f"{_GROUP}/exec")}
