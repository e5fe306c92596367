"""Waits on a running cluster. Each ends early if one of the lab's processes dies."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from gpusteward.api import names
from gpusteward.api.policy import PolicySpec
from gpusteward_lab.cluster import readiness, service_manager
from gpusteward_lab.cluster.clients import ApiReader
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.cluster.home import Home
from gpusteward_lab.cluster.polling import DeadlineError, wait
from gpusteward_lab.tools.cache import Report

_PATIENCE = 180
_PATIENCE_PER_NODE = 5
_LONG_SILENCE = 20


class ClusterWaiter:
    def __init__(self, home: Home, report: Report | None = None) -> None:
        self._report = report
        self._home = home
        self._api = ApiReader(home)

    def until(self, awaited: Callable[[], str | None], every: float = 0.1) -> None:
        spoke_at = time.monotonic()

        def while_alive() -> str | None:
            nonlocal spoke_at
            service_manager.send(self._home.socket, service_manager.CheckAlive())
            missing = awaited()
            if missing and self._report and time.monotonic() - spoke_at > _LONG_SILENCE:
                spoke_at = time.monotonic()
                self._report(f"Still waiting: {missing}")
            return missing

        try:
            wait(while_alive, _PATIENCE + _PATIENCE_PER_NODE * len(self._home.nodes()), every)
        except DeadlineError as error:
            raise DeadlineError(f"{error}\nThe logs are in {self._home.logs}") from None

    def until_answers(self, path: str, missing: str) -> None:
        self.until(lambda: None if self._api.answers(path) else missing)

    def node(self, name: str) -> dict[str, Any] | None:
        return self._nodes().get(name)

    def until_ready(self, nodes: Sequence[str]) -> None:
        def awaited() -> str | None:
            found = self._nodes()
            return _list({name: readiness.awaits_kubelet(found.get(name)) for name in nodes})

        self.until(awaited, every=0.25)

    def until_settled(self, nodes: Sequence[str]) -> None:
        self.until(lambda: self._unsettled(nodes), every=0.25)

    def _nodes(self) -> dict[str, Any]:
        return self._api.by_name("/api/v1/nodes") or {}

    def _unsettled(self, nodes: Sequence[str]) -> str | None:
        gpu_nodes = self._api.by_name("/apis/gpusteward.io/v1alpha1/gpunodes")
        found = self._nodes()
        pods = self._api.by_name(f"/api/v1/namespaces/{NAMESPACE}/pods")
        if gpu_nodes is None or pods is None:
            return "the API server does not list GPUNodes: is the operator installed?"
        policies = self._api.by_name("/apis/gpusteward.io/v1alpha1/gpupolicies") or {}
        policy = msgspec.convert(policies.get("default", {}).get("spec", {}), PolicySpec)
        agents = {pod["spec"].get("nodeName"): pod for pod in _component(pods, "agent")}
        waits = _list(
            {
                name: readiness.awaits_kubelet(found.get(name))
                or readiness.awaits_operator(found[name], gpu_nodes.get(name), agents.get(name))
                for name in nodes
                if name not in found or policy.selects(found[name]["metadata"]["labels"])
            }
        )
        controllers = map(readiness.describe_pod, _component(pods, "controller"))
        return waits and "; ".join([waits, *controllers])


def _component(pods: dict[str, Any], name: str) -> list[Any]:
    return [
        p for p in pods.values() if p["metadata"].get("labels", {}).get(names.COMPONENT) == name
    ]


def _list(waits: dict[str, str | None]) -> str | None:
    return "; ".join(f"node {name} awaits {what}" for name, what in waits.items() if what) or None
