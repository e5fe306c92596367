"""A light node's Node object and its heartbeat."""

import asyncio
import logging
import platform
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec

from gpusteward.api.meta import timestamp
from gpusteward.host.base import Host
from gpusteward.kube.api import MERGE, STRATEGIC, Api, ApiError
from gpusteward.kube.kinds import RESOURCE_SLICE
from gpusteward_lab.light.plugin import PluginError
from gpusteward_lab.light.pod_spec import LOOPBACK
from gpusteward_lab.light.services import is_extended_resource

log = logging.getLogger(__name__)

Json = dict[str, Any]
Counts = Mapping[str, tuple[int, int]]  # capacity and allocatable, by resource

_HEARTBEAT_INTERVAL = 10  # the kubelet's period, for status and lease alike
_LEASE_SECONDS = 40
_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_RESOURCES = {"cpu": "64", "memory": "512Gi", "ephemeral-storage": "1Ti", "pods": "110"}
_CONDITIONS = {
    "MemoryPressure": ("False", "KubeletHasSufficientMemory"),
    "DiskPressure": ("False", "KubeletHasNoDiskPressure"),
    "PIDPressure": ("False", "KubeletHasSufficientPID"),
    "Ready": ("True", "KubeletReady"),
}


def status_changes(current: Json, info: Json, counts: Counts, now: str) -> Json:
    """Return a strategic merge patch with only what differs, which is nothing when settled."""
    wanted = {
        "nodeInfo": info,
        "capacity": _RESOURCES | {name: str(pair[0]) for name, pair in counts.items()},
        "allocatable": _RESOURCES | {name: str(pair[1]) for name, pair in counts.items()},
    }
    changes: Json = {
        field: {
            key: value for key, value in values.items() if current.get(field, {}).get(key) != value
        }
        for field, values in wanted.items()
    }
    conditions = {
        condition["type"]: condition["status"] for condition in current.get("conditions", ())
    }
    times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
    changes["conditions"] = [
        {"type": kind, "status": status, "reason": reason, "message": "light node", **times}
        for kind, (status, reason) in _CONDITIONS.items()
        if conditions.get(kind) != status
    ]
    if not current.get("addresses"):
        changes["addresses"] = [{"type": "InternalIP", "address": LOOPBACK}]
    return {field: change for field, change in changes.items() if change}


def _node_info(host: Host) -> Json:
    """Return what a kubelet reads off its machine for nodeInfo."""
    pretty = re.search(r'^PRETTY_NAME="(.*)"$', host.text("/etc/os-release") or "", re.MULTILINE)
    return {
        "bootID": host.text("/proc/sys/kernel/random/boot_id"),
        "kernelVersion": host.text("/proc/sys/kernel/osrelease"),
        "osImage": pretty[1] if pretty else "Linux",
    }


class NodeReporter:
    """Registers the Node, and keeps its status and its Lease current."""

    def __init__(self, api: Api, name: str, host: Host) -> None:
        self._api = api
        self._name = name
        self._path = f"/api/v1/nodes/{name}"
        self._uid = ""
        self._info = {
            **_node_info(host),
            "operatingSystem": "linux",
            "architecture": _ARCHITECTURE,
            "containerRuntimeVersion": "containerd://2.0.0-light",  # like which it reads CDI specs
        }

    async def register(self, labels: Mapping[str, str], taints: Sequence[Json]) -> list[str]:
        """Create the Node unless it exists. Return the device resources of its earlier boots."""
        version = msgspec.json.decode(await self._api.get("/version"))
        self._info["kubeletVersion"] = version["gitVersion"]
        well_known = {
            "kubernetes.io/hostname": self._name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": _ARCHITECTURE,
        }
        body = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self._name, "labels": {**well_known, **labels}},
            "spec": {"taints": taints},
            "status": status_changes({}, self._info, {}, timestamp()),
        }
        try:
            node = msgspec.json.decode(await self._api.send("POST", "/api/v1/nodes", body))
        except ApiError as error:
            if error.code != HTTPStatus.CONFLICT:
                raise
            node = msgspec.json.decode(await self._api.get(self._path))
        self._uid = node["metadata"]["uid"]
        return list(filter(is_extended_resource, node["status"].get("capacity", {})))

    async def wipe_slices(self) -> None:
        """Delete the node's ResourceSlices, if the cluster has DRA. Raises PluginError."""
        try:
            selector = {"fieldSelector": f"spec.nodeName={self._name}"}
            await self._api.send("DELETE", RESOURCE_SLICE.path(), params=selector)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise PluginError(f"cannot delete ResourceSlices: {error}") from error

    async def run(self, counts: Callable[[], Counts]) -> None:
        await asyncio.gather(
            _repeat(lambda: self._update_status(counts)), _repeat(self._renew_lease)
        )

    async def _update_status(self, counts: Callable[[], Counts]) -> None:
        node = msgspec.json.decode(await self._api.get(self._path))
        self._uid = node["metadata"]["uid"]  # it may have been deleted, and made anew
        if changes := status_changes(node["status"], self._info, counts(), timestamp()):
            await self._api.send("PATCH", f"{self._path}/status", {"status": changes}, STRATEGIC)

    async def _renew_lease(self) -> None:
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": self._uid}
        lease = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self._name, "ownerReferences": [owner]},
            "spec": {
                "holderIdentity": self._name,
                "leaseDurationSeconds": _LEASE_SECONDS,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }
        try:
            await self._api.send("PATCH", f"{_LEASES}/{self._name}", lease, MERGE)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            await self._api.send("POST", _LEASES, lease)


async def _repeat(action: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await action()
        except ApiError as error:
            log.warning("heartbeat: %s", error)
        await asyncio.sleep(_HEARTBEAT_INTERVAL)
