"""A full node's hardware daemon alone, reached through real mounts, chroot and system calls."""

import asyncio
import errno
import os
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from gpusteward.host import modules, power, vfio
from gpusteward.host.base import HostError
from gpusteward.host.devices import character_majors
from gpusteward.host.holders import holders
from gpusteward.host.local import LocalHost
from gpusteward.host.pci import DEVICES
from gpusteward_lab.hardware.control import Control
from gpusteward_lab.hardware.kmsg import CAPACITY
from gpusteward_lab.tools import conda, simulator
from gpusteward_lab.tools.cache import Cache, default_root
from tests.support import until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not os.path.exists("/dev/fuse"), reason="needs root and FUSE"
)
ROOT = "/run/nvidia/driver"
CONTROL_FILE = "/run/nvidia/.lab-driver"
PROBE = """
import fcntl, os, struct, sys
first = os.open(sys.argv[1], os.O_RDWR)
print(struct.unpack("II", fcntl.ioctl(first, 0x3B67, struct.pack("II", 8, 0)))[1])
try:
    os.open(sys.argv[1], os.O_RDWR)
except OSError as error:
    print(error.errno)
os.close(first)
os.open(sys.argv[1], os.O_RDWR)
print("held", flush=True)
sys.stdin.read()
"""


class Daemon:
    def __init__(self, folder, hardware):
        cache = Cache(default_root(), print)
        self.shims = simulator.compiled(cache)
        self.socket = folder / "control.sock"
        options = {"name": "a", "spec": hardware, "root": "/run/host", "kernel-dir": "/run/gpusim"}
        options |= {"state": folder, "shims": self.shims, "control": self.socket}
        fuse = conda.environment(cache, "runtime") / "lib/libfuse3.so"
        self.process = subprocess.Popen(
            [
                *("unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs /run && exec "$@"', "-"),
                *(sys.executable, "-m", "gpusteward_lab.hardware.daemon"),
                *(f"--{name}={value}" for name, value in options.items()),
            ],
            env=os.environ | {"FUSE_LIBRARY_PATH": str(fuse)},
        )
        self.host = LocalHost(Path(f"/proc/{self.process.pid}/root/run/host"))
        self.control = Control(self.socket)

    def inside(self, *argv):
        preload = "LD_PRELOAD=/run/gpusim/libgpusim.so"
        return ["nsenter", f"--mount=/proc/{self.process.pid}/ns/mnt", "env", preload, *argv]


@pytest.fixture
def start(tmp_path):
    async def started(hardware):
        daemon = Daemon(tmp_path, hardware)
        stack.enter_context(daemon.process)
        stack.callback(daemon.process.terminate)
        await until(daemon.socket.exists)
        return daemon, daemon.host, daemon.control.gpus()[0].address

    with ExitStack() as stack:
        yield started


async def test_drivers_come_and_go_and_their_programs_run_confined(start):
    daemon, host, address = await start("a10,driver=container")
    host.write(CONTROL_FILE, "start vgpu\n")
    vf = f"{DEVICES}/{address}/virtfn0"
    await host.set(f"{vf}/mdev_supported_types/nvidia-596/create", name := str(uuid.uuid4()))
    assert all(host.find(node.path) for node in vfio.nodes(host, f"{vf}/{name}"))
    with pytest.raises(OSError, match=os.strerror(errno.EBUSY)):
        host.write(CONTROL_FILE, "start compute\n")
    assert "vgpu driver's modules" in host.text(CONTROL_FILE)
    host.write(CONTROL_FILE, "stop\n")
    assert host.names(ROOT) == []

    host.write(CONTROL_FILE, "start compute\n")
    assert "NVIDIA A10" in await host.execute(["nvidia-smi", "-L"], root=ROOT, deadline=10)
    with pytest.raises(HostError, match="in use by"):
        await host.execute(["rmmod", "nvidia"], deadline=10)
    host.write(CONTROL_FILE, "kill\n")
    await modules.unmount(host, ROOT)
    assert not modules.mounted(host, ROOT)
    written = [write.path.rpartition("/")[2] for write in daemon.control.journal()]
    assert written == ["create", "rmmod", "umount"]


async def test_real_calls_mend_the_nodes_of_one_driver_container_and_no_later_one(start):
    daemon, host, _ = await start("t4,driver=container")
    host.write(CONTROL_FILE, "start compute digest=a\n")
    daemon.control.fault("uvm-stale")
    assert not daemon.control.usable(0)
    major = character_majors(host)["nvidia-uvm"]
    for minor, name in enumerate(("nvidia-uvm", "nvidia-uvm-tools")):
        host.make_node(f"{ROOT}/dev/{name}", (major, minor), 0o666)
    host.make_link(f"{ROOT}/dev/char/{major}:0", "../nvidia-uvm")
    assert daemon.control.usable(0)
    assert [write.path for write in daemon.control.journal()] == ["mknod"] * 2

    daemon.control.fault("uvm-stale")  # It strikes the new nodes as it did the old.
    assert not daemon.control.usable(0)
    old = host.lstat(f"{ROOT}/dev/nvidia0").inode
    host.write(CONTROL_FILE, "start compute digest=a\n")
    assert daemon.control.usable(0)
    assert host.lstat(f"{ROOT}/dev/nvidia0").inode != old
    assert not host.find(f"{ROOT}/dev/char")
    host.remove_file(f"{ROOT}/dev/nvidia0")
    assert not daemon.control.usable(0)


async def test_the_kernels_log_is_read_through_fuse_even_after_an_overrun(start):
    daemon, host, _ = await start("t4")
    assert host.kernel_log(-1) == []
    host.write("/dev/kmsg", "<3>NVRM: Xid from a program")
    daemon.control.fault("xid:31")
    assert [number for number, _ in host.kernel_log(-1)] == [1, 2]
    assert host.kernel_log(2) == []
    for number in range(CAPACITY + 1):
        daemon.control.log(f"line {number}")
    assert host.kernel_log(2)[0] == (4, "line 1")


async def test_a_request_for_a_reboot_is_left_to_the_lab(start):
    daemon, host, _ = await start("t4")
    daemon.control.fault("reboot-fails")
    with pytest.raises(HostError):
        await power.reboot(host)
    assert not daemon.control.reboot_requested()
    await power.reboot(host)
    assert daemon.control.reboot_requested()


async def test_a_real_process_keeps_a_group_busy_and_an_unbind_waiting(start):
    daemon, host, address = await start("flex-170")
    await vfio.bind(host, address)
    group = vfio.nodes(host, f"{DEVICES}/{address}")[1]
    argv = daemon.inside(sys.executable, "-c", PROBE, f"/run/host{group.path}")
    vm = await asyncio.create_subprocess_exec(*argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert await vm.stdout.readuntil(b"held\n") == f"1\n{errno.EBUSY}\nheld\n".encode()
    assert [process.pid for process in holders(host, [group.numbers])] == [vm.pid]

    restoring = asyncio.create_task(vfio.restore(host, address))
    await until(lambda: not host.find(f"{DEVICES}/{address}/driver"))
    assert host.find(group.path)
    vm.kill()
    await vm.wait()
    await restoring
    assert (host.link_name(f"{DEVICES}/{address}/driver"), host.find(group.path)) == ("i915", None)


async def test_outside_the_hosts_root_nvidia_smi_loads_nvml(start):
    daemon, _, _ = await start("t4")
    argv = daemon.inside(f"LD_LIBRARY_PATH={daemon.shims}", "/run/host/usr/bin/nvidia-smi")
    smi = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.PIPE)
    # The simulated nodes are not in this machine's /dev.
    assert (await smi.communicate())[0] == b"Failed to initialize NVML: Driver Not Loaded\n"
