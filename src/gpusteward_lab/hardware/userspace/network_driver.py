"""The network card's RDMA driver, from the host or from the network operator's container."""

from gpusteward_lab.hardware.kernel import modules
from gpusteward_lab.hardware.state import BootState

READY_FILE = "/run/mellanox/drivers/.driver-ready"
_MODULES = ("mlx5_core", "ib_core", "ib_uverbs", "mlx5_ib")


def start(boot: BootState) -> None:
    for name in _MODULES:
        modules.load(boot, name)
    if boot.spec.rdma == "container":
        boot.files[READY_FILE] = b""


def stop(boot: BootState) -> None:
    """Unload the driver. nvidia_peermem goes with it, and does not come back by itself."""
    boot.files.pop(READY_FILE, None)
    for name in ("nvidia_peermem", *reversed(_MODULES)):
        if name in boot.modules:
            modules.unload(boot, name)
