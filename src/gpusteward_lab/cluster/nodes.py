"""The two kinds of node, behind the few things that differ between them."""

import itertools
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpusteward_lab.cluster import network, services
from gpusteward_lab.cluster.home import Home, NodeRecord, Record
from gpusteward_lab.errors import LabError
from gpusteward_lab.node import assemble
from gpusteward_lab.tools.cache import Cache


class Kind(Protocol):
    def numbers(self) -> Iterable[int]:
        """The numbers that a node may have."""

    def assemble(self, node: NodeRecord) -> None:
        """Prepare what the node keeps from boot to boot."""

    def service(self, node: NodeRecord) -> services.Service:
        """What runs while the node is on."""

    def restart_kubelet(self, node: NodeRecord) -> None: ...

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """The command line and environment that run `argv` on the node."""

    def erase(self, node: NodeRecord) -> None:
        """Free what a node that is off holds outside its folder."""


@dataclass
class FullNodes:
    home: Home
    record: Record
    cache: Cache

    def numbers(self) -> Iterable[int]:
        return network.NODE_NUMBERS

    def assemble(self, node: NodeRecord) -> None:
        assemble.assemble(self.home, self.record, node, self.cache)

    def service(self, node: NodeRecord) -> services.Service:
        return assemble.service(self.home, node)

    def restart_kubelet(self, node: NodeRecord) -> None:
        services.ask(self.home.node_socket(node), services.Restart("kubelet"))

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        pid = services.manager_pid(self.home.node_socket(node))
        if pid is None:
            raise LabError(f"node {node.name} is not up; see {self.home.node_logs(node.name)}")
        # The node's own `ctr` and `runc`, and the `gpusteward` that started the lab.
        node_path = assemble.read_plan(self.home, node).containerd.env["PATH"]
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{node_path}"}
        return [sys.executable, "-Pm", "gpusteward_lab.node.enter", str(pid), *argv], env

    def erase(self, node: NodeRecord) -> None:
        # The disk is on a tmpfs that is mounted only where the supervisor is.
        supervisor = services.manager_pid(self.home.socket)
        shutil.rmtree(
            f"/proc/{supervisor}/root{assemble.disk(self.home, node)}", ignore_errors=True
        )


@dataclass
class LightNodes:
    home: Home
    why: str

    def numbers(self) -> Iterable[int]:
        return itertools.count(1)

    def assemble(self, node: NodeRecord) -> None:
        """A light node makes its own state."""

    def service(self, node: NodeRecord) -> services.Service:
        argv = [
            *(sys.executable, "-Pm", "gpusteward_lab.light"),
            *self.home.hardware_arguments(node),
            f"--kubeconfig={self.home.kubeconfig}",
            *(f"--taint={taint}" for taint in node.taints),
            *(f"--label={key}={value}" for key, value in node.labels.items()),
        ]
        log = self.home.node_logs(node.name) / "node.log"
        env = services.python_env()
        return services.Service(node.service, argv, str(log), env, signal.SIGTERM, services.REBOOT)

    def restart_kubelet(self, node: NodeRecord) -> None:
        services.ask(self.home.socket, services.Signal(node.service, signal.SIGUSR1))

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        raise LabError(
            f"{node.name} is a light node ({self.why}), with no inside to run a command in"
        )

    def erase(self, node: NodeRecord) -> None:
        """All that a light node has is in its folder."""
