"""What makes a driver's build, and what its pod is given."""

import msgspec
import pytest

from gpusteward.api.policy import PolicySpec
from gpusteward.controller.cache.nodes import OS_ID, OS_VERSION, NodeRecord
from gpusteward.controller.operands.driver_spec import build_for, driver_spec_of
from gpusteward.controller.operands.operating_systems import System, system_of
from gpusteward.controller.operands.render import Renderer, enabled_operands
from gpusteward.vendors.common.pod_templates import OperandError
from tests.unit.controller.test_render import DIGEST, DRIVER, GATE, TEMPLATE, by_name

UBUNTU = System("ubuntu24.04", "6.8.0-1-generic")
OWN = "nvcr.io/nvidia/driver"
MAPS = {
    "one": {"nvidia.conf": "A=1", "notes": ""},
    "same": {"nvidia.conf": "A=1"},
    "uvm": {"nvidia-uvm.conf": "B=1"},
}


def settings(given, name=DRIVER, **spec):
    operand = {"enabled": True, "version": "580.65.06"} | given
    policy = msgspec.convert({"operands": {name: operand}, **spec}, PolicySpec)
    return policy, driver_spec_of(name, policy, {}, MAPS.get)


def revision(*args, **spec):
    return settings(*args, **spec)[1].revision


def pod(given, system=UBUNTU, **spec):
    policy, driver = settings(given, **spec)
    use, info = enabled_operands(policy)[DRIVER], build_for(driver, system)
    return Renderer(policy, {}).build(use, GATE, driver, MAPS.get, info)["spec"]["template"]["spec"]


def mounts(container):
    return {mount["mountPath"] for mount in container["volumeMounts"]}


@pytest.mark.parametrize(
    ("os_image", "discovered", "expected"),
    [
        ("Ubuntu 22.04.5 LTS", (), "ubuntu22.04"),
        ("Ubuntu 24.04 LTS", ("ubuntu", "22.04"), "ubuntu24.04"),
        ("Red Hat Enterprise Linux 9.4 (Plow)", (), "rhel9"),
        ("Red Hat Enterprise Linux CoreOS 417.94.202410090854-0", (), "rhcos4.17"),
        ("Rocky Linux 9.5 (Blue Onyx)", (), "rocky9"),
        ("SUSE Linux Enterprise Server 15 SP6", (), "sles15.6"),
        ("Our Own", ("rhel", "9.4"), "rhel9"),
        ("Our Own", ("rhel",), "remembered"),
    ],
)
def test_the_operating_system(os_image, discovered, expected):
    labels = dict(zip((OS_ID, OS_VERSION), discovered, strict=False))
    node = NodeRecord("n", os_image=os_image, kernel="6.1.0+rt", labels=labels)
    assert system_of(node, "remembered") == (expected, "6.1.0_rt")


PRECOMPILED = {"usePrecompiled": True, "version": "580"}


@pytest.mark.parametrize(
    ("given", "registry", "image", "version"),
    [
        ({}, "", f"{OWN}:580.65.06-ubuntu24.04", "580.65.06"),
        ({}, "m.io", "m.io/nvidia/driver:580.65.06-ubuntu24.04", "580.65.06"),
        ({"version": "580.65.06-rhel9.4"}, "", f"{OWN}:580.65.06-rhel9.4", "580.65.06"),
        ({"osSuffix": False}, "", f"{OWN}:580.65.06", "580.65.06"),
        ({"repository": "r.io"}, "", "r.io/driver:580.65.06", "580.65.06"),
        (
            {"repository": "r.io", "version": "v2", "osSuffix": True},
            "",
            "r.io/driver:v2-ubuntu24.04",
            "",
        ),
        ({"version": "", "image": f"{OWN}:mine"}, "", f"{OWN}:mine", ""),
        ({"version": DIGEST}, "", f"{OWN}@{DIGEST}", ""),
        (
            PRECOMPILED | {"repository": "r.io"},
            "",
            "r.io/driver:580-6.8.0-1-generic-ubuntu24.04",
            "580",
        ),
        (PRECOMPILED | {"osSuffix": False}, "", f"{OWN}:580", "580"),
    ],
)
def test_the_tag(given, registry, image, version):
    made = build_for(settings(given, operandDefaults={"registry": registry})[1], UBUNTU)
    assert (made.image, made.version) == (image, version)


@pytest.mark.parametrize(("given", "builds"), [({}, 1), (PRECOMPILED, 2)])
def test_only_a_precompiled_driver_has_a_build_for_each_kernel(given, builds):
    driver = settings(given)[1]
    assert len({build_for(driver, UBUNTU._replace(kernel=kernel)).id for kernel in "12"}) == builds


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"version": DIGEST, "osSuffix": True}, "osSuffix needs"),
        ({"config": {"name": "absent"}}, "no ConfigMap absent"),
        ({"config": {"name": "uvm", "default": "a"}}, "has no key a"),
    ],
)
def test_what_cannot_work_says_why(given, words):
    with pytest.raises(OperandError, match=words):
        settings(given)


def test_each_setting_that_makes_another_driver_makes_another_revision():
    others = [
        {},
        {"version": "580.65.07"},
        {"args": ["init", "-a"]},
        {"env": [{"name": "A", "value": "1"}]},
        {"config": {"name": "one"}},
        {"config": {"name": "uvm"}},
        {"usePrecompiled": True},
        {"kernelModuleType": "open"},
        {"licensingConfig": {"secretName": "s"}},
        {"repoConfig": {"configMapName": "one"}},
        {"certConfig": {"name": "one"}},
        {"secretEnv": "s"},
    ]
    with_rdma = revision({}, nvidia={"rdma": {"enabled": True}})
    assert len({*map(revision, others), with_rdma}) == len(others) + 1


def test_no_other_setting_does_and_no_release():
    same = {
        "tolerations": [{"key": "a"}],
        "labels": {"a": "b"},
        "resources": {"limits": {"cpu": 1}},
        "imagePullSecrets": ["s"],
        "kernelModuleType": "auto",
        "usePrecompiled": False,
        "licensingConfig": {},
    }
    assert (
        revision(same, nvidia={"rdma": {"useHostMofed": True}})
        == revision({})
        == "8a6b1f874d11087d"
    )
    assert revision({"config": {"name": "one"}}) == revision({"config": {"name": "same"}})


def test_a_users_driver_changes_with_its_template_but_not_with_its_tolerations():
    def mine(**more):
        template = {"spec": TEMPLATE["spec"] | more}
        return revision({"role": "Driver", "template": template}, "mine")

    assert mine() == mine(tolerations=[{"key": "a"}]) != mine(hostPID=True)


@pytest.mark.parametrize(
    ("system", "repository", "certificate"),
    [
        (UBUNTU, "/etc/apt/sources.list.d", "/usr/local/share/ca-certificates"),
        (System("rhel9"), "/etc/yum.repos.d", "/etc/pki/ca-trust/extracted/pem"),
    ],
)
def test_files_are_where_the_image_reads_them(system, repository, certificate):
    given = {
        "config": {"name": "uvm"},
        "licensingConfig": {"secretName": "s"},
        "repoConfig": {"configMapName": "same"},
        "certConfig": {"name": "uvm"},
    }
    assert mounts(pod(given, system)["containers"][0]) - mounts(pod({})["containers"][0]) == {
        "/drivers/nvidia-uvm.conf",
        "/drivers/gridd.conf",
        "/drivers/ClientConfigToken/client_configuration_token.tok",
        f"{repository}/nvidia.conf",
        f"{certificate}/nvidia-uvm.conf",
    }


@pytest.mark.parametrize(
    ("rdma", "network", "variables"),
    [
        ({}, "container", {"GPU_DIRECT_RDMA_ENABLED"}),
        ({"useHostMofed": True}, "host", {"GPU_DIRECT_RDMA_ENABLED", "USE_HOST_MOFED"}),
        ({"useHostMofed": True, "method": "dmabuf"}, "host", set()),
    ],
)
def test_rdma_waits_for_the_network_and_brings_peermem_unless_it_is_dmabuf(
    rdma, network, variables
):
    spec, plain = pod({}, nvidia={"rdma": {"enabled": True} | rdma}), pod({})["containers"][0]
    (gate,), (main, *side) = spec["initContainers"], spec["containers"]
    assert f"--network={network}" in gate["args"]
    assert by_name(main["env"]).keys() - by_name(plain["env"]).keys() == variables
    assert ("/run/mellanox/drivers/usr/src" in mounts(main)) == ("USE_HOST_MOFED" in variables)
    expected = [(main["image"], ["reload_nvidia_peermem"], main["env"])] if variables else []
    assert [(sidecar["image"], sidecar["args"], sidecar["env"]) for sidecar in side] == expected
