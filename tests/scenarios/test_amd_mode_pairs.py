"""Which compute modes go with which memory modes, known before any pod is evicted."""

import pytest

from gpusteward.host.pci import DEVICES
from gpusteward_lab.hardware.file_tree import File
from tests.scenarios.test_amd_partitions import profile
from tests.unit.vendors.conftest import Rig

EVERY = ("SPX", "DPX", "QPX", "CPX")
PAIRS = {
    "mi300x": {"NPS1": EVERY, "NPS2": ("DPX",), "NPS4": ("QPX", "CPX")},
    "mi355x": {"NPS1": EVERY, "NPS2": ("DPX", "QPX", "CPX")},
}


def config_folder(machine):
    return f"{DEVICES}/{machine.gpus[0].address}/compute_partition_config"


@pytest.mark.parametrize(
    ("hardware", "pair"),
    [("mi300x", "CPX/NPS2"), ("mi300x,nps=nps4", "SPX"), ("mi300x,nps=nps4", "DPX")],
)
async def test_a_pair_that_the_driver_would_refuse_disturbs_nobody(bench, hardware, pair):
    node = await bench(hardware)
    await node.settled()
    offered = node.offered()
    node.amend(purpose=profile(pair))
    assert "QPX, CPX with NPS4" in await node.waits("BadPartition")
    assert (node.disruptions, node.machine.journal, node.offered()) == ([], [], offered)


@pytest.mark.parametrize(("hardware", "pair"), [("mi355x", "QPX/NPS2"), ("mi300x,nps=nps4", "QPX")])
async def test_a_pair_that_the_driver_takes_is_made(bench, hardware, pair):
    node = await bench(hardware, purpose=profile(pair))
    assert ((await node.settled()).state, node.offered()) == ("success", {"amd.com/gpu": 4})


async def test_the_driver_is_believed_where_the_table_differs(bench):
    async def unknown_architecture(node):
        path = "/sys/class/kfd/kfd/topology/nodes/1/properties"
        properties = node.machine.tree.read(path).decode()
        node.machine.override(path, properties.replace("version 90500", "version 130000"))

    node = await bench("mi355x", prepare=unknown_architecture)
    [gpu] = (await node.settled()).gpus
    assert gpu.partition.modes == PAIRS["mi355x"]
    assert node.machine.tree.read(f"{config_folder(node.machine)}/xcp_config") == b"SPX\n"


@pytest.mark.parametrize("model", PAIRS)
async def test_a_driver_that_does_not_answer_gets_the_rules_of_its_architecture(bench, model):
    async def read_only(node):
        node.machine.override(f"{config_folder(node.machine)}/xcp_config", File(b"SPX\n"))

    node = await bench(model, prepare=read_only)
    assert (await node.settled()).gpus[0].partition.modes == PAIRS[model]


async def test_a_command_that_only_reads_selects_no_mode():
    node, written = Rig("mi355x"), []
    selector = File(b"SPX\n", store=written.append)
    node.machine.override(f"{config_folder(node.machine)}/xcp_config", selector)
    assert ((await node.gpu()).partition.modes, written) == (PAIRS["mi355x"], [])
