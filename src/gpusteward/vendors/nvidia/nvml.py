"""The task that asks NVML about each GPU. It runs in a child process."""

import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from ctypes import byref
from typing import Any

import msgspec

from gpusteward.host.tasks import Native
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.nvidia.health import NvmlHealth, fabric_problem, read_health
from gpusteward.vendors.nvidia.mig.task import MigReport, read_mig

SWITCH = "switch"  # stands for all NVSwitches in `NvmlGpu.links`
CHILD_IMPORTS = ("pynvml",)
FABRIC_TIMEOUT = 16.0  # the driver repeats its request to the fabric every five seconds


class VgpuType(msgspec.Struct, frozen=True):
    """A type of vGPU that a GPU supports."""

    id: int
    name: str  # such as NVIDIA A10-12Q
    max_instances: int  # on one GPU


class NvmlGpu(msgspec.Struct):
    """What NVML says of one GPU. A field that it does not give keeps its default."""

    uuid: str = ""
    minor: int | None = None
    name: str = ""
    memory_mib: int = 0
    capability: tuple[int, int] | None = None  # the compute capability
    mig: MigReport | None = None  # None: not capable
    clique: str = ""  # the GPUs on other nodes too that NVLink joins it to
    links: dict[str, int] = {}  # NVLinks, by the peer's address or SWITCH
    vgpu_types: list[VgpuType] = []
    health: NvmlHealth = msgspec.field(default_factory=NvmlHealth)
    persistent: bool = True
    unified_memory: bool = False  # it has no memory of its own, and uses the host's
    problem: CheckResult | None = None  # why NVML does not describe it

    @property
    def mig_enabled(self) -> bool:
        return self.mig is not None and self.mig.enabled


class NvmlReport(msgspec.Struct):
    """The result of `query`."""

    cuda_version: int = 0
    driver_version: str = ""
    gpus: dict[str, NvmlGpu] = {}  # by address
    problem: CheckResult | None = None  # why NVML did not start


def query(native: Native, request: list[str]) -> NvmlReport:
    """Report on the GPUs at these PCI addresses. A GPU that fails spoils only its own answer."""
    import pynvml as nvml  # large, and of use only in the child

    try:
        nvml.nvmlLib = native.load("libnvidia-ml.so.1")  # else it would search by bare name
    except OSError as error:
        return NvmlReport(problem=unchecked("nodes", "LibraryUnusable", f"NVML: {error}"))
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        mismatch = error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
        reason = reasons.MISMATCH if mismatch else reasons.NOT_READY
        return NvmlReport(problem=unchecked("nodes", reason, f"NVML cannot start: {error}"))
    deadline = time.monotonic() + FABRIC_TIMEOUT
    report = NvmlReport(gpus={address: _describe(nvml, address, deadline) for address in request})
    with contextlib.suppress(nvml.NVMLError):
        report.cuda_version = nvml.nvmlSystemGetCudaDriverVersion()
    with contextlib.suppress(nvml.NVMLError):
        report.driver_version = nvml.nvmlSystemGetDriverVersion()
    nvml.nvmlShutdown()
    return report


def handle_of(nvml: Any, address: str) -> Any:
    """Return NVML's handle of a GPU.

    Without sysfs, a GPU that gives no PCI address goes by its UUID, or else by its index.
    """
    if address.startswith("GPU-"):
        return nvml.nvmlDeviceGetHandleByUUID(address)
    if address.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(address))
    return nvml.nvmlDeviceGetHandleByPciBusId(address)


def _describe(nvml: Any, address: str, fabric_deadline: float) -> NvmlGpu:
    gpu = NvmlGpu()
    try:
        handle = handle_of(nvml, address)
        gpu.uuid = nvml.nvmlDeviceGetUUID(handle)
        gpu.minor = nvml.nvmlDeviceGetMinorNumber(handle)
    except nvml.NVMLError as error:
        gpu.problem = _unreachable(nvml, error)
        return gpu

    gpu.health = read_health(nvml, handle)
    optional = contextlib.suppress(nvml.NVMLError)
    with optional:
        gpu.name = nvml.nvmlDeviceGetName(handle)
    try:
        gpu.memory_mib = nvml.nvmlDeviceGetMemoryInfo(handle).total >> 20
    except nvml.NVMLError as error:
        gpu.unified_memory = error.value == nvml.NVML_ERROR_NOT_SUPPORTED
    with optional:
        gpu.capability = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    with optional:
        gpu.mig = read_mig(nvml, handle)
    with optional:
        gpu.persistent = bool(nvml.nvmlDeviceGetPersistenceMode(handle))
    with optional:
        # MIG mode turns a GPU's NVLinks off.
        may_be_registering = not (gpu.persistent or gpu.mig_enabled)
        info = _fabric_info(nvml, handle, fabric_deadline if may_be_registering else 0)
        gpu.clique, gpu.health.fabric = _clique(nvml, info), fabric_problem(nvml, info)
    with optional:
        gpu.vgpu_types = list(_vgpu_types(nvml, handle))
    gpu.links = dict(Counter(_link_peers(nvml, handle)))
    return gpu


def _unreachable(nvml: Any, error: Any) -> CheckResult:
    """Return what it means that NVML cannot open a GPU: the GPU's fault, or the host's."""
    if error.value == nvml.NVML_ERROR_GPU_IS_LOST:
        return fault("driver", reasons.OFF_BUS, "NVML says that the GPU is lost")
    if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
        return fault("driver", reasons.RECOVERABLE_XID, "NVML says that it needs a reset")
    if error.value in (nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_OPERATING_SYSTEM):
        return unchecked("nodes", "PermissionDenied", "NVML may not use the GPU")
    if error.value == nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return unchecked("nodes", reasons.MISMATCH, f"NVML: {error}")
    if error.value in (nvml.NVML_ERROR_DRIVER_NOT_LOADED, nvml.NVML_ERROR_MEMORY):
        return unchecked("nodes", reasons.NOT_READY, f"NVML: {error}")
    return fault("driver", "DriverFailed", f"NVML cannot reach the GPU: {error}")


def _fabric_info(nvml: Any, handle: Any, deadline: float) -> Any:
    """Read the GPU's registration with the fabric, waiting until `deadline` for it to finish.

    Without persistence mode, this task may have started the GPU, and each start registers anew.
    """
    unfinished = (nvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
    while True:
        info = nvml.c_nvmlGpuFabricInfo_t()
        nvml.nvmlDeviceGetGpuFabricInfo(handle, byref(info))
        if info.state not in unfinished or time.monotonic() > deadline:
            return info
        time.sleep(0.05)


def _vgpu_types(nvml: Any, handle: Any) -> Iterator[VgpuType]:
    """Yield a GPU's vGPU types. Unlike sysfs, NVML lists them with no VFs, and on a full GPU."""
    for id in nvml.nvmlDeviceGetSupportedVgpus(handle):
        with contextlib.suppress(nvml.NVMLError):
            name = nvml.nvmlVgpuTypeGetName(id)
            yield VgpuType(id, name, nvml.nvmlVgpuTypeGetMaxInstances(handle, id))


def _clique(nvml: Any, info: Any) -> str:
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
    done = info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == nvml.NVML_SUCCESS
    return f"{cluster}.{info.cliqueId}" if done and cluster.int else ""


def _link_peers(nvml: Any, handle: Any) -> Iterator[str]:
    """Yield the far end of each active NVLink: a GPU's address, or SWITCH."""
    for link in range(nvml.NVML_NVLINK_MAX_LINKS):
        with contextlib.suppress(nvml.NVMLError):
            if not nvml.nvmlDeviceGetNvLinkState(handle, link):
                continue
            with contextlib.suppress(nvml.NVMLError):
                kind = nvml.nvmlDeviceGetNvLinkRemoteDeviceType(handle, link)
                if kind == nvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                    yield SWITCH
                    continue
            peer = nvml.nvmlDeviceGetNvLinkRemotePciInfo(handle, link)
            yield f"{peer.domain:04x}:{peer.bus:02x}:{peer.device:02x}.0"
