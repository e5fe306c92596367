"""Carries out steps, on either kind of node."""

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

from gpusteward.api import names
from gpusteward.api.policy import HostPaths
from gpusteward.kube.api import JSON, MERGE, Api, ApiError
from gpusteward.kube.kinds import GPU_PROFILE, NODE, POD
from gpusteward_lab import operands
from gpusteward_lab.chaos import fleet
from gpusteward_lab.chaos.promises import Judge
from gpusteward_lab.chaos.steps import Step
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.errors import LabError
from gpusteward_lab.hardware.control import FaultError
from gpusteward_lab.lab import Lab
from gpusteward_lab.light import node_faults
from gpusteward_lab.subprocesses import run

_PATIENCE = 120
_ON_FULL_NODE = sys.executable, "-Pm", "gpusteward_lab.full.node_faults"


class Striker:
    def __init__(self, lab: Lab, api: Api, judge: Judge) -> None:
        self._lab, self._api, self._judge = lab, api, judge
        self._leader = asyncio.Lock()

    async def strike(self, step: Step) -> Coroutine[None, None, None] | None:
        """Return what is left to do beside the steps that follow."""
        lab, node = self._lab, step.node
        match step.action:
            case "relabel":
                await self.label(node, {names.PROFILE: step.detail})
            case "edit-profile":
                await self.put_profile(node)
            case "delete-profile":
                await self.send("DELETE", GPU_PROFILE.path(node))
                return _later(step, partial(self.put_profile, node))
            case "fault":
                return await self._fault(step)
            case "reboot":
                await asyncio.to_thread(lab.power_cycle, node)
            case "delete-pods":
                await self._delete_pods(
                    "default", node, f"app in (tenant-{node},tenant-{node}-claim)"
                )
            case "kill-agent" if not lab.light:
                await self._signal(await self._agent(node), signal.SIGKILL)
            case "kill-agent":
                await self._switch(node, "kill-agent")
            case "kill-kubelet":
                await self._switch(node, "cut")  # It answers once the node is up.
                await _insist(partial(asyncio.to_thread, lab.restart_kubelet, node))
            case "cut-watches":
                await self._switch(node, "cut")
            case "partition":
                await self._switch(node, "partition")
                return _later(step, partial(self._switch, node, "rejoin"))
            case "state-full" | "state-read-only":
                await self._switch(node, "full" if step.action == "state-full" else "read-only")
                return _later(step, partial(self._switch, node, "writable"))
            case "recreate-node":
                await self._recreate(node)
            case "kill-leader" | "freeze-leader":
                return self.depose(kill=step.action == "kill-leader")
            case "restart-api-server":
                return asyncio.to_thread(lab.start_api_server)
            case "restart-etcd":
                await asyncio.to_thread(lab.restart_etcd)
        return None

    async def label(self, node: str, labels: dict[str, str]) -> None:
        await self.send("PATCH", NODE.path(node), {"metadata": {"labels": labels}}, MERGE)

    async def put_profile(self, name: str) -> None:
        body = fleet.profile(name, self._judge.layouts[name].rule)
        await _insist(partial(self._api.apply, GPU_PROFILE.path(name), body, "chaos"))

    async def send(
        self, method: str, path: str, body: object = None, type: str = JSON, **params: str
    ) -> None:
        """A try that seemed to fail may have worked, so the next can find it done."""

        async def once() -> None:
            try:
                await self._api.send(method, path, body, type, params)
            except ApiError as error:
                if not error.raced:
                    raise

        await _insist(once)

    async def _fault(self, step: Step) -> Coroutine[None, None, None] | None:
        node, fault = step.node, step.detail
        if fault == "driver-pod":
            await self._delete_pods(NAMESPACE, node, f"{names.COMPONENT}={operands.DRIVER}")
            return None
        gpu = None if fault in fleet.WIDE_FAULTS else 0
        with contextlib.suppress(FaultError):  # It cannot happen in the GPU's present state.
            await _insist(partial(asyncio.to_thread, self._lab.hardware(node).fault, fault, gpu))
        mend = partial(asyncio.to_thread, self._lab.power_cycle, node)  # as a technician would
        return _later(step, mend) if fault == "off-bus" else None

    async def _delete_pods(self, namespace: str, node: str, labels: str) -> None:
        path, on_node = POD.path(namespace=namespace), f"spec.nodeName={node}"
        await self.send("DELETE", path, labelSelector=labels, fieldSelector=on_node)

    async def _recreate(self, name: str) -> None:
        """The new Node has what its administrator gave the old one, and nothing of ours."""
        old = msgspec.json.decode(await _insist(partial(self._api.get, NODE.path(name))))
        labels = {
            key: value
            for key, value in old["metadata"]["labels"].items()
            if "kubernetes.io/" in key or key in (names.PROFILE, *fleet.FOREIGN_LABELS)
        }
        taints = [each for each in old["spec"]["taints"] if each["key"] == fleet.FOREIGN_TAINT]
        new = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}}
        await self.send("DELETE", NODE.path(name))
        await self.send("POST", NODE.path(), NODE.header | new)

    async def depose(self, *, kill: bool) -> None:
        async with self._leader:
            leader = self._judge.leader
            await self._signal(leader, signal.SIGKILL if kill else signal.SIGSTOP)
            if not kill:
                try:
                    async with asyncio.timeout(_PATIENCE):
                        while self._judge.leader == leader:
                            await asyncio.sleep(0.1)
                finally:
                    await self._signal(leader, signal.SIGCONT)

    async def _signal(self, pod: str, number: int) -> None:
        if pid := await asyncio.to_thread(self._lab.process_of, pod):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    async def _agent(self, node: str) -> str:
        params = {
            "labelSelector": f"{names.COMPONENT}=agent",
            "fieldSelector": f"spec.nodeName={node}",
        }
        answer = await _insist(partial(self._api.get, POD.path(namespace=NAMESPACE), params))
        return next((each["metadata"]["name"] for each in msgspec.json.decode(answer)["items"]), "")

    async def _switch(self, node: str, switch: node_faults.NodeFault) -> None:
        lab = self._lab
        if lab.light:
            await _insist(partial(asyncio.to_thread, node_faults.inject, lab.state(node), switch))
        elif switch in ("partition", "rejoin"):
            if root := lab.files(node):
                await _inside(root.parent.name, switch)
        elif switch != "cut" and (pid := lab.process_of(await self._agent(node))):
            await _inside(str(pid), switch, HostPaths().state)


async def _inside(pid: str, switch: node_faults.NodeFault, *folder: str) -> None:
    """A process may end meanwhile, and takes its namespaces with it."""
    try:
        await asyncio.to_thread(run, [*_ON_FULL_NODE, switch, pid, *folder])
    except LabError:
        if os.path.exists(f"/proc/{pid}/ns/net"):
            raise


async def _later(step: Step, undo: Callable[[], Awaitable[object]]) -> None:
    await asyncio.sleep(step.lasts)
    await undo()


async def _insist(call: Callable[[], Awaitable[Any]]) -> Any:
    """Keep trying while the API server or the node is away."""
    async with asyncio.timeout(_PATIENCE):
        while True:
            try:
                return await call()
            except ApiError as error:
                if error.code in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
                    raise
            except (OSError, LabError):
                pass
            await asyncio.sleep(0.25)
