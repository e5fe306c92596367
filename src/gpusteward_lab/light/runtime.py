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
from gpusteward.host.native import TaskError, View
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
    machine: Machine
    host: SimulatedHost  # the agent's
    api: Api
    switches: FaultServer
    state: Path
    folders: Folders

    def pull(self, container: Container) -> None:
        if is_missing(name := container.image):
            raise PullError(f'failed to pull and unpack image "{name}": {name}: not found')

    async def create(self, pod: Pod, container: Container, grant: Allocation) -> Program:
        env = {"HOSTNAME": pod.metadata.name} | environment(pod, container)
        args = [expand(argument, env) for argument in container.args]
        answer = with_cdi(grant.answer, self.state / "cdi")
        view = container_view(self.machine, answer, env, self.state)
        command = args[:1] if container.image.startswith(_OPERATOR_IMAGE) else []
        if container.command == ("true",):
            return succeed
        if command in (["agent"], ["controller"], ["hook"]):
            return partial(self._operator, args, env, await self._kubeconfig(pod))
        if command == ["gate"] and (place := _option(args, "--network")):
            return partial(operands.network_gate, self.machine, place)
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
        return succeed if grant.init else idle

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
        kubeconfig = self.state / f"{pod.metadata.uid}.kubeconfig"
        try:
            await write_kubeconfig(self.api, self.switches.kubeconfig, pod, kubeconfig)
        except ApiError as error:
            raise CreateError(f"no service account token: {error}") from error
        return kubeconfig

    async def _mounted_file(self, pod: Pod, container: Container, path: str) -> str:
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
        port = _free_port()
        args = [*args, f"--kubeconfig={kubeconfig}", f"--health-address={LOOPBACK}:{port}"]
        main = self._agent(args[1:]) if args[0] == "agent" else _child(args, env)
        try:
            return await _probed(main, port, set_ready)
        finally:
            kubeconfig.unlink(missing_ok=True)

    async def _agent(self, args: Sequence[str]) -> Exit:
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
            self.switches.agent = asyncio.create_task(agent.serve(options, self.host))
            await self.switches.agent
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            return 128 + signal.SIGKILL, ""
        except (Exception, SystemExit) as error:  # Its crash is the container's, not the node's.
            log.exception("the agent crashed")
            return 1, repr(error)
        return 0, ""


def _option(args: Sequence[str], name: str) -> str:
    return next((each.partition("=")[2] for each in args if each.startswith(f"{name}=")), "")


async def _child(args: Sequence[str], env: dict[str, str]) -> Exit:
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


async def _probed(main: Coroutine[None, None, Exit], port: int, set_ready: SetReady) -> Exit:
    async def probe() -> NoReturn:
        ready = False
        while True:
            if await _answers(port) != ready:
                await set_ready(ready := not ready)
            await asyncio.sleep(2 if ready else 0.2)

    async with asyncio.TaskGroup() as group:
        prober = group.create_task(probe())
        result = await group.create_task(main)
        prober.cancel()
    return result


async def _answers(port: int) -> bool:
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
