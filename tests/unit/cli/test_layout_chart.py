"""How divided and shared GPUs are drawn."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from rich.console import Console, Group

from gpusteward.api.layouts import MigStatus, Share, Slice
from gpusteward.api.node import DeviceStatus, GPUStatus, PciStatus, Verdict
from gpusteward.cli.layouts import GpuLayout, Segment, gpu_layouts, side_by_side
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.cli.render.layout_chart import bar, draw_fleet


def lines(parts, width=80):
    console = Console(file=io.StringIO(), width=width)
    console.print(Group(*parts))
    return [line for line in console.file.getvalue().splitlines() if line]


def gpu(index=0, slices=(), vendor="nvidia", share=None, held=(), **fields):
    """`held` has the pods of each device, by its place."""
    cut = tuple(Slice(*shape, device=f"{index}/{n}") for n, shape in enumerate(slices))
    devices = tuple(
        DeviceStatus(id, "x/gpu", True, share=share or Share(), holders=dict(held).get(n, ()))
        for n, id in enumerate([slice.device for slice in cut] or [str(index)])
    )
    holders = tuple(pod for device in devices for pod in device.holders)
    whole = GPUStatus(f"0000:{index:02x}:00.0", vendor, index, mode="container", holders=holders)
    return replace(whole, **{"width": 8, "slices": cut, "devices": devices} | fields)


def cpx(index, **options):
    return gpu(index, [("cpx_nps4", n, 1) for n in range(8)], "amd", **options)


def only_bar(*gpus):
    [layout] = gpu_layouts(gpus).values()
    return bar(layout)


MIG = [("3g.40gb", 4, 4), ("1g.10gb", 0, 1), ("1g.10gb", 1, 1)]
PODS = tuple(f"team/player-{n}" for n in range(50))


def test_slices_are_drawn_to_scale_with_free_room_and_holders():
    assert lines(gpu_details([gpu(0, MIG, held={0: ("a/train",), 2: ("b/serve",)})])) == [
        "  nvidia 0  |---|a##|.......|b##############|  2x 1g.10gb, 3g.40gb",
        "            a=b/serve  b=a/train",
        "  (# allocated, - free, . undivided)",
    ]


def test_identical_gpus_share_a_bar():
    gpus = [cpx(n, held={1: ("a/b",)} if n == 2 else {}) for n in range(8)]
    assert lines(gpu_details(gpus))[:3] == [
        "  amd 0-1,3-7  |---|---|---|---|---|---|---|---|  8x cpx_nps4",
        "  amd 2        |---|a##|---|---|---|---|---|---|  8x cpx_nps4",
        "               a=a/b",
    ]


@pytest.mark.parametrize(("count", "marks"), [(0, 0), (1, 1), (25, 16), (49, 30), (50, 31)])
def test_a_shared_gpu_fills_with_its_pods_and_looks_full_only_when_it_is(count, marks):
    drawn = only_bar(gpu(share=Share(50), held={0: PODS[:count]}))
    assert drawn == f"|{'#' * marks:-<31}|"


def test_every_pod_is_named_whole_at_80_columns_and_on_one_line_in_a_pipe():
    shared = [gpu(share=Share(50, "mps"), held={0: PODS})]
    narrow = lines(gpu_details(shared))
    assert "50 MPS replicas, 50 allocated" in narrow[0]
    assert max(map(len, narrow)) <= 80
    assert " ".join(narrow[1:-1]).replace(",", "").split() == list(PODS)
    assert lines(gpu_details(shared), width=2000)[1].strip() == ", ".join(PODS)


def test_a_whole_gpu_is_not_drawn():
    gpus = [gpu(0, held={0: ("a/b",)}), gpu(1, [("spx_nps1", 0, 8)], "amd")]
    assert lines(gpu_details(gpus)) == ["nvidia GPU 0 (0000:00:00.0) is held by a/b"]
    assert not draw_fleet({"n": gpu_layouts(gpus).values()})


def test_mig_mode_without_instances_is_all_free_room():
    assert only_bar(gpu(devices=(), mig=MigStatus(True))) == f"|{'.' * 31}|"


def test_slices_that_share_memory_share_its_room():
    halves = gpu(0, [("1c.3g.40gb", 0, 4), ("2c.3g.40gb", 0, 4)])
    assert only_bar(halves) == "|-------|-------|...............|"


def test_only_the_slice_that_fails_is_marked():
    sound = gpu(0, MIG, verdict=Verdict("Fault", "compute", "WrongAnswer", "x"))
    devices = (replace(sound.devices[0], healthy=False), *sound.devices[1:])
    assert only_bar(replace(sound, devices=devices)) == "|---|---|.......|!!!!!!!!!!!!!!!|"


def test_a_pod_with_a_merged_gpu_has_every_slice_and_counts_as_one_device():
    merged = gpu(0, MIG, held={0: ("a/b",)}, merged=True)
    assert only_bar(merged) == "|a##|a##|.......|a##############|"
    assert "1 x/gpu" in lines([gpu_table([merged], "")], 200)[1]


def test_vgpus_take_their_share_of_the_gpu():
    devices = [DeviceStatus(id, "x/NVIDIA_A10-6Q", True, holders=(id,)) for id in ("p", "q")]
    split = gpu(devices=tuple(devices), vgpus={"A10-6Q": 2}, vgpu_types={"A10-6Q": 4})
    assert only_bar(split) == "|a######|b######|...............|"


def test_vfs_are_parts_of_their_gpu_and_show_whether_they_are_offered():
    pf = gpu(0, vendor="intel")
    vfs = [gpu(n, vendor="intel", pci=PciStatus(parent=pf.address)) for n in (1, 2, 3)]
    assert only_bar(replace(pf, mode=None), *vfs[:2]) == "|---------------|---------------|"
    hidden = (replace(vf, mode=None) for vf in vfs)
    assert only_bar(pf, *hidden) == "|-------|~~~~~~~|~~~~~~~|~~~~~~~|"


@given(st.lists(st.integers(1, 4), min_size=1, max_size=64), st.integers(0, 4))
def test_no_part_is_too_small_to_be_seen(sizes, free):
    states = ("offered", "withheld")
    parts = side_by_side(
        Segment("p", size=size, state=states[n % 2]) for n, size in enumerate(sizes)
    )
    drawn = bar(GpuLayout("intel", 0, sum(sizes) + free, parts)).replace("|", "")
    runs = [mark for before, mark in zip(f" {drawn}", drawn, strict=False) if mark != before]
    assert runs == ["-~"[n % 2] for n in range(len(sizes))] + ["."] * bool(free)


def test_nodes_that_look_alike_are_drawn_once():
    idle = gpu_layouts([cpx(n) for n in range(8)]).values()
    assert lines(draw_fleet({f"n{n}": idle for n in range(300)}))[:2] == [
        "n0, n1, n2, n3 and 296 more",
        "  amd 0-7  |---|---|---|---|---|---|---|---|  8x cpx_nps4",
    ]


def test_a_busy_fleet_is_summed_up_by_layout():
    def node(name):
        return gpu_layouts([cpx(n, held={0: (f"{name}/{n}",)}) for n in range(8)]).values()

    assert lines(draw_fleet({f"n{n}": node(n) for n in range(100)}))[1:3] == [
        "  800x amd  |###|---|---|---|---|---|---|---|  8x cpx_nps4",
        "            800 of 6400 allocated, on n0, n1 and 98 more",
    ]


def test_a_name_cannot_send_codes_to_the_terminal():
    drawn = lines(gpu_details([gpu(0, [("\x1b[2J", 0, 4)], held={0: ("[red]\x1b[0m",)})]))
    assert "\x1b" not in "".join(drawn)
    assert "[red]" in drawn[1]
