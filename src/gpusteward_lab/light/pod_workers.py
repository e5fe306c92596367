"""Runs the pods that are bound to a light node, each from admission to deletion."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import msgspec

from gpusteward.api.meta import timestamp
from gpusteward.kube.api import JSON, STRATEGIC, Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import RESOURCE_CLAIM
from gpusteward.kubelet.proto.dra_pb2 import Claim
from gpusteward.retry import RetryPolicy
from gpusteward_lab.light.claims import ClaimManager
from gpusteward_lab.light.devices import AdmissionError, Allocation, DeviceManager, PluginError
from gpusteward_lab.light.pod_spec import Pod
from gpusteward_lab.light.pod_status import ContainerState, earlier_starts, phase_of, pod_status
from gpusteward_lab.light.runtime import CreateError, PullError, Runtime

log = logging.getLogger(__name__)

_TERMINATED = 143  # the exit code after SIGTERM
_RESYNC_PERIOD = 1  # A kubelet shows a failed pull until it next looks at the pod.


async def run_pods(
    api: Api, node: str, devices: DeviceManager, claims: ClaimManager, runtime: Runtime
) -> None:
    """Watch the node's pods, and run a worker for each."""
    workers: dict[str, _PodWorker] = {}  # by UID
    tasks: dict[str, asyncio.Task[None]] = {}  # the latest for each name, while it runs

    def on_change(key: str, old: Pod | None, new: Pod | None) -> None:
        if old and (new is None or new.metadata.uid != old.metadata.uid):
            workers.pop(old.metadata.uid).delete()
        if new is None:
            return
        if new.metadata.uid not in workers:
            workers[new.metadata.uid] = worker = _PodWorker(new, api, devices, claims, runtime)
            tasks[key] = group.create_task(work(key, worker, after=tasks.get(key)))
        if new.metadata.deletion_timestamp:
            workers[new.metadata.uid].delete()

    async def work(key: str, worker: _PodWorker, after: asyncio.Task[None] | None) -> None:
        if after:
            await after  # An earlier pod of the same name must let go of its devices first.
        await worker.run()
        if tasks[key] is asyncio.current_task():
            del tasks[key]

    selectors = {"fieldSelector": f"spec.nodeName={node}"}
    informer = Informer(api, "/api/v1/pods", msgspec.json.Decoder(Pod).decode, on_change, selectors)
    async with asyncio.TaskGroup() as group:
        await informer.run()


class _PodWorker:
    """Takes one pod through admission, its containers' runs and deletion."""

    def __init__(
        self, pod: Pod, api: Api, devices: DeviceManager, claims: ClaimManager, runtime: Runtime
    ) -> None:
        self.pod = pod
        self._claims = claims
        self._api = api
        self._devices = devices
        self._runtime = runtime
        self._deleted = asyncio.Event()
        self._reporting = asyncio.Lock()
        self._finished = pod.finished
        self._started = self._ready_since = timestamp()
        self._ready = False
        self._inits = [ContainerState(container) for container in pod.spec.init_containers]
        self._states = [ContainerState(c, earlier_starts(pod, c)) for c in pod.spec.containers]

    def delete(self) -> None:
        self._deleted.set()

    async def run(self) -> None:
        """Run the pod until it is deleted, and then free its claims and remove its object."""
        async with asyncio.TaskGroup() as group:
            containers_task = group.create_task(self._run_containers())
            await self._deleted.wait()
            containers_task.cancel()
        await self._retry(self._unprepare)
        if not self._finished:
            for state in (*self._inits, *self._states):
                if state.exit_code is None:
                    state.end(_TERMINATED, "")
            await self._update_status()
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": self.pod.metadata.uid}}
        await self._send("DELETE", self.pod.path, options, JSON)

    async def _run_containers(self) -> None:
        """Admit the pod, prepare its claims, and run its init containers and then the others."""
        if self._finished or self._deleted.is_set():
            return
        try:
            allocations = {
                state: await self._admit(state) for state in (*self._inits, *self._states)
            }
            await self._retry(self._prepare)
            for state, allocation in allocations.items():
                for name in self._claims.cdi_devices(self.pod.key, state.container.name):
                    allocation.answer.cdi_devices.add(name=name)
            for state in self._inits:
                await self._keep_running(state, allocations[state])
                if state.exit_code:
                    break
            else:
                async with asyncio.TaskGroup() as group:
                    for state in self._states:
                        group.create_task(self._keep_running(state, allocations[state]))
            self._finished = True
        except AdmissionError as error:
            await self._update_status(
                phase="Failed",
                reason="UnexpectedAdmissionError",
                message=f"Pod was rejected: {error}",
                containerStatuses=None,
                initContainerStatuses=None,
            )
            self._finished = True
        finally:
            self._devices.release(self.pod.key)

    async def _admit(self, state: ContainerState) -> Allocation:
        container = state.container
        return await self._devices.admit(
            self.pod.key, container.device_limits, container.name, init=state in self._inits
        )

    async def _prepare(self) -> None:
        pod, claims = self.pod, {}
        for alias, name in pod.claims.items():
            raw = await self._api.get(RESOURCE_CLAIM.path(name, pod.metadata.namespace))
            uid = msgspec.json.decode(raw)["metadata"]["uid"]
            claims[alias] = Claim(namespace=pod.metadata.namespace, name=name, uid=uid)
        if claims:
            containers = (*pod.spec.init_containers, *pod.spec.containers)
            container_claims = {
                container.name: pod.claims_of(container) for container in containers
            }
            await self._claims.prepare(pod.key, claims, container_claims)

    async def _unprepare(self) -> None:
        await self._claims.unprepare(self.pod.key)

    async def _retry(self, call: Callable[[], Awaitable[None]]) -> None:
        """Repeat a call until it works. A pod cannot start or end without its claims' plugin."""
        for failures in itertools.count(1):
            try:
                await call()
            except (ApiError, PluginError) as error:
                log.warning("pod %s: %s", self.pod.key, error)
                await asyncio.sleep(RetryPolicy(0.5, 10).delay(failures))
            else:
                return

    async def _keep_running(self, state: ContainerState, allocation: Allocation) -> None:
        """Start a container, and restart it with back-off as the pod's restart policy says."""

        async def set_ready(ready: bool) -> None:
            state.ready = ready
            await self._update_status()

        policy = self.pod.spec.restart_policy
        for failures in itertools.count(1):
            try:
                self._runtime.pull(state.container)
                await self._devices.pre_start(self.pod.key, state.container.name)
                program = await self._runtime.create(self.pod, state.container, allocation)
            except PullError as error:
                state.wait("ErrImagePull", str(error))
                await self._update_status()
                await asyncio.sleep(_RESYNC_PERIOD)
                state.wait("ImagePullBackOff", f'Back-off pulling image "{state.container.image}"')
            except PluginError as error:
                message = f"device plugin PreStartContainer rpc failed with err: {error}"
                state.wait("CreateContainerConfigError", message)
            except CreateError as error:
                state.wait("CreateContainerError", str(error))
            else:
                state.run()
                await self._update_status()
                code, output = await program(set_ready)
                state.end(code, output)
                state.ready = allocation.init and not code
                if policy == "Never" or (not code and (allocation.init or policy == "OnFailure")):
                    break
                message = f"back-off restarting failed container={state.container.name}"
                state.wait("CrashLoopBackOff", message)
            await self._update_status()
            await asyncio.sleep(RetryPolicy(1, 30).delay(failures))
        if phase_of(self._states, self._inits) in ("Succeeded", "Failed"):
            await self._retry(self._unprepare)
            self._devices.release(self.pod.key)  # before the scheduler hears that they are free
        await self._update_status()

    async def _update_status(self, **details: str | None) -> None:
        async with self._reporting:
            if (ready := all(state.ready for state in self._states)) != self._ready:
                self._ready, self._ready_since = ready, timestamp()
            status = pod_status(self._states, self._inits, self._started, self._ready_since)
            # The UID cannot change, so a later pod of the same name refuses the patch.
            body = {"metadata": {"uid": self.pod.metadata.uid}, "status": status | details}
            await self._send("PATCH", f"{self.pod.path}/status", body, STRATEGIC)

    async def _send(self, method: str, path: str, body: object, content_type: str) -> None:
        """Send a request, retrying while the API server is away. A refusal is final."""
        for failures in itertools.count(1):
            try:
                await self._api.send(method, path, body, content_type)
            except ApiError as error:
                if not error.raced:
                    log.warning("%s %s: %s", method, path, error)
                if not 0 < error.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                    await asyncio.sleep(RetryPolicy(0.2, 5).delay(failures))
                    continue
            return
