"""What a full node is made of: the compiled shims, their socket and the mirrored files."""

import functools
import json
import os
import shutil
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from gpusteward_lab.hardware import shims
from gpusteward_lab.hardware.daemon.mirror import Mirror
from gpusteward_lab.hardware.daemon.wire import serve_process
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.sockets import serving

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def built():
    """The shims, talking to a socket beside them."""
    with tempfile.TemporaryDirectory() as folder:
        shims.build(["cc", "-Werror", f'-DKERNEL_SOCKET="{folder}/kernel.sock"'], Path(folder))
        yield Path(folder)


def run(*command, stdin=None, **env):
    return subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)


def test_a_library_calls_the_model_and_reads_its_answer(built):
    machine = Machine("a=t4")
    with serving(built / "kernel.sock", functools.partial(serve_process, machine), 0o600):
        answer = run(built / "nvidia-smi", "-L", LD_LIBRARY_PATH=str(built))
    # The simulated nodes are not in this machine's /dev, and a real GPU's would not count.
    assert (answer.returncode, answer.stdout) == (
        9,
        "Failed to initialize NVML: Driver Not Loaded\n",
    )


def test_the_preload_leaves_ordinary_files_alone(built, tmp_path):
    script = f"umask 027; echo hello > {tmp_path}/new; cat {tmp_path}/new {tmp_path}/absent"
    answer = run("/bin/sh", "-c", script, PATH=os.defpath, LD_PRELOAD=str(built / shims.PRELOAD))
    assert answer.stdout == "hello\n"
    assert "No such file" in answer.stderr
    assert stat.S_IMODE((tmp_path / "new").stat().st_mode) == 0o640


@needs_root
def test_the_mirror_follows_faults_and_spares_foreign_files(built, tmp_path):
    machine, mirror = Machine("a=t4"), Mirror(tmp_path, built)
    machine.watchers.append(mirror.update)
    mirror.update(machine.tree)
    (tmp_path / "run/foreign").touch()
    control_inode = (tmp_path / "dev/nvidiactl").stat().st_ino
    machine.fault("uvm-stale")
    machine.fault("library-missing")
    assert os.major((tmp_path / "dev/nvidia-uvm").stat().st_rdev) == machine.boot.majors.stale_uvm
    assert not list(tmp_path.rglob("libcuda*"))
    assert (tmp_path / "dev/nvidiactl").stat().st_ino == control_inode
    assert (tmp_path / "run/foreign").exists()


@pytest.fixture
def hook(built, tmp_path):
    """Runs the CDI hook on a container whose root holds one library and nothing else."""
    (tmp_path / "rootfs/opt").mkdir(parents=True)
    shutil.copy(built / "libcuda.so.1", tmp_path / "rootfs/opt/libcuda.so.550.163.01")
    (tmp_path / "config.json").write_text(json.dumps({"root": {"path": "rootfs"}}))
    state = json.dumps({"annotations": {"bundle": "a decoy"}, "bundle": str(tmp_path)})
    return functools.partial(run, built / "nvidia-cdi-hook", stdin=state)


@needs_root
def test_the_hook_makes_links_and_a_linker_cache(hook, tmp_path):
    assert hook("create-symlinks", "--link", "libcuda.so.1::/opt/libcuda.so").returncode == 0
    assert hook("enable-cuda-compat", "--host-driver-version=550.163.01").returncode == 0
    assert hook("update-ldcache", "--folder", "/opt").returncode == 0
    assert (tmp_path / "rootfs/opt/libcuda.so").resolve().name == "libcuda.so.550.163.01"
    assert b"/opt/libcuda.so.1" in (tmp_path / "rootfs/etc/ld.so.cache").read_bytes()


@pytest.mark.parametrize("flags", [["--folders", "/opt"], ["--link", "a::b"], ["--folder"]])
def test_the_hook_rejects_bad_flags(hook, flags):
    answer = hook("update-ldcache", *flags)
    assert answer.returncode == 1
    assert flags[0] in answer.stderr
