"""Files from real machines and from the vendors' own programs."""

import re
import tarfile

from gpusteward.agent.devices.topology import prefer
from gpusteward.agent.standalone import discover
from gpusteward.host.local import LocalHost
from gpusteward.vendors.types import HostContext
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine
from tests.support import real_file


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


async def host_around(capture, root, mode=None):
    """Build PCI and DRM entries around a KFD topology. Return the GPUs by first KFD node."""
    topology = root / "sys/class/kfd/kfd/topology"
    with tarfile.open(real_file(capture)) as archive:
        for member in archive:
            if member.isfile() and (match := re.search(r"/(nodes/.*)", member.name)):
                write(topology / match[1], archive.extractfile(member).read().decode())
    first_nodes = {}
    for path in topology.glob("nodes/*/properties"):
        node = {key: int(value) for key, value in map(str.split, path.read_text().splitlines())}
        if not (minor := node["drm_render_minor"]):
            continue
        folder = root / f"sys/devices/platform/amdgpu_xcp_{minor}"
        if node["location_id"] & 7 == 0:
            address = f"0000:{node['location_id'] >> 8:02x}:00.0"
            first_nodes[address] = int(path.parent.name)
            folder = root / "sys/bus/pci/devices" / address
            files = {"vendor": "0x1002", "class": "0x038000", "device": hex(node["device_id"])}
            if mode:
                files |= {"current_compute_partition": mode, "current_memory_partition": "NPS1"}
            for name, content in files.items():
                write(folder / name, content)
            (folder / "driver").symlink_to("../../drivers/amdgpu")
        write(folder / f"drm/card{minor - 128}/dev", f"226:{minor - 128}")
        write(folder / f"drm/renderD{minor}/dev", f"226:{minor}")
    node = await discover(HostContext(LocalHost(root), "/run/nvidia/driver"))
    return node, {first_nodes[card.function.address]: card for card in node.gpus}


async def test_eight_mi300x_in_cpx_have_63_partitions(tmp_path):
    node, gpus = await host_around("kfd-mi300x-cpx.tar.gz", tmp_path, "CPX")
    counts = {gpu.function.address[5:7]: len(gpu.devices) for gpu in gpus.values()}
    assert (len(counts), sum(counts.values()), counts["e5"]) == (8, 63, 7)
    assert (
        len({device.edits.nodes[-1].path for gpu in gpus.values() for device in gpu.devices}) == 63
    )
    assert [gpu.function.address for gpu in gpus.values() if gpu.shortfall] == ["0000:e5:00.0"]
    assert node.labels["amd.com/gpu.cu-count"] == "38"
    assert node.labels["beta.amd.com/gpu.cu-count.38"] == "63"
    assert "amd.com/gpu.vram" not in node.labels


async def test_three_mi210_are_taken_from_one_hive(tmp_path):
    node, gpus = await host_around("kfd-mi210.tar.gz", tmp_path)
    assert node.labels["beta.amd.com/gpu.cu-count.104"] == "8"
    assert set(gpus[2].links) == {gpus[node].function.address for node in (3, 4, 5)}
    chosen = prefer({str(node): gpus[node] for node in range(4, 10)}, [], 3)
    assert len(chosen) == 3
    assert set(chosen) <= {"6", "7", "8", "9"}


async def test_eight_h100_get_the_labels_of_gpu_feature_discovery():
    theirs = dict(
        line.split("=") for line in real_file("nvidia-gfd-8xh100.labels").read_text().split()
    )
    # These two read "unknown" only because the vendor's mock has no sysfs.
    theirs |= {"nvidia.com/gpu.mode": "compute", "nvidia.com/gpu.machine": "Lab-Server"}
    ours = (
        await discover(HostContext(SimulatedHost(Machine("n=h100:8")), "/run/nvidia/driver"))
    ).labels
    extra = {"nvidia.com/gpu.present": "true", "gpusteward.io/model.NVIDIA-H100-80GB-HBM3": "8"}
    assert ours == theirs | extra
