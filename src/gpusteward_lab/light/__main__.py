"""One boot of a light node. SIGUSR1 restarts its device manager, and SIGTERM ends it.

If a program of the node asks for a reboot, it ends with a status that has it started again.
"""

import argparse
import asyncio
import functools
import itertools
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

from gpusteward import service
from gpusteward.kube.api import Api, ApiError
from gpusteward.retry import RetryPolicy
from gpusteward_lab.cluster.service_manager import REBOOT
from gpusteward_lab.hardware.control_server import serve_control
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.spec import SpecError
from gpusteward_lab.light.claims import ClaimManager
from gpusteward_lab.light.devices import DeviceManager
from gpusteward_lab.light.node import NodeReporter
from gpusteward_lab.light.node_faults import FaultServer
from gpusteward_lab.light.pod_workers import run_pods
from gpusteward_lab.light.recording import RecordingHost
from gpusteward_lab.light.runtime import Folders, Runtime

log = logging.getLogger("gpusteward_lab.light")

_TAINT = re.compile(r"([^=:]+)(?:=([^=:]*))?:(NoSchedule|PreferNoSchedule|NoExecute)")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("gpusteward_lab.light", description=__doc__)
    required = functools.partial(parser.add_argument, required=True)
    repeated = functools.partial(parser.add_argument, action="append", default=[])
    required("--name", help="the node's name")
    required("--spec", help="its hardware, such as h100:8")
    required("--state", type=Path, help="a folder for what outlasts a reboot")
    required("--control", type=Path, help="the control socket")
    required("--kubeconfig", type=Path, help="an administrator's")
    repeated("--fault", metavar="NAME[@GPU]")
    repeated("--taint", type=_taint, metavar="KEY[=VALUE]:EFFECT")
    repeated("--label", type=_label, metavar="KEY=VALUE")
    options = parser.parse_args(argv)
    try:
        spec = f"{options.name}={options.spec}"
        machine = Machine(spec, faults=options.fault, state=options.state)
    except (SpecError, FaultError) as error:
        parser.error(str(error))
    rebooting = threading.Event()

    def reboot() -> None:
        if not rebooting.is_set():
            rebooting.set()
            os.kill(os.getpid(), signal.SIGTERM)

    machine.on_reboot_request = reboot
    try:
        service.run(_run(machine, options), "info")
    except ApiError as error:
        sys.exit(f"cannot register node {options.name}: {error}")
    if rebooting.is_set():
        sys.exit(REBOOT)


async def _run(machine: Machine, options: argparse.Namespace) -> None:
    """Run the node's kubelet until the process is told to end."""
    restart = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, restart.set)
    state = options.state.resolve()
    state.mkdir(parents=True, exist_ok=True)
    # The agent runs in this process, so it too can use a name that fits a socket address.
    short_path = Path(f"/proc/self/fd/{os.open(state, os.O_PATH)}")
    folders = Folders(
        short_path / "device-plugins", short_path / "pod-resources", short_path / "registry"
    )
    host = RecordingHost(machine, state)
    faults = FaultServer(state, options.kubeconfig)

    async with faults.serving(), Api.connect(faults.kubeconfig) as api:
        node = NodeReporter(api, options.name, host)
        claims = ClaimManager(folders.registry, node.wipe_slices)
        devices = DeviceManager(folders.plugins, folders.pod_resources, claims.resources)
        devices.on_listing = host.record_list
        runtime = Runtime(machine, host, api, faults, state, folders)
        with serve_control(machine, options.control):
            await devices.start(known=await _register(node, options))
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(node.run(devices.counts))
                    group.create_task(claims.run())
                    group.create_task(run_pods(api, options.name, devices, claims, runtime))
                    while await restart.wait():
                        restart.clear()
                        claims.restart()
                        await devices.restart()
            finally:
                await devices.stop()


async def _register(node: NodeReporter, options: argparse.Namespace) -> list[str]:
    """Register the Node, retrying while the API server is away."""
    failures = itertools.count(1)
    while True:
        try:
            return await node.register(dict(options.label), options.taint)
        except ApiError as error:
            if 0 < error.code < HTTPStatus.INTERNAL_SERVER_ERROR:
                raise
            log.warning("waiting for the API server: %s", error)
            await asyncio.sleep(RetryPolicy(0.2, 5).delay(next(failures)))


def _taint(text: str) -> dict[str, str]:
    if not (match := _TAINT.fullmatch(text)):
        effects = "NoSchedule, PreferNoSchedule or NoExecute"
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY[=VALUE]:EFFECT, with {effects}")
    return {"key": match[1], "value": match[2] or "", "effect": match[3]}


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


if __name__ == "__main__":
    main(sys.argv[1:])
