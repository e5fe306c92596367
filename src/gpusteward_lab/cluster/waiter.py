"""Waits for a lab's API server and nodes."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from gpusteward.api.labels import COMPONENT_LABEL
from gpusteward.api.policy import PolicySpec
from gpusteward_lab.cluster import readiness, service_manager
from gpusteward_lab.cluster.clients import ApiClient
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.cluster.polling import DeadlineError, wait
from gpusteward_lab.tools.cache import Report

_TIMEOUT = 180
_TIMEOUT_PER_NODE = 5
_PROGRESS_INTERVAL = 20


class ClusterWaiter:
    """Polls the cluster. A wait ends early if one of the lab's processes dies."""

    def __init__(self, home: Home, report: Report | None = None) -> None:
        self._report = report
        self._home = home
        self._api = ApiClient(home)

    def until(self, awaited: Callable[[], str | None], interval: float = 0.1) -> None:
        """Call `awaited` until it returns None, and report its answer now and then."""
        reported_at = time.monotonic()

        def while_alive() -> str | None:
            nonlocal reported_at
            service_manager.send(self._home.socket, service_manager.CheckAlive())
            missing = awaited()
            if missing and self._report and time.monotonic() - reported_at > _PROGRESS_INTERVAL:
                reported_at = time.monotonic()
                self._report(f"Still waiting: {missing}")
            return missing

        try:
            wait(while_alive, _TIMEOUT + _TIMEOUT_PER_NODE * len(self._home.nodes()), interval)
        except DeadlineError as error:
            raise DeadlineError(f"{error}\nThe logs are in {self._home.logs}") from None

    def until_answers(self, path: str, missing: str) -> None:
        """Wait until a GET of this path succeeds."""
        self.until(lambda: None if self._api.answers(path) else missing)

    def node(self, name: str) -> dict[str, Any] | None:
        return self._nodes().get(name)

    def until_ready(self, nodes: Sequence[str]) -> None:
        """Wait until these Nodes can take pods."""

        def awaited() -> str | None:
            by_name = self._nodes()
            return _describe_waits(
                {name: readiness.awaits_kubelet(by_name.get(name)) for name in nodes}
            )

        self.until(awaited, interval=0.25)

    def until_settled(self, nodes: Sequence[str]) -> None:
        """Wait until gpusteward has settled those of these nodes that its policy selects."""
        self.until(lambda: self._unsettled(nodes), interval=0.25)

    def _nodes(self) -> dict[str, Any]:
        return self._api.by_name("/api/v1/nodes") or {}

    def _unsettled(self, nodes: Sequence[str]) -> str | None:
        gpu_nodes = self._api.by_name("/apis/gpusteward.io/v1alpha1/gpunodes")
        by_name = self._nodes()
        pods = self._api.by_name(f"/api/v1/namespaces/{NAMESPACE}/pods")
        if gpu_nodes is None or pods is None:
            return "the API server does not list GPUNodes: is the operator installed?"
        policies = self._api.by_name("/apis/gpusteward.io/v1alpha1/gpupolicies") or {}
        policy = msgspec.convert(policies.get("default", {}).get("spec", {}), PolicySpec)
        agents = {pod["spec"].get("nodeName"): pod for pod in _pods_of(pods, "agent")}
        waits = _describe_waits(
            {
                name: readiness.awaits_kubelet(by_name.get(name))
                or readiness.awaits_operator(by_name[name], gpu_nodes.get(name), agents.get(name))
                for name in nodes
                if name not in by_name or policy.selects(by_name[name]["metadata"]["labels"])
            }
        )
        controllers = map(readiness.describe_pod, _pods_of(pods, "controller"))
        return waits and "; ".join([waits, *controllers])


def _pods_of(pods: dict[str, Any], component: str) -> list[Any]:
    return [
        pod
        for pod in pods.values()
        if pod["metadata"].get("labels", {}).get(COMPONENT_LABEL) == component
    ]


def _describe_waits(waits: dict[str, str | None]) -> str | None:
    return "; ".join(f"node {name} awaits {what}" for name, what in waits.items() if what) or None
