"""The launcher, with shell scripts for a driver's programs."""

import subprocess
from pathlib import Path

import pytest

from gpusteward.host.base import HostError
from gpusteward.host.launch import Command, LocalLauncher
from gpusteward.host.tasks import View
from tests.support import until


def command(folder, script, view):
    program = folder / "tool"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return Command(("tool",), {"tool": str(program)}, view)


async def test_a_daemon_sees_its_own_nodes_and_folders_and_takes_its_children_along(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this process may not have a mount namespace")
    view = View({"/dev/gpu": "/dev/full"}, folders={"/dev/shm": str(tmp_path)})
    script = "echo /dev/* >/dev/shm/seen; /bin/sleep 600 & echo $! >/dev/shm/child; exit 3"
    with pytest.raises(HostError, match="tool failed: exit status 3"):
        await LocalLauncher(Path("/")).serve(command(tmp_path, script, view))
    seen = {Path(path).name for path in (tmp_path / "seen").read_text().split()}
    assert seen == {"gpu", "null", "random", "shm", "urandom", "zero"}
    child = Path("/proc", (tmp_path / "child").read_text().strip())
    await until(lambda: not (child / "exe").exists())


async def test_a_question_names_folders_as_the_launcher_sees_them(tmp_path):
    view = View(env={"PIPES": "/pipes"}, folders={"/pipes": "/run/one"})
    asked = command(tmp_path, 'read line; echo "$line $PIPES"', view)._replace(
        programs={"tool": "/tool"}
    )
    assert await LocalLauncher(tmp_path).ask(asked, "hello\n") == f"hello {tmp_path}/run/one"
