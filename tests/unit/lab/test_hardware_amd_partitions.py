"""The simulated amdgpu refuses and forgets partition modes as the real driver does."""

import errno

import pytest

from gpusteward.host.base import HostError
from gpusteward_lab.hardware.faults import FaultError
from gpusteward_lab.hardware.host import SimulatedHost
from gpusteward_lab.hardware.machine import Machine

POD = "/kubepods/pod11111111-2222-3333-4444-555555555555"
TOPOLOGY = "/sys/class/kfd/kfd/topology"
SYSTEMCTL = ["nsenter", "--mount=/proc/1/ns/mnt", "systemctl"]


class AmdNode:
    """A simulated machine, with shortcuts for its GPUs' partition attributes."""

    def __init__(self, hardware, *faults):
        self.machine = Machine(f"n={hardware}", faults=faults)
        self.host = SimulatedHost(self.machine)

    def path(self, gpu, name):
        return f"/sys/bus/pci/devices/{self.machine.gpus[gpu].address}/{name}_partition"

    def write(self, gpu, kind, text):
        """Return the errno, or 0."""
        try:
            self.host.write(self.path(gpu, f"current_{kind}"), text)
        except OSError as error:
            return error.errno
        return 0

    def modes(self):
        return [
            "/".join(self.host.text(self.path(n, f"current_{k}")) for k in ("compute", "memory"))
            for n in range(len(self.machine.gpus))
        ]

    def partitions(self):
        """Return each KFD node's SIMDs and MiB, in KFD's order."""
        sizes = []
        for number in sorted(map(int, self.host.names(f"{TOPOLOGY}/nodes"))):
            node, bank = (
                dict(map(str.split, self.host.text(f"{folder}/properties").splitlines()))
                for folder in (f"{TOPOLOGY}/nodes/{number}{end}" for end in ("", "/mem_banks/0"))
            )
            sizes.append((int(node["simd_count"]), int(bank["size_in_bytes"]) >> 20))
        return [size for size in sizes if size[0]]

    async def reload(self):
        await self.host.execute(["modprobe", "-r", "amdgpu"], deadline=10)
        await self.host.execute(["modprobe", "amdgpu"], deadline=10)


def test_a_compute_mode_takes_effect_at_once_and_renumbers_kfd():
    node = AmdNode("mi300x:2")
    generation = node.host.text(f"{TOPOLOGY}/generation_id")
    for gpu, mode in ((1, "qpx\n"), (0, "DPX")):
        assert node.write(gpu, "compute", mode) == 0
    assert node.modes() == ["DPX/NPS1", "QPX/NPS1"]
    assert node.partitions() == [(304, 49148)] * 4 + [(608, 98296)] * 2
    assert node.host.text(f"{TOPOLOGY}/generation_id") != generation
    assert [write.data for write in node.machine.journal] == ["qpx\n", "DPX"]


@pytest.mark.parametrize(
    ("kind", "text"), [("compute", "TPX"), ("compute", "8"), ("memory", "NPS8"), ("memory", "4")]
)
def test_a_mode_that_the_gpu_lacks_is_invalid(kind, text):
    assert AmdNode("mi300x").write(0, kind, text) == errno.EINVAL


@pytest.mark.parametrize(
    ("memory", "first", "available"), [("NPS2", "DPX", "DPX"), ("NPS4", "CPX", "QPX, CPX")]
)
async def test_a_memory_mode_reaches_its_whole_hive_at_the_next_load(memory, first, available):
    node = AmdNode("mi300x:9,partition=qpx")
    assert node.write(3, "memory", memory) == 0
    assert node.write(3, "memory", "NPS1") == 0  # skipped, so it takes nothing back
    assert node.modes() == ["QPX/NPS1"] * 9
    await node.reload()
    assert node.modes() == [f"{first}/{memory}"] * 8 + ["SPX/NPS1"]
    assert node.host.text(node.path(0, "available_compute")) == available
    assert node.write(0, "compute", "SPX") == errno.EINVAL


async def test_a_reboot_forgets_modes_and_requests():
    node = AmdNode("mi300x")
    node.write(0, "memory", "NPS4")
    await node.reload()
    node.write(0, "memory", "NPS2")
    node.machine.reboot()
    await node.reload()
    assert node.modes() == ["SPX/NPS1"]


@pytest.mark.parametrize(
    ("option", "cgroup", "other_gpu"),
    [("", POD, 0), ("", "", errno.EBUSY), (",kfd=old", POD, errno.EBUSY)],
)
def test_a_kfd_process_blocks_the_gpus_that_it_can_reach(option, cgroup, other_gpu):
    node = AmdNode(f"mi300x:2{option}")
    pid = node.machine.start_process("trainer", 0, cgroup=cgroup)
    assert [node.write(gpu, "compute", "CPX") for gpu in (0, 1)] == [errno.EBUSY, other_gpu]
    assert node.write(0, "compute", "SPX") == 0
    node.machine.end_process(pid)
    assert node.write(0, "compute", "CPX") == 0


def test_kfd_can_linger_before_every_switch():
    node = AmdNode("mi300x", "kfd-lingers")
    for mode in ("CPX", "SPX"):
        assert [node.write(0, "compute", mode) for _ in range(4)] == [errno.EBUSY] * 3 + [0]


def test_a_missing_partition_leaves_the_others_their_size():
    assert (
        AmdNode("mi300x:8,partition=cpx", "partition-missing@7").partitions() == [(152, 24574)] * 63
    )
    with pytest.raises(FaultError, match="needs an AMD GPU with partitions"):
        AmdNode("mi210", "partition-missing")


async def test_a_service_holds_the_gpus_until_it_is_stopped():
    node = AmdNode("mi300x,services=gpuagent")

    async def systemctl(*arguments):
        return (await node.host.execute([*SYSTEMCTL, *arguments], deadline=10)).strip()

    assert node.write(0, "compute", "DPX") == errno.EBUSY
    with pytest.raises(HostError, match="in use"):
        await node.reload()
    await systemctl("stop", "gpuagent.service")
    assert await systemctl("show", "--property=ActiveState", "--value", "gpuagent") == "inactive"
    assert node.write(0, "compute", "DPX") == 0
    await systemctl("start", "gpuagent")
    assert node.write(0, "compute", "SPX") == errno.EBUSY
    with pytest.raises(HostError, match="not found"):
        await systemctl("start", "other")
