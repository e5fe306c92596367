"""What a scrape of the agent shows, and that it is never in the way."""

import asyncio
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpusteward.agent.metrics import telemetry
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import Healing
from gpusteward.api.profile import Rule
from gpusteward.vendors.common.telemetry import Reading, with_rates
from tests.support import CHECKOUT

MIB = 1 << 20


@pytest.fixture(autouse=True)
def every_scrape_samples(monkeypatch):
    monkeypatch.setattr(telemetry, "SAMPLE_INTERVAL", 0)
    monkeypatch.setattr(telemetry, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(telemetry, "SCRAPE_TIMEOUT", 60)


class Page:
    def __init__(self, text):
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]
        assert len({(s.name, *s.labels.items()) for s in self.samples}) == len(self.samples)

    def __call__(self, name, **labels):
        return [sample.value for sample in self.having(name, **labels)]

    def having(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]


async def scrape(node):
    return Page((await node.agent.exporter.render()).decode())


async def test_every_vendors_sensors_show_which_gpu_is_busy(bench):
    node = await bench("h100:2+mi300x+mi210+flex-170+arc-b60")
    await node.settled("6/6")
    for index in (1, 2, 5):
        node.machine.fault("busy", index)
    page = await scrape(node)

    def near(name, *values, within):
        return page(f"gpusteward_gpu_{name}") == pytest.approx(values, abs=within)

    async with asyncio.timeout(30):  # Intel's rates take two readings, and these are close together
        while not (
            near("utilization_ratio", 0, 1, 1, 0, 0, 1, within=0.1)
            and near("power_watts", 60, 300, 300, 60, 60, 300, within=20)
        ):
            await node.more_passes()
            page = await scrape(node)
    sizes = [gpu.model.memory_mib * MIB for gpu in node.machine.gpus]
    assert near("temperature_celsius", 35, 75, 75, 35, 35, 75, within=0)
    assert near("memory_total_bytes", *sizes, within=0)
    assert near("memory_used_bytes", 0, sizes[1], sizes[2], 0, 0, sizes[5], within=16 * MIB)

    assert page("DCGM_FI_DEV_GPU_UTIL", gpu="1", UUID=node.machine.gpus[1].uuid) == [100]
    assert page("DCGM_FI_DEV_FB_FREE", Hostname="n") == [81920, 16]
    assert page("gpu_gfx_activity", hostname="n") == [100, 0]
    assert (page("gpu_package_power"), page("gpu_average_package_power")) == ([300], [60])
    assert page("gpu_edge_temperature", gpu_id="1") == [27]
    assert node.machine.journal == []


async def test_the_manual_names_every_metric(bench):
    node = await bench("h100+mi300x+mi210")
    await node.switch("vm-passthrough")
    await node.switch("container")
    await node.kubelet.admit("team/a", {"nvidia.com/gpu": 1})
    await node.more_passes()
    served = {
        sample.name for sample in (await scrape(node)).samples if "process_" not in sample.name
    }
    manual = (CHECKOUT / "docs/reference/metrics.md").read_text().partition("## The agent")[2]
    named = set(re.findall(r"`((?:gpusteward_|DCGM_FI_DEV_|gpu_)\w+)`", manual))
    assert named - {"gpu_id", "gpu_uuid"} == served | {"DCGM_FI_DEV_MEMORY_TEMP"}


async def test_a_holder_is_named_and_a_shared_gpu_is_counted_once(bench):
    node = await bench("t4")
    await node.switch(rules=(Rule(replicas=2),))
    await node.kubelet.admit("team/a", {"nvidia.com/gpu": 1})
    await node.until(lambda: node.status.gpus[0].holders)
    page = await scrape(node)
    assert page("DCGM_FI_DEV_POWER_USAGE", namespace="team", pod="a", container="main") == [60]

    await node.kubelet.admit("team/b", {"nvidia.com/gpu": 1})
    await node.until(lambda: len(node.status.gpus[0].holders) == 2)
    page = await scrape(node)
    assert [sample.labels["pod"] for sample in page.having("gpusteward_gpu_holder")] == ["a", "b"]
    assert ["pod" in sample.labels for sample in page.having("DCGM_FI_DEV_POWER_USAGE")] == [False]


async def test_each_mig_instance_has_its_own_memory_and_pod(bench):
    node = await bench("a100,mig=3g.40gb+1g.10gb")
    await node.settled()
    await node.kubelet.admit("team/a", {"nvidia.com/mig-1g.10gb": 1})
    await node.until(lambda: node.status.gpus[0].holders)
    page = await scrape(node)
    free = {
        sample.labels["GPU_I_PROFILE"]: (round(sample.value / 10240), sample.labels.get("pod"))
        for sample in page.having("DCGM_FI_DEV_FB_FREE")
    }
    assert free == {"3g.40gb": (4, None), "1g.10gb": (1, "a")}
    assert (page("gpusteward_gpu_utilization_ratio"), page("DCGM_FI_DEV_GPU_TEMP")) == ([], [35])


async def test_errors_verdicts_and_repairs_are_counted(bench):
    node = await bench("h100:2", healing=Healing())
    await node.settled("2/2")
    before = await scrape(node)
    assert before("gpusteward_gpu_repairs_total") == [0] * 8
    node.machine.fault("xid:119", 1)
    await node.until(lambda: node.events("GPURepaired"))
    page = await scrape(node)
    assert page("gpusteward_gpu_errors_total", kind="recoverable") == [0, 1]
    assert page("gpusteward_gpu_repairs_total", remedy="ResetGPU") == [0, 1]
    assert page("gpusteward_steps_total", action="ResetGPU", result="done") == [1]
    assert page("DCGM_FI_DEV_XID_ERRORS") == [0, 119]
    passes = [
        scraped("gpusteward_gpu_probes_total", gpu="1", result="Pass") for scraped in (before, page)
    ]
    assert passes[0] < passes[1]

    node.amend(healing=None)
    node.machine.fault("off-bus", 0)
    await node.finds("OffBus", "Proven")
    page = await scrape(node)
    assert page("gpusteward_gpu_verdict", gpu="0", result="Fault", reason="OffBus") == [1]
    assert (page("gpusteward_gpu_usable"), page("gpusteward_gpu_power_watts")) == ([0, 1], [60])


@pytest.mark.real_time
async def test_a_change_goes_through_under_ceaseless_scraping(bench):
    node = await bench("a100:2+mi300x")
    await node.settled("3/3")
    opened_meanwhile, record = [], node.machine.record

    def note(path, data):
        if path.endswith("unbind"):
            opened_meanwhile.append(node.agent.sampler._vendors["nvidia"].task.done())
        record(path, data)

    async def scrape_on():
        while True:
            await scrape(node)
            await asyncio.sleep(0)

    await scrape(node)
    node.machine.record, scraper = note, asyncio.create_task(scrape_on())
    try:
        for mode in ("vm-passthrough", "container", "vm-passthrough"):
            assert (await node.switch(mode)).state == "success"
    finally:
        scraper.cancel()
    assert "failed" not in node.states
    assert set(opened_meanwhile) == {True}
    assert (await scrape(node))("gpusteward_gpu_power_watts") == []


async def test_a_hung_driver_stops_neither_the_loop_nor_the_page(bench, monkeypatch):
    node = await bench("t4+mi210")
    await node.settled("2/2")
    monkeypatch.setattr(telemetry, "SCRAPE_TIMEOUT", 0.01)
    node.machine.fault("hang", 0)
    while not (page := await scrape(node))("gpusteward_gpu_power_watts"):
        await node.more_passes(1)
    assert [sample.labels["vendor"] for sample in page.having("gpusteward_gpu_power_watts")] == [
        "amd"
    ]
    assert len(page("gpusteward_gpu_info")) == 2
    await node.more_passes()


async def test_the_vendors_own_exporter_is_not_doubled(bench):
    exporter = OperandUse(
        "dcgm-exporter", "DriverClient", vendors=("nvidia",), modes=("container",)
    )
    node = await bench("t4+mi210", operands=(exporter,))
    await node.until(lambda: node.request.spec.deployed and node.status.state == "success")
    page = await scrape(node)
    assert (page("DCGM_FI_DEV_GPU_TEMP"), page("gpu_health")) == ([], [1])
    assert page("gpusteward_gpu_temperature_celsius") == [35, 35]


def idle(seconds, **others):
    return Reading(idle_seconds={"gt0": seconds}, **others)


@pytest.mark.parametrize(
    ("before", "now", "power", "utilization"),
    [
        (idle(1, joules=100), idle(3.5, joules=400), 30, 0.75),
        (Reading(), idle(3, joules=400), None, None),
        (idle(9, joules=900), idle(3, joules=4), None, None),
        (idle(0), idle(10.01, power=7), 7, 0),
    ],
    ids=["means", "first", "reloaded", "rounded"],
)
def test_rates_come_from_totals(before, now, power, utilization):
    reading = with_rates(now, before, 10)
    assert (reading.power, reading.utilization) == (power, utilization)


async def test_a_sample_that_took_long_serves_scrapes_for_longer(bench, monkeypatch):
    monkeypatch.setattr(telemetry, "PAUSE_FACTOR", 1e6)
    node = await bench("t4,persistenced=off")
    await node.settled("1/1")
    idle = (await scrape(node))("DCGM_FI_DEV_GPU_UTIL")
    node.machine.fault("busy")
    assert (await scrape(node))("DCGM_FI_DEV_GPU_UTIL") == idle == [0]
