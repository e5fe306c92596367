"""NVIDIA's own assembler takes every kernel that we ship, for every GPU that it knows."""

import re
import subprocess
from pathlib import Path

import pytest

from gpusteward.vendors.nvidia import cuda, load_kernels
from gpusteward_lab.hardware.shims import VECTORADD_PTX
from gpusteward_lab.tools import conda
from tests.artifacts import CACHE
from tests.support import CHECKOUT

# The function's name, and its PTX, by the file that holds it.
KERNELS = {
    Path(cuda.__file__): ("scale", cuda.PTX),
    Path(load_kernels.__file__): ("count_wrong", load_kernels.PATTERNS),
    VECTORADD_PTX: ("vectoradd", VECTORADD_PTX.read_bytes()),
}
# Each release must still reach from its oldest architecture to all of Blackwell's.
ASSEMBLERS = {
    "ptxas-12": {"sm_50", "sm_100", "sm_103", "sm_120", "sm_121"},
    "ptxas-13": {"sm_75", "sm_100", "sm_103", "sm_110", "sm_120", "sm_121"},
}


@pytest.fixture(params=ASSEMBLERS)
def assembler(request):
    """The program, and the architectures that it lists."""
    ptxas = conda.environment(CACHE, request.param) / "bin/ptxas"
    usage = subprocess.run([ptxas, "--help"], capture_output=True, text=True, check=True).stdout
    architectures = set(re.findall(r"'(sm_\d+)'", usage))
    assert architectures >= ASSEMBLERS[request.param]
    return ptxas, sorted(architectures)


def assemble(ptxas, architecture, ptx, folder):
    (folder / "kernel.ptx").write_bytes(ptx)
    argv = [ptxas, f"--gpu-name={architecture}", f"--output-file={architecture}.o", "kernel.ptx"]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("source", KERNELS, ids=lambda source: source.name)
def test_a_kernel_assembles_for_every_architecture(assembler, source, tmp_path):
    (ptxas, architectures), (function, ptx) = assembler, KERNELS[source]
    for architecture in architectures:
        done = assemble(ptxas, architecture, ptx, tmp_path)
        assert (architecture, done.returncode, done.stderr) == (architecture, 0, "")
        assert f".text.{function}".encode() in (tmp_path / f"{architecture}.o").read_bytes()


def test_the_computation_assembles_for_the_architecture_that_it_is_made_for(assembler, tmp_path):
    ptxas, architectures = assembler
    for architecture in architectures:
        ptx = load_kernels.computation(divmod(int(architecture.removeprefix("sm_")), 10))
        done = assemble(ptxas, architecture, ptx, tmp_path)
        assert (architecture, done.returncode, done.stderr) == (architecture, 0, "")


def test_a_kernel_with_a_wrong_operand_is_refused(assembler, tmp_path):
    ptxas, architectures = assembler
    wrong = cuda.PTX.replace(b"add.u64", b"add.u32")
    done = assemble(ptxas, architectures[0], wrong, tmp_path)
    assert (done.returncode != 0, "Arguments mismatch" in done.stderr) == (True, True)


def test_no_kernel_is_left_out():
    sources = (CHECKOUT / "src").rglob("*")
    files = [path for path in sources if path.is_file() and path.suffix != ".pyc"]
    counts = {path: len(re.findall(rb"\.target\s+sm_\d", path.read_bytes())) for path in files}
    assert {path: count for path, count in counts.items() if count} == dict.fromkeys(KERNELS, 1)
