"""The families that amdgpu_drm.h names."""

import pytest
from msgspec.structs import replace

from tests.unit.vendors.conftest import Rig


@pytest.mark.parametrize(("family", "name"), [(152, "GC_12_0_0"), (154, "GC_11_5_4"), (255, None)])
async def test_a_family_gets_its_label_or_else_a_warning(family, name):
    node = Rig("strix-halo")
    [gpu] = node.machine.gpus
    with node.machine.changing() as boot:
        boot.gpu_functions[gpu.address] = replace(gpu, model=replace(gpu.model, family=family))
    discovery = await node.discover()
    assert (discovery.labels.get("amd.com/gpu.family"), bool(discovery.warnings)) == (
        name,
        not name,
    )
