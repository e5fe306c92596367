"""`burn-in` on simulated hardware."""

import json
import re
from collections import Counter

import pytest
from typer.testing import CliRunner

from gpusteward.burn_in.results import Result, compare
from gpusteward.cli.app import build
from gpusteward.vendors.nvidia.load_task import compare_sms


def burn_in(*arguments):
    return CliRunner().invoke(build(), ["burn-in", *arguments])


def findings():
    """Return the exit code, and the outcome of each test that has not passed."""
    done = burn_in("-o", "json")
    results = json.loads(done.stdout)["results"]
    assert results
    others = (result for result in results if result["outcome"] != "Pass")
    return done.exit_code, {(r["test"], *r["devices"]): r["outcome"] for r in others}


def test_healthy_gpus_are_drawn_as_a_table_and_a_matrix(on_host):
    machine = on_host("a100:2+mi210").machine
    done = burn_in()
    rows = [re.split(r" {2,}", line.strip()) for line in done.stdout.splitlines()]
    assert rows[1][:4] == ["nvidia 0", "55.0 GB/s", "55.0 GB/s", "3,000.0 GB/s"]
    assert re.fullmatch(r"6 patterns over 8\d,\d{3} MiB", rows[1][4])
    assert rows[1][5] == "98 of 98 SMs agree"
    assert rows[4:7] == [
        ["FROM", "TO nvidia 0", "TO nvidia 1"],
        ["nvidia 0", "-", "252.0 GB/s"],
        ["nvidia 1", "252.0 GB/s", "-"],
    ]
    assert "there are no load tests for this vendor's GPUs" in done.stdout
    assert "Tests: 9 passed, 0 slow, 0 failed, 0 not run." in done.stdout
    assert (done.exit_code, machine.journal) == (0, [])


def test_a_slow_gpu_is_told_from_its_like(on_host):
    on_host("t4:2", "slow@1")
    slow = {("HostCopy", "nvidia 1"): "Slow", ("MemoryBandwidth", "nvidia 1"): "Slow"}
    assert findings() == (1, slow)


def test_a_card_in_a_narrow_slot_is_not_compared_with_the_others(on_host):
    machine = on_host("t4:2", "slow@1").machine
    for gpu, width in zip(machine.gpus, (16, 8), strict=True):
        port = machine.tree.lookup(f"/sys/bus/pci/devices/{gpu.address}")[0].rpartition("/")[0]
        machine.override(f"{port}/max_link_speed", "8.0 GT/s PCIe\n")
        machine.override(f"{port}/max_link_width", f"{width}\n")
    assert ("HostCopy", "nvidia 1") not in findings()[1]


def test_a_bad_cell_that_the_probe_misses_is_found(on_host):
    on_host("t4", "bad-memory")
    assert findings() == (1, {("MemoryPatterns", "nvidia 0"): "Fault"})


def test_a_gpu_that_is_in_use_or_broken_gets_no_load(on_host):
    machine = on_host("t4:2", "compute-broken@1").machine
    pid = machine.start_process("trainer", 0)
    done = burn_in()
    assert f"process {pid} (trainer)" in done.stdout
    assert "values wrong" in done.stdout
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (1, "No GPU was tested.")
    assert sum(machine.launches.values()) == 2  # the probes


def test_a_test_gives_way_to_a_process_that_opens_its_gpu(on_host):
    machine = on_host("t4").machine
    count_launch = machine.count_launch

    def start_trainer_in_first_test(gpu):
        count_launch(gpu)
        if sum(machine.launches.values()) == 2:
            machine.fault("compute-stalled")
            machine.start_process("trainer", 0)

    machine.count_launch = start_trainer_in_first_test
    assert "it gave nvidia 0 up to another process" in burn_in().stdout
    assert "python3" not in {file.task.name for file in machine.boot.open_files}


def test_the_sms_that_disagree_with_most_are_named():
    result = compare_sms(Counter({(0, 7): 16, (1, 7): 15, (1, 8): 1, (2, 7): 16}), 3)
    assert result.outcome == "Fault"
    assert result.message == "1 of 48 results differ from the rest, on SM 1"


@pytest.mark.parametrize(
    ("checksums", "outcomes"),
    [("77", "Pass Pass"), ("787", "Pass Fault Pass"), ("78", "Fault Fault")],
)
def test_a_checksum_must_be_that_of_most_like_gpus(checksums, outcomes):
    results = [("like", Result("Compute", (), (), "Pass", checksum=int(c))) for c in checksums]
    assert [result.outcome for result in compare(results)] == outcomes.split()
