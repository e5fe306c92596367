"""A real Kubernetes cluster over simulated GPUs, for the `lab` commands, the demo and tests."""

import contextlib
import json
import os
import shutil
import subprocess
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from gpusteward.kube.kinds import NODE, POD
from gpusteward_lab import checkout, linux, operands
from gpusteward_lab.cluster import clients, control_plane, lifetime, registration, startup
from gpusteward_lab.cluster.control_plane import NAMESPACE
from gpusteward_lab.cluster.home import Home, LabRecord, NodeRecord, default_home
from gpusteward_lab.cluster.nodes import FullNodes, LightNodes, NodeBackend
from gpusteward_lab.cluster.readiness import boot_id
from gpusteward_lab.cluster.service_manager import Restart, Start, Stop, manager_pid, send
from gpusteward_lab.cluster.waiter import ClusterWaiter
from gpusteward_lab.errors import LabError, UsageError
from gpusteward_lab.full.boot_config import HOST_ROOT
from gpusteward_lab.full.preflight import why_not_full
from gpusteward_lab.hardware.control import Control
from gpusteward_lab.hardware.faults import parse_fault
from gpusteward_lab.hardware.spec import MachineSpec, store_copy
from gpusteward_lab.images import catalog, user_image
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.cache import Cache, Report, default_root
from gpusteward_lab.workloads import REPOSITORY

__all__ = ["Lab", "LabError", "UsageError", "default_home", "why_not_full"]


def _no_report(_: str) -> None:
    """Discard a progress message."""


class Lab:
    """A running lab. `up` and `attach` return one, and every method raises LabError if it fails."""

    def __init__(self, home: Home, record: LabRecord, cache: Cache) -> None:
        self._home, self._record, self._cache = home, record, cache
        self._owner_pipe: int | None = None
        self.why_light = record.why_light
        self.light = record.why_light is not None
        self.host_root = "/" if self.light else HOST_ROOT
        self.kubeconfig = home.kubeconfig
        self.logs = home.logs
        self.audit_log = control_plane.audit_log(home)
        self._backend: NodeBackend = (
            LightNodes(home, self.why_light) if self.why_light else FullNodes(home, record, cache)
        )

    @classmethod
    def up(
        cls,
        home: Path,
        nodes: Sequence[MachineSpec],
        *,
        light: bool = False,
        helm_values: Sequence[str] = (),
        feature_gates: Sequence[str] = (),
        image: Path | None = None,
        chart: Path | None = None,
        install: bool = True,
        report: Report = _no_report,
        tied: bool = False,
    ) -> Self:
        """Start a lab and wait until its nodes have settled. A tied lab ends with this process.

        `image` is an archive with the operator's image, to run in place of the lab's own.
        `chart` is a folder with the chart, to install in place of the checkout's.
        If this fails, only the logs remain. If it is interrupted, nothing does.
        """
        if reason := pins.why_unsupported():
            raise LabError(reason)
        _check_distinct([spec.name for spec in nodes])
        gates = control_plane.feature_gates(feature_gates)
        lab_home, cache = Home(home.resolve()), Cache(default_root(), report)
        tag = user_image.TAG if image else "dev"
        lock, lab = lifetime.claim(lab_home), None
        try:
            try:
                why_light = "light nodes were asked for" if light else why_not_full()
                if image:
                    user_image.check(image, why_light)
                report(_describe_nodes(why_light))
                etcd = startup.fetch_etcd(cache, light=why_light is not None)
                lab = cls(lab_home, startup.new_record(lab_home, cache, why_light, gates), cache)
                values = lab._helm_arguments(chart, nodes, helm_values, tag) if install else []
                lab._owner_pipe, ports = startup.start_supervisor(lab_home, lab._record, lock)
            finally:
                os.close(lock)
            if image:
                shutil.copyfile(image, lab_home.user_image)  # nodes read it at every boot
            report("Starting the control plane")
            startup.start_control_plane(lab_home, lab._record, etcd, ports)
            lab._populate(nodes, values, report)
        except BaseException as error:
            lifetime.end(lab_home, keep_logs=isinstance(error, LabError))
            if lab:
                lab._close_owner_pipe()
            raise
        if not tied:
            os.write(lab._owner_pipe, b"!")
            lab._close_owner_pipe()
        return lab

    @classmethod
    def attach(cls, home: Path) -> Self:
        """Return the lab that is running in this home."""
        lab_home = Home(home.resolve())
        record = lab_home.record()
        if record is None or not lifetime.is_running(lab_home):
            raise LabError(f"no lab is running in {home}: start one with `gpusteward lab up`")
        return cls(lab_home, record, Cache(Path(record.cache), _no_report))

    @staticmethod
    def down_at(home: Path) -> bool:
        """End the lab in this home, even a dead one. Returns whether there was any."""
        return lifetime.end(Home(home.resolve()))

    def down(self) -> None:
        """End the lab, and remove all that it made."""
        lifetime.end(self._home)
        self._close_owner_pipe()

    @property
    def nodes(self) -> dict[str, str]:
        """The hardware of each node, by its name."""
        return {name: node.hardware for name, node in self._home.nodes().items()}

    def client(self, program: str, args: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and environment that run kubectl or helm against this lab."""
        return [f"{self._record.programs}/{program}", *args], clients.environment(self._home)

    def kubectl(self, *args: str, input: str | None = None) -> str:
        argv, env = self.client("kubectl", args)
        return run(argv, env=env, input=input)

    def api(self) -> clients.ApiClient:
        """Return a new client of the API server, which is far cheaper to call than kubectl."""
        return clients.ApiClient(self._home)

    def sign_in(self, kubeconfig: Path, *account: str) -> None:
        """Write a kubeconfig for a service account, which is given as to `kubectl create token`."""
        config = json.loads(self.kubectl("config", "view", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", *account).strip()}
        kubeconfig.write_text(json.dumps(config))

    def helm(self, *args: str) -> str:
        argv, env = self.client("helm", args)
        return run(argv, env=env)

    def command(self, node: str, argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and environment that run `argv` on a full node."""
        return self._backend.command(self._home.node(node), argv)

    def exec(self, node: str, argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
        """Run a command on a full node, and return its status and output."""
        wrapped, env = self.command(node, argv)
        return subprocess.run(wrapped, env=env, input="", capture_output=True, text=True)

    def hardware(self, node: str) -> Control:
        """Return the client of a node's simulated hardware."""
        return Control(self._home.hardware_socket(self._home.node(node)))

    def state(self, node: str) -> Path:
        """Return the folder of what a node keeps from boot to boot."""
        return self._home.node_state(self._home.node(node))

    def files(self, node: str) -> Path | None:
        """Return the root of a full node's own files, or None while the node is down."""
        pid = manager_pid(self._home.node_socket(self._home.node(node)))
        return Path(f"/proc/{pid}/root") if pid else None

    def kubelet_folder(self, node: str) -> Path | None:
        """Return where a node has `device-plugins` and `pod-resources`, if it is up."""
        if self.light:
            return self.state(node)
        root = self.files(node)
        return root and root / "var/lib/kubelet"

    def add_node(
        self,
        spec: MachineSpec,
        *,
        faults: Sequence[str] = (),
        taints: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Start a node, and wait until its Node is registered. It has the faults at every boot."""
        _check_distinct([*self.nodes, spec.name])
        registration.check(taints, labels or {})
        for fault in faults:
            parse_fault(fault)
        if not self._home.images.exists():
            self._write_images()
        if spec.driver_container:
            self._enable_drivers()
        waiter = ClusterWaiter(self._home)
        try:
            self._power_on(spec, faults, taints, labels)
            waiter.until(lambda: None if waiter.node(spec.name) else f"{spec.name} is not a Node")
        except BaseException:
            if spec.name in self.nodes:
                self.remove_node(spec.name)
            raise

    def remove_node(self, name: str) -> None:
        """Cut the node's power, and delete its pods and its Node."""
        node = self._home.node(name)
        send(self._home.socket, Stop(node.service))
        self._backend.erase(node)
        shutil.rmtree(self._home.node_folder(node.number))
        api, at_once = self.api(), {"gracePeriodSeconds": 0}
        api.send("DELETE", f"{NODE.path()}?fieldSelector=metadata.name={name}", at_once)
        # Kubernetes would take a minute to collect them, and a new node may take the name.
        on_node = f"?fieldSelector=spec.nodeName={name}"
        pods = (api.get(POD.path() + on_node) or {}).get("items", ())
        for namespace in {pod["metadata"]["namespace"] for pod in pods}:
            api.send("DELETE", POD.path(namespace=namespace) + on_node, at_once)

    def reboot(self, node: str) -> None:
        """Cut the power and switch on again. Returns once the Node is ready in its new boot."""
        record, waiter = self._home.node(node), ClusterWaiter(self._home)
        send(self._home.socket, Stop(record.service))
        last_boot = boot_id(waiter.node(node))
        send(self._home.socket, Start(self._backend.service(record)))
        old = ("", last_boot)
        waiter.until(lambda: f"{node} is not back" if boot_id(waiter.node(node)) in old else None)
        waiter.until_ready([node])

    def power_cycle(self, node: str) -> None:
        """Reboot, without waiting for the node to come back."""
        send(self._home.socket, Restart(self._home.node(node).service))

    def stop_api_server(self) -> None:
        """Stop the API server. All else keeps running, and etcd keeps the objects."""
        send(self._home.socket, Stop(control_plane.API_SERVER))

    def start_api_server(self) -> None:
        """Start or restart the API server, and wait until it is ready."""
        send(self._home.socket, Restart(control_plane.API_SERVER))
        ClusterWaiter(self._home).until_answers("/readyz", "the API server is not ready")

    def restart_etcd(self) -> None:
        send(self._home.socket, Restart(control_plane.ETCD))

    def stop_kubernetes_controllers(self) -> None:
        """Stop the scheduler and the controller manager, for Nodes that have no kubelet."""
        for name in control_plane.CONTROLLERS:
            send(self._home.socket, Stop(name))

    def process_of(self, pod: str) -> int | None:
        """Return the pid of a pod's first process. A light node's agent has no process."""
        supervisor = manager_pid(self._home.socket)
        for pid in linux.process_tree(supervisor) if supervisor else ():
            with contextlib.suppress(OSError):
                if f"HOSTNAME={pod}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    return pid
        return None

    def restart_kubelet(self, node: str) -> None:
        """Restart only the kubelet. Containers keep running. Does not wait for it to come back."""
        self._backend.restart_kubelet(self._home.node(node))

    def wait_settled(self, nodes: Sequence[str] | None = None) -> None:
        """Wait until these nodes, or all, have reached success or failure in their present boot."""
        names = (
            list(self.nodes) if nodes is None else [self._home.node(node).name for node in nodes]
        )
        ClusterWaiter(self._home).until_settled(names)

    def reload_operator(self) -> None:
        """Restart the operator's pods on the checkout's current code, or on a given image."""
        if not self.light:
            self._write_images()
            for node in self.nodes:
                load = ["ctr", "--namespace=k8s.io", "images", "import", str(self._home.images)]
                argv, env = self.command(node, load)
                run(argv, env=env)
        self.kubectl("delete", "pods", "--all", f"--namespace={NAMESPACE}")

    def _helm_arguments(
        self, chart: Path | None, nodes: Sequence[MachineSpec], values: Sequence[str], tag: str
    ) -> list[str]:
        """Return the chart and its values. They are tried offline, so a mistake fails early."""
        defaults = [
            f"image.repository={REPOSITORY},image.image=gpusteward,image.version={tag}",
            *([] if self.light else [f"policy.hostPaths.rootFS={HOST_ROOT}"]),
            "policy.validation.interval=20s",
            *operands.chart_values(drivers=any(node.driver_container for node in nodes)),
        ]
        chart = chart or checkout.find("charts/gpusteward")
        release = [NAMESPACE, str(chart), f"--namespace={NAMESPACE}"]
        arguments = [*release, *(f"--set={value}" for value in (*defaults, *values))]
        if values:
            try:
                self.helm("template", *arguments, f"--kube-version={pins.kubernetes()}")
            except LabError as error:
                reason = str(error).partition("\n")[2].removeprefix("Error: ")
                raise UsageError(f"the chart refuses a --set: {reason}") from error
        return arguments

    def _enable_drivers(self) -> None:
        """Enable the driver operands, except any that the user's --set has disabled."""
        namespace = f"--namespace={NAMESPACE}"
        if not self.helm("list", "--short", namespace).strip():
            return
        values = json.loads(self.helm("get", "values", NAMESPACE, namespace, "--output=json"))
        overrides = values["policy"].get("operands", {})
        wanted = [name for name in operands.DRIVERS if overrides.get(name, {}).get("enabled", True)]
        patch = {"spec": {"operands": {name: {"enabled": True} for name in wanted}}}
        self.kubectl("patch", "gpupolicy/default", "--type=merge", "--patch", json.dumps(patch))

    def _populate(self, nodes: Sequence[MachineSpec], chart: Sequence[str], report: Report) -> None:
        """Start the first nodes, install the chart if there is one, and wait for both."""
        if nodes:
            self._write_images()
            report(
                f"Starting nodes: {', '.join(f'{node.name} ({node.hardware})' for node in nodes)}"
            )
        for spec in nodes:
            self._power_on(spec)
        if chart:
            report("Installing gpusteward with Helm")
            self.helm("upgrade", "--install", *chart, "--create-namespace")
        waiter = ClusterWaiter(self._home, report)
        account = "/api/v1/namespaces/default/serviceaccounts/default"
        waiter.until_answers(account, "the default service account does not exist")
        waiter.until_ready(list(self.nodes))
        if chart and nodes:
            report("Waiting for the GPUs to be found and proven")
            waiter.until_settled(list(self.nodes))

    def _write_images(self) -> None:
        """Build the archives of images that full nodes import at boot."""
        if not self.light:
            catalog.write_archives(self._cache, self._home.images, self._home.driver_images)

    def _power_on(
        self,
        spec: MachineSpec,
        faults: Sequence[str] = (),
        taints: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
    ) -> None:
        number = self._home.claim_node_number(self._backend.numbers())
        node = NodeRecord(
            spec.name, spec.hardware, number, [*faults], [*taints], dict(labels or {})
        )
        self._home.save_node(node)
        self._backend.prepare(node)
        store_copy(spec, self._home.node_state(node))
        send(self._home.socket, Start(self._backend.service(node)))

    def _close_owner_pipe(self) -> None:
        if self._owner_pipe is not None:
            os.close(self._owner_pipe)
            self._owner_pipe = None


def _check_distinct(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise UsageError(f"two nodes cannot both be named {repeated[0]!r}")


def _describe_nodes(why_light: str | None) -> str:
    if why_light:
        return f"Using light nodes, each with a stand-in kubelet, because {why_light}"
    return "Using full nodes, each with a real kubelet and containerd"
