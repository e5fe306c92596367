"""`validate --cross-check` on simulated hardware, whose tools can be made to say otherwise."""

import itertools
import json
import re
from dataclasses import replace

import pytest
from msgspec import structs

from gpusteward.crosscheck import sensors as sensor_check
from gpusteward.host.base import ProgramFailedError
from gpusteward.host.tasks import TaskTimeoutError
from gpusteward.vendors.nvidia import discovery, telemetry
from gpusteward_lab.hardware.file_tree import Folder
from tests.unit.cli.test_snapshot import run

MIG = "a100,mig=3g.40gb+1g.10gb:2"
AMD, CPX, INTEL = "mi210,runtime=yes", "mi300x,partition=cpx,runtime=yes", "arc-b60,runtime=yes"
AREAS = {"discovery", "probe", "sensors", "pod view"}


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(sensor_check, "_MIN_SAMPLE_PERIOD", 0.3)


def report(*args, code=0):
    return json.loads(run("validate", "--cross-check", "-ojson", *args, code=code).stdout)[
        "crossCheck"
    ]


def rows(result, outcome):
    return [row for row in result["comparisons"] if row["outcome"] == outcome]


def checks(result, outcome):
    return {row["check"] for row in rows(result, outcome)}


def rewrite_output(host, change):
    """Pass all that the vendors' tools print through `change`."""
    execute, execute_in = host.execute, host.execute_in

    async def changed(argv, **options):
        output = await execute(argv, **options)
        return change(output) if argv[0].endswith("-smi") else output

    async def changed_in(view, argv, deadline):
        result = await execute_in(view, argv, deadline)
        return structs.replace(result, output=change(result.output))

    host.execute, host.execute_in = changed, changed_in


@pytest.mark.parametrize(
    "hardware",
    [
        *("h100:2+rtx-4090", MIG, AMD, CPX, "mi355x+strix-halo,runtime=yes"),
        *("flex-170+arc-b60+arrow-lake,runtime=yes", "b200+rtx-pro-6000", "gb10"),
    ],
)
@pytest.mark.parametrize("faults", [(), ("busy",)], ids=["idle", "busy"])
def test_healthy_gpus_agree_in_each_area_and_nothing_is_changed(on_host, hardware, faults):
    machine = on_host(hardware, *faults).machine
    before = dict(machine.boot.dev), dict(machine.boot.files), dict(machine.boot.modules)
    result = report()
    assert rows(result, "Differs") == []
    for gpu in machine.gpus:
        areas = {row["area"] for row in rows(result, "Agrees") if row["address"] == gpu.address}
        assert areas == AREAS - ({"sensors"} if gpu.model.name == "arrow-lake" else set())
    assert machine.journal == []
    assert (machine.boot.dev, machine.boot.files, machine.boot.modules) == before


def test_it_makes_no_mig_node_where_plain_validate_would(on_host, tmp_path):
    machine = on_host(MIG).machine
    with machine.changing() as boot:
        for path in [path for path in boot.dev if "nvidia-cap" in path]:
            del boot.dev[path]
    report("--save", tmp_path / "file", code=1)
    assert machine.journal == []
    assert not [path for path in machine.boot.dev if "nvidia-cap" in path]
    run("validate")
    assert machine.journal


# The hardware, what its tool prints, what it is to print instead, and the checks that then differ.
OTHERWISE = [
    ("t4", "Tesla T4$", "Tesla T40", "model"),
    ("t4", r"^GPU-\w{8}", "GPU-00000000", "UUID"),
    ("t4", "0x1EB810DE", "0x1EB910DE", "device id"),
    ("t4", r"10DE, [\d.]+", "10DE, 555.42.02", "driver version"),
    ("t4", r"(10DE, [\d.]+), \d+", r"\1, 16000", "memory size"),
    ("a100", "Disabled", "Enabled", "MIG mode|MIG devices"),
    (MIG, "MIG 3g.40gb", "MIG 4g.40gb", "MIG devices"),
    ("t4", r", 35, 60\.00", ", 41, 60.00", "temperature"),
    ("t4", r"60\.00", "80.00", "power"),
    ("t4", r"60\.00, 0", "60.00, 25", "utilization"),
    ("t4", r"60\.00, 0, 0", "60.00, 0, 200", "memory used"),
    ("t4", ", 0, 0$", ", 1, 0", "corrected errors"),
    ("t4", ", 0, 0$", ", 0, 1", "uncorrected errors"),
    ("t4", "35, Tesla", "[GPU requires reset], Tesla", "verdict"),
    ("t4", "^GPU 0: .*", "No devices were found", "its device"),
    ("t4", "(?s)^GPU-.*", "No devices were found", "presence"),
    ("t4", r"00000000:\w\w:", "00000000:FE:", "PCI address"),
    ("t4", ".*, Tesla T4$", r"\g<0>\nGPU-x, 00000000:FE:00.0" + ", [N/A]" * 6, "presence"),
    (AMD, r'"GPU-\w+"', '"GPU-123456789abcdef0"', "UUID"),
    (AMD, "0x740f", "0x740c", "device id"),
    (AMD, "gfx90a", "gfx908", "architecture"),
    (AMD, r'"version": "[^"]+"', '"version": "1.2.3"', "driver version"),
    (AMD, r'("total_vram": {\s+"value":) \d+', r"\1 32768", "memory size"),
    (AMD, r'("used_vram": {\s+"value":) \d+', r"\1 4096", "memory used"),
    (AMD, r'("hotspot": {\s+"value":) \d+', r"\1 90", "temperature"),
    (AMD, r'("socket_power": {\s+"value":) \d+', r"\1 200", "power"),
    (AMD, r'("gfx_activity": {\s+"value":) \d+', r"\1 50", "utilization"),
    (AMD, '_correctable_count": 0', '_correctable_count": 4', "corrected errors"),
    (AMD, '_uncorrectable_count": 0', '_uncorrectable_count": 4', "uncorrected errors"),
    (AMD, r"renderD\d+", "renderD200", "its device"),
    (CPX, '"CPX"', '"QPX"', "partition mode"),
    (INTEL, '_id": "0xe211"', '_id": "0xe20b"', "device id"),
    (INTEL, '"physical"', '"virtual"', "function type"),
    (INTEL, r'_byte": "\d+"', '_byte": "17179869184"', "memory size"),
    (INTEL, r'(POWER",\s+"value":) \d+', r"\1 150", "power"),
    (INTEL, r'(TEMPERATURE",\s+"value":) \d+', r"\1 60", "temperature"),
    (INTEL, r'(USED",\s+"value":) [\d.]+', r"\1 9000.5", "memory used"),
    (INTEL, r"/dev/dri/card\d", "/dev/dri/card9", "its device"),
]


@pytest.mark.parametrize(
    ("hardware", "printed", "instead", "differing"),
    OTHERWISE,
    ids=[f"{row[0].partition(',')[0]} {row[3]}" for row in OTHERWISE],
)
def test_each_comparison_can_differ(on_host, hardware, printed, instead, differing):
    rewrite_output(on_host(hardware), lambda text: re.sub(printed, instead, text, flags=re.M))
    assert checks(report(code=1), "Differs") == set(differing.split("|"))


def test_a_partition_that_the_kernel_did_not_make_differs(on_host):
    on_host(CPX, "partition-missing")
    [row] = rows(report(code=1), "Differs")
    assert (row["check"], row["ours"], row["theirs"]) == ("partitions", "7", "8")


def test_a_pod_that_would_get_another_gpus_node_differs(on_host, monkeypatch):
    machine, describe = on_host("t4:2").machine, discovery._describe_gpu
    both = [f"/dev/nvidia{gpu.minor}" for gpu in machine.gpus]

    def with_both_nodes(*args):
        gpu = describe(*args)
        [device], [node] = gpu.devices, gpu.nodes
        nodes = tuple(
            replace(node, path=path, source=path, numbers=(node.numbers[0], int(path[-1])))
            for path in both
        )
        return replace(gpu, devices=(replace(device, edits=replace(device.edits, nodes=nodes)),))

    monkeypatch.setattr(discovery, "_describe_gpu", with_both_nodes)
    differing = rows(report(code=1), "Differs")
    assert [(row["area"], row["ours"]) for row in differing] == [
        ("pod view", gpu.uuid) for gpu in machine.gpus
    ]
    assert set(differing[0]["theirs"].split()) == {gpu.uuid for gpu in machine.gpus}


def test_in_its_view_each_mig_device_is_alone(on_host):
    machine = on_host(MIG).machine
    views = [row for row in rows(report(), "Agrees") if row["area"] == "pod view"]
    assert [row["theirs"] for row in views] == [
        f"{machine.gpus[0].uuid} {row['check']}" for row in views
    ]
    assert len(views) == 3


def test_a_fault_that_the_tool_does_not_see_differs(on_host):
    on_host("t4", "compute-broken")
    [row] = rows(report(code=1), "Differs")
    assert (row["area"], row["theirs"]) == ("probe", "nothing wrong")
    assert "values wrong" in row["ours"]


def test_a_fault_that_both_see_agrees_and_still_fails(on_host):
    on_host("t4:2").machine.fault("ecc", 1)
    result = report(code=1)
    assert rows(result, "Differs") == []
    verdicts = [row["theirs"] for row in rows(result, "Agrees") if row["area"] == "probe"]
    assert verdicts == ["nothing wrong", "1 uncorrected errors"]
    assert result["loggedErrors"]
    assert all(line.startswith("nvidia GPU 1 ") for line in result["loggedErrors"])


@pytest.mark.parametrize("hardware", ["t4:2", "mi210:2,runtime=yes"])
def test_a_lost_gpu_costs_the_other_nothing(on_host, hardware):
    machine = on_host(hardware).machine
    machine.fault("off-bus", 0)
    agreeing = rows(report(code=1), "Agrees")
    assert {row["address"] for row in agreeing} == {machine.gpus[1].address}
    assert {row["area"] for row in agreeing} == AREAS


def test_a_sensor_that_moves_between_the_readings_agrees(on_host):
    host, busy = on_host("t4"), itertools.cycle([True, False])

    def starts_or_ends_work(text):
        if re.search(r", \d+\.00, ", text):
            host.machine.fault("busy", clear=not next(busy))
            return text.replace("35, 60.00, 0", "55, 180.00, 50")
        return text

    rewrite_output(host, starts_or_ends_work)
    [row] = [row for row in rows(report(), "Agrees") if row["check"] == "power"]
    assert (row["ours"], row["theirs"]) == ("60 to 300 W", "180 W")


def test_a_spike_in_one_reading_is_not_a_difference(on_host):
    spikes = iter(["300.00"])
    rewrite_output(
        on_host("t4"), lambda text: re.sub(r"60\.00", lambda _: next(spikes, "60.00"), text)
    )
    assert "power" in checks(report(), "Agrees")


def test_a_sensor_that_only_the_tool_reads_differs(on_host):
    machine = on_host(AMD).machine
    machine.override(f"/sys/bus/pci/devices/{machine.gpus[0].address}/hwmon", Folder())
    differing = rows(report(code=1), "Differs")
    assert {(row["check"], row["ours"]) for row in differing} == {
        ("temperature", "none"),
        ("power", "none"),
    }


def test_a_sample_that_fails_differs(on_host, monkeypatch):
    async def hangs(*_):
        raise TaskTimeoutError("no answer within 90s")

    on_host("t4")
    monkeypatch.setattr(telemetry, "sample", hangs)
    [row] = rows(report(code=1), "Differs")
    assert (row["area"], row["ours"]) == ("sensors", "no answer within 90s")


@pytest.mark.parametrize("words", ["[N/A]", "[Not Supported]", "[Insufficient Permissions]"])
def test_a_value_that_the_tool_lacks_is_not_checked(on_host, words):
    rewrite_output(
        on_host("t4"), lambda text: re.sub(r"60\.00|00000000:[^,]+|0x1EB810DE", words, text)
    )
    assert checks(report(), "NotChecked") == {"power", "PCI address", "device id"}


def test_without_any_tool_nothing_is_confirmed(on_host):
    on_host("mi210")
    shown = run("validate", "--cross-check", code=1).stdout
    assert "1 of 1 GPUs passed.\nNothing could be held against a vendor's tool." in shown
    result = report(code=1)
    assert {row["reason"] for row in result["comparisons"]} == {"amd-smi is not installed"}
    assert {row["area"] for row in result["comparisons"]} == AREAS
    assert "60 W" in [row.get("ours") for row in result["comparisons"]]


def test_one_vendors_missing_tool_does_not_fail_anothers_gpus(on_host):
    on_host("rtx-4090+arrow-lake")
    assert "xpu-smi is not installed" in run("validate", "--cross-check").stdout


@pytest.mark.parametrize("output", ["Segmentation fault", "", '{"gpu_data": [{"cpu": 0}]}', None])
def test_a_tool_that_gives_no_answer_fails_the_check(on_host, output):
    def broken(text):
        if text.startswith("GPU"):
            return text
        if output is None:
            raise ProgramFailedError("`amd-smi` failed: exit status 1")
        return output

    rewrite_output(on_host("t4+mi210,runtime=yes"), broken)
    result = report(code=1)
    assert (result["failedTools"], rows(result, "Differs")) == (["amd-smi"], [])


def test_the_tool_of_a_vendor_that_has_no_gpu_here_may_fail(on_host):
    machine = on_host("t4").machine
    machine.override("/usr/bin/amd-smi", machine.tree.lookup("/usr/bin/nvidia-smi")[1])
    result = report()
    assert result["failedTools"] == []
    assert "Drivers not loaded" in result["runs"][-1]["output"]


def test_gpus_for_vms_are_not_held_against_the_tool(on_host):
    machine = on_host("t4:2,vfio=1").machine
    [row] = rows(report(), "NotChecked")
    assert (row["address"], row["check"]) == (machine.gpus[1].address, "presence")


@pytest.mark.parametrize(
    ("runtime", "gaps"),
    [
        ("docker", ["mount namespace", "kernel's log"]),
        ("gvisor", ["mount namespace", "no PCI sysfs", "kernel's log"]),
    ],
)
def test_a_container_is_told_what_could_not_be_checked(on_host, runtime, gaps):
    machine = on_host("h100:2", inside=runtime, gpus=(1,)).machine
    result = report()
    assert {row["area"] for row in rows(result, "Agrees")} == AREAS - {"pod view"}
    unchecked = rows(result, "NotChecked")
    assert all(gap in row["reason"] for gap, row in zip(gaps, unchecked, strict=True))
    assert machine.journal == []


def test_the_terminal_shows_what_agrees_what_differs_and_what_was_not_checked(on_host):
    rewrite_output(on_host("t4+mi210"), lambda text: text.replace("60.00", "99.00"))
    shown = run("validate", "--cross-check", code=1).stdout
    agrees, differs, unchecked = re.split("\n(?:Agrees|Differs|Not checked):\n", shown)[1:]
    assert re.search(r"nvidia 0 +nvidia-smi +sensors +temperature 35 C, utilization 0%", agrees)
    assert re.search(r"nvidia 0 +\S+ +sensors: power +60 W +nvidia-smi: 99 W", differs)
    assert re.search(r"amd 0: discovery, .*: amd-smi is not installed", unchecked)
    assert re.search(r"2 of 2 GPUs passed.\nComparisons: \d+ agree, 1 differ, ", unchecked)


def test_a_saved_report_has_the_snapshots_masks(on_host, tmp_path):
    file = tmp_path / "report.json"
    host = on_host("a100+mi210+arc-b60,mig=3g.40gb:2,runtime=yes")
    rewrite_output(host, lambda text: text.replace("60.00", "99.00"))
    live = report("--save", file, code=1)
    assert host.machine.journal == []

    ids = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?<=GPU-)[0-9a-f]{16}\b")
    secrets, saved = set(ids.findall(json.dumps(live))), file.read_text()
    assert len(secrets) == 6  # the A100 and its two devices, AMD's two spellings, and Intel's
    assert [secret for secret in (*secrets, "LQAC") if secret.lower() in saved.lower()] == []

    replayed = json.loads(run("inspect", "--snapshot", file, "-ojson").stdout)
    stored = replayed["crossCheck"]
    assert ids.sub("", json.dumps(stored)) == ids.sub("", json.dumps(live))
    uuids = [row["theirs"] for row in rows(stored, "Agrees") if row["check"] == "UUID"]
    assert uuids == [gpu["uuid"] for gpu in replayed["gpus"][:2]]
    assert uuids[0] in stored["runs"][0]["output"]
    assert "nvidia-smi: 99 W" in run("inspect", "--snapshot", file).stdout


def test_a_damaged_report_does_not_hide_its_snapshot(on_host, tmp_path):
    on_host("t4")
    report("--save", tmp_path / "file")
    (tmp_path / "file").write_text((tmp_path / "file").read_text().replace("Agrees", "Maybe"))
    shown = run("inspect", "--snapshot", tmp_path / "file")
    assert "Tesla T4" in shown.stdout
    assert "cross-check cannot be read" in shown.stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--save", "new"], "needs --cross-check"),
        (["--cross-check", "--save", "old"], "exists already"),
        (["--cross-check", "--save", "no/folder"], "cannot write"),
    ],
)
def test_a_file_that_cannot_be_saved_is_refused_first(on_host, tmp_path, monkeypatch, args, words):
    machine = on_host("t4").machine
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("kept")
    assert words in run("validate", *args, code=2).stderr
    assert ((tmp_path / "old").read_text(), machine.launches) == ("kept", {0: 0})
