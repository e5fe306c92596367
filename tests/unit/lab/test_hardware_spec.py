"""Node descriptions and fault names, as people type them."""

import pytest

from gpusteward_lab.hardware.faults import FaultError, parse_fault
from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.spec import SpecError, parse_node


def test_reads_models_counts_and_options():
    spec = parse_node("a=h100:2+mi300x,driver=container,partition=dpx,mig=on")
    assert spec.name == "a"
    assert spec.hardware == "h100:2+mi300x,driver=container,partition=dpx,mig=on"
    assert [model.name for model in spec.models] == ["h100", "h100", "mi300x"]
    assert (spec.driver_container, spec.partition, spec.mig) == (True, "DPX", True)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("h100", "NAME=MODEL"),
        ("A_1=h100", "lower-case"),
        ("a=h101", "valid models: rtx-4090.*none"),
        ("a=", "valid models"),
        ("a=h100:0", "1 to 16"),
        ("a=h100:", "1 to 16"),
        ("a=h100:9+t4:9", "up to 16"),
        ("a=none+t4", "stands alone"),
        ("a=arrow-lake:2", "one integrated"),
        ("a=h100,driver=host", "driver=container"),
        ("a=h100,mig=on,mig=on", "twice"),
        ("a=t4,mig=on", "a100, h100"),
        ("a=mi210,partition=cpx", "mi300x"),
        ("a=none,driver=container", "rtx-4090"),
        ("a=rtx-4090,driver=vgpu", "t4, a10, l40s, a100, h100, rtx-pro-6000$"),
        ("a=t4:2,vfio=0+2", "valid GPUs: 0 to 1"),
        ("a=t4,vfio=all,iommu=off", "needs an IOMMU"),
        ("a=t4,group=pairs", "two GPUs"),
        ("a=t4,driver=vgpu,vfs=16", "whose vGPUs use VFs"),
        ("a=a10,driver=vgpu,vfs=2", "valid counts: 32"),
        ("a=arc-b60,vfs=8", "1 to 7"),
    ],
)
def test_a_bad_description_names_what_is_valid(text, advice):
    with pytest.raises(SpecError, match=advice):
        parse_node(text)


def test_a_fault_may_name_its_gpu():
    assert parse_fault("hang@3") == ("hang", 3)
    assert parse_fault("off-bus") == ("off-bus", None)


@pytest.mark.parametrize(
    ("node", "fault", "advice"),
    [
        ("a=t4", "melted", "valid faults: compute-broken"),
        ("a=t4", "hang@x", r"NAME\[@GPU\]"),
        ("a=t4:2", "hang@2", "valid GPUs: 0, 1"),
        ("a=mi210+t4", "remap-failed@0", "valid GPUs: 1"),
        ("a=mi210", "uvm-stale", "for this node: compute-broken, off-bus, busy, hang"),
        ("a=none", "hang", "has none"),
    ],
)
def test_an_impossible_fault_names_what_is_valid(node, fault, advice):
    with pytest.raises(FaultError, match=advice):
        Machine(node, faults=[fault])
