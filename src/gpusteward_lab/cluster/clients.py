"""Clients of one lab's API server. None of them reads the user's own configuration."""

import http.client
import json
import os
import ssl
from typing import Any

from gpusteward_lab.cluster import control_plane
from gpusteward_lab.cluster.home import Home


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
        "HELM_CACHE_HOME": str(private / "helm/cache"),
        "HELM_CONFIG_HOME": str(private / "helm/config"),
        "HELM_DATA_HOME": str(private / "helm/data"),
    }


class ApiClient:
    """A blocking client for polling, where starting kubectl each time would take a whole core."""

    def __init__(self, home: Home) -> None:
        config = json.loads(home.kubeconfig.read_text())
        self._address = config["clusters"][0]["cluster"]["server"].removeprefix("https://")
        self._tls = ssl.create_default_context(cafile=control_plane.authority(home).certificate)
        admin = control_plane.administrator(home)
        self._tls.load_cert_chain(admin.certificate, admin.key)

    def _read(self, path: str) -> bytes | None:
        connection = http.client.HTTPSConnection(self._address, context=self._tls, timeout=10)
        try:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.read() if response.status == http.HTTPStatus.OK else None
        except (OSError, http.client.HTTPException):
            return None
        finally:
            connection.close()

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
