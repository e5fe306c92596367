"""The cluster commands as a user runs them, against the operator on light nodes."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from gpusteward.cli.app import build
from gpusteward_lab import workloads
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from tests.support import CHECKOUT, PROGRAM, eventually
from tests.terminal import Terminal

VM = "vm-passthrough"
MIXED = CHECKOUT / "examples/mixed-use.yaml"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    nodes = [parse_node(spec) for spec in ("four=t4:4", "one=t4", "amd=mi210")]
    started = Lab.up(tmp_path_factory.mktemp("lab"), nodes, light=True, tied=True)
    yield started
    started.down()


@pytest.fixture
def run(lab):
    def invoke(*args, code=0):
        argv = [*map(str, args), "--kubeconfig", str(lab.kubeconfig)]
        result = CliRunner().invoke(build(), argv, catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result

    return invoke


def requests(lab):
    nodes = json.loads(lab.kubectl("get", "nodes", "--output=json"))["items"]
    return {
        (node["metadata"]["name"], key): value
        for node in nodes
        for key, value in node["metadata"]["labels"].items()
        if key in ("gpusteward.io/mode", "gpusteward.io/profile")
    }


@pytest.mark.parametrize(
    ("args", "code", "words"),
    [
        (["one", "--mode", "vm"], 2, "valid: container, vm-passthrough, vm-vgpu"),
        (["one", "--profile", "nope"], 2, "there is no GPUProfile 'nope'; valid:"),
        (["one", "fuor", "--mode", VM], 2, "did you mean four?"),
        (["--mode", VM], 2, "give node names or --selector"),
        (["-l", "", "--mode", VM], 2, "every node"),
        (["-l", "a=b", "--mode", VM], 2, "no node with GPUs matches a=b"),
        (["-l", "a in", "--mode", VM], 2, "unable to parse"),
        (["one", "--mode", VM, "--unset", "mode"], 2, "contradict"),
        (["one", "--mode", "vm-vgpu"], 1, "one: refused: the node has no vGPU host driver"),
    ],
)
def test_set_writes_nothing_for_a_bad_request(lab, run, args, code, words):
    before = requests(lab)
    assert words in run("set", *args, code=code).output
    assert requests(lab) == before


def test_the_clusters_own_policy_is_no_change(lab, run, tmp_path):
    saved = tmp_path / "policy.yaml"
    saved.write_text(lab.kubectl("get", "gpupolicies", "--output=yaml", "--show-managed-fields"))
    shown = run("plan", "-f", saved).stdout
    assert "Nodes to change: 0 of 3" in shown
    assert "changes to" not in shown


def test_a_profile_is_planned_set_offered_to_kubevirt_and_removed(lab, run):
    assert "none of these nodes asks for it" in run("plan", "-f", MIXED).stdout
    (planned,) = json.loads(run("plan", "four", "-f", MIXED, "-o", "json").stdout)["nodes"]
    assert [step["action"] for step in planned["steps"]] == ["Retire", "Bind"]
    assert (lab.hardware("four").journal(), requests(lab)) == ([], {})
    assert run("kubevirt-config", code=1).stdout == ""

    lab.kubectl("apply", "--filename", str(MIXED))
    shown = run("set", "four", "--profile", "mixed-use", "--timeout", "60s").stdout
    assert shown.splitlines()[-1] == "four: success: 3 of 3 GPUs usable"
    assert "2x container, 1x vm-passthrough" in run("status").stdout
    assert "profile mixed-use, by the label gpusteward.io/profile" in run("explain", "four").stdout
    patch = yaml.safe_load(run("kubevirt-config").stdout)
    (entry,) = patch["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"]
    node = json.loads(lab.kubectl("get", "node", "four", "--output=json"))
    assert node["status"]["allocatable"][entry["resourceName"]] == "1"
    assert entry["pciVendorSelector"] == "10DE:1EB8"

    selector = "gpusteward.io/profile=mixed-use"
    back = run("set", "-l", selector, "--unset", "profile", "--timeout", "60s", "-o", "json")
    assert json.loads(back.stdout)["nodes"] == [
        {"name": "four", "state": "success", "message": "4 of 4 GPUs usable"}
    ]
    assert requests(lab) == {}


def test_a_blocked_node_and_the_one_behind_it_are_explained(lab, run):
    pod = workloads.pod("train", workloads.SHELL, {"amd.com/gpu": 1}, command=["sleep", "600"])
    pod["metadata"]["labels"] = {"app": "train"}
    lab.kubectl("create", "--filename=-", input=json.dumps(pod))
    lab.kubectl("create", "pdb", "keep", "--selector=app=train", "--min-available=1")

    def planned():
        return run("plan", "amd", "--mode", VM).stdout

    eventually(lambda: "await pod default/train" in planned())
    assert "it has no controller" in planned()
    # A blocked canary would give way to the idle node, and nobody would queue.
    rules = {"force": True, "jobs": "Evict", "canary": "Drivers"}
    force = json.dumps({"spec": {"disruption": rules}})
    lab.kubectl("patch", "gpupolicy", "default", "--type=merge", "--patch", force)
    assert "PodDisruptionBudget keep allows no disruption" in planned()

    run("set", "amd", "--mode", VM, "--no-wait")
    eventually(lambda: "budget keep" in run("explain", "amd", code=None).stdout)
    assert "one is still pending after 2s" in (
        run("set", "one", "--mode", VM, "--timeout", "2s", code=1).stderr
    )
    eventually(lambda: "held by:\n  amd, since" in run("explain", "one").stdout)
    assert "1. bind nvidia GPU 0" in run("plan").stdout

    lab.kubectl("delete", "pdb", "keep")
    done = run("set", "amd", "one", "--mode", VM, "--timeout", "60s").stdout
    assert done.count(": success: ") == 2

    lab.kubectl("label", "node", "one", "gpusteward.io/mode=vm", "--overwrite")
    eventually(lambda: run("explain", "one", code=None).exit_code == 1)
    run("plan", code=1)
    assert "one: success" in run("set", "one", "--mode", VM, "--timeout", "60s").stdout


def test_a_watch_follows_a_fault_and_an_outage_on_any_size_of_screen(lab):
    def watch(*args, **size):
        return Terminal(PROGRAM, "status", "--watch", *args, KUBECONFIG=lab.kubeconfig, **size)

    chosen = "--selector=kubernetes.io/hostname in (four,amd)"
    with watch(chosen, columns=200) as roomy, watch(rows=4) as cramped:
        assert "one " not in roomy.shows("ALLOCATABLE")
        lab.hardware("four").fault("off-bus", 2)
        roomy.shows("fallen off the PCI bus")
        totals, worst, rest = cramped.shows("more, none with a problem").splitlines()
        assert (totals[:8], rest[:10]) == ("3 nodes:", "... and 2 ")
        worst = cramped.shows("degraded  3/4").splitlines()[1]
        assert worst.startswith("four ")

        lab.stop_api_server()
        try:
            roomy.shows("out of date: no answer from")
        finally:
            lab.start_api_server()
        eventually(lambda: roomy.last_drawn().startswith("NODE"))
        roomy.type("\x03")
        assert (roomy.ends(), "Traceback" in roomy.raw()) == (0, False)


def test_kubectl_gpu_signs_in_and_completes_as_kubectl_does(lab, tmp_path):
    lab.kubectl("create", "serviceaccount", "viewer")
    token = lab.kubectl("create", "token", "viewer").strip()
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": token}}
    plugin = {"apiVersion": version, "command": "echo", "args": [json.dumps(answer)]}
    cluster = yaml.safe_load(lab.kubeconfig.read_text())["clusters"][0]["name"]
    more = {
        "users": [{"name": "sso", "user": {"exec": plugin | {"interactiveMode": "Never"}}}],
        "contexts": [{"name": "viewer", "context": {"cluster": cluster, "user": "sso"}}],
    }
    (tmp_path / "more").write_text(yaml.safe_dump(more))
    (kubectl, *_), env = lab.client("kubectl", [])
    env |= {
        "KUBECONFIG": f"{tmp_path}/more:{lab.kubeconfig}",
        "PATH": f"{Path(PROGRAM).parent}:/bin",
    }

    def gpu(*args):
        return subprocess.run([kubectl, *args], env=env, capture_output=True, text=True)

    assert "Tesla T4" in gpu("gpu", "status").stdout
    refused = gpu("gpu", "status", "--context", "viewer")
    assert refused.returncode == 2
    assert "serviceaccount:default:viewer" in refused.stderr
    assert "ask the cluster's administrator" in refused.stderr
    assert '"nobody" cannot list' in gpu("gpu", "--as", "nobody", "status").stderr
    assert "sign in again" in gpu("gpu", "status", "--context=viewer", "--token=stale").stderr
    assert gpu("__complete", "gpu", "explain", "f").stdout.split() == ["four", ":4"]
    assert "0000:" in gpu("__complete", "gpu", "drain", "four", "--gpu", "00").stdout
