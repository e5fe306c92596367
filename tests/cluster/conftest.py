"""A real control plane with no nodes. These tests need no root."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from gpusteward.kube.api import Api
from gpusteward.kube.kinds import LEASE, NODE
from gpusteward_lab.lab import Lab
from tests.support import CHECKOUT


@pytest.fixture(scope="package")
def control_plane(tmp_path_factory):
    lab = Lab.up(tmp_path_factory.mktemp("lab"), [], light=True, install=False, tied=True)
    try:
        lab.kubectl("apply", "--filename", str(CHECKOUT / "charts/gpusteward/crds"))
        lab.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield lab
    finally:
        lab.down()


@pytest.fixture
async def api(control_plane):
    async with Api.connect(control_plane.kubeconfig) as connected:
        yield connected


@pytest.fixture
async def spawn(api):
    """Run coroutines until the test ends."""
    tasks = []

    def start(coroutine):
        tasks.append(asyncio.create_task(coroutine))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


@pytest.fixture
def register(control_plane):
    """Add a Ready node with no kubelet, and renew its lease as a kubelet would.

    Kubernetes gives up on a silent node, and marks its pods not ready. It counts the silence by
    name, so a node can inherit it from the one of an earlier test.
    """

    names, ended = set(), threading.Event()

    def renew(nodes):
        spec = {"renewTime": datetime.now(UTC).isoformat(timespec="microseconds")}
        leases = (
            {**LEASE.header, "metadata": {"name": node_name}, "spec": spec} for node_name in nodes
        )
        command = ("apply", "--server-side", "--namespace=kube-node-lease", "--filename=-")
        control_plane.kubectl(*command, input="".join(map(json.dumps, leases)))

    def keep_alive():
        while not ended.wait(10):
            if names:
                renew(set(names))

    def add(name, labels=None, **status):
        status["allocatable"] = {"pods": "50", "cpu": "8", "memory": "8Gi"}
        status["conditions"] = [{"type": "Ready", "status": "True"}]
        metadata = {"name": name, "labels": {"kubernetes.io/os": "linux", **(labels or {})}}
        renew([name])
        node = {**NODE.header, "metadata": metadata, "status": status}
        control_plane.kubectl("create", "--filename=-", input=json.dumps(node))
        names.add(name)

    with ThreadPoolExecutor() as pool:
        renewing = pool.submit(keep_alive)
        yield add
        ended.set()
        renewing.result()


class Wire:
    """A TCP relay to the API server that can fall silent, as a lost route does."""

    def __init__(self, port):
        self.silent = False
        self._port = port
        self._writers = []

    async def relay(self, reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers += [writer, upstream_writer]
        await asyncio.gather(
            self._copy(reader, upstream_writer), self._copy(upstream_reader, writer)
        )

    def close(self):
        for writer in self._writers:
            writer.close()

    async def _copy(self, reader, writer):
        dead = False
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                dead |= self.silent  # a connection that lost bytes never recovers
                if not dead:
                    writer.write(data)


@pytest.fixture
async def wired(control_plane, tmp_path):
    """Yield a Wire, and a client whose traffic goes through it."""
    config = control_plane.kubeconfig.read_text()
    port = config.partition("https://127.0.0.1:")[2][:5].strip('"\n')
    wire = Wire(int(port))
    server = await asyncio.start_server(wire.relay, "127.0.0.1", 0)
    own_port = server.sockets[0].getsockname()[1]
    (tmp_path / "config").write_text(config.replace(f"127.0.0.1:{port}", f"127.0.0.1:{own_port}"))
    async with Api.connect(tmp_path / "config") as connected:
        yield wire, connected
    wire.close()
    server.close()
