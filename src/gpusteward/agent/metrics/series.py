"""Builds the agent's Prometheus series from the node's state and its sensors. No I/O."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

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
    """Return all the metrics. `readings` is by address. A series with no value is left out."""
    families: dict[str, Metric] = {}
    for name, help, labels, value in _series(node, readings, counters):
        if value is not None:
            if name not in families:
                is_counter = name.endswith("_total") and name.startswith("gpusteward_")
                stem = name.removesuffix("_total") if is_counter else name
                families[name] = Metric(stem, help, "counter" if is_counter else "gauge")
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
        gpu_series = (
            *_status_series(status, {holder for holders in held.values() for holder in holders}),
            *_sensor_series(reading),
            *_counter_series(gpu.address, counters),
        )
        for name, help, extra_labels, value in gpu_series:
            labels = {"node": node.name, **gpu.log_fields, **extra_labels}
            yield Series(f"gpusteward_gpu_{name}", help, labels, value)
        # Where the vendor's own exporter runs, its series would be there twice.
        if not (node.observe_only or gpu.vendor.exporter in node.operands):
            by_device = {id: list(map(_holder_labels, holders)) for id, holders in held.items()}
            last_error = counters.last_errors.get(gpu.address, 0)
            measured = Measured(node.name, gpu, status, reading, by_device, last_error)
            yield from gpu.vendor.compat_metrics(measured)


def _status_series(gpu: GPUStatus, holders: Collection[Holder]) -> Iterator[Series]:
    identity = {"uuid": gpu.uuid, "model": gpu.model, "driver_version": gpu.driver_version}
    identity |= {"mode": gpu.mode or "", "layout": gpu.layout}
    yield Series("info", "What the GPU is, and what it serves.", identity, 1)
    if not gpu.mode:
        return
    yield Series("usable", "Whether it holds a passing verdict.", {}, gpu.usable)
    if verdict := gpu.verdict:
        labels = {"result": verdict.result, "reason": verdict.reason, "depth": verdict.depth}
        yield Series("verdict", "Its verdict. Absent while it is being proven.", labels, 1)
    repairs = gpu.repairs or RepairStatus()
    yield Series("quarantined", "Whether it is kept out after faults.", {}, repairs.quarantined)
    yield Series("drained", "Whether an administrator has taken it out.", {}, repairs.drained)
    for holder in sorted(holders):
        holder_labels = {**_holder_labels(holder), "resource": holder.resource}
        yield Series("holder", "A container that has it, or a part of it.", holder_labels, 1)


def _sensor_series(reading: Reading) -> Iterator[Series]:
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


def _counter_series(address: str, counters: Counters) -> Iterator[Series]:
    """Yield a GPU's counters. Each begins at 0, or Prometheus would not see its first rise."""

    def series(name: str, help: str, label: str, values: Any, counts: Counts) -> Iterator[Series]:
        for value in get_args(values):
            yield Series(name, help, {label: value}, counts[address, value])

    yield from series("probes_total", "Probes that have ended.", "result", Result, counters.probes)
    yield from series(
        "repairs_total", "Repairs that have been tried.", "remedy", RepairAction, counters.repairs
    )
    yield from series(
        "errors_total", "Errors that its driver has logged.", "kind", Severity, counters.errors
    )


def _holder_labels(holder: Holder) -> dict[str, str]:
    namespace, _, pod = holder.pod.partition("/")
    return {"namespace": namespace, "pod": pod, "container": holder.container}
