"""Processes that stay on a device after its pod, against a simulated machine's /proc."""

import uuid
from dataclasses import replace

import pytest

from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.observe.leaked_processes import LeakedProcessScanner
from gpusteward.agent.standalone import discover
from gpusteward.api.node import DaemonStatus
from gpusteward.kubelet.types import Holder, KubeletView
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.file_tree import Folder
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine

KFD = "/sys/class/kfd/kfd"


class CountingHost(SimulatedHost):
    scans = 0

    def list_dir(self, path):
        self.scans += path == "/proc"
        return super().list_dir(path)


class Node:
    def __init__(self, host, state):
        self.host, self.machine, self.state = host, host.machine, state
        self.devices = [target.device for _, target in state.all_targets()]
        self.scanner = LeakedProcessScanner(host)
        self.shared = ()

    def check(self, **held):
        """Each keyword is a pod, with the number of its device."""
        pods = {self.devices[number].id: Holder("", f"ml/{pod}") for pod, number in held.items()}
        return self.scanner.check(self.state, Allocations(KubeletView(holders=pods)), self.shared)

    def start(self, *paths, pod=None):
        """Start a process in a pod that is gone, unless one is named."""
        uid = uuid.uuid4()
        if pod:
            self.machine.override(f"/var/log/pods/ml_{pod}_{uid}", Folder())
        return self.machine.start_process("train", *paths, cgroup=f"/kubepods/pod{uid}/c")

    def nodes(self, number):
        return [node.source for node in self.devices[number].edits.nodes]


async def start(hardware):
    host = CountingHost(Machine(f"n={hardware}"))
    return Node(host, await discover(HostContext(host, "/run/nvidia/driver")))


@pytest.mark.parametrize(
    "hardware",
    ["t4:2", "a100,mig=3g.40gb:2", "mi210:2", "mi300x,partition=cpx", "flex-170:2", "arc-b60:2"],
)
async def test_a_process_of_the_former_holder_keeps_its_own_device_out_until_it_exits(hardware):
    node = await start(hardware)
    pid = node.start(*node.nodes(1), pod="job")
    assert node.check(job=1) == {}
    for _ in range(2):
        [(key, verdict)] = node.check().items()
        assert (key, verdict.result) == (node.devices[1].id, "CouldNotCheck")
        assert verdict.reason == "ProcessesLeftBehind"
        assert verdict.message.endswith(f"process {pid} (train) in pod ml/job")
    node.machine.end_process(pid)
    assert node.check() == {}


async def test_a_device_that_goes_straight_to_the_next_pod_is_searched_too():
    node = await start("t4")
    old = node.start(0, pod="job")
    node.check(job=0)
    node.start(0, pod="next")
    for _ in range(2):
        [verdict] = node.check(next=0).values()
        assert verdict.message.endswith(f"by process {old} (train) in pod ml/job")
    node.machine.end_process(old)
    assert node.check(next=0) == {}


async def test_forgetting_one_gpu_leaves_the_findings_of_another():
    node = await start("t4:2")
    node.start(0, 1)
    node.check()
    node.scanner.forget([device.id for device in node.state.gpus[0].devices])
    assert list(node.check()) == [node.devices[1].id]


async def test_a_pod_that_went_before_the_first_look_counts():
    node = await start("t4:4")
    node.machine.fault("leftover", 2)
    [(key, verdict)] = node.check().items()
    assert key == node.devices[2].id
    assert verdict.message.endswith("which is gone")


async def test_no_pod_is_taken_for_gone_where_the_kubelets_logs_are_elsewhere():
    node = await start("t4")
    node.machine.override("/var/log/pods", None)
    node.start(0)
    assert node.check() == {}


async def test_host_daemons_and_live_pods_that_never_held_it_do_not_count():
    node = await start("mi210:2")
    node.machine.start_process("gpuagent", 0, 1)
    node.start(*node.nodes(0), *node.nodes(1), pod="exporter")
    node.start(*node.nodes(0), pod="other")
    node.check(job=0, other=1)
    assert node.check() == {}


async def test_no_pod_counts_as_gone_where_even_our_own_is_not_listed():
    node = await start("t4")
    node.machine.override("/proc/self/cgroup", f"0::/kubepods/pod{uuid.uuid4()}/c")
    node.start(0)
    assert node.check() == {}


async def test_a_shared_device_is_never_kept_out():
    node = await start("t4")
    node.start(0)
    [gpu] = node.state.gpus
    with_mps = replace(gpu, daemon=DaemonStatus(replicas=2))
    for case, shared, count in ((gpu, [node.devices[0].id], 0), (with_mps, (), 0), (gpu, (), 1)):
        node.state, node.shared = replace(node.state, gpus=(case,)), shared
        assert len(node.check()) == count


async def test_all_processes_are_read_only_at_first_and_when_a_device_is_freed():
    node = await start("t4:2")
    scans = []
    for held in ({}, {}, {"job": 0}, {"job": 0}, {}, {}):
        if held:
            node.start(0)
        node.host.scans = 0
        leaked = node.check(**held)
        scans.append(node.host.scans)
    assert scans == [1, 0, 0, 0, 1, 0]
    assert leaked


async def test_a_finding_that_is_forgotten_returns_only_when_the_device_is_next_freed():
    node = await start("flex-170")
    node.start(0)
    assert node.check()
    node.scanner.forget([device.id for device in node.state.gpus[0].devices])
    assert (node.check(), node.check(job=0)) == ({}, {})
    assert node.check()


async def test_memory_that_kfd_still_lists_counts_without_the_render_node_or_the_process():
    node = await start("mi300x,partition=dpx")
    live, daemon = node.start("/dev/kfd"), node.machine.start_process("gpuagent", "/dev/kfd")
    first, second = (node.host.number(f"{KFD}/topology/nodes/{n}/gpu_id") for n in (1, 2))
    for pid in (live, daemon, 77):
        node.machine.override(f"{KFD}/proc/{pid}/vram_{first}", "0\n")
        node.machine.override(f"{KFD}/proc/{pid}/vram_{second}", "4096\n")
    [(key, verdict)] = node.check().items()
    assert key == node.devices[1].id
    assert [f"process {pid}" in verdict.message for pid in (live, daemon, 77)] == [1, 0, 1]

    node.machine.end_process(live)
    node.machine.override(f"{KFD}/proc/{live}", None)
    assert node.check()[key].message.endswith("by the memory of process 77, which has ended")
    node.machine.override(f"{KFD}/proc/77", None)
    assert node.check() == {}
