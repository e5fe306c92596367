"""Labs from start to end, through the commands that people type."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import PROGRAM, eventually, gpusteward

SYSCTLS = (
    "vm/overcommit_memory",
    "vm/panic_on_oom",
    "kernel/panic",
    "kernel/panic_on_oops",
    "kernel/keys/root_maxkeys",
    "kernel/keys/root_maxbytes",
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
)
LAB_PROGRAMS = (
    "etcd",
    "kube-",
    "kubelet",
    "containerd",
    "gpusteward_lab",
    "gpusteward agent",
    "gpusteward controller",
)
LOOPBACK = "0100007F"  # as /proc/net/tcp spells it


def processes():
    found = {}
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            line = path.read_bytes().replace(b"\0", b" ").decode(errors="replace")
        except OSError:
            continue
        if any(name in line[:200] for name in LAB_PROGRAMS):
            found[path.parent.name] = line[:200]
    return found


def listeners():
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6", "udp", "udp6"))
    rows = (
        row.split()
        for table in tables
        if table.exists()
        for row in table.read_text().splitlines()[1:]
    )
    return {row[1] for row in rows if row[3] in ("0A", "07")}


class Machine:
    """What a lab could leave behind on the real machine."""

    def __init__(self):
        self.before = self.look()

    def look(self):
        sysctls = (Path("/proc/sys", name) for name in SYSCTLS)
        return {
            *(("process", *item) for item in processes().items()),
            *(("mount", line) for line in Path("/proc/self/mounts").read_text().splitlines()),
            *(
                ("cgroup", folder)
                for folder, _, _ in os.walk("/sys/fs/cgroup")
                if any(word in folder for word in ("gpusteward", "kube", "k8s"))
            ),
            *(("sysctl", str(path), path.read_text()) for path in sysctls if path.exists()),
            *(("interface", name) for name in os.listdir("/sys/class/net")),
            *(("listener", address) for address in listeners()),
        }

    def new(self, kind=None):
        return {item for item in self.look() - self.before if kind in (None, item[0])}


@pytest.fixture
def machine():
    return Machine()


@pytest.fixture
def lab(tmp_path):
    def run(*args):
        return gpusteward("lab", *args, GPUSTEWARD_LAB=tmp_path)

    yield run
    run("down")


@pytest.mark.parametrize("kind", ["full", "light"])
@pytest.mark.release
def test_a_lab_listens_only_on_loopback_and_leaves_nothing(request, machine, lab, tmp_path, kind):
    if kind == "full":
        request.getfixturevalue("full_nodes")
    (tmp_path / "mine").write_text("keep")
    up = lab(
        "up", "--node", "a=t4:2", "--node", "b=none", "-o", "json", *["--light"] * (kind == "light")
    )
    assert up.returncode == 0, up.stderr
    summary = json.loads(up.stdout)
    assert (summary["kind"], summary["nodes"][0]["allocatable"]) == (kind, {"nvidia.com/gpu": 2})
    assert machine.new("process")
    assert bool(machine.new("cgroup")) == (kind == "full")
    assert {address.partition(":")[0] for _, address in machine.new("listener")} == {LOOPBACK}
    assert not machine.new("interface") | machine.new("sysctl")
    assert lab("up").returncode != 0

    def allocatable():
        return lab(
            "kubectl", "get", "node/a", r"-ojsonpath={.status.allocatable.nvidia\.com/gpu}"
        ).stdout

    assert lab("fault", "a", "melted").returncode == 2
    assert lab("fault", "a", "off-bus", "--gpu", "1").returncode == 0
    eventually(allocatable, "1")
    assert lab("reboot", "a").returncode == 0
    eventually(allocatable, "2")
    if kind == "full":
        assert "nvidiactl" in lab("exec", "a", "--", "sh", "-c", "ls $HOST_ROOT/dev").stdout

    assert lab("down").returncode == 0
    assert machine.new() == set()
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.parametrize(
    "kind", ["real kubelets", pytest.param("light nodes", marks=pytest.mark.release)]
)
def test_the_demo_runs_a_pod_on_each_vendor(request, machine, tmp_path, kind):
    if kind == "real kubelets":
        request.getfixturevalue("full_nodes")
    done = gpusteward("demo", *["--light"] * (kind == "light nodes"), TMPDIR=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Succeeded") == 3
    repair = done.stdout.partition("uvm-missing\n")[2].partition("afterwards: ")
    assert re.findall(r"^GPUReady=(\w+)", repair[0], re.MULTILINE) == ["False", "True"]
    assert re.search(r"^event GPUFault: .*/dev/nvidia-uvm is missing", repair[0], re.MULTILINE)
    assert "event GPURepaired" in repair[0]
    assert repair[2].startswith("Test PASSED")
    assert "PCI_RESOURCE_AMD_COM_GPU_PF" in done.stdout
    assert "2x dpx_nps1" in done.stdout
    assert re.search(r"^on-a-slice: .* MIG 2g.20gb", done.stdout, re.MULTILINE)
    assert "not needed: spec.logLevel" in done.stdout
    assert "gpu.intel.com/i915: 10" in done.stdout
    assert kind in done.stdout
    assert re.search(r"^nvidia +success +yes +3/4 ", done.stdout, re.MULTILINE)
    assert (machine.new(), os.listdir(tmp_path)) == (set(), [])


@pytest.mark.release
@pytest.mark.parametrize("moment", ["Installing", "2. A pod"])
def test_ctrl_c_tears_the_demo_down(machine, tmp_path, moment):
    with subprocess.Popen(
        [PROGRAM, "demo"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # A shell starts background jobs, such as a test run, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as demo:
        assert any(moment in line for line in demo.stdout)
        assert machine.new("process")
        os.killpg(demo.pid, signal.SIGINT)
        assert "Traceback" not in demo.stdout.read()
    assert demo.returncode == 130
    assert (machine.new(), os.listdir(tmp_path)) == (set(), [])
