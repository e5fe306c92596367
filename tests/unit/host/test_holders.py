"""Who has a device open, asked of this machine's own /proc and of a made-up one."""

import os
import subprocess
from pathlib import Path

import pytest

from gpusteward.host.holders import Process, holders
from gpusteward.host.local import LocalHost

FULL = (1, 7)  # /dev/full, which hardly anything opens
UID = "0f3c5a1e-7b2d-4c8e-9a10-5d6e7f8091a2"


def test_a_process_is_listed_while_it_holds_the_device_and_we_never_are():
    host = LocalHost(Path("/"))
    with open("/dev/full") as device:
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=device) as child:
            names = {process.pid: process.name for process in holders(host, [FULL])}
            assert names[child.pid] == "cat"
            assert os.getpid() not in names
        assert child.pid not in [process.pid for process in holders(host, [FULL])]


class Tree(LocalHost):
    """Files named after their numbers' minor stand in for device nodes, which need root."""

    def lstat(self, path):
        stat = super().lstat(path)
        minor = self.number(path)
        return stat if minor is None else stat._replace(mode=0o20666, device=os.makedev(9, minor))


def machine(root, files):
    for path, content in ({"proc/7/comm": "python\n", "dev/gpu0": "0"} | files).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if "/fd/" in path:
            (root / path).symlink_to(content)
        else:
            (root / path).write_text(content)
    return Tree(root)


SITUATIONS = {
    "on the host": ({"proc/7/fd/3": "/dev/gpu0"}, 0),
    "renamed in a container": ({"proc/7/fd/3": "/dev/gpu0", "proc/7/root/dev/gpu0": "1"}, 1),
    "after its node was replaced": ({"proc/7/fd/3": "/dev/gpu0 (deleted)"}, 0),
    "only mapped": ({"proc/7/maps": "7f00-7f01 rw-s 00000000 00:05 512      /dev/gpu0\n"}, 0),
}


@pytest.mark.parametrize(("files", "minor"), SITUATIONS.values(), ids=list(SITUATIONS))
def test_a_device_is_known_by_its_numbers(tmp_path, files, minor):
    host = machine(tmp_path, files)
    assert holders(host, [(9, minor)]) == [Process(7, "python")]
    assert holders(host, [(9, 1 - minor)]) == []


@pytest.mark.parametrize(
    "cgroup",
    [
        f"4:devices:/kubepods/burstable/pod{UID}/1234",
        f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-12.scope",
    ],
)
def test_a_holder_names_its_pod(tmp_path, cgroup):
    host = machine(tmp_path, {"proc/7/fd/3": "/dev/gpu0", "proc/7/cgroup": cgroup})
    assert holders(host, [(9, 0)]) == [Process(7, "python", UID)]
