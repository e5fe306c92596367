"""What `systemctl daemon-reload` does to the devices of running containers, on cgroup v2.

containerd 2 and runc start them with the systemd cgroup driver. After a reload, systemd installs
a device filter of its own, from the list that runc gave it. A device that is not on that list is
lost, such as one that NVIDIA's old hook has added, or that an old runc found no /dev/char link for.
"""

import pytest

from gpusteward.agent.devices import cdi
from gpusteward.host.devices import node_numbers
from gpusteward.vendors.nvidia import device_nodes
from gpusteward.vendors.types import ContainerEdits, DeviceNode, Discovery
from tests.kernel.systemd import install, on_host, service, systemctl
from tests.support import until

pytestmark = [pytest.mark.usefixtures("real_kernel"), pytest.mark.timeout(600)]

RUNTIME = "containerd://2.1.9"
KIND, GPU = "nvidia.gpusteward.io/gpu", "/dev/nvidia0"
# The kubelet passes on a CDI device's name, or under `native` and `envvar` the node's path.
BY_CDI, BY_PATH = f"{KIND}=0", GPU
ROOT, SHARED = "/run/reload/root", "/run/reload/shared"
# The container opens its device, waits for the reload, and opens it again.
SCRIPT = f"""
report() {{
    (: < {GPU} && echo opened) > /shared/$0.tmp 2>&1
    /busybox mv /shared/$0.tmp /shared/$0.$1
}}
report before
/busybox cat /shared/$0.fifo
report after
"""


@pytest.fixture
async def gpu(host):
    """A node with NVIDIA's name, for a harmless real device that containers do not get anyway."""
    node = DeviceNode("gpu", GPU, GPU, node_numbers(host, "/dev/cpu_dma_latency"))
    host.make_node(GPU, node.numbers, 0o666)
    spec = cdi.spec(KIND, Discovery(), {"0": ContainerEdits((node,))}, lambda path: path, RUNTIME)
    host.put_file("/etc/cdi/gpu.json", spec)
    return node


@pytest.fixture
async def containerd(host):
    config = 'version = 3\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n'
    host.put_file("/etc/containerd/config.toml", config.encode())
    settings = """Type=notify
TimeoutStartSec=120
Environment=PATH=/opt/containerd-2:/usr/sbin:/usr/bin
ExecStart=/opt/containerd-2/containerd
Delegate=yes"""
    await install(host, {"containerd.service": service(settings=settings)})
    await systemctl(host, "start", "containerd")
    await on_host(host, "sh", "-ec", f"mkdir -p {ROOT} {SHARED}; cp /busybox {ROOT}")
    yield
    await systemctl(host, "stop", "containerd")


async def start(host, name, device):
    await on_host(host, "mkfifo", f"{SHARED}/{name}.fifo")
    await on_host(
        host,
        *("/opt/containerd-2/ctr", "run", "--detach", "--null-io", "--rootfs"),
        *("--runc-systemd-cgroup", f"--cgroup=system.slice:test:{name}"),
        *(f"--device={device}", f"--mount=type=bind,src={SHARED},dst=/shared,options=rbind"),
        *(ROOT, name, "/busybox", "sh", "-c", SCRIPT, name),
    )
    assert await outcome(host, name, "before") == "opened"


async def outcome(host, name, moment):
    said = await until(lambda: host.text(f"{SHARED}/{name}.{moment}"), timeout=120)
    return said.rpartition(": ")[2]


async def test_a_reload_takes_no_device_that_we_have_given_a_container(host, gpu, containerd):
    assert host.find("/sys/fs/cgroup/cgroup.controllers")
    assert device_nodes.dev_char_links(host, [gpu], write=True) == []
    await start(host, "cdi", BY_CDI)
    await start(host, "native", BY_PATH)
    # This one shows that a reload does take a device that systemd's list lacks.
    await start(host, "unlisted", BY_CDI)
    drop_in = b"[Scope]\nDeviceAllow=\nDeviceAllow=/dev/null rwm\n"
    host.put_file("/run/systemd/system/test-unlisted.scope.d/unlisted.conf", drop_in)
    expected = {"cdi": "opened", "native": "opened", "unlisted": "Operation not permitted"}

    await systemctl(host, "daemon-reload")
    for name in expected:  # The guest's systemd installs its filter only at the next setting.
        await systemctl(host, "set-property", "--runtime", f"test-{name}.scope", "CPUWeight=50")
    await systemctl(host, "is-active", "containerd")  # answered once the filters are in place
    for name in expected:
        host.write(f"{SHARED}/{name}.fifo", "\n")
    assert {name: await outcome(host, name, "after") for name in expected} == expected
