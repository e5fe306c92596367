"""The metadata file from which KubeVirt learns the device of a VM's claim."""

import json
import os
import shutil

import pytest
from msgspec.structs import replace

from gpusteward.api.profile import PASSTHROUGH, VGPU, Rule
from gpusteward.host import selinux
from gpusteward_lab.light.injection import CreateError
from gpusteward_lab.light.vm import vm

WHOLE = Rule(mode=PASSTHROUGH)
STANDARD = "/var/run/kubernetes.io/dra-device-attributes"
FILE = "gpusteward.io-metadata.json"


async def launch(node, pod, *args):
    """Return the exit code and the output of the stand-in for virt-launcher."""
    return await vm(node.machine, node.view(pod), args, None, node.files(pod))


def metadata_files(node):
    specs = node.options.cdi_dir.glob("*metadata*")
    return [*specs, *node.options.state_dir.glob("metadata/*")]


@pytest.mark.parametrize(
    ("hardware", "rule", "attribute"),
    [
        ("t4:2", WHOLE, "resource.kubernetes.io/pciBusID"),
        ("a10,driver=vgpu", Rule(mode=VGPU, vgpu={"A10-12Q": 2}), "mdevUUID"),
        (
            "l40s,driver=vgpu",
            Rule(mode=VGPU, vgpu={"L40S-24Q": 2}),
            "resource.kubernetes.io/pciBusID",
        ),
    ],
)
async def test_each_vm_starts_on_the_device_of_its_own_claim(dra_bench, hardware, rule, attribute):
    node = await dra_bench(hardware, rule)
    devices = node.api.devices()
    assert len(devices) == 2
    for pod, (name, device) in zip("ab", devices.items(), strict=True):
        await node.prepare(pod, name)
        code, output = await launch(node, pod, f"claim={pod}/gpu")
        assert code == 0, output
        assert f"claim={pod}/gpu={device['attributes'][attribute]['string']} " in output


async def test_each_request_of_a_template_has_a_file_where_each_kubevirt_looks(dra_bench):
    node = await dra_bench("t4:2", WHOLE)
    node.api.allocate("made-x7k", *sorted(node.api.shown))
    claim = node.api.claims["made-x7k"]
    devices = (
        replace(claim.devices[0], request="left"),
        replace(claim.devices[1], request="right"),
    )
    node.api.claims["made-x7k"] = replace(claim, devices=devices, pod_claim_name="gpus")
    await node.prepare("vm", claim="made-x7k")

    files = node.files("vm")
    assert len(files) == 4
    for pick, gpu in zip(devices, node.machine.gpus, strict=True):
        standard = files[f"{STANDARD}/resourceclaimtemplates/gpus/{pick.request}/{FILE}"]
        assert standard == files[f"/var/run/dra-device-attributes/made-x7k/{pick.request}/{FILE}"]
        attributes = {"resource.kubernetes.io/pciBusID": {"string": gpu.address}}
        device = {"driver": "gpusteward.io", "pool": "n", "name": pick.name}
        assert json.loads(standard.read_bytes()) == {
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": {
                "name": "made-x7k",
                "namespace": "default",
                "uid": "made-x7k",
                "generation": 1,
            },
            "podClaimName": "gpus",
            "requests": [{"name": pick.request, "devices": [device | {"attributes": attributes}]}],
        }
    assert (await launch(node, "vm", "template=gpus/left", "template=gpus/right"))[0] == 0


async def test_the_stand_in_fails_without_the_file(dra_bench):
    node = await dra_bench("t4", WHOLE)
    await node.prepare("vm", *node.api.shown)
    code, output = await vm(node.machine, node.view("vm"), ["claim=vm/gpu"], None)
    assert (code, "0 files match" in output) == (1, True)


@pytest.mark.parametrize("state_is_lost", [False, True])
async def test_the_file_outlasts_the_agent_and_goes_with_the_claim(dra_bench, state_is_lost):
    node = await dra_bench("t4:2", WHOLE)
    for pod, name in zip(("stays", "goes"), sorted(node.api.shown), strict=True):
        await node.prepare(pod, name)
    await node.stop()
    if state_is_lost:
        node.lose_every_record()
    node.start()
    await node.settled()
    assert len(metadata_files(node)) == 4

    await node.end("goes")
    await node.until(lambda: len(metadata_files(node)) == 2)
    assert (await launch(node, "stays", "claim=stays/gpu"))[0] == 0
    await node.end("stays")
    await node.until(lambda: not metadata_files(node))


async def test_a_spec_that_is_lost_with_the_run_folder_is_written_again(dra_bench):
    node = await dra_bench("t4", WHOLE)
    await node.prepare("vm", *node.api.shown)
    await node.stop()
    shutil.rmtree(node.options.cdi_dir)
    with pytest.raises(CreateError):
        node.files("vm")
    node.start()
    await node.settled()
    assert (await launch(node, "vm", "claim=vm/gpu"))[0] == 0


async def test_a_claim_is_not_prepared_until_its_file_is_written(dra_bench):
    node = await dra_bench("t4", WHOLE)
    in_the_way = node.options.state_dir / "metadata"
    in_the_way.touch()
    await node.is_refused_with(f"cannot write {in_the_way}", "vm", *node.api.shown)
    in_the_way.unlink()
    await node.prepare("vm")
    assert (await launch(node, "vm", "claim=vm/gpu"))[0] == 0


async def test_a_containers_claim_gets_no_file(dra_bench):
    node = await dra_bench("t4")
    await node.prepare("train", *node.api.shown)
    assert (node.files("train"), metadata_files(node)) == ({}, [])


async def test_under_selinux_the_folder_is_labelled_before_a_file_is_made(dra_bench, monkeypatch):
    def label(folder, name, value):
        labelled.append((folder, name, value, os.listdir(folder)))

    labelled = []
    monkeypatch.setattr(selinux, "is_enabled", lambda: True)
    monkeypatch.setattr(os, "setxattr", label)
    node = await dra_bench("t4", WHOLE)
    await node.prepare("vm", *node.api.shown)
    await node.more_passes()
    [folder] = {file.parent for file in node.files("vm").values()}
    assert labelled == [(folder, "security.selinux", b"system_u:object_r:container_file_t:s0", [])]
