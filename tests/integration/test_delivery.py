"""The files for other tools: values for distributions, Argo CD's health check, the workflow."""

import dataclasses
import json
import os
import subprocess

import msgspec
import pytest
import yaml

from gpusteward.api.labels import CHANGING_TAINT
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.gpu_pods import GpuPod, protection
from gpusteward.controller.operands.agent import AgentSettings, agent_template
from gpusteward.kube.api import FIELD_MANAGER
from gpusteward_lab.tools import conda, debian
from tests.artifacts import CACHE, VERSION
from tests.monitoring import render, succeed
from tests.support import CHECKOUT

EXAMPLES = CHECKOUT / "examples"
KUBELETS = {
    "aks": "/var/lib/kubelet",
    "k3s": "/var/lib/kubelet",
    "rke2": "/var/lib/kubelet",
    "microk8s": "/var/snap/microk8s/common/var/lib/kubelet",
    "talos": "/var/lib/kubelet",
}


@pytest.mark.parametrize("name", KUBELETS)
def test_a_distributions_values_give_the_agent_its_kubelet_and_only_writable_folders(name):
    found = render(files=[EXAMPLES / f"values/{name}.yaml"])
    policy = msgspec.convert(found["GPUPolicy", "default"]["spec"], PolicySpec)
    [controller] = found["Deployment", "gpusteward-controller"]["spec"]["template"]["spec"][
        "containers"
    ]
    [given] = (
        argument.removeprefix("--agent=")
        for argument in controller["args"]
        if "--agent=" in argument
    )
    settings = msgspec.json.decode(given, type=AgentSettings)
    volumes = agent_template(settings, policy.host_paths, "info").template["spec"]["volumes"]
    made = [e["hostPath"]["path"] for e in volumes if "OrCreate" in str(e)]
    assert {f"{KUBELETS[name]}/pod-resources", "/var/lib/kubelet/device-plugins"} <= set(made)
    assert all(item.startswith(("/var/", "/run/")) for item in made)


def test_the_values_for_a_site_with_nobody_there_repair_unaided_and_keep_jobs_and_bare_pods():
    found = render(files=[EXAMPLES / "values/k3s.yaml", EXAMPLES / "values/edge.yaml"])
    policy = msgspec.convert(found["GPUPolicy", "default"]["spec"], PolicySpec)
    healing, rules = policy.healing, policy.disruption
    assert all((healing.reboot, healing.retry_after, healing.force_after))
    assert healing.delete_rejected_pods
    server = GpuPod("default/server", "uid", local_data=True)
    assert not protection(server, rules)
    assert protection(dataclasses.replace(server, job=True), rules)
    assert protection(dataclasses.replace(server, replaced=False), rules)


def test_resuming_a_rollout_writes_nothing_that_a_gitops_tool_would_undo():
    assert not render()["GPUPolicy", "default"]["metadata"].get("annotations")
    assert not FIELD_MANAGER.startswith("kubectl")  # Flux removes the fields of such managers


def lua(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {lua(item)}" for key, item in value.items()) + "}"
    return "{" + ", ".join(map(lua, value)) + "}" if isinstance(value, list) else json.dumps(value)


def conditions(generation, **states):
    listed = [{"type": key, "status": item, "message": key} for key, item in states.items()]
    return {"status": {"observedGeneration": generation, "conditions": listed}}


@pytest.mark.parametrize(
    ("status", "health"),
    [
        ({}, "Progressing waiting for the controller"),
        (conditions(1, Ready="True"), "Progressing waiting for the controller"),
        (conditions(2, Ready="True", Settled="False", OperandsValid="False"), "Healthy Settled"),
        (conditions(2, Ready="False", Settled="False", OperandsValid="False"), "Degraded Ready"),
        (conditions(2, Ready="True", Settled="True", OperandsValid="True"), "Healthy"),
        (conditions(2, Ready="True", Settled="True", Halted="False"), "Healthy"),
        (conditions(2, Ready="True", Settled="False", Halted="True"), "Degraded Halted"),
        (conditions(2, Halted="True", Ready="True", Settled="False"), "Degraded Halted"),
        (conditions(2, Halted="True", Ready="False"), "Degraded Ready"),
        (conditions(1, Ready="True", Halted="True"), "Progressing waiting for the controller"),
        (conditions(2, Ready="False") | {"kind": "GPUProfile"}, "Progressing Ready"),
    ],
)
def test_argo_cds_health_check(status, health):
    [script] = set(
        yaml.safe_load((EXAMPLES / "gitops/argocd-cm.yaml").read_text())["data"].values()
    )
    program = f"obj = {lua({'kind': 'GPUPolicy', 'metadata': {'generation': 2}, **status})}\n"
    program += f"local h = (function() {script} end)() print(h.status, h.message)"
    printed = succeed(conda.environment(CACHE, "lua") / "bin/lua", "-", input=program)
    assert printed.split() == health.split()


def test_karpenters_taint_is_the_one_that_is_lifted():
    pool = yaml.safe_load((EXAMPLES / "gitops/karpenter.yaml").read_text())
    [taint] = pool["spec"]["template"]["spec"]["startupTaints"]
    assert taint["key"] == PolicySpec().validation.taint_key


def test_karpenter_leaves_room_for_the_agent():
    pool = yaml.safe_load((EXAMPLES / "gitops/karpenter.yaml").read_text())
    labels = pool["spec"]["template"]["metadata"]["labels"]
    agent = agent_template(AgentSettings("any"), PolicySpec().host_paths, "info").template["spec"]
    [required] = agent["affinity"]["nodeAffinity"].values()
    [term] = required["nodeSelectorTerms"]
    assert all(labels.get(wanted["key"]) in wanted["values"] for wanted in term["matchExpressions"])


def test_the_autoscalers_are_told_to_spare_a_node_that_is_being_changed():
    pool = yaml.safe_load((EXAMPLES / "gitops/karpenter.yaml").read_text())
    assert pool["spec"]["disruption"]["consolidateAfter"] != "0s"
    advice = (EXAMPLES / "gitops/cluster-autoscaler.yaml").read_text()
    assert f"--status-taint={CHANGING_TAINT}\n" in advice


def test_argo_cd_leaves_the_namespace_and_somebody_elses_runtime_class():
    def sync_options(manifest):
        return set(
            manifest["metadata"]["annotations"]["argocd.argoproj.io/sync-options"].split(",")
        )

    namespace = yaml.safe_load((EXAMPLES / "gitops/namespace.yaml").read_text())
    assert "Delete=false" in sync_options(namespace)
    runtime_class = render("runtimeClass.create=true")["RuntimeClass", "nvidia"]
    assert sync_options(runtime_class) == {"Delete=false", "Prune=false"}
    application = yaml.safe_load((EXAMPLES / "gitops/argocd-application.yaml").read_text())["spec"]
    [ignored] = application["ignoreDifferences"]
    assert (ignored["kind"], ignored["jsonPointers"]) == ("RuntimeClass", ["/handler"])
    assert "RespectIgnoreDifferences=true" in application["syncPolicy"]["syncOptions"]


def test_the_workflow_runs_both_suites_before_it_publishes_and_gives_them_a_debian_mirror():
    workflow = yaml.safe_load((CHECKOUT / ".github/workflows/ci.yaml").read_text())
    jobs = workflow["jobs"]
    assert debian.MIRROR_VARIABLE in workflow["env"]
    as_root = f"sudo --preserve-env=CI,{debian.MIRROR_VARIABLE}"
    commands = {jobs[name]["steps"][-1]["run"] for name in jobs["publish"]["needs"]}
    assert commands == {f"{as_root} .ci/run", f"{as_root} make test-release"}


def test_the_workflow_and_its_scripts_pass_their_linters():
    programs = conda.environment(CACHE, "actionlint") / "bin"
    workflow = CHECKOUT / ".github/workflows/ci.yaml"
    succeed(programs / "actionlint", f"-shellcheck={programs}/shellcheck", workflow)
    succeed(programs / "shellcheck", CHECKOUT / ".ci/run", *(CHECKOUT / "scripts").iterdir())


def test_a_published_chart_names_its_image_and_a_wrong_tag_publishes_nothing(tmp_path):
    helm = conda.environment(CACHE, "kubernetes") / "bin/helm"
    stand_ins = {
        "buildah": f'echo "$@" >>{tmp_path}/pushed',
        "helm": f'[ "$1" = push ] && exec cp "$2" {tmp_path}/chart.tgz; exec {helm} "$@"',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def publish(version):
        env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return subprocess.run([CHECKOUT / "scripts/publish", "r.example/a", version], env=env)

    assert (publish("9.9.9").returncode, (tmp_path / "pushed").exists()) == (2, False)
    assert publish(VERSION).returncode == 0
    image = (tmp_path / "pushed").read_text().split()[-1]
    rendered = succeed(helm, "template", tmp_path / "chart.tgz", "--kube-version=1.34.0")
    assert f'image: "{image}"' in rendered
