"""The HTTP connection to one API server: TLS, the proxy, authentication and impersonation."""

import contextlib
import ipaddress
import ssl
import tempfile
import urllib.parse
import urllib.request
from collections.abc import AsyncIterator, Iterator, Mapping
from http import HTTPStatus
from typing import Any

import httpx2

from gpusteward.kube.config import (
    AccessError,
    Cluster,
    ConnectionFlags,
    User,
    read_authority,
    resolve,
)
from gpusteward.kube.credentials import Credential, Credentials


class Transport:
    """Sends authenticated requests to one API server."""

    def __init__(self, flags: ConnectionFlags) -> None:
        """Read the kubeconfig, but make no request and run no plugin. Raises AccessError."""
        self._cluster, user = resolve(flags)
        self.server = _server(self._cluster, user)
        self._headers = list(_headers(self._cluster, user))
        # As with kubectl, no secret travels in the clear.
        authenticated_user = user if self.server.startswith("https:") else User()
        self.credentials = Credentials(
            self._cluster, authenticated_user, unattended=flags.unattended
        )
        self._timeout = httpx2.Timeout(flags.timeout, connect=min(flags.timeout or 5, 5))
        # A connection keeps the certificate that it began with, so each has a client of its own.
        self._clients: dict[bytes, httpx2.AsyncClient] = {}

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> AsyncIterator[httpx2.Response]:
        """Yield the response, unread. A rejected credential is renewed once."""

        async def send(credential: Credential) -> httpx2.Response:
            if (client := self._clients.get(credential.pem)) is None:
                client = self._clients[credential.pem] = self._client(credential.pem)
            request = client.build_request(method, path, headers=headers, **options)
            if credential.authorization:
                request.headers["Authorization"] = credential.authorization
            if self._cluster.tls_server_name:
                request.extensions["sni_hostname"] = self._cluster.tls_server_name
            return await client.send(request, stream=True)

        response = await send(used := await self.credentials.get())
        try:
            rejected = response.status_code == HTTPStatus.UNAUTHORIZED
            if rejected and (renewed := await self.credentials.get(rejected=used)) != used:
                await response.aclose()
                response = await send(renewed)
            yield response
        finally:
            await response.aclose()

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    def _client(self, pem: bytes) -> httpx2.AsyncClient:
        proxy = self._cluster.proxy_url or proxy_for(self.server)
        try:
            return httpx2.AsyncClient(
                base_url=self.server,
                verify=_tls(self._cluster, pem),
                proxy=proxy,
                trust_env=False,
                headers=self._headers,
                timeout=self._timeout,
            )
        except (ValueError, ImportError, httpx2.InvalidURL) as error:  # it may hold a password
            raise AccessError(
                "the proxy, from proxy-url or $HTTPS_PROXY, must be an http or https URL"
            ) from error


def proxy_for(server: str) -> str | None:
    """Return the proxy that the environment names for a server, if any.

    As in Go, loopback is exempt and $NO_PROXY may hold networks.
    """
    url, proxies = urllib.parse.urlsplit(server), urllib.request.getproxies_environment()
    if url.hostname == "localhost" or url.scheme not in proxies:
        return None
    for entry in ("127.0.0.0/8", "::1", *proxies.get("no", "").split(",")):
        with contextlib.suppress(ValueError):
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(url.hostname or "") in network:
                return None
        name = entry.strip().lower().removeprefix("*.").removeprefix(".")
        if name in ("*", url.netloc) or (name and f".{url.hostname}".endswith(f".{name}")):
            return None
    return proxies[url.scheme] if "://" in proxies[url.scheme] else f"http://{proxies[url.scheme]}"


def _server(cluster: Cluster, user: User) -> str:
    """Return the server's URL. A missing scheme is https only if there are TLS settings."""
    server = cluster.server
    if "://" not in server:
        secure = (
            cluster.certificate_authority
            or cluster.certificate_authority_data
            or cluster.insecure_skip_tls_verify
            or user.client_certificate
            or user.client_certificate_data
        )
        server = f"{'https' if secure else 'http'}://{server}"
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(server)
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16:
            return str(url)
    raise AccessError(f"the server {cluster.server!r} must be a URL such as https://HOST:6443")


def _headers(cluster: Cluster, user: User) -> Iterator[tuple[bytes, bytes]]:
    if not user.as_user and (user.as_uid or user.as_groups or user.as_user_extra):
        raise AccessError("a group or a uid is impersonated only with a user; give --as too")
    headers = [
        ("User-Agent", "gpusteward"),
        ("Accept-Encoding", "identity" if cluster.disable_compression else "gzip"),
        ("Impersonate-User", user.as_user),
        ("Impersonate-Uid", user.as_uid),
        *(("Impersonate-Group", group) for group in user.as_groups),
    ]
    for key, values in user.as_user_extra.items():
        header = f"Impersonate-Extra-{urllib.parse.quote(key, '')}"
        headers += [(header, value) for value in values]
    return ((name.encode(), value.encode(errors="replace")) for name, value in headers if value)


def _tls(cluster: Cluster, pem: bytes) -> ssl.SSLContext:
    authority = read_authority(cluster)
    if authority and cluster.insecure_skip_tls_verify:
        raise AccessError("give a certificate-authority or insecure-skip-tls-verify, not both")
    try:
        if authority:
            # Not the default context: from Python 3.13 on, it refuses older clusters' authorities.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context = httpx2.create_ssl_context(verify=not cluster.insecure_skip_tls_verify)
    except (ssl.SSLError, ValueError) as error:
        raise AccessError("the certificate-authority is no PEM certificate; replace it") from error
    if pem:
        with tempfile.NamedTemporaryFile() as file:  # the library reads a key only from a file
            file.write(pem)
            file.flush()
            try:
                context.load_cert_chain(file.name, password="")
            except ssl.SSLError as error:
                raise AccessError(
                    "the client certificate and key are not a pair in PEM, without a passphrase; "
                    "replace them"
                ) from error
    return context
