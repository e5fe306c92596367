"""Where each system keeps the files of NVIDIA's user-space driver."""

import platform
import posixpath
from dataclasses import dataclass

from gpusteward.host.base import Host

CUDA = "libcuda.so.1"
NVML = "libnvidia-ml.so.1"

# GKE installs only the driver's own files here: bin, lib64, firmware and vulkan.
GKE_ROOT = "/home/kubernetes/bin/nvidia"
MULTIARCH = f"/usr/lib/{platform.machine()}-linux-gnu"
LIBRARY_FOLDERS = (
    f"{MULTIARCH}/nvidia/current",  # Debian
    MULTIARCH,
    "/usr/lib64",
    MULTIARCH.removeprefix("/usr"),
    "/lib64",
    "/usr/lib",
    "/usr/local/glibc/usr/lib",  # Talos
    "/usr/local/lib",
    "/usr/lib/nvidia/tesla",  # Bottlerocket
    "/usr/local/nvidia/lib64",  # in a pod on GKE
)
_PROGRAM_FOLDERS = (
    *("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin", "/opt/bin"),
    "/usr/libexec/nvidia/tesla/bin",  # Bottlerocket
)
_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")


@dataclass(frozen=True)
class Driver:
    """Stored fingerprints hash the repr, so a new field would void every proof."""

    root: str = "/"
    folder: str = ""  # of the libraries, under the root; empty if none were found
    version: str = ""  # of the libraries
    dev_root: str = ""  # what /dev hangs from on the host

    def on_host(self, path: str) -> str:
        """Return the host's name for a path under the root."""
        return self.root.rstrip("/") + path

    @property
    def program_folders(self) -> tuple[str, ...]:
        """The usual folders, and then the `bin` beside the libraries."""
        beside = posixpath.join(posixpath.dirname(self.folder) or "/", "bin")
        return tuple(dict.fromkeys((*_PROGRAM_FOLDERS, beside)))


def find_program(host: Host, driver: Driver, name: str) -> str | None:
    """Return the file of one of the driver's programs, as a path on the host."""
    files = (host.locate(f"{folder}/{name}", driver.root) for folder in driver.program_folders)
    return next(filter(None, files), None)


def has_c_library(host: Host, root: str) -> bool:
    return any(host.locate(loader, root) for loader in _LOADERS)
