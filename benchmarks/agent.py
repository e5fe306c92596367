"""What the agent costs on a full node with eight GPUs, and how fast it answers the kubelet."""

import asyncio
import contextlib
import json
import random
import re
import statistics
import time
from collections.abc import Awaitable, Callable

from grpclib.client import Channel

from benchmarks.figures import Figure, percentile
from benchmarks.harness import (
    IN_NAMESPACE,
    Object,
    cpu_seconds,
    mebibytes,
    progress,
    put_profiles,
    temporary_lab,
)
from gpusteward.api.labels import COMPONENT_LABEL, PROFILE_LABEL
from gpusteward.api.meta import parse_duration
from gpusteward.api.policy import Validation
from gpusteward.kubelet.device_plugin import SOCKET_PREFIX
from gpusteward.kubelet.proto import deviceplugin_pb2 as wire
from gpusteward.kubelet.proto.deviceplugin_grpc import DevicePluginStub
from gpusteward_lab import linux, workloads
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab

_CLAIMS = 8
# The kubelet's own measure. Pods without a claim add next to nothing to it.
_PREPARE_METRIC = r'^dra_operations_duration_seconds_sum{.*"PrepareResources"} (.*)'
_CALLS = 300
_POD_INTERVAL = 0.1  # on average
_WARM_UP_PERIOD = 60  # longer than a probe can be late


def idle() -> list[Figure]:
    """Measure an agent that serves the device plugin API."""
    with temporary_lab("node=h100:8") as lab:
        return _measure_idle(lab, "Idle agent")


def claims() -> list[Figure]:
    """Measure claims for MIG instances made on demand, which gives a slice the most devices."""
    with temporary_lab("node=h100:8") as lab:
        _apply_rule(lab, {"mig": {"onDemand": True}})
        template = workloads.claim_template("half", 'gpu.profile == "3g.40gb"')
        lab.kubectl("create", "--filename=-", input=json.dumps(template))
        progress("Starting pods with claims")
        for number in range(_CLAIMS):
            pod = workloads.pod(f"pod-{number}", workloads.SHELL, {}, command=["sleep", "inf"])
            pod["spec"] = workloads.claiming(pod["spec"], "half")
            lab.kubectl("create", "--filename=-", input=json.dumps(pod))
            lab.kubectl("wait", f"pod/pod-{number}", "--for=condition=Ready", "--timeout=2m")
        page = lab.kubectl("get", "--raw=/api/v1/nodes/node/proxy/metrics")
        took = sum(map(float, re.findall(_PREPARE_METRIC, page, re.MULTILINE)))
        preparing = Figure("Preparing a claim for a MIG instance, mean", took / _CLAIMS, "s")
        return [preparing, *_measure_idle(lab, "Agent of claims")]


def _apply_rule(lab: Lab, rule: Object) -> None:
    """Give the node a profile with this rule, and wait until it is applied."""
    put_profiles(lab, {"wanted": rule})
    lab.kubectl("label", "node", "node", f"{PROFILE_LABEL}=wanted")
    applied = r"jsonpath={.metadata.labels.gpusteward\.io/applied-profile}=wanted"
    lab.kubectl("wait", "node/node", f"--for={applied}", "--timeout=3m")


def _measure_idle(lab: Lab, title: str) -> list[Figure]:
    """Measure the agent's memory and CPU over one validation interval."""
    pods = lab.kubectl("get", "pods", IN_NAMESPACE, f"--selector={COMPONENT_LABEL}=agent", "-ojson")
    pid = lab.process_of(json.loads(pods)["items"][0]["metadata"]["name"])
    if pid is None:
        raise LabError("the agent does not run")
    window = parse_duration(Validation().interval)  # every GPU is proven again in it
    progress(f"Watching an idle agent for {window:.0f} s")
    time.sleep(_WARM_UP_PERIOD)
    started, before, sizes = time.monotonic(), cpu_seconds(pid), []
    while time.monotonic() - started < window:
        with contextlib.suppress(OSError):  # A child has just ended.
            sizes.append(
                sum(
                    mebibytes(process, "smaps_rollup", "Pss") for process in linux.process_tree(pid)
                )
            )
        time.sleep(0.5)
    share = (cpu_seconds(pid) - before) / (time.monotonic() - started)
    return [
        Figure(f"{title} with its children, PSS, median", statistics.median(sizes), "MiB", 75),
        Figure("The same at its highest, during probes", max(sizes), "MiB"),
        Figure(f"{title} with its children, CPU", 100 * share, "% of a core", 0.5),
    ]


def allocations() -> list[Figure]:
    """Measure the device plugin's calls on the nodes with the most devices."""
    figures = []
    for title, hardware, rule, count in (
        ("64 partitions", "mi300x:8,partition=cpx", {}, 64),
        ("448 shared devices", "h100:8,mig=1g.10gb:7", {"replicas": 8}, 448),
    ):
        with temporary_lab(f"node={hardware}") as lab:
            _apply_rule(lab, rule)
            progress(f"Allocating among {title}")
            empty, prefer, allocate = asyncio.run(_time_calls(lab, count))
        figures += [
            Figure(f"Preferred allocation, {title}, p99", prefer, "ms", 20, empty),
            Figure(f"Allocate, {title}, p99", allocate, "ms", 20, empty),
        ]
    return figures


async def _time_calls(lab: Lab, count: int) -> list[float]:
    """Return the p99 in ms of an empty call, GetPreferredAllocation and Allocate.

    The calls come as the kubelet makes them for each pod, so some meet a pass of the agent's loop.
    """
    folder = lab.kubelet_folder("node")
    assert folder
    [socket] = (folder / "device-plugins").glob(f"{SOCKET_PREFIX}*")
    took: list[list[float]] = [[], [], []]

    async def timed(kind: int, call: Callable[[], Awaitable[object]]) -> None:
        started = time.perf_counter()
        await call()
        took[kind].append(1000 * (time.perf_counter() - started))

    async def admit(plugin: DevicePluginStub, ids: list[str], size: int) -> None:
        container = wire.ContainerPreferredAllocationRequest(
            available_ids=ids, allocation_size=size
        )
        preference = wire.PreferredAllocationRequest(container_requests=[container])
        chosen = wire.ContainerAllocateRequest(ids=random.sample(ids, size))
        await timed(1, lambda: plugin.GetPreferredAllocation(preference))
        await timed(2, lambda: plugin.Allocate(wire.AllocateRequest(container_requests=[chosen])))

    async with Channel(path=str(socket)) as channel:
        plugin = DevicePluginStub(channel)
        async with plugin.ListAndWatch.open() as stream:
            await stream.send_message(wire.Empty(), end=True)
            ids = [device.id for device in (await anext(stream)).devices]
            await stream.cancel()
        if len(ids) != count:
            raise LabError(f"the agent lists {len(ids)} devices in place of {count}")
        for _ in range(_CALLS):
            await asyncio.sleep(0.01)
            await timed(0, lambda: plugin.GetDevicePluginOptions(wire.Empty()))
        for _ in range(_CALLS):
            await asyncio.sleep(random.uniform(0, 2 * _POD_INTERVAL))
            await admit(plugin, ids, random.choice((1, 1, 2, 4, 8)))
    return [percentile(times, 0.99) for times in took]
