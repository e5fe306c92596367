"""NVIDIA's capabilities (nvidia-caps): rights that come with opening their device nodes."""

from gpusteward_lab.hardware.state import BootState, ComputeInstance, Gpu, GpuInstance

FOLDER = "/proc/driver/nvidia/capabilities"
CONFIG, MONITOR = 1, 2
MINORS = 8192
NODE_PREFIX = "nvidia-caps/nvidia-cap"  # below /dev
# The driver has a minor ready for every instance that there could ever be.
_FIRST_INSTANCE_MINOR, _GPUS, _GPU_INSTANCES, _COMPUTE_INSTANCES = 3, 32, 15, 8


def node_path(minor: int) -> str:
    return f"/dev/{NODE_PREFIX}{minor}"


def minor_of(gpu: Gpu, instance: GpuInstance, compute: ComputeInstance | None = None) -> int:
    """Return the minor of a GPU instance's capability or, with `compute`, a compute instance's."""
    assert gpu.minor is not None
    return _minor(gpu.minor, instance.id) + (1 + compute.id if compute else 0)


def present(boot: BootState) -> dict[str, int]:
    """Return the minor of each capability that exists now, by its file in /proc."""
    minors = {f"{FOLDER}/mig/config": CONFIG, f"{FOLDER}/mig/monitor": MONITOR}
    for gpu in boot.driven_by("nvidia"):
        for instance in gpu.instances:
            folder = f"{FOLDER}/gpu{gpu.minor}/mig/gi{instance.id}"
            minors[f"{folder}/access"] = minor_of(gpu, instance)
            for compute in instance.computes:
                minors[f"{folder}/ci{compute.id}/access"] = minor_of(gpu, instance, compute)
    return minors


def possible() -> dict[str, int]:
    """Return every minor, by its name in mig-minors."""
    minors = {"config": CONFIG, "monitor": MONITOR}
    for gpu in range(_GPUS):
        for instance in range(_GPU_INSTANCES):
            names = ["access", *(f"ci{n}/access" for n in range(_COMPUTE_INSTANCES))]
            for minor, name in enumerate(names, _minor(gpu, instance)):
                minors[f"gpu{gpu}/gi{instance}/{name}"] = minor
    return minors


def permissions(minor: int) -> int:
    return 0o400 if minor == CONFIG else 0o444


def _minor(gpu: int, instance: int) -> int:
    return _FIRST_INSTANCE_MINOR + (gpu * _GPU_INSTANCES + instance) * (1 + _COMPUTE_INSTANCES)
