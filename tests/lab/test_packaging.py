"""What is shipped, built as users build it and run outside the checkout."""

import json
import os
import subprocess
import tarfile

import pytest

from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.lab import Lab
from gpusteward_lab.workloads import VECTORADD, pod
from tests import artifacts
from tests.admin import Cluster
from tests.support import gpusteward

pytestmark = pytest.mark.release

MOVED = "/var/lib/snap/kubelet"


@pytest.fixture(scope="module")
def image(full_nodes, tmp_path_factory):
    return artifacts.build_image(tmp_path_factory.mktemp("image"))


def test_the_image_adds_little_to_its_base_and_has_no_lab(image):
    with tarfile.open(image) as archive:

        def blob(descriptor):
            return archive.extractfile(f"blobs/{descriptor['digest'].replace(':', '/')}")

        manifest = json.load(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))
        config = json.load(blob(manifest["config"]))["config"]
        with tarfile.open(fileobj=blob(manifest["layers"][-1])) as layer:
            added = layer.getmembers()
    assert (config["User"], config["Entrypoint"]) == ("65532:65532", ["gpusteward"])
    assert any(item.name.endswith("gpusteward/agent/loop.py") for item in added)
    assert not [
        item.name for item in added if "gpusteward_lab" in item.name or "/pip/" in item.name
    ]
    assert sum(item.size for item in added) < 80 << 20


def test_the_image_serves_a_kubelet_with_another_root_and_pods_that_name_nvidia(image, tmp_path):
    values = [f"policy.hostPaths.kubeletRoot={MOVED}", "runtimeClass.create=true"]
    values += ["policy.hostPaths.cdi=/run/cdi"]
    nodes = [parse_node(f"a=t4+mi210,kubelet={MOVED}")]
    lab = Lab.up(tmp_path / "lab", nodes, helm_values=values, image=image, tied=True)
    try:
        cluster = Cluster(lab)
        [agent] = cluster.operator_pods("agent")
        assert agent["spec"]["containers"][0]["image"].endswith(":given")
        manifest = pod("theirs", VECTORADD, {"nvidia.com/gpu": 1})
        manifest["spec"]["runtimeClassName"] = "nvidia"
        cluster.create(manifest)
        assert "Test PASSED" in cluster.output("theirs")
        assert cluster.report("a")["injection"].startswith("cdi")

        inside = ("exec", "--namespace=gpusteward", agent["metadata"]["name"], "--")
        saved = tmp_path / "a.json"
        saved.write_text(cluster.kubectl(*inside, "gpusteward", "snapshot", "--root=/host"))
    finally:
        lab.down()
    shown = json.loads(gpusteward("inspect", "--snapshot", saved, "-ojson").stdout)
    assert [gpu["memoryMiB"] for gpu in shown["gpus"]] == [15360, 65520]
    assert [verdict["result"] for verdict in shown["snapshot"]["verdicts"]] == ["Pass", "Pass"]

    home = {"GPUSTEWARD_LAB": tmp_path / "copy"}
    try:
        copy = gpusteward("lab", "up", "--light", f"--node=copy=@{saved}", **home)
        assert copy.returncode == 0, copy.stderr
        found = json.loads(
            gpusteward("lab", "kubectl", "get", "gpunode/copy", "-ojson", **home).stdout
        )
        assert [(gpu["address"], gpu["verdict"]["result"]) for gpu in found["status"]["gpus"]] == [
            (gpu["address"], "Pass") for gpu in shown["gpus"]
        ]
    finally:
        gpusteward("lab", "down", **home)


@pytest.mark.timeout(900)
def test_an_install_from_a_git_url_runs_the_demo(tmp_path):
    programs = artifacts.install_from_git(tmp_path)

    def run(*args):
        env = {key: variable for key, variable in os.environ.items() if key != "PYTHONPATH"}
        argv = [programs / "gpusteward", *args]
        return subprocess.run(argv, cwd="/", env=env, capture_output=True, text=True)

    assert "gpusteward[lab]" in run("demo").stderr
    artifacts.pip_install(programs, "gpusteward[lab]")
    done = run("demo")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("Succeeded") == 3
