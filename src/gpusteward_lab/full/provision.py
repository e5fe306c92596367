"""Prepares a full node before its first boot: its tools, its /etc and its boot configuration."""

import json
import os
import signal
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpusteward_lab.cluster import control_plane, network, pki
from gpusteward_lab.cluster.home import Home, LabRecord, NodeRecord
from gpusteward_lab.cluster.service_manager import REBOOT, Service, python_env
from gpusteward_lab.full import boot_config, config_files
from gpusteward_lab.hardware.spec import MachineSpec, parse_node
from gpusteward_lab.images import user_image
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import conda, containerd, simulator
from gpusteward_lab.tools.cache import Cache
from gpusteward_lab.tools.containerd import Containerd

# A starting kubelet now and then dies of a data race of its own, and systemd would restart it.
_GO_CRASHED = 2


@dataclass(frozen=True)
class NodeTools:
    """The downloaded and compiled programs that a full node runs."""

    runtime: Path
    containerd: Containerd
    simulator: Path

    @classmethod
    def fetch(cls, cache: Cache, spec: MachineSpec) -> "NodeTools":
        return cls(
            conda.environment(cache, "runtime"),
            containerd.version_1(cache) if spec.old_containerd else containerd.newest(cache),
            simulator.compiled(cache),
        )

    @property
    def search_path(self) -> str:
        return f"{self.containerd.programs}:{self.runtime}/bin:{os.environ.get('PATH', os.defpath)}"


def disk(home: Home, node: NodeRecord) -> Path:
    """Return the folder that becomes the node's /var/lib."""
    return home.memory / f"node{node.number}"


def read_boot_config(home: Home, node: NodeRecord) -> boot_config.BootConfig:
    return msgspec.json.decode(
        _boot_config_file(home, node).read_bytes(), type=boot_config.BootConfig
    )


def service(home: Home, node: NodeRecord) -> Service:
    """Return the process that is the node while it is on."""
    argv = [sys.executable, "-Pm", "gpusteward_lab.full.boot", str(_boot_config_file(home, node))]
    log = home.node_logs(node.name) / "node.log"
    return Service(node.service, argv, str(log), python_env(), signal.SIGTERM, REBOOT)


def provision(home: Home, lab: LabRecord, node: NodeRecord, cache: Cache) -> None:
    """Write the node's /etc, its kubelet's credentials and its boot configuration."""
    spec = parse_node(f"{node.name}={node.hardware}")
    tools = NodeTools.fetch(cache, spec)
    folder = home.node_folder(node.number)
    _write_etc(folder / "etc", node, tools)

    def program(name: str, *argv: object, env: dict[str, str] | None = None) -> Service:
        log = home.node_logs(node.name) / f"{name}.log"
        env = env or control_plane.GO_ENV | {"PATH": tools.search_path}
        return Service(name, list(map(str, argv)), str(log), env)

    hardware = program(
        "hardware",
        *(sys.executable, "-Pm", "gpusteward_lab.hardware.daemon"),
        *home.hardware_arguments(node),
        *(
            "--root",
            boot_config.HOST_ROOT,
            "--kernel-dir",
            boot_config.KERNEL_DIR,
            "--shims",
            tools.simulator,
        ),
        env=python_env() | {"FUSE_LIBRARY_PATH": str(tools.runtime / "lib/libfuse3.so")},
    )
    # Without --local, containerd 2 imports through its transfer service, which 1.7 does not.
    load = (tools.containerd.programs / "ctr", "--namespace=k8s.io", "images", "import", "--local")
    drivers = program("driver-images", *load, home.driver_images)
    imports = [program("images", *load, home.images)]
    if home.user_image.exists():
        named = f"--index-name={user_image.NAME}"  # whatever the archive calls it
        imports.append(program("given-image", *load, named, home.user_image))
    root_flag = [f"--root-dir={spec.kubelet_root}"] if spec.kubelet_root else []
    kubelet = program(
        "kubelet",
        Path(lab.programs) / "kubelet",
        *_kubelet_flags(home, node),
        *root_flag,
        f"--feature-gates={lab.feature_gates}",
    )
    needed = [home.cluster, lab.cache, sys.prefix, sys.base_prefix]
    config = boot_config.BootConfig(
        name=node.name,
        number=node.number,
        cgroups=[f"{cgroup}/node{node.number}" for cgroup in lab.cgroups],
        etc=str(folder.resolve() / "etc"),
        disk=str(disk(home, node)),
        needed=[*map(str, needed), str(Path(__file__).parents[3])],
        socket=str(home.node_socket(node)),
        hardware_socket=str(home.hardware_socket(node)),
        hardware=hardware,
        containerd=program("containerd", tools.containerd.programs / "containerd"),
        image_imports=imports,
        driver_import=drivers if spec.driver_container else None,
        kubelet=msgspec.structs.replace(kubelet, restart_status=_GO_CRASHED),
    )
    _boot_config_file(home, node).write_bytes(msgspec.json.encode(config))


def _boot_config_file(home: Home, node: NodeRecord) -> Path:
    return home.node_folder(node.number) / "boot.json"


def _write_etc(etc: Path, node: NodeRecord, tools: NodeTools) -> None:
    default_spec = json.loads(run([tools.containerd.programs / "ctr", "oci", "spec"]))
    runtime_config = (
        config_files.containerd_1 if tools.containerd.major == 1 else config_files.containerd_2
    )
    files = {
        boot_config.RUNTIME_CONFIG: runtime_config(tools.runtime),
        config_files.BASE_SPEC: json.dumps(config_files.base_spec(default_spec), indent=2),
        f"{config_files.CNI_DIR}/lab.conflist": json.dumps(config_files.cni(node.number), indent=2),
        "/etc/hostname": f"{node.name}\n",
        "/etc/hosts": f"127.0.0.1 localhost\n{network.subnets(node.number).node} {node.name}\n",
        "/etc/resolv.conf": f"nameserver {network.DNS_ADDRESS}\n",
        "/etc/machine-id": f"{uuid.uuid4().hex}\n",
        boot_config.OS_RELEASE: "",  # for the simulated host's to be mounted on
    }
    for path, text in files.items():
        file = etc / Path(path).relative_to("/etc")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def _kubelet_flags(home: Home, node: NodeRecord) -> list[str]:
    """Write the kubelet's credentials and configuration, and return the flags that name them."""
    folder = home.node_folder(node.number)
    address = network.subnets(node.number).node
    ca = control_plane.authority(home)
    identity = pki.issue(
        ca, folder / "kubelet", f"system:node:{node.name}", "system:nodes", [address]
    )
    kubeconfig = pki.write_kubeconfig(
        folder / "kubelet.conf", f"https://{network.API_ADDRESS}", ca, identity
    )
    (folder / "kubelet.json").write_text(
        json.dumps(config_files.kubelet(ca, identity, node.taints), indent=2)
    )
    return [
        f"--config={folder}/kubelet.json",
        f"--kubeconfig={kubeconfig}",
        f"--node-ip={address}",
        *(f"--node-labels={key}={value}" for key, value in node.labels.items()),
    ]
