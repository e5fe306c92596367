"""Builds the images that every full node has. Layers are ordered by how often they change."""

import hashlib
import importlib.metadata
import shutil
from collections.abc import Callable
from pathlib import Path

import gpusteward
from gpusteward_lab import checkout, operands, workloads
from gpusteward_lab.images import oci
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import conda, debian, pins, simulator
from gpusteward_lab.tools.cache import Cache, digest
from gpusteward_lab.workloads import REPOSITORY

PAUSE = f"{REPOSITORY}/pause:1"

_PROGRAMS = Path(__file__).with_name("programs")
_PREFIX = "opt/python"
_STDLIB = f"lib/python{pins.PYTHON}"
_SITE = f"{_PREFIX}/{_STDLIB}/site-packages"
_WEEK = 7 * 24 * 3600

_GLIBC_FILES = ("ld-*", "libc[-.]*", "libm[-.]*", "libdl*", "libpthread*", "librt*", "libutil*")
_RESOLVER_FILES = ("libresolv*", "libnss_files*", "libnss_dns*")
_PYTHON_LIBRARIES = ("bz2", "crypto", "expat", "ffi", "gcc_s", "lzma", "ssl", "uuid", "z")
_UNUSED_STDLIB = (
    *("__pycache__", "config-*", "site-packages", "test", "_test*", "ensurepip", "venv"),
    *("idlelib", "lib2to3", "pydoc_data", "tkinter", "_tkinter*", "turtle*"),
    *("curses", "_curses*", "readline*", "sqlite3", "_sqlite3*"),
)
_LAUNCHER = f"""\
#!/{_PREFIX}/bin/python3
import sys

from gpusteward.cli.entry import main

sys.exit(main())
"""


def write_archives(cache: Cache, path: Path, for_drivers: Path) -> None:
    """Write the images to `path`, and the drivers' many tags apart, so that no boot waits."""
    shell, glibc, python = python_layers(cache)
    vectoradd = simulator.compiled(cache) / "vectoradd"
    program = _layer(cache, "vectoradd", vectoradd, lambda root: _copy(vectoradd, root / "usr/bin"))
    operator = [python, *_operator_layers(cache)]
    programs = _programs_layer(cache)
    plain = [shell, glibc, programs]
    images = [
        oci.Image(PAUSE, [shell], ["sleep", "inf"]),
        oci.Image(workloads.SHELL, [shell], command=["sh"]),
        oci.Image(workloads.VECTORADD, [shell, glibc, program], ["vectoradd"]),
        oci.Image(
            f"{REPOSITORY}/gpusteward:dev",
            [shell, glibc, *operator],
            ["gpusteward"],
            user="65532:65532",
        ),
        *_stand_ins(plain, [shell, glibc, *operator, programs]),
    ]
    oci.write_archive(images, pins.architecture().debian, path)
    drivers = [
        oci.Image(
            name,
            plain,
            ["nvidia-driver", "init"],
            env=[f"KIND={kind}", f"DRIVER_VERSION={version}", f"FAST_PATH={'yes' * fast_path}"],
        )
        for name, (kind, version, fast_path) in operands.DRIVER_IMAGES.items()
    ]
    oci.write_archive(drivers, pins.architecture().debian, for_drivers)


def python_layers(cache: Cache) -> list[Path]:
    """Return the layers of a shell, the C library, and Python without pip."""
    busybox = debian.programs(cache, "busybox-static") / "busybox"
    sysroot, prefix = simulator.sysroot(cache), conda.environment(cache, "python")
    return [
        _layer(cache, "shell", busybox, lambda root: _add_shell(root, busybox)),
        _layer(cache, "glibc", sysroot, lambda root: _add_glibc(root, sysroot)),
        _layer(cache, "python", prefix, lambda root: _add_python(root, prefix)),
    ]


def _programs_layer(cache: Cache) -> Path:
    """Return the layer with the programs of all stand-in images."""
    gcc, hook = simulator.gcc(cache), simulator.compiled(cache) / "nvidia-cdi-hook"

    def fill(root: Path) -> None:
        for script in _PROGRAMS.glob("nvidia-*"):
            _copy(script, root / "usr/bin").chmod(0o755)
        for script in _PROGRAMS.glob("[!_]*.py"):
            _copy(script, root / "opt")
        _copy(hook, root / "opt/toolkit")
        run([gcc, "-O2", "-Wall", "-D_GNU_SOURCE", "-o", root / "usr/bin/vm", _PROGRAMS / "vm.c"])
        (root / "etc/dcgm-exporter").mkdir(parents=True)
        for name in ("default-counters", "dcp-metrics-included"):
            (root / f"etc/dcgm-exporter/{name}.csv").touch()

    return _layer(cache, "stand-ins", (gcc, hook, _tree_hash(_PROGRAMS)), fill)


def _stand_ins(shell_layers: list[Path], python: list[Path]) -> list[oci.Image]:
    """Return the stand-ins. They share layers, since a node unpacks each layer at boot."""
    exporter = ["python3", "/opt/exporter.py"]
    entries = {
        operands.TOOLKIT: (shell_layers, ["nvidia-toolkit"]),
        operands.DCGM_EXPORTER: (python, [*exporter, "nvidia"]),
        operands.AMD_EXPORTER: (python, [*exporter, "amd"]),
        operands.VGPU_DEVICE_MANAGER: (python, ["python3", "/opt/vgpu_device_manager.py"]),
    }
    return [
        oci.Image(workloads.VM, shell_layers, ["vm"]),
        *(oci.Image(operands.image(name), *entry) for name, entry in entries.items()),
    ]


def _layer(cache: Cache, name: str, inputs: object, fill: Callable[[Path], object]) -> Path:
    """Return a cached layer, built anew when its inputs or the code that builds it change."""
    builders = Path(__file__).read_bytes(), Path(oci.__file__).read_bytes()
    return oci.layer(cache, name, digest(builders, inputs), fill)


def _operator_layers(cache: Cache) -> list[Path]:
    """Return the layers of gpusteward's dependencies and of its source."""
    prefix = conda.environment(cache, "python")
    requirements = checkout.find("requirements/runtime.txt")
    source = Path(gpusteward.__file__).parent

    def add_packages(root: Path) -> None:
        cache.report("Fetching the operator's Python packages for its image")
        _add_packages(root, prefix, requirements)

    packages = _layer(cache, "packages", (prefix, requirements.read_bytes()), add_packages)
    inputs = (prefix, _tree_hash(source), importlib.metadata.version("gpusteward"))
    code = _layer(cache, "source", inputs, lambda root: _add_source(root, prefix, source))
    cache.prune("layer-source", unused_for=_WEEK)
    return [packages, code]


def _add_shell(root: Path, busybox: Path) -> None:
    for folder in ("etc", "tmp", "root", "run", "var", "usr/sbin", "usr/lib", "usr/lib64"):
        (root / folder).mkdir(parents=True)
    for merged in ("bin", "sbin", "lib", "lib64"):
        (root / merged).symlink_to(f"usr/{merged}")
    (root / "var/run").symlink_to("../run")
    _copy(busybox, root / "usr/bin")
    for applet in set(run([busybox, "--list"]).split()) - {"busybox"}:
        (root / "usr/bin" / applet).symlink_to("busybox")
    users = "root:x:0:0::/root:/bin/sh\nnonroot:x:65532:65532::/:/bin/sh\n"
    (root / "etc/passwd").write_text(users)
    (root / "etc/group").write_text("root:x:0:\nnonroot:x:65532:\n")


def _add_glibc(root: Path, sysroot: Path) -> None:
    for pattern in (*_GLIBC_FILES, *_RESOLVER_FILES):
        for file in (sysroot / "lib64").glob(pattern):
            if ".so." in file.name or file.name.endswith(f"-{pins.GLIBC}.so"):
                _copy(file, root / "usr/lib64")
    # Arm programs look for their loader in /lib.
    (root / "usr/lib").mkdir()
    for loader in (root / "usr/lib64").glob("ld-linux*"):
        (root / "usr/lib" / loader.name).symlink_to(f"../lib64/{loader.name}")
    _copy(sysroot / "sbin/ldconfig", root / "usr/sbin")


def _add_python(root: Path, prefix: Path) -> None:
    target = root / _PREFIX
    for name in ("python3", f"python{pins.PYTHON}"):
        _copy(prefix / "bin" / name, target / "bin")
    for name in _PYTHON_LIBRARIES:
        for file in (prefix / "lib").glob(f"lib{name}.so.*"):
            _copy(file, target / "lib")
    unused = shutil.ignore_patterns(*_UNUSED_STDLIB)
    shutil.copytree(prefix / _STDLIB, target / _STDLIB, ignore=unused)
    (root / "usr/bin").mkdir(parents=True)
    for name in ("python", "python3"):
        (root / "usr/bin" / name).symlink_to(f"/{_PREFIX}/bin/python3")
    _compile(root, prefix)


def pip_command(prefix: Path, verb: str) -> list[str]:
    """Return a pip command that takes only pinned wheels that suit the image's C library."""
    pip = next((prefix / _STDLIB).glob("ensurepip/_bundled/pip-*.whl")) / "pip"
    minors = range(17, int(pins.GLIBC.split(".")[1]) + 1)
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in minors)]
    options = [f"--platform={tag}_{pins.architecture().machine}" for tag in tags]
    options += ["--no-deps", "--require-hashes", "--only-binary=:all:"]
    options += ["--no-cache-dir", "--disable-pip-version-check"]
    return [str(prefix / "bin/python3"), "-I", str(pip), verb, *options]


def _add_packages(root: Path, prefix: Path, requirements: Path) -> None:
    options = ["--no-compile", f"--target={root / _SITE}", f"--requirement={requirements}"]
    run([*pip_command(prefix, "install"), *options])
    shutil.rmtree(root / _SITE / "bin", ignore_errors=True)
    _compile(root, prefix)


def _add_source(root: Path, prefix: Path, source: Path) -> None:
    shutil.copytree(
        source, root / _SITE / source.name, ignore=shutil.ignore_patterns("__pycache__")
    )
    version = importlib.metadata.version("gpusteward")
    metadata = root / _SITE / f"gpusteward-{version}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: gpusteward\nVersion: {version}\n")
    launcher = root / "usr/local/bin/gpusteward"
    launcher.parent.mkdir(parents=True)
    launcher.write_text(_LAUNCHER)
    launcher.chmod(0o755)
    _compile(root, prefix)


def _compile(root: Path, prefix: Path) -> None:
    # A layer keeps no modification times, and a read-only root could not save new byte code.
    options = ["-q", "--invalidation-mode=unchecked-hash", "-s", str(root), "-p", "/"]
    run([prefix / "bin/python3", "-I", "-m", "compileall", *options, root / _PREFIX])


def _copy(file: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(file, folder, follow_symlinks=False))


def _tree_hash(folder: Path) -> str:
    total = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_file() and "__pycache__" not in file.parts:
            total.update(repr((str(file.relative_to(folder)), file.read_bytes())).encode())
    return total.hexdigest()
