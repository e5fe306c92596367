"""Clients of one lab's API server. None of them reads the user's own configuration."""

import contextlib
import http.client
import json
import os
import ssl
import weakref
from typing import Any

from gpusteward_lab.cluster import control_plane
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.errors import LabError

_TIMEOUT = 30


def environment(home: Home) -> dict[str, str]:
    """Return the environment for kubectl and helm."""
    private = home.cluster / "clients"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("HELM_", "KUBERNETES_"))
    }
    return inherited | {
        "KUBECONFIG": str(home.kubeconfig),
        "KUBECACHEDIR": str(private / "kubectl"),
        "KUBERC": "off",
        "GOGC": "400",  # These short-lived programs otherwise spend much time collecting garbage.
        "HELM_CACHE_HOME": str(private / "helm/cache"),
        "HELM_CONFIG_HOME": str(private / "helm/config"),
        "HELM_DATA_HOME": str(private / "helm/data"),
    }


class ApiClient:
    """A blocking client of the API server, for one thread, with an administrator's rights.

    It keeps its connection. Starting kubectl for each poll would take a whole core.
    """

    def __init__(self, home: Home) -> None:
        config = json.loads(home.kubeconfig.read_text())
        address = config["clusters"][0]["cluster"]["server"].removeprefix("https://")
        tls = ssl.create_default_context(cafile=control_plane.authority(home).certificate)
        admin = control_plane.administrator(home)
        tls.load_cert_chain(admin.certificate, admin.key)
        self._connection = http.client.HTTPSConnection(address, context=tls, timeout=_TIMEOUT)
        weakref.finalize(self, self._connection.close)

    def send(self, method: str, path: str, body: object) -> None:
        """Make a request with a JSON body, which for PATCH is a merge patch. Raises LabError."""
        self._connection.close()  # It may be stale, and a write must not be sent twice.
        try:
            status, answer = self._request(method, path, json.dumps(body))
        except ConnectionError as error:
            raise LabError(f"{method} {path}: {error}") from error
        if status >= http.HTTPStatus.BAD_REQUEST:
            raise LabError(f"{method} {path} was refused: {answer.decode(errors='replace')}")

    def answers(self, path: str) -> bool:
        """Return whether a GET of this path succeeds."""
        return self._read(path) is not None

    def get(self, path: str) -> dict[str, Any] | None:
        """Return the object or the list at a path, or None if it cannot be read now."""
        body = self._read(path)
        return json.loads(body) if body else None

    def by_name(self, path: str) -> dict[str, Any] | None:
        """Return the objects of a collection, or None if it cannot be listed now."""
        collection = self.get(path)
        return (
            {item["metadata"]["name"]: item for item in collection["items"]} if collection else None
        )

    def _read(self, path: str) -> bytes | None:
        for _ in range(2):  # The first attempt may only find that the server has restarted.
            with contextlib.suppress(ConnectionError):
                status, body = self._request("GET", path)
                return body if status == http.HTTPStatus.OK else None
        return None

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        """Return the status and the body of the answer. Raises ConnectionError."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Content-Type": content_type, "User-Agent": "gpusteward-lab"}
        try:
            self._connection.request(method, path, body, headers)
            response = self._connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            raise ConnectionError(str(error)) from error
