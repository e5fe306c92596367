"""What the agent learns about CDI from a containerd."""

import json
import tempfile
from pathlib import Path

import pytest
from grpclib.server import Server

from gpusteward.clock import Clock
from gpusteward.kubelet.proto import cri_pb2 as wire
from gpusteward.kubelet.proto.cri_grpc import RuntimeServiceBase
from gpusteward.kubelet.runtime import CdiSupport

SOCKET, CDI_DIR = "/run/containerd/containerd.sock", Path("/run/cdi")
RUNTIME = "containerd://1.7.27"


class Containerd(RuntimeServiceBase):
    def __init__(self, root):
        self.root, self.asked, self.version = root, 0, "v1.7.27"
        self.config = {"enableCDI": True, "cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"]}

    async def Version(self, stream):
        await stream.recv_message()
        self.asked += 1
        version = wire.VersionResponse(runtime_name="containerd", runtime_version=self.version)
        await stream.send_message(version)

    async def Status(self, stream):
        await stream.recv_message()
        await stream.send_message(wire.StatusResponse(info={"config": json.dumps(self.config)}))


@pytest.fixture
async def containerd():
    with tempfile.TemporaryDirectory() as root:  # A socket's path must be short.
        service, socket = Containerd(Path(root)), Path(root + SOCKET)
        socket.parent.mkdir(parents=True)
        server = Server([service])
        await server.start(path=str(socket))
        yield service
        server.close()


async def test_it_is_asked_as_soon_as_a_new_node_names_it_and_not_at_every_pass(containerd):
    support = CdiSupport(containerd.root, SOCKET.__eq__, CDI_DIR, Clock())
    assert "(unknown) is not known to read" in await support.obstacle("")
    assert await support.obstacle(RUNTIME) == ""
    asked = containerd.asked
    assert await support.obstacle(RUNTIME) == ""
    assert containerd.asked == asked


async def test_its_answer_does_not_hold_for_another_runtime(containerd):
    support = CdiSupport(containerd.root, SOCKET.__eq__, CDI_DIR, Clock())
    assert await support.obstacle(RUNTIME) == ""
    assert "(docker://27.1.0) is not known to read" in await support.obstacle("docker://27.1.0")


async def test_a_socket_that_the_host_does_not_show_is_left_alone(containerd):
    support = CdiSupport(containerd.root, lambda path: None, CDI_DIR, Clock())
    assert "is not known to read" in await support.obstacle(RUNTIME)
    assert containerd.asked == 0


@pytest.mark.parametrize(
    ("version", "config", "reads"),
    [
        ("2.4.0", {"cdiSpecDirs": ["/var/run/cdi"]}, True),
        ("2.4.0", {"cdiSpecDirs": ["/etc/cdi"]}, False),
        ("2.2.0", {"enableCDI": None, "cdiSpecDirs": ["/var/run/cdi"]}, True),
        ("2.1.0", {"enableCDI": False, "cdiSpecDirs": ["/var/run/cdi"]}, False),
        ("1.6.20", {}, False),
    ],
)
async def test_from_version_2_cdi_is_on_unless_it_is_turned_off(containerd, version, config, reads):
    containerd.version, containerd.config = version, config
    support = CdiSupport(containerd.root, SOCKET.__eq__, CDI_DIR, Clock())
    obstacle = await support.obstacle(f"containerd://{version}")
    assert obstacle == "" if reads else "does not read" in obstacle
