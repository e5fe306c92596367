"""Kubeconfigs that give a pod its own service account's rights, and no more."""

import os
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gpusteward.kube.api import Api
from gpusteward_lab.light.pod_spec import Pod

_TOKEN_SECONDS = 365 * 24 * 3600


async def write_kubeconfig(api: Api, admin_kubeconfig: Path, pod: Pod, path: Path) -> None:
    """Write a kubeconfig with a token of the pod's service account."""
    metadata = pod.metadata
    # Bound to the pod, the token names its node too, which admission policies may check.
    bound_to = {"apiVersion": "v1", "kind": "Pod", "name": metadata.name, "uid": metadata.uid}
    request = {
        "apiVersion": "authentication.k8s.io/v1",
        "kind": "TokenRequest",
        "spec": {"expirationSeconds": _TOKEN_SECONDS, "boundObjectRef": bound_to},
    }
    accounts = f"/api/v1/namespaces/{metadata.namespace}/serviceaccounts"
    response = await api.send("POST", f"{accounts}/{pod.spec.service_account_name}/token", request)
    context = {"cluster": "lab", "user": "pod", "namespace": metadata.namespace}
    token = msgspec.json.decode(response)["status"]["token"]
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": _current_cluster(admin_kubeconfig)}],
        "users": [{"name": "pod", "user": {"token": token}}],
        "contexts": [{"name": "pod", "context": context}],
        "current-context": "pod",
    }
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        yaml.safe_dump(config, file)


def _current_cluster(kubeconfig: Path) -> dict[str, Any]:
    config = yaml.safe_load(kubeconfig.read_text())
    contexts = {entry["name"]: entry["context"] for entry in config["contexts"]}
    clusters = {entry["name"]: entry["cluster"] for entry in config["clusters"]}
    cluster: dict[str, Any] = clusters[contexts[config["current-context"]]["cluster"]]
    if authority := cluster.get("certificate-authority"):
        cluster["certificate-authority"] = str(kubeconfig.absolute().parent / authority)
    return cluster
