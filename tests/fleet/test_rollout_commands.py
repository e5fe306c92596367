"""Bad edits and a false alarm, seen and ended through the commands alone."""

import json

from typer.testing import CliRunner

from gpusteward.cli.app import build
from gpusteward_lab.operands import DRIVER, NEW_VERSION, OLD_VERSION
from tests.support import PROGRAM, eventually
from tests.terminal import Terminal

GPU = "nvidia.com/gpu"


def test_a_bad_edit_is_previewed_halted_explained_and_resumed(cluster, tmp_path):
    def run(*args, code=0):
        argv = [*map(str, args), "--kubeconfig", str(cluster.lab.kubeconfig)]
        result = CliRunner().invoke(build(), argv, catch_exceptions=False)
        assert code in (None, result.exit_code), result.output
        return result.stdout

    def plan(edit):
        policy = cluster.get("gpupolicy/default")
        edit(policy["spec"])
        (tmp_path / "policy.json").write_text(json.dumps(policy))
        return run("plan", "-f", tmp_path / "policy.json")

    def halts():
        return json.loads(run("rollout", "status", "-o", "json", code=None))["halts"]

    healing = {"stallAfter": "2s", "backoff": "1s", "attempts": 1, "driverRestart": False}
    cluster.set_policy({"healing": healing, "operands": {DRIVER: {"version": OLD_VERSION}}})
    cluster.join_settled("a=t4:2,driver=container", "b=t4:2,driver=container")
    pod = cluster.deploy("serve", {GPU: 1}, "a")
    eventually(lambda: cluster.report("a")["offering"].get("pods"), 1)
    assert "Nodes to change: 0 of 2." in plan(lambda spec: None)
    assert f"{OLD_VERSION} on 2 nodes" in run("rollout", "status")

    shown = plan(lambda spec: spec["operands"][DRIVER].update(version=NEW_VERSION))
    assert f"the canary node b tries operand {DRIVER}; if that works, then a" in shown
    assert (NEW_VERSION in shown, f"evict pod default/{pod}" in shown) == (True, True)

    checks = {"checks": [{"name": "dcgm", "command": ["dcgmi"]}]}
    shown = plan(lambda spec: spec["validation"].update(checks))
    assert "the canary node b tries validation.checks; if that works, then a" in shown
    with Terminal(PROGRAM, "status", "--watch", KUBECONFIG=cluster.lab.kubeconfig) as watch:
        assert watch.shows("ALLOCATABLE").startswith("NODE")
        cluster.set_policy({"validation": checks})
        assert watch.shows("Halted: ").startswith("Halted: ")
    cluster.rolled_back("b")
    [first] = halts()
    assert (first["node"], first["rolledBack"], "dcgmi" in first["cause"]) == ("b", True, True)
    assert "is halted" in run("rollout", "status", code=1)
    assert run("status", code=1).startswith("Halted: ")
    eventually(lambda: "it was rolled back" in run("explain", "b", code=None))
    assert "is halted" in run("set", "a", "--unset=profile", "--timeout=60s", code=1)

    assert "Nothing was written" in run("rollout", "resume", "--dry-run")
    assert halts() == [first]
    assert f"retry {first['id']}" in run("rollout", "resume")
    assert eventually(halts)[0]["id"] != first["id"]
    cluster.set_policy({"validation": {"checks": []}})
    cluster.settle()
    assert cluster.running("serve") == [pod]

    run("drain", "b", "--gpu=1")
    cluster.fault("b", "compute-broken", 0)
    run("revalidate", "b", "--no-wait")
    eventually(lambda: "it returns by itself" in run("explain", "b", code=None))
    cluster.fault("b", "compute-broken", 0, clear=True)
    [released] = json.loads(run("release", "--all", "--timeout=60s", "-o", "json"))["nodes"]
    assert (released["node"], [gpu["state"] for gpu in released["gpus"]]) == ("b", ["success"])
    eventually(lambda: cluster.offered("b"), {GPU: 1})
    assert "No GPU is quarantined" in run("release", "-l", "kubernetes.io/hostname=b")
