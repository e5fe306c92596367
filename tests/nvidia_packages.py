"""NVIDIA's real user space from Debian's packages, in a root folder with its own C library."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpusteward.host import sandbox
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import debian
from gpusteward_lab.tools.cache import Cache, default_root

MULTIARCH = f"usr/lib/{platform.machine()}-linux-gnu"
CURRENT = f"{MULTIARCH}/nvidia/current"
# What Debian's installation scripts link to elsewhere than MULTIARCH, by the name of the link.
_ALTERNATIVES = {
    "usr/bin/nvidia-smi": "usr/lib/nvidia/current/nvidia-smi",
    f"{MULTIARCH}/gbm/nvidia-drm_gbm.so": f"{CURRENT}/nvidia-drm_gbm.so",
    f"{MULTIARCH}/vdpau/libvdpau_nvidia.so.1": f"{CURRENT}/libvdpau_nvidia.so.1",
    "usr/lib/xorg/modules/drivers/nvidia_drv.so": "usr/lib/nvidia/current/nvidia_drv.so",
    "usr/lib/xorg/modules/extensions/libglxserver_nvidia.so": (
        "usr/lib/nvidia/current/libglxserver_nvidia.so"
    ),
    "usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf": (
        "etc/nvidia/current/nvidia-drm-outputclass.conf"
    ),
}


@dataclass(frozen=True)
class Installed:
    """The cached root is shared between tests: copy what a test changes."""

    root: Path

    @property
    def libraries(self):
        return self.root / CURRENT

    @property
    def version(self):
        return (self.libraries / "libnvidia-ml.so.1").resolve().name.rpartition(".so.")[2]

    def program(self, name):
        """Return the file of nvidia-smi, nvidia-cuda-mps-control or nvidia-cuda-mps-server."""
        folders = ("usr/lib/nvidia/current", "usr/bin", "usr/sbin")
        return next(path for folder in folders if (path := self.root / folder / name).is_file())


@pytest.fixture(autouse=True)
def private_dev(monkeypatch):
    """Start every program in a mount namespace with a read-only /dev that has no GPU.

    Run as root, NVIDIA's programs make nodes in /dev, and would change a GPU that they found there.
    A module that starts them imports this fixture.
    """

    class ConfinedPopen(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options, preexec_fn=lambda: sandbox.isolate({}, {}))

    monkeypatch.setattr(subprocess, "Popen", ConfinedPopen)
    try:
        subprocess.run(["true"])
    except subprocess.SubprocessError:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("this process may not have a mount namespace")


def install():
    return Installed(debian.nvidia_root(Cache(default_root(), print), _configure))


def _configure(root):
    """Do what the packages' scripts would: link through /etc/alternatives, and run ldconfig."""
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    libraries = [*(root / CURRENT).glob("lib*.so.[0-9]"), root / CURRENT / "libcuda.so"]
    links = {
        f"{MULTIARCH}/{library.name}": f"{CURRENT}/{library.name}"
        for library in libraries
        if f"{MULTIARCH}/vdpau/{library.name}" not in _ALTERNATIVES
    }
    for link, target in (links | _ALTERNATIVES).items():
        alternative = f"etc/alternatives/nvidia--{Path(link).name}"
        for path, leads_to in ((link, alternative), (alternative, target)):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).symlink_to(f"/{leads_to}")
    run([root / "usr/sbin/ldconfig", "-r", root])
