"""A real program in a view, and the sandbox where the kernel refuses some of it."""

import asyncio
import errno
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from gpusteward.host import sandbox
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import TaskError, View
from tests.support import until

HOST = LocalHost(Path("/"))
REFUSING = """
import os
from gpusteward.host import sandbox
mount, before = sandbox._mount, sorted(os.listdir("/dev"))
def refusing(source, target, flags, kind=""):
    if {condition}:
        raise OSError({error}, "refused")
    mount(source, target, flags, kind)
sandbox._mount = refusing
isolated = sandbox.confine({{"/dev/nvidia0": "/dev/zero"}}, {{}})
print(isolated, sorted(os.listdir("/dev")) == before)
"""


async def test_a_program_sees_only_its_nodes_and_its_status_comes_back():
    view = View({"/dev/nvidia3": "/dev/zero"})
    script = "echo /dev/*; grep CapEff /proc/self/status >&2; exit 15"
    result = await HOST.execute_in(view, ["/bin/sh", "-c", script], 60)
    nodes, capabilities = result.output.splitlines()
    assert (result.status, capabilities) == (15, "CapEff:\t0000000000000000")
    if not result.isolated:
        pytest.skip("this user may not make a mount namespace")
    assert nodes == "/dev/null /dev/nvidia3 /dev/random /dev/shm /dev/urandom /dev/zero"


async def test_a_program_cannot_open_so_many_files_that_nvml_runs_out_of_memory():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] <= sandbox.OPEN_FILES:
        pytest.skip("the hard limit on open files is low already")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    try:
        result = await HOST.execute_in(View(), ["/bin/sh", "-c", "ulimit -n"], 60)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert int(result.output) == sandbox.OPEN_FILES


async def test_a_missing_program_is_named():
    with pytest.raises(TaskError, match="/no/such/program"):
        await HOST.execute_in(View(), ["/no/such/program"], 60)


async def test_a_program_that_hangs_ends_with_its_task(tmp_path):
    file = tmp_path / "pid"
    argv = ["/bin/sh", "-c", f"echo $$ >{file}; exec sleep 600"]
    running = asyncio.create_task(HOST.execute_in(View(), argv, 60))
    pid = await until(lambda: file.exists() and file.read_text().strip())
    running.cancel()
    await until(lambda: not os.path.exists(f"/proc/{pid}/exe"))


@pytest.mark.parametrize(
    ("condition", "error"),
    [
        ("kind == 'tmpfs'", errno.EACCES),
        ("source.startswith('/proc/self/fd')", errno.EINVAL),
        ("flags & sandbox._MS_REMOUNT", errno.EINVAL),
    ],
)
def test_a_refused_mount_leaves_a_task_the_dev_that_it_had(condition, error):
    code = REFUSING.format(condition=condition, error=error)
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False True\n"
