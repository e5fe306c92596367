"""What becomes of the agent and its children when memory runs out. See also tests/kernel."""

import asyncio
from pathlib import Path

import pytest

from gpusteward.host import oom
from gpusteward.host.base import HostError, ProgramFailedError
from gpusteward.host.local import LocalHost
from gpusteward.host.tasks import View
from tests.support import CHECKOUT, until


async def test_group_kill_is_turned_off_each_time_that_the_runtime_sets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(oom, "POLL_INTERVAL", 0.01)
    setting = oom._own_cgroup(tmp_path) / "memory.oom.group"
    setting.parent.mkdir(parents=True, exist_ok=True)
    keeping = asyncio.create_task(oom.keep_group_kill_off(tmp_path))
    for _ in range(2):
        setting.write_text("1\n")
        await until(lambda: setting.read_text() == "0")
    keeping.cancel()


async def test_cgroup_v1_is_left_alone_without_a_warning(tmp_path, caplog):
    await oom.keep_group_kill_off(tmp_path)
    assert (list(tmp_path.iterdir()), caplog.text) == ([], "")


async def test_a_probe_is_the_first_to_be_killed(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    argv = ["/bin/cat", "/proc/self/oom_score_adj"]
    assert (await LocalHost(Path("/")).execute_in(View(), argv, 60)).output.strip() == "1000"


async def test_a_program_that_is_killed_has_not_failed_so_a_check_blames_no_gpu():
    with pytest.raises(HostError, match="memory limit") as killed:
        await LocalHost(Path("/")).execute(["sh", "-c", "kill -KILL $$"], deadline=60)
    assert not isinstance(killed.value, ProgramFailedError)
