"""SELinux as a pod sees it. The kernel's answers are played, since no test machine has a policy."""

import errno
import os

import pytest

from gpusteward.host import sandbox, selinux
from gpusteward.host.launch import LocalLauncher

PRIVILEGED_POD = "system_u:system_r:spc_t:s0\0"
CONTEXT = "context=system_u:object_r:container_file_t:s0"


@pytest.fixture
def own_label(tmp_path, monkeypatch):
    monkeypatch.setattr(selinux, "_OWN_LABEL", tmp_path / "current")
    return tmp_path / "current"


@pytest.mark.parametrize(
    ("label", "enabled"),
    [
        (PRIVILEGED_POD, True),
        ("system_u:system_r:control_t:s0-s0:c0.c1023\0", True),
        ("kernel\0", False),
        ("unconfined\n", False),
        ("lxd-a_</var/lib/lxd>//&:lxd-a_<var-lib-lxd>:unconfined (enforce)\n", False),
        (None, False),
    ],
    ids=["OpenShift", "Bottlerocket", "no policy", "AppArmor", "nested AppArmor", "no module"],
)
def test_it_is_found_with_no_selinuxfs(own_label, label, enabled):
    if label:
        own_label.write_text(label)
    assert selinux.is_enabled() == enabled


@pytest.mark.parametrize(
    ("label", "refusal", "options"),
    [
        (PRIVILEGED_POD, None, CONTEXT),
        (PRIVILEGED_POD, errno.EACCES, ""),
        (PRIVILEGED_POD, errno.EINVAL, ""),
        ("kernel\0", None, ""),
    ],
    ids=["allowed", "denied", "unknown type", "no policy"],
)
def test_a_daemons_tmpfs_is_labelled_if_the_policy_allows(
    own_label, tmp_path, monkeypatch, label, refusal, options
):
    def mount(path, options):
        if options and refusal:
            raise OSError(refusal, os.strerror(refusal))
        mounts.append((path, options))

    mounts = []
    own_label.write_text(label)
    monkeypatch.setattr(sandbox, "mount_memory", mount)
    LocalLauncher(tmp_path).provide("/mps", {})
    assert mounts == [(f"{tmp_path}/mps", options)]


def test_a_folder_that_may_not_be_labelled_is_still_made(own_label, tmp_path, monkeypatch, caplog):
    def deny(*_):
        raise OSError(errno.EACCES, "Permission denied")

    own_label.write_text(PRIVILEGED_POD)
    monkeypatch.setattr(os, "setxattr", deny)
    selinux.share_folder(tmp_path / "metadata")
    assert (tmp_path / "metadata").is_dir()
    assert "Permission denied" in caplog.text
