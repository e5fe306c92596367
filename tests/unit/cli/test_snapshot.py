"""A snapshot tells what the machine itself would, and nothing that should stay on it."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from gpusteward.cli import host
from gpusteward.cli.app import build
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.spec import store_copy
from gpusteward_lab.snapshot_node import node_from_snapshot
from tests.support import CHECKOUT

FROZEN = Path(__file__).with_name("snapshot-format-1.json")
MACHINES = [
    "h100:2+t4",
    "a100:2,mig=3g.40gb+2g.20gb+1g.10gb",
    "mi300x:2,partition=cpx",
    "flex-170+arc-b60+arrow-lake,vfs=2",
    "a10:2,driver=vgpu",
    "t4:2+mi210,vfio=1,os=ubuntu22.04,kernel=5.15.0-1-generic",
    "strix-halo",
    "mi355x:2,partition=qpx",
    "none",
]


def run(*args, code=0):
    result = CliRunner().invoke(build(), [str(arg) for arg in args], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def without_ids(text):
    text = re.sub(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|GPU-[0-9a-f]{16}\b", "ID", text)
    answer = json.loads(re.sub(r'"(fingerprint|since|hive)": "[^"]*"', r'"\1": ""', text))
    return {key: value for key, value in answer.items() if key != "snapshot"}


@pytest.fixture
def use_machine(monkeypatch):
    def use(machine, **options):
        if isinstance(machine, str):
            machine = Machine(f"n={machine}", **options)
        monkeypatch.setattr(host, "LocalHost", lambda _: SimulatedHost(machine))
        return machine

    return use


@pytest.fixture
def file(tmp_path):
    return tmp_path / "snapshot.json"


@pytest.mark.parametrize("hardware", MACHINES)
def test_inspect_shows_the_same_of_the_machine_its_snapshot_and_its_copy(
    use_machine, file, hardware
):
    machine = use_machine(hardware)
    run("snapshot", file)
    assert (machine.journal, sum(machine.launches.values())) == ([], 0)
    live = without_ids(run("inspect", "-ojson").stdout)
    assert without_ids(run("inspect", "--snapshot", file, "-ojson").stdout) == live

    spec, differences = node_from_snapshot("copy", file)
    assert differences == []
    store_copy(spec, file.parent)
    copy = use_machine("none", state=file.parent)
    assert (copy.spec.kernel, copy.spec.os_id) == (machine.spec.kernel, machine.spec.os_id)
    copied = without_ids(run("inspect", "-ojson").stdout)
    for gpu in (*live["gpus"], *copied["gpus"]):
        gpu.get("pci", {}).pop("iommuGroup", None)  # which the other devices have a part in
    assert copied == live


@pytest.mark.parametrize("fault", ["off-bus", "uvm-missing", "version-mismatch", "ecc"])
def test_a_fault_replays(use_machine, file, fault):
    use_machine("h100:2").fault(fault, 1 if fault in ("off-bus", "ecc") else None)
    run("snapshot", file)
    replayed = without_ids(run("inspect", "--snapshot", file, "-ojson").stdout)
    assert replayed == without_ids(run("inspect", "-ojson").stdout)
    assert replayed["gpus"][1]["verdict"]["result"] != "Pass"


def test_a_dry_run_plans_the_same_and_names_the_same_holder(use_machine, file):
    use_machine("a100+t4+mi300x+flex-170").start_process("trainer", 0)
    run("snapshot", file)
    dry_run = ("apply", "--dry-run", "-f", CHECKOUT / "examples/divided.yaml", "-ojson")
    live = json.loads(run(*dry_run).stdout)
    assert live["steps"]
    assert "trainer" in live["awaited"][0]
    assert json.loads(run(*dry_run, "--snapshot", file).stdout) == live
    assert "--dry-run" in run("apply", "--mode=container", "--snapshot", file, code=2).stderr


async def test_it_has_the_agents_verdicts_and_no_serial_number_or_secret(bench, use_machine, file):
    node = await bench("h100+mi210")
    await node.finds("Proven", "Proven")
    node.machine.fault("compute-broken", 0)
    node.machine.log("audit: the password is hunter2")
    node.machine.override("/etc/os-release", "ID=debian\nTOKEN=hunter2\n")
    await node.restart()
    node.amend(probe_interval="1s")
    await node.finds("WrongResult", "Proven")
    await node.stop()
    use_machine(node.machine)

    await asyncio.to_thread(run, "snapshot", file, "--state-dir", node.options.state_dir)
    nvidia, amd = node.machine.gpus
    ids = (nvidia.uuid[4:], f"{amd.unique_id:016x}", str(amd.unique_id), node.machine.boot.id)
    for secret in ("hunter2", *ids):
        assert secret not in file.read_text()
        assert secret.encode().hex() not in file.read_text()
    shown = (await asyncio.to_thread(run, "inspect", "--snapshot", file, "-ojson")).stdout
    verdicts = {
        verdict["device"]: verdict["reason"]
        for verdict in json.loads(shown)["snapshot"]["verdicts"]
    }
    assert [verdicts[gpu["devices"][0]["id"]] for gpu in json.loads(shown)["gpus"]] == [
        "WrongResult",
        "Proven",
    ]


def test_a_copy_of_an_unknown_card_in_another_domain_has_its_name_and_address(use_machine, file):
    use_machine("t4")
    run("snapshot", file)
    text = file.read_text().replace("0000:17:", "0001:00:").replace("0x1eb8", "0x27b8")
    file.write_text(text.replace("Tesla T4", "NVIDIA L4"))
    spec, [difference] = node_from_snapshot("copy", file)
    assert "behaves like the t4" in difference
    use_machine(Machine(spec))
    [gpu] = json.loads(run("validate", "-ojson").stdout)["gpus"]
    assert (gpu["address"], gpu["model"], gpu["deviceID"]) == ("0001:00:00.0", "NVIDIA L4", "27b8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_however_it_was_saved(file, encoding):
    file.write_bytes(FROZEN.read_text().replace("\n", "\r\n").encode(encoding))
    gpus = json.loads(run("inspect", "--snapshot", file, "-ojson").stdout)["gpus"]
    assert [(gpu["model"], len(gpu["devices"])) for gpu in gpus] == [
        ("NVIDIA A100-SXM4-80GB", 2),
        ("AMD Instinct MI210", 1),
        ("Intel Arc Pro B60 Graphics", 1),
    ]


@pytest.mark.parametrize(
    ("corrupt", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:5000], "cut short"),
        (lambda text: "kind: GPUProfile", "not a snapshot"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "upgrade gpusteward"),
        (lambda text: text.replace('"/proc/devices"', '"/../../etc/passwd"'), "is damaged"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(file, corrupt, words):
    file.write_text(corrupt(FROZEN.read_text()))
    assert words in run("inspect", "--snapshot", file, code=2).stderr
    assert words in run("lab", "up", f"--node=a=@{file}", code=2).stderr


def test_no_file_is_overwritten(use_machine, file):
    use_machine("t4")
    file.write_text("mine")
    assert "exists already" in run("snapshot", file, code=2).stderr
    assert file.read_text() == "mine"


def test_a_snapshot_has_the_answer_to_i915s_query(use_machine, file):
    use_machine("flex-170,i915=upstream")
    run("snapshot", file)
    [gpu] = json.loads(run("inspect", "--snapshot", file, "-ojson").stdout)["gpus"]
    assert gpu["memoryMiB"] == 14248
