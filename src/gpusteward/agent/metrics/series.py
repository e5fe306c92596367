"""Words what the agent knows as Prometheus metrics. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from prometheus_client import Metric

from gpusteward.agent.devices.allocations import Allocations
from gpusteward.agent.model import Gpu
from gpusteward.api.health import RepairAction, RepairStatus
from gpusteward.api.node import GPUStatus, Result
from gpusteward.kubelet.types import Holder
from gpusteward.vendors.abilities import Severity
from gpusteward.vendors.common.telemetry import Measured, Reading, Series

Counts = Counter[tuple[str, str]]


@dataclass(frozen=True)
class Counters:
    """What has happened since the agent started. All but the steps are by a GPU's address."""

    probes: Counts  # and result
    steps: Counts  # by action and result
    repairs: Counts = field(default_factory=Counter)  # and repair action
    errors: Counts = field(default_factory=Counter)  # and severity
    last_errors: dict[str, int] = field(default_factory=dict)  # the driver's codes


@dataclass(frozen=True)
class NodeSnapshot:
    """The node at the end of a pass."""

    name: str
    gpus: Sequence[Gpu] = ()
    statuses: Sequence[GPUStatus] = ()  # one for each GPU
    allocations: Allocations = field(default_factory=Allocations)
    operands: Collection[str] = ()
    observe_only: bool = False  # the vendors' operators run their exporters


def metric_families(
    node: NodeSnapshot, readings: Mapping[str, Reading], counters: Counters
) -> list[Metric]:
    families: dict[str, Metric] = {}
    for name, help, labels, value in _series(node, readings, counters):
        if value is not None:
            if name not in families:
                counts = name.endswith("_total") and name.startswith("gpusteward_")
                stem = name.removesuffix("_total") if counts else name
                families[name] = Metric(stem, help, "counter" if counts else "gauge")
            families[name].add_sample(name, dict(labels), float(value))
    return list(families.values())


def _series(
    node: NodeSnapshot, readings: Mapping[str, Reading], counters: Counters
) -> Iterator[Series]:
    for (action, result), count in counters.steps.items():
        labels = {"node": node.name, "action": action, "result": result}
        yield Series("gpusteward_steps_total", "Steps taken on the hardware.", labels, count)
    for gpu, status in zip(node.gpus, node.statuses, strict=True):
        reading, held = readings.get(gpu.address, Reading()), node.allocations.holders_on(gpu)
        own = (
            *_standing(status, {each for holders in held.values() for each in holders}),
            *_sensors(reading),
            *_counts(gpu.address, counters),
        )
        for name, help, more, value in own:
            labels = {"node": node.name, **gpu.log_fields, **more}
            yield Series(f"gpusteward_gpu_{name}", help, labels, value)
        # Where the vendor's own exporter runs, its series would be there twice.
        vendor = gpu.vendor
        if not (node.observe_only or vendor.exporter in node.operands):
            who = {id: [_who(each) for each in holders] for id, holders in held.items()}
            last_error = counters.last_errors.get(gpu.address, 0)
            yield from vendor.compat_metrics(
                Measured(node.name, gpu, status, reading, who, last_error)
            )


def _standing(gpu: GPUStatus, holders: Collection[Holder]) -> Iterator[Series]:
    facts = {"uuid": gpu.uuid, "model": gpu.model, "driver_version": gpu.driver_version}
    facts |= {"mode": gpu.mode or "", "layout": gpu.layout}
    yield Series("info", "What the GPU is, and what it serves.", facts, 1)
    if not gpu.mode:
        return
    yield Series("usable", "Whether it holds a passing verdict.", {}, gpu.usable)
    if verdict := gpu.verdict:
        labels = {"result": verdict.result, "reason": verdict.reason, "depth": verdict.depth}
        yield Series("verdict", "Its verdict. Absent while it is being proven.", labels, 1)
    repairs = gpu.repairs or RepairStatus()
    yield Series("quarantined", "Whether it is kept out after faults.", {}, repairs.quarantined)
    yield Series("drained", "Whether an administrator has taken it out.", {}, repairs.drained)
    for each in sorted(holders):
        who = {**_who(each), "resource": each.resource}
        yield Series("holder", "A container that has it, or a part of it.", who, 1)


def _sensors(reading: Reading) -> Iterator[Series]:
    yield Series("utilization_ratio", "The share of time that it is busy.", {}, reading.utilization)
    yield Series("memory_used_bytes", "Its memory that is in use.", {}, reading.memory_used)
    yield Series("memory_total_bytes", "All of its memory.", {}, reading.memory_total)
    yield Series("temperature_celsius", "The temperature of its die.", {}, reading.temperature)
    yield Series("power_watts", "The power that it draws.", {}, reading.power)
    yield Series("bad_pages", "Pages of its memory that have failed.", {}, reading.bad_pages)
    for kind, count in (
        ("corrected", reading.corrected),
        ("uncorrected", reading.uncorrected),
        ("deferred", reading.deferred),
    ):
        yield Series("ecc_errors_total", "Memory errors, as it counts them.", {"kind": kind}, count)


def _counts(address: str, counters: Counters) -> Iterator[Series]:
    """Each begins at 0, or Prometheus would not see its first rise."""
    for name, help, label, words, counts in (
        ("probes_total", "Probes that have ended.", "result", Result, counters.probes),
        (
            "repairs_total",
            "Repairs that have been tried.",
            "remedy",
            RepairAction,
            counters.repairs,
        ),
        ("errors_total", "Errors that its driver has logged.", "kind", Severity, counters.errors),
    ):
        for word in get_args(words):
            yield Series(name, help, {label: word}, counts[address, word])


def _who(holder: Holder) -> dict[str, str]:
    namespace, _, pod = holder.pod.partition("/")
    return {"namespace": namespace, "pod": pod, "container": holder.container}
