"""The simulated libraries, by SONAME."""

from gpusteward_lab.hardware.abi.cuda_copies import CudaWithCopies
from gpusteward_lab.hardware.abi.hip import CodeObjectManager, Hip
from gpusteward_lab.hardware.abi.level_zero import IntelGpuDriver, LevelZero
from gpusteward_lab.hardware.abi.library import Library
from gpusteward_lab.hardware.abi.nvml_mig import NvmlWithMig


class PtxJitCompiler(Library):
    """NVIDIA's PTX compiler. It exports nothing: libcuda only needs to be able to load it."""

    soname = "libnvidia-ptxjitcompiler.so.1"


LIBRARIES: dict[str, type[Library]] = {
    kind.soname: kind
    for kind in (
        NvmlWithMig,
        CudaWithCopies,
        PtxJitCompiler,
        Hip,
        CodeObjectManager,
        LevelZero,
        IntelGpuDriver,
    )
}
