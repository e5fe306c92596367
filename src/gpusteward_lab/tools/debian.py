"""The programs that conda-forge lacks, unpacked from Debian packages and never installed.

The pinned file comes straight from a Debian mirror and is checked by its hash. Where that cannot
be (a point release replaced it, or the machine is Ubuntu), apt fetches the current one into a
private folder and checks it by the archive's signature.
"""

import contextlib
import hashlib
import http.client
import io
import os
import re
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

from gpusteward_lab.errors import LabError
from gpusteward_lab.subprocesses import run
from gpusteward_lab.tools import pins
from gpusteward_lab.tools.cache import Cache, digest

MIRROR_VARIABLE = "GPUSTEWARD_DEBIAN_MIRROR"

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_SUITES = {"bullseye", "bookworm", "trixie", "forky", "oldstable", "stable", "testing", "sid"}
_PROGRAM_FOLDERS = {"bin", "sbin", "usr/bin", "usr/sbin"}


def sources(text: str) -> Iterator[tuple[str, str]]:
    """Yield (address, suite) for an apt source list, in either of its two formats."""
    text = re.sub(r"(?m)^\s*#.*\n?", "", text)
    yield from re.findall(r"(?m)^\s*deb\s+(?:\[.*?\]\s+)?(\S+)\s+(\S+)", text)
    for stanza in re.split(r"\n\s*\n", text):
        fields = {k.lower(): v.split() for k, v in re.findall(r"(?m)^(\w+):(.*)$", stanza)}
        if "deb" in fields.get("types", []) and fields.get("enabled") != ["no"]:
            for address in fields.get("uris", []):
                yield from ((address, suite) for suite in fields.get("suites", []))


def mirror(apt: Path = Path("/etc/apt")) -> str | None:
    """Return the Debian mirror that this machine uses, if it uses one."""
    if configured := os.environ.get(MIRROR_VARIABLE):
        return configured.rstrip("/")
    lists = [apt / "sources.list", *sorted(apt.glob("sources.list.d/*"))]
    listed = [
        source
        for file in lists
        if file.suffix in {".list", ".sources"} and os.access(file, os.R_OK)
        for source in sources(file.read_text(errors="replace"))
    ]
    for address, suite in listed:
        # Other publishers name their suites after Debian's, but have no -updates beside them.
        if suite in _SUITES and (address, f"{suite}-updates") in listed:
            if address.startswith("mirror+file:"):  # cloud images keep the address in a file
                named = Path(address.removeprefix("mirror+file:")).read_text()
                address = next(iter(re.findall(r"(?m)^https?://\S+", named)), "")
            if address.startswith(("http://", "https://")):
                return address.rstrip("/")
    return None


def is_cached(cache: Cache, name: str) -> bool:
    return cache.has(name, digest(_pin(name)))


def is_available(cache: Cache, name: str) -> bool:
    """Return whether a package is cached, or the machine has a way to fetch it."""
    return is_cached(cache, name) or bool(mirror() or shutil.which("apt-get"))


def programs(cache: Cache, name: str) -> Path:
    """Return a folder with the programs of one of `pins.DEBIAN_PACKAGES`."""

    def fetch(folder: Path) -> None:
        address = mirror()
        pin, package = _pin(name), None
        if address:
            cache.report(f"Fetching {name} {pin.version} from Debian ({pin.size / 1e6:.0f} MB)")
            package = _download(address, name, pin)
        if package:
            unpack(package, folder)
        else:
            cache.report(f"Fetching the current {name} with apt, since the pinned one is not there")
            _unpack_current(address, name, folder)

    return cache.folder(name, digest(_pin(name)), fetch)


def guest_root(cache: Cache, finish: Callable[[Path], None]) -> Path:
    """Return a root folder with `pins.GUEST_PACKAGES` and all that they need, for amd64.

    Their installation scripts are not run. `finish` does what is wanted of those, once.
    """
    return _root(cache, "guest", "QEMU and a kernel", pins.load().guest, guest_closure, finish)


def nvidia_root(cache: Cache, finish: Callable[[Path], None]) -> Path:
    """Return a root folder with `pins.NVIDIA_PACKAGES`, made as `guest_root` is."""
    pinned = pins.load().nvidia[pins.architecture().debian]
    return _root(cache, "nvidia", "NVIDIA's libraries", pinned, lambda _: list(pinned), finish)


def _root(
    cache: Cache,
    name: str,
    description: str,
    pinned: dict[str, pins.DebianPackage],
    current: Callable[[list[str]], list[str]],
    finish: Callable[[Path], None],
) -> Path:
    """Unpack whole packages into one folder. `current` names them for apt, if a pin is gone."""

    def fetch(folder: Path) -> None:
        if not (address := mirror()):
            raise LabError(f"this machine uses no Debian mirror: set {MIRROR_VARIABLE}")
        size = sum(pin.size for pin in pinned.values())
        cache.report(f"Fetching {description} from Debian ({size / 1e6:.0f} MB)")
        packages = [_download(address, package, pin) for package, pin in pinned.items()]
        if not all(packages):  # all or none, since they must fit each other
            cache.report("Fetching the current ones with apt, since a pinned one is not there")
            with private_apt(address, folder) as (apt, private):
                run([*apt, "download", *current(apt)], cwd=private)
                packages = [file.read_bytes() for file in private.glob("*.deb")]
        for package in filter(None, packages):
            with _contents(package) as files:
                files.extractall(folder, filter="tar")
        finish(folder)

    return cache.folder(name, digest(pinned), fetch)


def guest_closure(apt: list[str]) -> list[str]:
    """Name the packages that installing `pins.GUEST_PACKAGES` on an empty machine would bring."""
    empty = ("-oDir::State::status=/dev/null", "--no-install-recommends")
    simulation = run([*apt, *empty, "--simulate", "install", *pins.GUEST_PACKAGES])
    return sorted(re.findall(r"(?m)^Inst (\S+)", simulation))


def unpack(package: bytes, folder: Path) -> None:
    """Write the programs of a .deb into `folder`."""
    with _contents(package) as files:
        for member in files:
            path = Path(member.name)
            is_program = member.isfile() and str(path.parent) in _PROGRAM_FOLDERS
            if is_program and (file := files.extractfile(member)):
                (folder / path.name).write_bytes(file.read())
                (folder / path.name).chmod(0o755)


def _contents(package: bytes) -> tarfile.TarFile:
    """Open the files of a .deb, which is an `ar` archive around a tar file."""
    archive = io.BytesIO(package.removeprefix(b"!<arch>\n"))
    while header := archive.read(60):
        size = int(header[48:58])
        content = archive.read(size + size % 2)[:size]
        if header.startswith(b"data.tar"):
            return tarfile.open(fileobj=io.BytesIO(content))
    raise LabError("a Debian package holds no files")


def _pin(name: str) -> pins.DebianPackage:
    return pins.load().debian[pins.architecture().debian][name]


def _download(address: str, name: str, pin: pins.DebianPackage) -> bytes | None:
    """Return the pinned file, or None if the mirror no longer has it."""
    try:
        with urllib.request.urlopen(f"{address}/{pin.path}", timeout=60) as response:
            package: bytes = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code in {404, 410}:
            return None
        raise LabError(
            f"cannot fetch {name} from {address}: {error}. "
            f"Set {MIRROR_VARIABLE} to another Debian mirror, or use --light."
        ) from error
    if hashlib.sha256(package).hexdigest() != pin.sha256:
        raise LabError(f"{address}/{pin.path} does not have the pinned hash, so it was not used")
    return package


def _unpack_current(address: str | None, name: str, folder: Path) -> None:
    """Fetch a package's current version with apt, and move its programs into `folder`."""
    suite, package = pins.DEBIAN_PACKAGES[name]
    with private_apt(address, folder, suite) as (apt, private):
        run([*apt, "download", package], cwd=private)
        # Ubuntu compresses with zstd, which only dpkg can be counted on to read.
        run(["dpkg-deb", "--extract", next(private.glob("*.deb")), private / "files"])
        for program_folder in _PROGRAM_FOLDERS:
            for program in (private / "files" / program_folder).glob("*"):
                if program.is_file() and not program.is_symlink():
                    program.rename(folder / program.name)


@contextlib.contextmanager
def private_apt(
    address: str | None, folder: Path, suite: str = pins.DEBIAN_SUITE
) -> Iterator[tuple[list[str], Path]]:
    """Yield an apt-get command with fresh lists of its own, and a folder to work in."""
    if not shutil.which("apt-get") or (address and not _KEYRING.exists()):
        raise LabError(
            "the mirror no longer has a pinned package, and its successor cannot be "
            "checked without apt and Debian's keyring. Renew the pins with "
            "`python -m gpusteward_lab.tools.lock`, or use --light."
        )
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        private = Path(temporary)
        (private / "lists/partial").mkdir(parents=True)
        (private / "empty").mkdir()
        settings = {"Dir::State::Lists": private / "lists", "Dir::Cache": private}
        if address:
            components = " ".join(pins.DEBIAN_COMPONENTS)
            source = f"deb [signed-by={_KEYRING}] {address} {suite} {components}\n"
            (private / "sources.list").write_text(source)
            settings["Dir::Etc::SourceList"] = private / "sources.list"
            settings["Dir::Etc::SourceParts"] = private / "empty"
        # The machine's hooks would refresh its own databases from our private lists.
        hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
        (private / "apt.conf").write_text("".join(f"#clear APT::Update::{h};\n" for h in hooks))
        apt = ["apt-get", "-qq", f"-c{private}/apt.conf"]
        apt += [f"-o{key}={value}" for key, value in settings.items()]
        run([*apt, "update"])
        yield apt, private
