"""Downloads: pinned, cached, and safe to interrupt."""

import functools
import hashlib
import http.server
import io
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpusteward_lab.errors import LabError
from gpusteward_lab.tools import debian, pins
from gpusteward_lab.tools.cache import Cache

MIRROR = "http://mirror.example/debian"


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", report=lambda _: None)


def test_an_interrupted_build_is_done_again_from_nothing(cache):
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.folder("tool", "1", interrupted)
    folder = cache.folder("tool", "1", lambda folder: (folder / "whole").touch())
    assert (folder / "whole").exists()
    assert not (folder / "half").exists()


def test_a_second_lab_waits_for_the_first_ones_build(tmp_path):
    someone_waits, builds = threading.Event(), []
    cache = Cache(tmp_path, report=lambda _: someone_waits.set())

    def build(folder):
        builds.append(folder)
        assert someone_waits.wait(30)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: cache.folder("tool", "1", build), range(2))
    assert builds == [first] == [second]


def test_everything_fetched_is_pinned_by_hash_and_by_no_address():
    loaded = pins.load()
    assert "://" not in pins.FILE.read_text()
    for subdir, environments in loaded.conda.items():
        assert environments.keys() == pins.environments(subdir).keys()
        assert all(len(p.sha256) == 64 for packages in environments.values() for p in packages)
    for architecture in pins.ARCHITECTURES.values():
        assert set(loaded.debian[architecture.debian]) == set(pins.DEBIAN_PACKAGES)


STANZA = f"Types: deb\n# old\nURIs: {MIRROR}/\nSuites: trixie trixie-updates\n"
SOURCES = {
    "one-line format": (f"deb [arch=amd64] {MIRROR} sid main\ndeb {MIRROR} sid-updates x", MIRROR),
    "stanza format": (STANZA, MIRROR),
    "skips another publisher": (f"deb http://other.example trixie main\n\n{STANZA}", MIRROR),
    "skips a disabled source": (STANZA + "Enabled: no\n", None),
    "Ubuntu's mirror is not Debian's": (STANZA.replace("trixie", "noble"), None),
}


@pytest.mark.parametrize(("text", "mirror"), SOURCES.values(), ids=list(SOURCES))
def test_finding_the_machines_mirror(tmp_path, monkeypatch, text, mirror):
    monkeypatch.delenv(debian.MIRROR_VARIABLE, raising=False)
    (tmp_path / "sources.list").write_text(text)
    assert debian.mirror(tmp_path) == mirror


def deb(*paths):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:xz") as files:
        for path in paths:
            files.addfile(tarfile.TarInfo(path), io.BytesIO())
    members = {"control.tar.xz": b"odd", "data.tar.xz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members.items()
    )


@pytest.fixture
def mirrored(tmp_path, monkeypatch):
    """The pinned file on a mirror of our own, on a machine with no apt."""
    package = deb("./usr/bin/containerd", "./usr/share/doc/README", "../../escape")
    pin = pins.DebianPackage("1", "a.deb", len(package), hashlib.sha256(package).hexdigest())
    (tmp_path / pin.path).write_bytes(package)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(debian.MIRROR_VARIABLE, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PATH", "")
        monkeypatch.setattr(debian, "_pin", lambda _: pin)
        yield tmp_path / pin.path
        server.shutdown()


def test_only_programs_are_unpacked_and_only_once(cache, mirrored):
    folder = debian.programs(cache, "containerd")
    assert [file.name for file in folder.glob("[!.]*")] == ["containerd"]
    mirrored.unlink()
    assert debian.programs(cache, "containerd") == folder


def test_a_changed_file_is_refused(cache, mirrored):
    mirrored.write_bytes(deb("./usr/bin/other"))
    with pytest.raises(LabError, match="pinned hash"):
        debian.programs(cache, "containerd")


def test_a_replaced_file_is_never_taken_unchecked(cache, mirrored):
    mirrored.unlink()
    with pytest.raises(LabError, match="Renew the pins"):
        debian.programs(cache, "containerd")
