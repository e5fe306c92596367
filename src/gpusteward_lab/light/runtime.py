"""A light node's container runtime: it knows a few images by name, and plays their programs."""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import msgspec

from gpusteward.agent import main as agent
from gpusteward.agent import options as agent_options
from gpusteward.host.tasks import TaskError, View
from gpusteward.kube.api import Api, ApiError
from gpusteward_lab import linux, workloads
from gpusteward_lab.hardware.host import SimulatedHost, run_process
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light import operands
from gpusteward_lab.light.credentials import write_kubeconfig
from gpusteward_lab.light.devices import Allocation
from gpusteward_lab.light.injection import CreateError, container_view, mounted_files, with_cdi
from gpusteward_lab.light.node_faults import FaultServer
from gpusteward_lab.light.pod_spec import (
    LOOPBACK,
    Container,
    Pod,
    config_map_at,
    environment,
    expand,
)
from gpusteward_lab.light.program import Exit, Program, SetReady, idle, succeed
from gpusteward_lab.light.vectoradd import vectoradd
from gpusteward_lab.light.vm import vm
from gpusteward_lab.operands import (
    DRIVER_IMAGES,
    VGPU_DEVICE_MANAGER,
    DriverBuild,
    image,
    is_missing,
)

__all__ = ["CreateError", "PullError", "Runtime"]

log = logging.getLogger(__name__)

_OPERATOR_IMAGE = f"{workloads.REPOSITORY}/gpusteward:"
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
_STOP_TIMEOUT = 5


class PullError(Exception):
    """The registry does not have a container's image."""


class Folders(NamedTuple):
    """Where the kubelet's sockets are."""

    plugins: Path
    pod_resources: Path
    registry: Path


@dataclass(frozen=True)
class Runtime:
    """Turns containers into programs."""

    machine: Machine
    host: SimulatedHost  # the agent's
    api: Api
    faults: FaultServer
    state: Path
    folders: Folders

    def pull(self, container: Container) -> None:
        """Raise PullError if the registry would not have the container's image."""
        if is_missing(name := container.image):
            raise PullError(f'failed to pull and unpack image "{name}": {name}: not found')

    async def create(self, pod: Pod, container: Container, allocation: Allocation) -> Program:
        """Return the program for a container's image and arguments. Raises CreateError."""
        env = {"HOSTNAME": pod.metadata.name} | environment(pod, container)
        args = [expand(argument, env) for argument in container.args]
        answer = with_cdi(allocation.answer, self.state / "cdi")
        view = container_view(self.machine, answer, env, self.state)
        command = args[:1] if container.image.startswith(_OPERATOR_IMAGE) else []
        if container.command == ("true",):
            return succeed
        if command in (["agent"], ["controller"], ["hook"]):
            return partial(self._operator, args, env, await self._kubeconfig(pod))
        if command == ["gate"] and (driver_location := _flag_value(args, "--network")):
            return partial(operands.network_gate, self.machine, driver_location)
        if command == ["gate"]:
            return partial(operands.gate, self.machine, args[1:])
        if container.image.startswith(_OPERATOR_IMAGE) and container.command[1:2] == ("supervise",):
            return partial(operands.supervise, self.machine, [*container.command[2:], *args])
        if container.image == workloads.VECTORADD:
            return partial(self._vectoradd, view)
        if container.image == workloads.VM:
            return partial(vm, self.machine, view, args, files=mounted_files(answer, self.state))
        if build := DRIVER_IMAGES.get(container.image):
            return self._driver(pod, build, args, env)
        if container.image == image(VGPU_DEVICE_MANAGER):
            config = await self._mounted_file(pod, container, env.get("CONFIG_FILE", ""))
            kubeconfig = await self._kubeconfig(pod)
            return partial(operands.manage_vgpus, self.machine, kubeconfig, env, config)
        return succeed if allocation.init else idle

    def _driver(
        self, pod: Pod, build: DriverBuild, args: Sequence[str], env: dict[str, str]
    ) -> Program:
        if "reload_nvidia_peermem" in args:
            host_mofed = env.get("USE_HOST_MOFED") == "true"
            return partial(operands.peermem, self.machine, host_mofed=host_mofed)
        return partial(
            operands.driver,
            self.machine,
            build.flavour,
            version=build.version,
            digest=env.get("DRIVER_CONFIG_DIGEST", "") if build.fast_path else "",
            pod=pod.metadata.name,
            rdma=env.get("GPU_DIRECT_RDMA_ENABLED") == "true",
        )

    async def _kubeconfig(self, pod: Pod) -> Path:
        """Write a kubeconfig for the pod's service account, and return its path."""
        kubeconfig = self.state / f"{pod.metadata.uid}.kubeconfig"
        try:
            await write_kubeconfig(self.api, self.faults.kubeconfig, pod, kubeconfig)
        except ApiError as error:
            raise CreateError(f"no service account token: {error}") from error
        return kubeconfig

    async def _mounted_file(self, pod: Pod, container: Container, path: str) -> str:
        """Return the text of a file that a container has from a ConfigMap."""
        folder, key = os.path.split(path)
        if not (name := config_map_at(pod, container, folder)):
            raise CreateError(f"no ConfigMap is mounted at {folder!r}")
        maps = f"/api/v1/namespaces/{pod.metadata.namespace}/configmaps"
        try:
            return str(msgspec.json.decode(await self.api.get(f"{maps}/{name}"))["data"][key])
        except (ApiError, KeyError) as error:
            raise CreateError(f"cannot read {key} of ConfigMap {name}: {error}") from error

    async def _vectoradd(self, view: View, set_ready: SetReady) -> Exit:
        try:
            return await run_process(self.machine, view, partial(vectoradd, view=view))
        except TaskError as error:
            return 1, str(error)

    async def _operator(
        self, args: Sequence[str], env: dict[str, str], kubeconfig: Path, set_ready: SetReady
    ) -> Exit:
        """Run gpusteward: the agent in this process, and any other command as a child."""
        port = _free_port()
        args = [*args, f"--kubeconfig={kubeconfig}", f"--health-address={LOOPBACK}:{port}"]
        main = self._agent(args[1:]) if args[0] == "agent" else _run_child(args, env)
        try:
            return await _with_readiness_probe(main, port, set_ready)
        finally:
            kubeconfig.unlink(missing_ok=True)

    async def _agent(self, args: Sequence[str]) -> Exit:
        """Run the agent over the simulated host, with its folders in the node's state."""
        overrides = {
            "node": self.machine.spec.name,
            "root-on-node": "/",
            "state-dir": self.state / "agent",
            "cdi-dir": self.state / "cdi",
            "plugin-dir": self.folders.plugins,
            "pod-resources-dir": self.folders.pod_resources,
            "registry-dir": self.folders.registry,
        }
        for name in ("agent", "cdi"):
            (self.state / name).mkdir(exist_ok=True)
        try:
            options = agent_options.parse([*args, *(f"--{k}={v}" for k, v in overrides.items())])
            logging.getLogger("gpusteward").setLevel(options.log_level.upper())
            self.faults.agent = asyncio.create_task(agent.serve(options, self.host))
            await self.faults.agent
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return 128 + signal.SIGKILL, ""
        except (Exception, SystemExit) as error:  # Its crash is the container's, not the node's.
            log.exception("the agent crashed")
            return 1, repr(error)
        return 0, ""


def _flag_value(args: Sequence[str], name: str) -> str:
    return next((arg.partition("=")[2] for arg in args if arg.startswith(f"{name}=")), "")


async def _run_child(args: Sequence[str], env: dict[str, str]) -> Exit:
    """Run gpusteward as a child process, and stop the child when cancelled."""
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "gpusteward", *args),
        env=env | inherited,
        stdin=asyncio.subprocess.DEVNULL,
        preexec_fn=partial(linux.signal_when_parent_dies, signal.SIGKILL),
    )
    try:
        code = await process.wait()
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            try:
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await process.wait()
            except TimeoutError:
                process.kill()
                await process.wait()
    return (code if code >= 0 else 128 - code), ""


async def _with_readiness_probe(
    main: Coroutine[None, None, Exit], port: int, set_ready: SetReady
) -> Exit:
    """Run a program, and keep its container's readiness equal to that of its /readyz."""

    async def probe() -> NoReturn:
        ready = False
        while True:
            if await _is_ready(port) != ready:
                await set_ready(ready := not ready)
            await asyncio.sleep(2 if ready else 0.2)

    async with asyncio.TaskGroup() as group:
        prober = group.create_task(probe())
        result = await group.create_task(main)
        prober.cancel()
    return result


async def _is_ready(port: int) -> bool:
    try:
        async with asyncio.timeout(5):
            reader, writer = await asyncio.open_connection(LOOPBACK, port)
            try:
                writer.write(b"GET /readyz HTTP/1.0\r\n\r\n")
                return (await reader.readline()).split()[1:2] == [b"200"]
            finally:
                writer.close()
    except OSError:
        return False


def _free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])
