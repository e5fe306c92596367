"""A lab ends completely, however it ends, and deletes only what it made."""

import os
import signal
import socket
import sys
from pathlib import Path

import msgspec
import pytest

from gpusteward_lab import linux
from gpusteward_lab.cluster import lifetime, service_manager
from gpusteward_lab.cluster.home import Home, LabRecord
from gpusteward_lab.cluster.polling import wait
from gpusteward_lab.errors import LabError, UsageError

# Leaves a process behind that has neither its parent nor its session.
DAEMON = """
import os, signal
if not os.fork():
    os.setsid()
    print(os.getpid(), flush=True)
signal.pause()
"""


class Running:
    """A supervisor with no namespaces, as a light lab has."""

    def __init__(self, path):
        self.home = Home(path)
        lock = lifetime.claim(self.home)
        shortcut = self.home.shortcut_for(f"gpusteward-test-{os.getpid()}")
        self.home.create(LabRecord("a test", "", "", [], [], shortcut))
        self.owner_pipe = os.fdopen(lifetime.start(self.home, lock, None), "wb", buffering=0)
        os.close(lock)
        lifetime.wait_started(self.home)

    def start(self, code):
        log = self.home.logs / "service.log"
        service = service_manager.Service("service", [sys.executable, "-c", code], str(log))
        service_manager.send(self.home.socket, service_manager.Start(service))
        wait(lambda: None if "\n" in log.read_text() else "nothing is logged", 30, interval=0.01)
        return log.read_text().strip()


@pytest.fixture
def lab(tmp_path):
    running = Running(tmp_path / ("deep" * 30))
    yield running
    lifetime.end(running.home)
    running.owner_pipe.close()


def wait_gone(path):
    wait(lambda: f"{path} remains" if os.path.lexists(path) else None, 30, interval=0.01)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def test_down_leaves_other_files_and_nothing_else(lab):
    (lab.home.path / "notes").touch()
    daemon, shortcut = lab.start(DAEMON), lab.home.record().shortcut
    assert lifetime.end(lab.home)
    assert os.listdir(lab.home.path) == ["notes"]
    assert not os.path.lexists(shortcut)
    assert not Path("/proc", daemon).exists()
    assert not lifetime.end(lab.home)


@pytest.mark.parametrize("victim", [int, parent_of], ids=["supervisor", "monitor"])
def test_nothing_outlives_a_killed(lab, victim):
    daemon = lab.start(DAEMON)
    os.kill(victim(service_manager.manager_pid(lab.home.socket)), signal.SIGKILL)
    wait_gone(f"/proc/{daemon}")


def test_a_tied_lab_ends_with_its_caller(lab):
    lab.owner_pipe.close()
    wait_gone(lab.home.cluster)


def test_an_untied_lab_stays_and_refuses_a_second(lab):
    lab.owner_pipe.write(b"!")
    lab.owner_pipe.close()
    lab.start(DAEMON)
    with pytest.raises(LabError, match="already running"):
        lifetime.claim(lab.home)


def test_a_service_that_dies_is_reported_with_the_end_of_its_log(lab):
    lab.start("raise SystemExit('no such flag')")
    check = service_manager.CheckAlive()
    with pytest.raises(LabError, match=r"(?s)service ended with status 1.*no such flag"):
        wait(lambda: service_manager.send(lab.home.socket, check) or "no failure", 30)


def test_restarts_that_come_at_once_leave_one_process(lab):
    lab.start("import signal; print(flush=True); signal.pause()")
    supervisor = service_manager.manager_pid(lab.home.socket)
    alone = len(linux.process_tree(supervisor))
    with socket.socket(socket.AF_UNIX) as first, socket.socket(socket.AF_UNIX) as second:
        os.kill(supervisor, signal.SIGSTOP)  # so that it finds both waiting
        for caller in (first, second):
            caller.connect(str(lab.home.socket))
            caller.sendall(msgspec.json.encode(service_manager.Restart("service")) + b"\n")
        os.kill(supervisor, signal.SIGCONT)
        assert [first.recv(100), second.recv(100)] == [b"null", b"null"]
    assert len(linux.process_tree(supervisor)) == alone


@pytest.mark.parametrize("name", ["kubeconfig", "cluster/notes"])
def test_a_users_file_under_one_of_our_names_is_untouched(tmp_path, name):
    file = tmp_path / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    with pytest.raises(UsageError, match="in the way"):
        lifetime.claim(Home(tmp_path))
    assert not lifetime.end(Home(tmp_path))
    assert file.read_text() == "mine"
