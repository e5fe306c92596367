"""Runs the load tests on a host's idle GPUs, one at a time, since GPUs share PCIe links."""

import asyncio
import itertools
import secrets
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, get_args

from gpusteward.agent.model import Gpu, NodeState
from gpusteward.agent.observe.processes import processes_on
from gpusteward.agent.observed import ProcessScan
from gpusteward.agent.reconcile import Decision
from gpusteward.burn_in.results import Result, compare
from gpusteward.host import pci
from gpusteward.host.base import Host
from gpusteward.host.tasks import TaskError, TaskTimeoutError
from gpusteward.vendors.common.load_tests import LoadResult, LoadTest
from gpusteward.vendors.types import Device

_USERS_POLL_INTERVAL = 0.25


class Subject(NamedTuple):
    """A whole GPU or a partition that is to be tested."""

    gpu: Gpu
    device: Device

    @property
    def name(self) -> str:
        """The vendor, the GPU's index, and for a partition a colon and its own index."""
        partition = f":{self.gpu.devices.index(self.device)}" if self.gpu.layout else ""
        return f"{self.gpu.vendor.name} {self.gpu.index}{partition}"


class Job(NamedTuple):
    """One load test, with its one subject, or with two for PeerCopy."""

    test: LoadTest
    subjects: tuple[Subject, ...]


def plan_jobs(decision: Decision) -> tuple[list[Job], list[str]]:
    """Return the tests for the GPUs that have passed their probes, and why others get none."""
    subjects, skipped = list[Subject](), []
    for gpu, status in zip(decision.health.node.gpus, decision.status.gpus, strict=True):
        if not gpu.vendor.load_tester:
            skipped.append(f"{gpu.title}: there are no load tests for this vendor's GPUs")
        elif not status.usable or any(device.vfio for device in gpu.devices):
            cause = status.left_alone or (status.verdict.message if status.verdict else "")
            skipped.append(f"{gpu.title}: {cause or 'it does not serve containers'}")
        else:
            subjects += (Subject(gpu, device) for device in gpu.devices)
    whole = [subject for subject in subjects if not subject.gpu.layout]  # partitions have no peers
    pairs = [(a, b) for a, b in itertools.combinations(whole, 2) if a.gpu.vendor is b.gpu.vendor]
    return [
        Job(test, group)
        for test in get_args(LoadTest)
        for group in (pairs if test == "PeerCopy" else zip(subjects))
    ], skipped


async def run_jobs(
    host: Host, node: NodeState, jobs: Sequence[Job], on_start: Callable[[Job], None]
) -> list[Result]:
    """Run the jobs, and return their results as compared with each other."""
    seed, results = secrets.randbits(32), []
    for job in jobs:
        on_start(job)
        raw = await _run_while_idle(host, node, job, seed)
        names = tuple(subject.name for subject in job.subjects)
        ids = tuple(subject.device.id for subject in job.subjects)
        result = Result(job.test, names, ids, raw.outcome, raw.message, raw.rates, raw.checksum)
        results.append((await asyncio.to_thread(_likeness, host, job), result))
    return compare(results)


async def _run_while_idle(host: Host, node: NodeState, job: Job, seed: int) -> LoadResult:
    """Run a job, unless its GPUs are in use. End it as soon as another process opens one."""

    async def users(gpu: Gpu) -> list[str]:
        scan = ProcessScan(frozenset([gpu.address]), frozenset(), frozenset())
        return list(await asyncio.to_thread(processes_on, host, node, scan))

    for subject in job.subjects:
        if waits := await users(subject.gpu):
            return LoadResult("NotRun", f"it would have to wait for {waits[0]}")
    test = asyncio.create_task(_run(host, job, seed))
    try:
        while not (await asyncio.wait([test], timeout=_USERS_POLL_INTERVAL))[0]:
            for subject in job.subjects:
                if len(await users(subject.gpu)) > 1:  # the test is one
                    return LoadResult("NotRun", f"it gave {subject.name} up to another process")
        return test.result()
    finally:
        test.cancel()
        await asyncio.wait([test])


async def _run(host: Host, job: Job, seed: int) -> LoadResult:
    gpu, devices = job.subjects[0].gpu, [subject.device for subject in job.subjects]
    edits = sum((device.edits for device in devices), gpu.discovery.common_edits)
    assert gpu.vendor.load_tester
    try:
        return await gpu.vendor.load_tester.load_test(host, job.test, seed, gpu, devices, edits)
    except TaskTimeoutError as error:
        return LoadResult("Fault", f"it hangs under load: {error}")
    except TaskError as error:
        return LoadResult("NotRun", str(error))


def _likeness(host: Host, job: Job) -> Hashable:
    """Return what two jobs of one test must share for their results to be alike. It blocks.

    A card in a narrow slot, or a pair with no link of its own, is slower without being faulty.
    """
    gpus = [subject.gpu for subject in job.subjects]
    kinds = tuple((gpu.model, device.resource_if_mixed) for gpu, device in job.subjects)
    if job.test not in ("HostCopy", "PeerCopy"):
        return kinds
    if job.test == "PeerCopy" and (links := gpus[0].links.get(gpus[1].address)):
        return kinds, links
    slots = tuple(pci.link_limit(host, gpu.function) for gpu in gpus)
    if job.test == "HostCopy":
        return kinds, slots
    return kinds, slots, pci.distance(gpus[0].function, gpus[1].function)
