"""What differs between full nodes and light nodes, behind one protocol."""

import itertools
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gpusteward_lab.cluster import network, service_manager
from gpusteward_lab.cluster.home import Home, LabRecord, NodeRecord
from gpusteward_lab.errors import LabError
from gpusteward_lab.full import provision
from gpusteward_lab.tools.cache import Cache


class NodeBackend(Protocol):
    """Runs one kind of node."""

    def numbers(self) -> Iterable[int]:
        """Return the numbers that a node may have."""

    def prepare(self, node: NodeRecord) -> None:
        """Prepare what the node keeps from boot to boot."""

    def service(self, node: NodeRecord) -> service_manager.Service:
        """Return the process that runs while the node is on."""

    def restart_kubelet(self, node: NodeRecord) -> None: ...

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and environment that run `argv` on the node."""

    def erase(self, node: NodeRecord) -> None:
        """Free what a node that is off holds outside its folder."""


@dataclass
class FullNodes:
    """Nodes with a real kubelet and containerd."""

    home: Home
    record: LabRecord
    cache: Cache

    def numbers(self) -> Iterable[int]:
        return network.NODE_NUMBERS

    def prepare(self, node: NodeRecord) -> None:
        provision.provision(self.home, self.record, node, self.cache)

    def service(self, node: NodeRecord) -> service_manager.Service:
        return provision.service(self.home, node)

    def restart_kubelet(self, node: NodeRecord) -> None:
        service_manager.send(self.home.node_socket(node), service_manager.Restart("kubelet"))

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        pid = service_manager.manager_pid(self.home.node_socket(node))
        if pid is None:
            raise LabError(f"node {node.name} is not up; see {self.home.node_logs(node.name)}")
        # The node's own `ctr` and `runc`, and the `gpusteward` that started the lab.
        node_path = provision.read_boot_config(self.home, node).containerd.env["PATH"]
        env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{node_path}"}
        return [sys.executable, "-Pm", "gpusteward_lab.full.enter", str(pid), *argv], env

    def erase(self, node: NodeRecord) -> None:
        # The disk is on a tmpfs that is mounted only where the supervisor is.
        supervisor = service_manager.manager_pid(self.home.socket)
        shutil.rmtree(
            f"/proc/{supervisor}/root{provision.disk(self.home, node)}", ignore_errors=True
        )


@dataclass
class LightNodes:
    """Nodes that are one process with a stand-in kubelet. `why` says why they are used."""

    home: Home
    why: str

    def numbers(self) -> Iterable[int]:
        return itertools.count(1)

    def prepare(self, node: NodeRecord) -> None:
        """A light node makes its own state."""

    def service(self, node: NodeRecord) -> service_manager.Service:
        argv = [
            *(sys.executable, "-Pm", "gpusteward_lab.light"),
            *self.home.hardware_arguments(node),
            f"--kubeconfig={self.home.kubeconfig}",
            *(f"--taint={taint}" for taint in node.taints),
            *(f"--label={key}={value}" for key, value in node.labels.items()),
        ]
        log = self.home.node_logs(node.name) / "node.log"
        env = service_manager.python_env()
        return service_manager.Service(
            node.service, argv, str(log), env, signal.SIGTERM, service_manager.REBOOT
        )

    def restart_kubelet(self, node: NodeRecord) -> None:
        service_manager.send(self.home.socket, service_manager.Signal(node.service, signal.SIGUSR1))

    def command(self, node: NodeRecord, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        raise LabError(
            f"{node.name} is a light node ({self.why}), with no inside to run a command in"
        )

    def erase(self, node: NodeRecord) -> None:
        """All that a light node has is in its folder."""
