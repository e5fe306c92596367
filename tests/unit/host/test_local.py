"""The real host: its files, and real child processes."""

import asyncio
import os
import resource
from pathlib import Path

import pytest

from gpusteward.host import local
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import TaskError, TaskTimeoutError, View
from tests.support import CHECKOUT, until
from tests.unit.host import tasks


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    return LocalHost(Path("/"))


def test_a_file_that_answers_only_in_whole_records_is_read_to_its_end(host):
    """amdgpu's list of bad pages is one, and so is a pipe in packet mode."""
    reading, writing = os.pipe2(os.O_DIRECT)
    records = [bytes([letter]) * 3000 for letter in b"abcdef"]
    for record in records:
        os.write(writing, record)
    os.close(writing)
    assert host.read_bytes(f"/proc/self/fd/{reading}") == b"".join(records)
    os.close(reading)


async def test_a_task_sees_only_its_nodes_and_has_no_privilege(host):
    view = View({"/dev/dri/renderD128": "/dev/zero"}, env={"GIVEN": "yes"})
    seen = await host.run(tasks.look_around, "/dev/dri/renderD128", view, 60)
    assert (seen["read"], seen["variable"]) == ("0000", "yes")
    assert (seen["capabilities"], seen["no new privileges"]) == ("", "1")
    if seen["isolated"] == "False":
        pytest.skip("this user may not make a mount namespace")
    assert (seen["dev"], seen["dev is writable"]) == ("dri null random shm urandom zero", "False")
    assert not os.path.samefile("/dev/zero", "/dev/null")  # and the host's /dev is as it was


@pytest.mark.parametrize(
    ("request_", "words"), [("segfault", "Segmentation fault"), ("libm.so.6", "No such file")]
)
async def test_a_crash_is_explained(host, request_, words):
    with pytest.raises(TaskError, match=words):
        await host.run(tasks.crash, request_, View(), 60)


async def test_a_hung_task_is_killed_at_its_deadline_or_when_cancelled(host, tmp_path):
    with pytest.raises(TaskTimeoutError):
        await host.run(tasks.hang, str(tmp_path / "first"), View(), 0.05)
    file = tmp_path / "pid"
    running = asyncio.create_task(host.run(tasks.hang, str(file), View(), 60))
    process = Path("/proc", await until(lambda: file.exists() and file.read_text()))
    assert process.exists()
    running.cancel()
    await until(lambda: not process.exists())


async def test_a_hosts_program_does_not_inherit_a_huge_limit_on_open_files(host):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard <= local.OPEN_FILES:
        pytest.skip("this process cannot raise its own limit that far")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        limit = await host.execute(["sh", "-c", "ulimit -n"], deadline=60)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert int(limit) == 16384


def test_links_never_lead_out_of_a_root(tmp_path):
    (tmp_path / "driver/lib").mkdir(parents=True)
    (tmp_path / "driver/lib/real").touch()
    for name, target in {
        "absolute": "/lib/real",
        "up": "../../../../lib/real",
        "loop": "loop",
    }.items():
        (tmp_path / "driver/lib" / name).symlink_to(target)
    host = LocalHost(tmp_path)
    assert host.locate("/lib/absolute", "/driver") == "/driver/lib/real"
    assert host.locate("/lib/up", "/driver") == "/driver/lib/real"
    assert host.locate("/lib/loop", "/driver") is None
    assert host.locate("/driver/lib/absolute") is None
