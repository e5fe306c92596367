"""What the lab fetches, and the exact files that `pins.json` holds it to."""

import functools
import os
import platform
from pathlib import Path

import msgspec

from gpusteward_lab.errors import UsageError

FILE = Path(__file__).with_name("pins.json")

KUBERNETES = "1.34.3"
OLDEST_KUBERNETES = "1.32.3"
KUBERNETES_VARIABLE = "GPUSTEWARD_KUBERNETES"
_KUBERNETES_ENVIRONMENTS = {KUBERNETES: "kubernetes", OLDEST_KUBERNETES: "kubernetes-oldest"}
PYTHON = "3.12"
# The images run on this C library and the simulator is linked against it. It is old enough for
# the result to load on the machine too.
GLIBC = "2.28"
DEBIAN_SUITE = "trixie"
# The suite and the package, by the lab's name for the programs in it.
DEBIAN_PACKAGES = {
    "busybox-static": (DEBIAN_SUITE, "busybox-static"),
    "containerd": (DEBIAN_SUITE, "containerd"),
    "containerd-2": ("forky", "containerd"),
    "etcd-server": (DEBIAN_SUITE, "etcd-server"),
    "prometheus": (DEBIAN_SUITE, "prometheus"),
    "promtool": (DEBIAN_SUITE, "promtool"),
}
# For the tests against a real kernel. tiny-initramfs is the least that satisfies its dependency.
GUEST_PACKAGES = (
    "qemu-system-x86",
    "linux-image-amd64",
    "tiny-initramfs",
    "kmod",
    "mount",
    "util-linux",
    "coreutils",
    "dash",
    "systemd-sysv",
    "dbus",
    "runc",
)
# NVIDIA's real user space, which only tests fetch, and a C library to make a root that it runs in.
NVIDIA_PACKAGES = (
    "libc6",
    "libc-bin",
    "libcuda1",
    "libnvidia-ml1",
    "libnvidia-ptxjitcompiler1",
    "nvidia-smi",
    "nvidia-cuda-mps",
    "libnvcuvid1",
    "libnvidia-encode1",
    "nvidia-vdpau-driver",
    "libegl-nvidia0",
    "libglx-nvidia0",
    "libnvidia-allocator1",
    "libnvidia-eglcore",
    "nvidia-egl-common",
    "nvidia-vulkan-common",
    "xserver-xorg-video-nvidia",
)
DEBIAN_COMPONENTS = ("main", "non-free")


class Architecture(msgspec.Struct, frozen=True):
    """A CPU architecture, as the kernel, conda and Debian name it."""

    machine: str
    conda: str
    debian: str  # OCI images spell it the same way


ARCHITECTURES = {
    "x86_64": Architecture("x86_64", "linux-64", "amd64"),
    "aarch64": Architecture("aarch64", "linux-aarch64", "arm64"),
}


def kubernetes() -> str:
    """Return the version that new labs run."""
    by_minor = {version.rpartition(".")[0]: version for version in _KUBERNETES_ENVIRONMENTS}
    wanted = os.environ.get(KUBERNETES_VARIABLE)
    if wanted and wanted not in by_minor:
        valid = " or ".join(sorted(by_minor))
        raise UsageError(f"{KUBERNETES_VARIABLE} is {wanted!r}, and must be {valid}")
    return by_minor[wanted] if wanted else KUBERNETES


def has_dra() -> bool:
    """Return whether the Kubernetes that new labs run has Dynamic Resource Allocation."""
    return kubernetes() != OLDEST_KUBERNETES


def kubernetes_environment() -> str:
    """Return the name of the conda environment with that Kubernetes."""
    return _KUBERNETES_ENVIRONMENTS[kubernetes()]


def environments(subdir: str) -> dict[str, list[str]]:
    """Return the conda-forge environments, each with the packages that it is solved for."""
    return {
        **{
            name: [
                f"kubernetes-server =={version}",
                f"kubernetes-client =={version}",
                "kubernetes-helm 4.*",
            ]
            for version, name in _KUBERNETES_ENVIRONMENTS.items()
        },
        "etcd": ["etcd >=3.4.16"],
        "runtime": ["runc", "cni-plugins", "libfuse3"],
        "compiler": [f"gcc_impl_{subdir} 13.*", f"sysroot_{subdir} =={GLIBC}"],
        "python": [f"python {PYTHON}.*"],
        # Only tests fetch the rest.
        "actionlint": ["actionlint", "shellcheck"],  # without which it skips the scripts
        "buildah": ["buildah >=1.40", "netavark"],  # which it wants even with no network
        "lua": ["lua 5.1.*"],  # the version that Argo CD embeds
        "ptxas-12": ["cuda-nvcc-tools 12.9.*"],  # the last with Maxwell, Pascal and Volta
        "ptxas-13": ["cuda-nvcc-tools 13.*"],
        "shells": ["zsh", "fish"],
    }


class CondaPackage(msgspec.Struct, frozen=True):
    """One pinned file of conda-forge."""

    name: str
    version: str
    build: str
    subdir: str
    extension: str
    size: int
    sha256: str


class DebianPackage(msgspec.Struct, frozen=True):
    """One pinned file of Debian."""

    version: str
    path: str  # below the mirror's root
    size: int
    sha256: str


class Pins(msgspec.Struct):
    """The contents of `pins.json`."""

    conda: dict[str, dict[str, list[CondaPackage]]] = {}  # by subdir, then by environment
    debian: dict[str, dict[str, DebianPackage]] = {}  # by architecture, then by name
    guest: dict[str, DebianPackage] = {}  # by name
    nvidia: dict[str, dict[str, DebianPackage]] = {}  # by architecture, then by name


@functools.cache
def load() -> Pins:
    return msgspec.json.decode(FILE.read_bytes(), type=Pins)


def why_unsupported() -> str | None:
    """Return why no lab can run on this machine, or None."""
    if platform.system() == "Linux" and platform.machine() in ARCHITECTURES:
        return None
    return (
        f"the lab runs on Linux ({' or '.join(ARCHITECTURES)}), "
        f"and this is {platform.system()} on {platform.machine()}"
    )


def architecture() -> Architecture:
    return ARCHITECTURES[platform.machine()]
