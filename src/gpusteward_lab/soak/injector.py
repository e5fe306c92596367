"""Injects steps into a lab of either kind of node, retrying while their target is away."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from gpusteward.api.labels import COMPONENT_LABEL, PROFILE_LABEL
from gpusteward.api.policy import HostPaths
from gpusteward.kube.api import JSON, MERGE, Api, ApiError
from gpusteward.kube.kinds import GPU_PROFILE, NODE, POD
from gpusteward_lab import operands
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.lab import Lab
from gpusteward_lab.light import node_faults
from gpusteward_lab.soak import fleet
from gpusteward_lab.soak.steps import Step
from gpusteward_lab.subprocesses import run

_TIMEOUT = 120


class Injector:
    """Changes a lab's objects, hardware and processes as steps say."""

    def __init__(self, lab: Lab, api: Api) -> None:
        self.leader = ""  # the controller's pod that leads, which the schedule keeps current
        self._lab, self._api = lab, api
        self._profiles: dict[str, fleet.Layout] = {}  # as last applied
        self._deposing = asyncio.Lock()

    async def inject(self, step: Step) -> Coroutine[None, None, None] | None:
        """Begin a step. Return its remainder, if any, to run beside the steps that follow."""
        lab, node = self._lab, step.target
        match step.action:
            case "relabel":
                await self.label(node, {PROFILE_LABEL: step.detail})
            case "edit-profile":
                await self.put_profile(step.target, fleet.kind_of(step.target).layouts[step.detail])
            case "delete-profile":
                await self.send("DELETE", GPU_PROFILE.path(step.target))
                return _after(step.duration, partial(self.put_profile, step.target))
            case "fault" if step.detail == "driver-pod":
                await self._delete_pods(NAMESPACE, node, f"{COMPONENT_LABEL}={operands.DRIVER}")
            case "fault":
                gpu = None if step.detail in fleet.NODE_WIDE_FAULTS else 0
                with contextlib.suppress(FaultError):  # The GPU's present state rules it out.
                    await self.set_fault(node, step.detail, gpu)
                if step.detail == "off-bus":  # A technician would power-cycle the node.
                    return _after(step.duration, partial(self.inject, Step("reboot", node)))
            case "reboot":
                await asyncio.to_thread(lab.power_cycle, node)
            case "delete-pods":
                tenants = f"app in (tenant-{node},tenant-{node}-claim)"
                await self._delete_pods("default", node, tenants)
            case "kill-agent" if lab.light:
                await self._node_fault(node, "kill-agent")
            case "kill-agent":
                await self._signal(await self._agent_pod(node), signal.SIGKILL)
            case "kill-kubelet":
                await self._node_fault(node, "cut")  # This returns once the node is up.
                await _retry(partial(asyncio.to_thread, lab.restart_kubelet, node))
            case "cut-watches":
                await self._node_fault(node, "cut")
            case "partition":
                await self._node_fault(node, "partition")
                return _after(step.duration, partial(self._node_fault, node, "rejoin"))
            case "state-full" | "state-read-only":
                await self._node_fault(node, "full" if step.action == "state-full" else "read-only")
                return _after(step.duration, partial(self._node_fault, node, "writable"))
            case "recreate-node":
                await self._recreate_node(node)
            case "kill-leader" | "freeze-leader":
                return self.depose_leader(kill=step.action == "kill-leader")
            case "restart-api-server":
                return asyncio.to_thread(lab.start_api_server)
            case "restart-etcd":
                await asyncio.to_thread(lab.restart_etcd)
            case _:
                raise ValueError(f"no such step: {step}")
        return None

    async def set_fault(
        self, node: str, fault: str, gpu: int | None = None, *, clear: bool = False
    ) -> None:
        await _retry(partial(asyncio.to_thread, self._lab.hardware(node).fault, fault, gpu, clear))

    async def label(self, node: str, labels: dict[str, str]) -> None:
        await self.send("PATCH", NODE.path(node), {"metadata": {"labels": labels}}, MERGE)

    async def put_profile(self, name: str, layout: fleet.Layout | None = None) -> None:
        """Apply a profile with this layout, or else with the layout that it last had."""
        self._profiles[name] = layout = layout or self._profiles[name]
        manifest = fleet.chaos_profile(name, layout.rule)
        await _retry(partial(self._api.apply, GPU_PROFILE.path(name), manifest, "chaos"))

    async def send(
        self, method: str, path: str, body: object = None, type: str = JSON, **params: str
    ) -> None:
        """Send a request. A conflict is success, as an attempt that timed out may have worked."""

        async def attempt() -> None:
            try:
                await self._api.send(method, path, body, type, params)
            except ApiError as error:
                if not error.raced:
                    raise

        await _retry(attempt)

    async def depose_leader(self, *, kill: bool) -> None:
        """Kill the leading controller, or freeze it until the other controller leads."""
        async with self._deposing:
            leader = self.leader
            await self._signal(leader, signal.SIGKILL if kill else signal.SIGSTOP)
            if not kill:
                try:
                    async with asyncio.timeout(_TIMEOUT):
                        while self.leader == leader:
                            await asyncio.sleep(0.1)
                finally:
                    await self._signal(leader, signal.SIGCONT)

    async def _delete_pods(self, namespace: str, node: str, labels: str) -> None:
        path, on_node = POD.path(namespace=namespace), f"spec.nodeName={node}"
        await self.send("DELETE", path, labelSelector=labels, fieldSelector=on_node)

    async def _recreate_node(self, name: str) -> None:
        """Replace a Node by one with its administrator's labels and taints, and none of ours."""
        old = msgspec.json.decode(await _retry(partial(self._api.get, NODE.path(name))))
        labels = {
            key: value
            for key, value in old["metadata"]["labels"].items()
            if "kubernetes.io/" in key or key in (PROFILE_LABEL, *fleet.FOREIGN_LABELS)
        }
        taints = [taint for taint in old["spec"]["taints"] if taint["key"] == fleet.FOREIGN_TAINT]
        new = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}}
        await self.send("DELETE", NODE.path(name))
        await self.send("POST", NODE.path(), NODE.header | new)

    async def _signal(self, pod: str, number: int) -> None:
        if pid := await asyncio.to_thread(self._lab.process_of, pod):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    async def _agent_pod(self, node: str) -> str:
        selectors = {
            "labelSelector": f"{COMPONENT_LABEL}=agent",
            "fieldSelector": f"spec.nodeName={node}",
        }
        pods = await _retry(partial(self._api.get, POD.path(namespace=NAMESPACE), selectors))
        return next((pod["metadata"]["name"] for pod in msgspec.json.decode(pods)["items"]), "")

    async def _node_fault(self, node: str, fault: node_faults.NodeFault) -> None:
        lab = self._lab
        if lab.light:
            await _retry(partial(asyncio.to_thread, node_faults.inject, lab.state(node), fault))
        elif fault in ("partition", "rejoin"):
            if root := lab.files(node):
                await _full_node_fault(fault, root.parent.name)
        elif fault != "cut" and (pid := lab.process_of(await self._agent_pod(node))):
            await _full_node_fault(fault, str(pid), HostPaths().state)


async def _full_node_fault(fault: node_faults.NodeFault, pid: str, *folder: str) -> None:
    """Inject a fault in a process's namespaces, unless the process ends meanwhile."""
    argv = [sys.executable, "-Pm", "gpusteward_lab.full.node_faults", fault, pid, *folder]
    try:
        await asyncio.to_thread(run, argv)
    except LabError:
        if os.path.exists(f"/proc/{pid}/ns/net"):
            raise


async def _after(delay: float, undo: Callable[[], Awaitable[object]]) -> None:
    await asyncio.sleep(delay)
    await undo()


async def _retry(call: Callable[[], Awaitable[Any]]) -> Any:
    """Repeat a call while the API server or the node is away."""
    async with asyncio.timeout(_TIMEOUT):
        while True:
            try:
                return await call()
            except ApiError as error:
                if error.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                    raise
            except (OSError, LabError):
                pass
            await asyncio.sleep(0.25)
