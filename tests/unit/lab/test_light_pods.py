"""What a light node derives from a pod, a node and an Allocate answer."""

import msgspec
import pytest

from gpusteward.kubelet.proto.deviceplugin_pb2 import ContainerAllocateResponse
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.light.injection import CreateError, container_view, with_cdi
from gpusteward_lab.light.node import status_changes
from gpusteward_lab.light.pod_spec import Container, Pod, environment
from gpusteward_lab.light.pod_status import ContainerState, phase_of

LIBCUDA = "/usr/lib/x86_64-linux-gnu/libcuda.so"


def test_a_containers_variables_and_device_limits():
    container = {
        "name": "main",
        "image": "any",
        "env": [
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "TEXT", "value": "$(NODE) $$(NODE) $(UNSET)"},
        ],
        "resources": {"limits": {"cpu": "500m", "nvidia.com/gpu": "2", "a.example/b": "1k"}},
    }
    metadata = {"name": "p", "namespace": "n", "uid": "u"}
    spec = {"nodeName": "a", "containers": [container]}
    pod = msgspec.convert({"metadata": metadata, "spec": spec}, Pod)
    assert environment(pod, pod.spec.containers[0]) == {"NODE": "a", "TEXT": "a $(NODE) $(UNSET)"}
    assert pod.spec.containers[0].device_limits == {"nvidia.com/gpu": 2, "a.example/b": 1000}


@pytest.mark.parametrize(("code", "phase"), [(0, "Succeeded"), (1, "Failed")])
def test_a_pod_ends_with_its_last_container(code, phase):
    first, second = states = [ContainerState(Container(name, "any")) for name in "ab"]
    first.run()
    assert phase_of(states) == "Pending"
    second.run()
    first.end(code, "")
    assert phase_of(states) == "Running"
    second.end(0, "")
    assert phase_of(states) == phase


def test_node_status_is_patched_only_where_it_differs():
    info = {"bootID": "1"}
    status = status_changes({}, info, {"nvidia.com/gpu": (8, 8)}, "then")
    assert status_changes(status, info, {"nvidia.com/gpu": (8, 8)}, "now") == {}
    changes = status_changes(status, info, {"nvidia.com/gpu": (8, 7)}, "now")
    assert changes == {"allocatable": {"nvidia.com/gpu": "7"}}


def test_the_agents_links_lead_into_the_simulated_host(tmp_path):
    (tmp_path / "node").symlink_to("/dev/nvidia0")
    (tmp_path / "library").symlink_to(f"{LIBCUDA}.1")
    answer = ContainerAllocateResponse(
        devices=[{"container_path": "/dev/nvidia0", "host_path": f"{tmp_path}/node"}],
        mounts=[
            {"container_path": f"{LIBCUDA}.1", "host_path": f"{tmp_path}/library"},
            {"container_path": "/opt/libunseen.so.1", "host_path": f"{tmp_path}/library"},
        ],
    )
    view = container_view(Machine("a=t4"), answer, {}, tmp_path)
    assert view.nodes == {"/dev/nvidia0": "/dev/nvidia0"}
    assert view.libraries == {"libcuda.so.1": f"{LIBCUDA}.550.163.01"}


def test_nvidia_visible_devices_gives_exactly_that_gpu(tmp_path):
    machine = Machine("a=t4:2")
    answer = ContainerAllocateResponse(envs={"NVIDIA_VISIBLE_DEVICES": machine.gpus[0].uuid})
    nodes = set(container_view(machine, answer, {}, tmp_path).nodes)
    assert nodes == {"/dev/nvidiactl", "/dev/nvidia-uvm", f"/dev/nvidia{machine.gpus[0].minor}"}


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ({"cdi_devices": [{"name": "nvidia.com/gpu=0"}]}, "unresolvable CDI devices"),
        ({"devices": [{"container_path": "/dev/kfd", "host_path": "/dev/kfd"}]}, "No such file"),
        ({"envs": {"NVIDIA_VISIBLE_DEVICES": "7"}}, "unknown device"),
    ],
)
def test_what_a_runtime_would_refuse(tmp_path, answer, reason):
    with pytest.raises(CreateError, match=reason):
        container_view(
            Machine("a=t4"), with_cdi(ContainerAllocateResponse(**answer), tmp_path), {}, tmp_path
        )


def test_the_claim_for_extended_resources_goes_to_the_container_that_asked():
    containers = [{"name": name, "image": "any"} for name in ("main", "sidecar")]
    mapping = {"containerName": "main", "resourceName": "a.org/gpu", "requestName": "request-0"}
    claim = {"resourceClaimName": "made", "requestMappings": [mapping]}
    raw = {
        "metadata": {"name": "p", "namespace": "n", "uid": "u"},
        "spec": {"nodeName": "a", "containers": containers},
        "status": {"extendedResourceClaimStatus": claim},
    }
    pod = msgspec.convert(raw, Pod)
    [(name, request)], unasked = map(pod.claims_of, pod.spec.containers)
    assert (pod.claims[name], request, unasked) == ("made", "request-0", [])
