"""A probe that runs out of memory, in a cgroup with the settings that the kubelet gives it."""

import subprocess
import sys

import pytest

from tests.support import CHECKOUT, eventually

AGENT = """
import asyncio, sys
from pathlib import Path
from gpusteward.host import oom
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import TaskError, View
from tests.kernel import tasks

async def main(cgroup, protected):
    (cgroup / "cgroup.procs").write_text("0")
    if protected:
        keeping = asyncio.create_task(oom.keep_group_kill_off(cgroup.parent))
    try:
        await LocalHost(Path("/host")).run(tasks.eat_memory, "", View(), 120)
    except TaskError as error:
        print(error)

asyncio.run(main(Path(sys.argv[1]), sys.argv[2] == "True"))
"""


@pytest.fixture
def container(real_kernel, tmp_path):
    subprocess.run(["mount", "-t", "cgroup2", "none", tmp_path], check=True)
    (tmp_path / "cgroup.subtree_control").write_text("+memory")
    cgroup = tmp_path / "agent"
    cgroup.mkdir()
    (cgroup / "memory.max").write_text("128M")
    (cgroup / "memory.oom.group").write_text("1")
    yield cgroup
    eventually(lambda: (cgroup / "cgroup.procs").read_text(), "")
    cgroup.rmdir()
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize(
    ("protected", "code", "output"),
    [
        (False, -9, ""),
        (True, 0, "the child process was killed, perhaps for passing the memory limit\n"),
    ],
)
def test_the_agent_outlives_it_only_with_group_kill_off(container, protected, code, output):
    argv = [sys.executable, "-c", AGENT, str(container), str(protected)]
    agent = subprocess.run(argv, env={"PYTHONPATH": str(CHECKOUT)}, capture_output=True, text=True)
    assert (agent.returncode, agent.stdout) == (code, output), agent.stderr
