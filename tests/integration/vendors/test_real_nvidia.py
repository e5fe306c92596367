"""The product against NVIDIA's real libraries and nvidia-smi, as far as they go with no GPU."""

import ctypes
import inspect
import os
import re
import shutil
import subprocess
from pathlib import Path

import pynvml
import pytest

import gpusteward
from gpusteward.host import ldcache
from gpusteward.host.base import ProgramFailedError
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import View
from gpusteward.vendors.nvidia import container_edits, cuda, nvml, userspace
from gpusteward.vendors.nvidia.userspace import GKE_ROOT
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.files import ld_cache
from tests.nvidia_packages import CURRENT, MULTIARCH
from tests.nvidia_packages import private_dev as private_dev

SOURCE = "\n".join(file.read_text() for file in Path(gpusteward.__file__).parent.rglob("*.py"))
NO_KERNEL_DRIVER = "couldn't communicate with the NVIDIA driver"
ADDRESS = "0000:17:00.0"


@pytest.fixture
def may_chroot():
    if os.geteuid() != 0:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chroot needs root")


@pytest.fixture(scope="module")
def debian(real_nvidia, tmp_path_factory):
    """A copy of the installed packages, from which the other roots take hard links."""
    root = tmp_path_factory.mktemp("real") / "debian"
    shutil.copytree(real_nvidia.root, root, symlinks=True, ignore=shutil.ignore_patterns("gconv"))
    yield root
    shutil.rmtree(root)


@pytest.fixture
def bare(debian, tmp_path):
    """A root with a C library, and nothing of NVIDIA's."""
    root = tmp_path / "root"
    ignore = shutil.ignore_patterns("*nv*", "*cuda*", "share", "ld.so.cache")
    shutil.copytree(debian, root, symlinks=True, ignore=ignore, copy_function=os.link)
    yield root
    shutil.rmtree(root)


def context_at(root):
    return HostContext(LocalHost(root), "/run/nvidia/driver")


def edits_at(root):
    context = context_at(root)
    return container_edits.common_edits(context.host, userspace.find_driver(context))


def install(debian, root, libraries, programs):
    shutil.copytree(debian / CURRENT, f"{root}{libraries}", symlinks=True, copy_function=os.link)
    Path(f"{root}{programs}").mkdir(parents=True, exist_ok=True)
    os.link(debian / "usr/lib/nvidia/current/nvidia-smi", f"{root}{programs}/nvidia-smi")


def run(*argv):
    return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def ldconfig(root, *arguments):
    return run(root / "usr/sbin/ldconfig", "-r", root, *arguments)


@pytest.fixture
def pod(debian, bare):
    """An image with the product's mounts. A hard link stands for each, as it is the same file."""
    for mount in edits_at(debian).mounts:
        path = Path(f"{bare}{mount.path}")
        path.parent.mkdir(parents=True, exist_ok=True)
        os.link(f"{debian}{mount.source}", path)
    return bare


def test_debians_layout_gives_compute_video_and_graphics_files(real_nvidia):
    version, here = real_nvidia.version, f"/{MULTIARCH}"
    mounts = {mount.path: Path(mount.source).name for mount in edits_at(real_nvidia.root).mounts}
    assert {
        f"{here}/libcuda.so": f"libcuda.so.{version}",
        f"{here}/libcuda.so.1": f"libcuda.so.{version}",
        f"{here}/libcuda.so.{version}": f"libcuda.so.{version}",
        f"{here}/libnvidia-encode.so.1": f"libnvidia-encode.so.{version}",
        f"{here}/libnvidia-eglcore.so.{version}": f"libnvidia-eglcore.so.{version}",
        f"{here}/libGLX_indirect.so.0": f"libGLX_nvidia.so.{version}",
        f"{here}/gbm/nvidia-drm_gbm.so": f"libnvidia-allocator.so.{version}",
        f"{here}/vdpau/libvdpau_nvidia.so.1": f"libvdpau_nvidia.so.{version}",
        "/usr/lib/xorg/modules/drivers/nvidia_drv.so": "nvidia_drv.so",
        "/usr/lib/xorg/modules/extensions/libglxserver_nvidia.so": (
            f"libglxserver_nvidia.so.{version}"
        ),
        "/usr/share/X11/xorg.conf.d/nvidia-drm-outputclass.conf": "nvidia-drm-outputclass.conf",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json": "10_nvidia.json",
        "/etc/vulkan/icd.d/nvidia_icd.json": "nvidia_icd.json",
        "/usr/bin/nvidia-smi": "nvidia-smi",
        "/usr/bin/nvidia-cuda-mps-server": "nvidia-cuda-mps-server",
    }.items() <= mounts.items()
    assert f"{here}/nvidia-drm_gbm.so" not in mounts


@pytest.mark.parametrize(
    "library", ["libcuda.so", "libnvidia-ml.so.1", "libnvidia-encode.so.1", "libEGL_nvidia.so.0"]
)
def test_a_library_loads_in_a_pod_with_no_linker_cache(may_chroot, pod, library):
    [loader] = (pod / MULTIARCH).glob("ld-linux-*")
    loaded = run("chroot", pod, f"/{MULTIARCH}/{loader.name}", "--list", f"/usr/lib64/{library}")
    assert loaded.returncode == 0, loaded.stdout


def test_nvidia_smi_finds_nvml_in_a_pod(may_chroot, pod):
    assert NO_KERNEL_DRIVER in run("chroot", pod, "nvidia-smi").stdout


def test_with_no_hook_triton_is_told_a_folder_that_has_libcuda(debian, pod):
    """Triton takes this variable's word, and links with libcuda.so.1 or, if older, libcuda.so."""
    context = context_at(debian)
    env = dict(
        container_edits.toolkit(context.host, userspace.find_driver(context)).env_without_hooks
    )
    names = os.listdir(f"{pod}{env['TRITON_LIBCUDA_PATH']}")
    assert {"libcuda.so", "libcuda.so.1"} <= set(names)


def test_ldconfig_takes_a_pods_mounts_with_no_complaint(may_chroot, pod):
    refreshed = ldconfig(pod, "/usr/lib64")
    assert (refreshed.returncode, refreshed.stdout) == (0, "")
    assert re.search(r"libcuda\.so\.1 .* => \S+/libcuda\.so\.1\n", ldconfig(pod, "-p").stdout)


@pytest.mark.parametrize("cache_format", ["new", "compat"])
async def test_a_driver_is_found_through_the_linker_cache(may_chroot, debian, bare, cache_format):
    install(debian, bare, "/usr/bin/lib64", "/usr/bin")  # as on AKS
    context = context_at(bare)
    assert not userspace.find_driver(context).folder
    (bare / "etc/ld.so.conf.d/nvidia.conf").write_text("/usr/bin/lib64\n")
    ldconfig(bare, "-c", cache_format)
    assert userspace.find_driver(context).folder == "/usr/bin/lib64"
    with pytest.raises(ProgramFailedError, match=NO_KERNEL_DRIVER):
        await userspace.run(context, "nvidia-smi")


async def test_nvidia_smi_runs_from_a_root_with_no_c_library(may_chroot, debian, bare):
    install(debian, bare, f"{GKE_ROOT}/lib64", f"{GKE_ROOT}/bin")
    with pytest.raises(ProgramFailedError, match=NO_KERNEL_DRIVER):
        await userspace.run(context_at(bare), "nvidia-smi")


def test_ldconfig_reads_the_caches_of_the_simulator_and_of_a_snapshot(real_nvidia, tmp_path):
    simulated = ld_cache.content([f"/opt/{userspace.CUDA}", f"/opt/{userspace.NVML}"])

    def listed(cache):
        (file := tmp_path / "cache").write_bytes(cache)
        listing = run(real_nvidia.root / "usr/sbin/ldconfig", "-p", "-C", file).stdout
        return re.findall(r"=> (\S+)", listing)

    assert listed(simulated) == [f"/opt/{userspace.NVML}", f"/opt/{userspace.CUDA}"]
    assert listed(ldcache.reduced(simulated, userspace.NVML)) == [f"/opt/{userspace.NVML}"]


def test_a_damaged_linker_cache_names_no_wrong_folder(real_nvidia, tmp_path):
    cache = (real_nvidia.root / "etc/ld.so.cache").read_bytes()
    (tmp_path / "etc").mkdir()
    answers = set()
    for length in (*range(0, len(cache), 37), len(cache)):
        (tmp_path / "etc/ld.so.cache").write_bytes(cache[:length])
        answers.add(tuple(ldcache.folders(LocalHost(tmp_path), "/", userspace.NVML)))
    assert answers == {(), (f"/{MULTIARCH}".removeprefix("/usr"),)}


def not_exported(library, symbols):
    """Loading a library does not start it, so this makes no device node."""
    loaded = ctypes.CDLL(str(library))
    return {symbol for symbol in symbols if not hasattr(loaded, symbol)}


def test_libcuda_has_every_function_that_is_called(real_nvidia):
    called = set(re.findall(r"\bcu[A-Z]\w+", SOURCE))
    assert {"cuInit", "cuLaunchKernel"} < called
    assert not_exported(real_nvidia.libraries / userspace.CUDA, called) == set()


def symbols_behind(name):
    """Return the symbols that one of pynvml's functions looks up, also through the others."""
    if not inspect.isfunction(function := getattr(pynvml, name, None)):
        return set()
    source = inspect.getsource(function)
    others = set(re.findall(r"\b(nvml[A-Z]\w+)\(", source)) - {name}
    direct = re.findall(r"""_nvmlGetFunctionPointer\(["'](\w+)""", source)
    return set(direct).union(*map(symbols_behind, others))


def test_nvml_has_every_function_that_is_called_with_no_fallback(real_nvidia):
    called = set().union(*map(symbols_behind, set(re.findall(r"\bnvml[A-Z]\w+", SOURCE))))
    assert {"nvmlInitWithFlags", "nvmlDeviceGetHandleByPciBusId_v2"} < called
    # Only newer drivers have it, and the sensors fall back on nvmlDeviceGetTemperature.
    newer = {"nvmlDeviceGetTemperatureV"}
    assert not_exported(real_nvidia.libraries / userspace.NVML, called) == newer


async def test_with_no_kernel_driver_no_gpu_is_blamed(real_nvidia):
    host = LocalHost(real_nvidia.root)
    view = View(libraries=edits_at(real_nvidia.root).view().libraries)
    report = await host.run(nvml.query, [ADDRESS], view, 60)
    assert (report.problem.result, report.problem.reason) == ("CouldNotCheck", "DriverNotReady")
    verdict = await host.run(cuda.probe, cuda.CudaRequest(ADDRESS, "compute"), view, 60)
    assert verdict.result == "CouldNotCheck"
    assert "cuInit" in verdict.message
