"""Which containerd a full node gets, from programs that only tell their version."""

import pytest

from gpusteward_lab.errors import LabError
from gpusteward_lab.tools import containerd, debian
from gpusteward_lab.tools.cache import Cache


@pytest.fixture
def mirror_has(tmp_path, monkeypatch):
    """Return a function that takes the versions by package, and returns a cache and its reports."""

    def programs(cache, name):
        if not (tmp_path / name).exists():
            raise LabError(f"no {name}")
        return tmp_path / name

    def stock(versions):
        for name, version in versions.items():
            program = tmp_path / name / "containerd"
            program.parent.mkdir()
            program.write_text(f"#!/bin/sh\necho containerd containerd/v2 {version} {version}-5\n")
            program.chmod(0o755)
        reports = []
        return Cache(tmp_path, reports.append), reports

    monkeypatch.setattr(debian, "programs", programs)
    return stock


def test_both_releases_are_told_apart(mirror_has):
    cache, reports = mirror_has({"containerd": "1.7.24~ds1", "containerd-2": "2.1.9+ds1"})
    assert (containerd.version_1(cache).major, containerd.newest(cache).major) == (1, 2)
    assert reports == []


def test_the_lab_says_so_when_it_falls_back_on_the_older_release(mirror_has):
    cache, reports = mirror_has({"containerd": "1.7.24~ds1"})
    assert containerd.newest(cache).major == 1
    assert reports == [
        "Using an older containerd, since containerd 2 is not available: no containerd-2"
    ]


def test_a_node_that_asks_for_the_older_release_never_gets_the_newer(mirror_has):
    cache, _ = mirror_has({"containerd": "v2.2.1"})
    with pytest.raises(LabError, match=debian.MIRROR_VARIABLE):
        containerd.version_1(cache)
