"""A full node's boot configuration, and the paths that are the same on all full nodes."""

import msgspec

from gpusteward_lab.cluster.service_manager import Service

HOST_ROOT = "/run/gpusim-host"
KERNEL_DIR = "/run/gpusim"
PRELOAD = f"{KERNEL_DIR}/libgpusim.so"
SHOWN_FOLDERS = ("sys", "dev")  # of the simulated host, which containers see in KERNEL_DIR
OS_RELEASE = "/etc/os-release"
RUNTIME_DIR = "/run/containerd"
RUNTIME_SOCKET = f"{RUNTIME_DIR}/containerd.sock"
RUNTIME_CONFIG = "/etc/containerd/config.toml"


class BootConfig(msgspec.Struct, frozen=True):
    """What `provision` has prepared for a node, and `boot` reads at each of its boots."""

    name: str
    number: int
    cgroups: list[str]
    etc: str  # laid over the machine's /etc
    disk: str  # becomes /var/lib
    needed: list[str]  # folders of the machine that must stay visible
    socket: str
    hardware_socket: str
    hardware: Service
    containerd: Service
    image_imports: list[Service]
    driver_import: Service | None
    kubelet: Service
