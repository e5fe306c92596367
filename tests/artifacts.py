"""The image and the installed command, made as users make them: from the checkout, or a commit."""

import shutil
import sys
import tomllib
import zipfile

from gpusteward_lab.errors import LabError
from gpusteward_lab.images import catalog, oci
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import conda, pins
from gpusteward_lab.tools.cache import Cache, default_root, digest
from tests.support import CHECKOUT

CACHE = Cache(default_root(), print)
STDLIB = f"lib/python{pins.PYTHON}"
VERSION = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"]


def export_commit(commit, folder, repository=CHECKOUT):
    """Write the files of a commit into a folder, and return the folder."""
    git, archive = ["git", "-C", repository], folder / "commit.tar"
    try:
        run([*git, "archive", f"--output={archive}", commit])
    except LabError as error:
        raise LabError(
            f"cannot read commit {commit} from {repository}. This needs a clone with its whole "
            f"history: in a shallow one, run `git fetch --unshallow`.\n{error}"
        ) from None
    run(["tar", "--extract", f"--file={archive}", f"--directory={folder}"])
    archive.unlink()
    return folder


def image_of_commit(commit, source):
    """Return the image of a commit whose files are in `source`. It is built once, then cached."""
    key = digest(commit, [layer.name for layer in catalog.python_layers(CACHE)])
    folder = CACHE.folder("commit-image", key, lambda folder: build_image(folder, source))
    return folder / "image.tar"


def build_image(folder, source=CHECKOUT):
    """Build the Containerfile with no registry and no network, and return an OCI archive of it."""
    prefix = conda.environment(CACHE, "buildah")
    base, archive, storage = folder / "base.tar", folder / "image.tar", folder / "storage"
    layers = [*catalog.python_layers(CACHE), _pip_layer()]
    image = oci.Image("localhost/base", layers, env=["PATH=/opt/python/bin:/usr/bin"])
    oci.write_archive([image], pins.architecture().debian, base)

    env = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "HOME": str(folder), "TMPDIR": str(folder)}
    env["CONTAINERS_HELPER_BINARY_DIR"] = f"{prefix}/lib/podman"

    def buildah(command, *args):
        places = [f"--root={storage}/root", f"--runroot={storage}/run", "--storage-driver=vfs"]
        policy = f"--signature-policy={prefix}/etc/containers/policy.json"
        return run(["unshare", "--net", "buildah", *places, command, policy, *args], env=env)

    try:
        buildah(
            *("build", "--isolation=chroot", "--tag=gpusteward"),
            # Its defaults are higher than root in a container may ask for.
            *("--ulimit=nproc=4096:4096", "--ulimit=nofile=1024:1024"),
            f"--build-arg=BASE=oci-archive:{base}",
            "--build-arg=PIP_OPTIONS=--no-index --find-links=/wheels",
            f"--volume={_wheels(source)}:/wheels:ro",
            source,
        )
        buildah("push", "--disable-compression", "gpusteward", f"oci-archive:{archive}")
    finally:
        shutil.rmtree(storage, ignore_errors=True)
        base.unlink()
    return archive


def _pip_layer():
    """What the default base has, and the lab's Python lacks."""
    prefix = conda.environment(CACHE, "python")

    def fill(root):
        stdlib = root / "opt/python" / STDLIB
        shutil.copytree(prefix / STDLIB / "venv", stdlib / "venv")
        with zipfile.ZipFile(next((prefix / STDLIB).glob("ensurepip/_bundled/pip-*.whl"))) as pip:
            pip.extractall(stdlib / "site-packages")

    return oci.layer(CACHE, "pip", digest(prefix), fill)


def _wheels(source):
    files = [source / "requirements" / name for name in ("build.txt", "runtime.txt")]
    pip = catalog.pip_command(conda.environment(CACHE, "python"), "download")

    def fetch(folder):
        run([*pip, f"--dest={folder}", *(f"--requirement={file}" for file in files)])

    return CACHE.folder("wheels", digest(pip, [file.read_bytes() for file in files]), fetch)


def install_from_git(folder):
    """Install without extras into a new environment, and return its `bin`. The source is gone."""
    source, venv = folder / "source", folder / "venv"
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", ".hypothesis", "__pycache__")
    shutil.copytree(CHECKOUT, source, ignore=unwanted)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", source]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        run([*git, *step])
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip_install(venv / "bin", f"gpusteward @ git+file://localhost{source}")
    shutil.rmtree(source)
    return venv / "bin"


def pip_install(programs, *wanted):
    """Resolve as a user's pip would, but to the pinned versions."""
    lines = (CHECKOUT / "requirements/dev.txt").read_text().splitlines()
    pinned = programs.with_name("constraints.txt")
    pins = (line.removesuffix("\\") for line in lines if "==" in line.split()[0])  # with markers
    pinned.write_text("\n".join(pins))
    pip = [sys.executable, "-m", "pip", f"--python={programs}/python"]
    run([*pip, "install", "--no-compile", f"--constraint={pinned}", *wanted])
