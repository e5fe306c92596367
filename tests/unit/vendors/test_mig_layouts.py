"""Which MIG layout a GPU is to have, where its instances go, and what is refused."""

import functools
import itertools
from collections import Counter

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gpusteward.api.desired_config import DesiredConfig, MigRequest
from gpusteward.api.layouts import Mig, MigProfile, MigStatus, Slice
from gpusteward.api.node import DeviceStatus, GPUStatus
from gpusteward.api.profile import MAX_REPLICAS, Rule, Selector
from gpusteward.api.refusal import RefusalError
from gpusteward.vendors.nvidia.configs import mig_parted
from gpusteward.vendors.nvidia.mig import placement, profiles
from gpusteward.vendors.nvidia.mig.placement import current_layout, place
from gpusteward.vendors.nvidia.mig.plan import built_in_configs, plan_layouts
from gpusteward.vendors.nvidia.mig.task import ComputeInstance, GpuInstance, MigReport
from tests.support import real_file

FLOW = (0, 0, 0, 1)
A100 = (
    MigProfile("1g.10gb", 7, 1, (0, 1, 2, 3, 4, 5, 6)),
    MigProfile("1g.10gb+me", 1, 1, (0, 1, 2, 3, 4, 5, 6), FLOW),
    MigProfile("1g.20gb", 4, 2, (0, 2, 4, 6)),
    MigProfile("2g.20gb", 3, 2, (0, 2, 4)),
    MigProfile("3g.40gb", 2, 4, (0, 4)),
    MigProfile("4g.40gb", 1, 4, (0,)),
    MigProfile("7g.80gb", 1, 8, (0,)),
)
A30 = (
    MigProfile("1g.6gb", 4, 1, (0, 1, 2, 3)),
    MigProfile("1g.6gb+me", 1, 1, (0, 1, 2, 3), FLOW),
    MigProfile("2g.12gb", 2, 2, (0, 2)),
    MigProfile("2g.12gb+me", 1, 2, (0, 2), FLOW),
    MigProfile("4g.24gb", 1, 4, (0,)),
)
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def gpu(index=0, table=A100, slices=None, held=(), **fields):
    return GPUStatus(
        **{
            "address": f"0000:0{index}:00.0",
            "vendor": "nvidia",
            "index": index,
            "model": "A100" if table else "T4",
            "memory_mib": 1,
            "mig": MigStatus(slices is not None, profiles=table) if table else None,
            "slices": tuple(slices or ()),
            "devices": tuple(DeviceStatus(id, "r", True, holders=("ns/pod",)) for id in held),
        }
        | fields
    )


def plan(gpus, in_profile=None, request=None, **desired):
    rules = {status.address: Rule(mig=in_profile) for status in gpus}
    return plan_layouts(
        gpus, rules, DesiredConfig(profile="p", mig=request or MigRequest(), **desired)
    )


def label(config, *rules):
    return MigRequest(config, labelled=True, rules=rules or None)


def asked(layouts):
    return {step.gpus[0][6]: step.mig for step in layouts.steps}


@functools.cache
def every_layout(table):
    """By brute force: each set of places that do not overlap, and that need one flow engine."""
    places = [(profile, start) for profile in table for start in profile.starts]
    layouts = [()]
    for profile, start in places:
        span = set(range(start, start + profile.size))
        layouts += [
            (*layout, (profile, start))
            for layout in layouts
            if not any(span & set(range(at, at + other.size)) for other, at in layout)
            and not (profile.media and any(other.media for other, _ in layout))
        ]
    return [frozenset(Slice(p.name, start, p.size) for p, start in layout) for layout in layouts]


def counts_of(slices):
    return Counter(part.profile for part in slices)


def places_of(slices):
    return frozenset(replace(part, device="") for part in slices)


@st.composite
def changes(draw):
    table = draw(st.sampled_from([A100, A30]))
    layouts = st.sampled_from(every_layout(table))
    names = st.lists(st.sampled_from([profile.name for profile in table]), max_size=8)
    wanted = draw(layouts.map(counts_of) | names.map(Counter))
    existing = [replace(part, device=f"at {part.start}") for part in draw(layouts)]
    existing.sort(key=lambda part: part.start)
    return table, wanted, existing, {part.device for part in existing if draw(st.booleans())}


@seeded
@given(changes())
def test_the_solver_places_and_keeps_exactly_what_brute_force_does(change):
    table, wanted, existing, held = change

    def worth(layout):
        kept = [part for part in existing if replace(part, device="") in layout]
        return sum(part.device in held for part in kept), len(kept)

    possible = [layout for layout in every_layout(table) if counts_of(layout) == wanted]
    layout = place(table, wanted, existing, held)
    assert (layout is not None) == bool(possible)
    if possible:
        assert places_of(layout) in possible
        kept = [part for part in layout if part.device]
        assert set(kept) <= set(existing)
        assert (sum(part.device in held for part in kept), len(kept)) == max(map(worth, possible))
        assert place(table, dict(reversed(wanted.items())), existing[::-1], held) == layout


@pytest.mark.parametrize("table", [A100, A30], ids=["A100", "A30"])
def test_every_set_of_up_to_four_instances_fits_exactly_when_brute_force_says_so(table):
    possible = {frozenset(counts_of(layout).items()) for layout in every_layout(table)}
    for size in range(5):
        for names in itertools.combinations_with_replacement([p.name for p in table], size):
            wanted = Counter(names)
            assert (place(table, wanted) is not None) == (frozenset(wanted.items()) in possible)


class Board:
    """Instances that change one call at a time, and refuse what the driver refuses."""

    def __init__(self):
        self.instances, self.serials = {}, itertools.count()

    def status(self, held):
        instances = tuple(self.instances.values())
        return gpu(slices=current_layout(MigReport(instances=instances)), held=held)

    def calls(self, step):
        planned = placement.changes(list(self.instances.values()), step.slices)
        for id, compute in planned.destroy_computes:
            assert step.disruptive
            assert compute.uuid not in step.keeps
            self.set(id, [other for other in self.instances[id].computes if other != compute])
            yield
        for instance in planned.destroy_instances:
            assert not self.instances.pop(instance.id).computes
            yield
        for new in planned.create:
            if (id := new.existing_id) is None:
                for other in self.instances.values():
                    end, others_end = new.start + new.size, other.start + other.size
                    assert end <= other.start or others_end <= new.start
                id = next(self.serials)
                self.instances[id] = GpuInstance(id, new.profile, new.start, new.size)
                yield
            for slices in new.compute_sizes:
                serial = next(self.serials)
                made = ComputeInstance(
                    serial, profiles.compute_profile(new.profile, slices), f"MIG-{serial}"
                )
                self.set(id, [*self.instances[id].computes, made])
                yield

    def set(self, id, computes):
        names = [profiles.parse(other.profile) for other in computes]
        assert all(sum(parsed.compute for parsed in names) <= name.slices for name in names)
        self.instances[id] = replace(self.instances[id], computes=tuple(computes))


@st.composite
def requests(draw):
    """A layout that fits, with some of its instances cut into compute instances."""
    names = []
    for part in sorted(draw(st.sampled_from(every_layout(A100))), key=lambda part: part.start):
        room, kinds = (
            profiles.parse(part.profile).slices,
            profiles.partial_compute_profiles(part.profile),
        )
        for name in draw(st.lists(st.sampled_from([part.profile, *kinds]), min_size=1, max_size=4)):
            if profiles.parse(name).compute <= room:
                room -= profiles.parse(name).compute
                names.append(name)
    return Mig(devices=dict(Counter(names)))


@seeded
@given(st.lists(st.tuples(requests(), st.integers(0, 12)), max_size=3), requests(), st.data())
def test_planning_converges_from_wherever_a_change_was_cut_short(earlier, request, data):
    board = Board()
    for mig, calls in earlier:
        for step in plan([board.status(())], mig).steps:
            list(itertools.islice(board.calls(step), calls))
    held = {part.device for part in board.status(()).slices if data.draw(st.booleans())} - {""}

    promised = None
    for _ in range(40):  # it is killed after every single call
        steps = plan([board.status(held)], request).steps
        if not steps:
            break
        promised = held & steps[0].keeps.keys() if promised is None else promised
        next(board.calls(steps[0]))
    final = board.status(held)
    assert plan([final], request).steps == ()
    assert counts_of(final.slices) == request.devices
    assert (promised or set()) <= {part.device for part in final.slices}


def test_a_held_instance_is_kept_in_preference_to_two_idle_ones():
    slices = [Slice("1g.10gb", start, 1, id) for start, id in ((0, "a"), (1, "b"), (6, "c"))]
    mig = Mig(devices={"3g.40gb": 1, "1g.10gb": 2})
    (idle,) = plan([gpu(slices=slices)], mig).steps
    (step,) = plan([gpu(slices=slices, held=["c"])], mig).steps
    assert idle.keeps == {"a": MAX_REPLICAS, "b": MAX_REPLICAS}
    assert (step.keeps, step.disruptive) == ({"c": MAX_REPLICAS}, True)


HALF = [Slice("3g.40gb", 4, 4, "a")]
STEPS = {
    "as asked": (gpu(slices=HALF), Mig(devices={"3G.40GB": 1}), None),
    "spelt with all its slices": (gpu(slices=HALF), Mig(devices={"3c.3g.40gb": 1}), None),
    "whole as asked": (gpu(), Mig(enabled=False), None),
    "nothing to turn off": (gpu(table=()), Mig(enabled=False), None),
    "not described yet": (gpu(table=(), memory_mib=0), Mig(devices={"3g.40gb": 1}), None),
    "its instances cannot be listed": (gpu(mig=MigStatus(True)), Mig(), None),
    "nothing is asked": (gpu(slices=HALF), None, None),
    "one more": (gpu(slices=HALF), Mig(devices={"3g.40gb": 2}), False),
    "an orphan": (gpu(slices=[Slice("3g.40gb", 4, 4)]), Mig(), False),
    "a stray pending mode": (gpu(mig=MigStatus(pending=True)), Mig(enabled=False), False),
    "one more, offered as one": (gpu(slices=HALF, merged=True), Mig(devices={"3g.40gb": 2}), True),
    "one fewer": (gpu(slices=HALF), Mig(), True),
    "on": (gpu(), Mig(), True),
    "off": (gpu(slices=[]), Mig(enabled=False), True),
}


@pytest.mark.parametrize(("status", "mig", "disruptive"), STEPS.values(), ids=list(STEPS))
def test_a_step_disrupts_only_if_it_takes_something_away(status, mig, disruptive):
    steps = plan([status], mig).steps
    assert [step.disruptive for step in steps] == ([] if disruptive is None else [disruptive])


def test_names_are_those_that_each_gpu_ends_up_with():
    gpus = [gpu(0), gpu(1, slices=HALF), gpu(2, table=())]
    request = label("c", Rule(Selector(index=(0,)), mig=Mig(devices={"1g.10gb+me": 1})))
    assert list(plan(gpus, request=request).names.values()) == [
        {"nvidia.com/mig-1g.10gb.me"},
        {"nvidia.com/mig-3g.40gb"},
        {"nvidia.com/gpu"},
    ]


def test_built_in_names_follow_each_board():
    gpus = [gpu(0), gpu(1, A30), gpu(2, table=())]
    assert asked(plan(gpus, request=label("All-Balanced"))) == {
        "0": Mig(devices={"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1}),
        "1": Mig(devices={"1g.6gb": 2, "2g.12gb": 1}),
    }
    layouts = plan(gpus, request=label("all-1g.6gb.me"))
    assert asked(layouts) == {"1": Mig(devices={"1g.6gb+me": 1})}
    assert "is not for nvidia GPU 0" in layouts.warnings[0]


def test_a_profile_overrides_a_config_unless_only_the_config_is_labelled():
    in_profile, request = Mig(devices={"7g.80gb": 1}), label("all-3g.40gb")
    first = plan([gpu()], in_profile, request)
    assert (asked(first), first.warnings) == (
        {"0": in_profile},
        ("profile p overrides MIG config all-3g.40gb",),
    )
    second = plan([gpu()], in_profile, request, profile_is_default=True)
    assert asked(second) == {"0": Mig(devices={"3g.40gb": 2})}
    assert second.warnings == ("MIG config all-3g.40gb overrides profile p",)


@pytest.mark.parametrize("request_", [MigRequest("all-1g.10gb"), MigRequest("c", problem="bad")])
def test_a_default_config_is_ignored_where_no_gpu_has_mig(request_):
    layouts = plan([gpu(table=())], request=request_)
    assert (layouts.steps, layouts.warnings) == ((), ())


def test_a_label_is_not_refused_before_every_gpu_is_described():
    gpus = [gpu(0, table=()), gpu(1, table=(), memory_mib=0)]
    assert plan(gpus, request=label("all-1g.10gb")).steps == ()


ONLY_A30 = Rule(Selector(device_id=("20b7",)), mig=Mig())
REFUSALS = {
    "too many": (gpu(), {"3g.40gb": 3}, None, "room for 2 x 3g.40gb"),
    "too many parts": (gpu(), {"1c.3g.40gb": 7}, None, "room for 2 x 3g.40gb"),
    "too few cores": (gpu(), {"4g.40gb": 1, "2g.20gb": 2}, None, "need 8 compute slices"),
    "too little memory": (gpu(), {"3g.40gb": 2, "1g.10gb": 1}, None, "slices would overlap"),
    "one flow engine": (gpu(0, A30), {"1g.6gb+me": 1, "2g.12gb+me": 1}, None, "optical flow"),
    "another board's": (gpu(), {"3g.20gb": 1}, None, r"mean 3g.40gb\? valid: 1g.10gb, "),
    "nonsense": (gpu(), {"half": 1}, None, "no such profile; valid: 1g.10gb"),
    "no such part": (gpu(), {"3c.4g.40gb": 1}, None, "2c.4g.40gb"),
    "twice": (gpu(), {"1g.10gb": 1, "1G.10GB": 1}, None, "names 1g.10gb twice"),
    "no MIG": (gpu(table=()), {}, None, "has no MIG mode"),
    "a bad file": (gpu(), None, MigRequest("c", problem="line 3 is wrong"), "line 3 is wrong"),
    "a misspelt name": (gpu(), None, label("all-balancd"), "did you mean all-balanced"),
    "no entry": (gpu(), None, label("c", ONLY_A30), "no entry selects them"),
    "a label on a T4": (gpu(table=()), None, label("all-enabled"), "they have no MIG mode"),
}


@pytest.mark.parametrize(
    ("status", "devices", "request_", "why"), REFUSALS.values(), ids=list(REFUSALS)
)
def test_what_cannot_be_made_is_refused_with_the_reason(status, devices, request_, why):
    with pytest.raises(RefusalError, match=why):
        plan([status], None if devices is None else Mig(devices=devices), request_)


def test_a_board_whose_driver_lists_no_profiles_gets_the_documented_ones():
    assert profiles.documented_profiles(0x20B2, 8, 81920) == A100
    assert profiles.documented_profiles(profiles.A30, 8, 24576) == A30


# Device id, generation and MiB of the A100 40 GB, A100 80 GB, H100 80 GB, H100 NVL and A30.
BOARDS = [(0x20B0, 8, 40960), (0x20B2, 8, 81920), (0x2330, 9, 81559), (0x2321, 9, 95830)]
BOARDS.append((profiles.A30, 8, 24576))


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: f"{board[0]:04x}")
def test_each_of_nvidias_own_layouts_for_a_board_is_placed_and_is_built_in(board):
    text = real_file("nvidia-mig-configmap.yaml").read_text()
    configs = mig_parted.load(yaml.safe_load(text)["data"]["config.yaml"])
    table = profiles.documented_profiles(*board)
    status, placed = gpu(table=table, slices=[], device_id=f"{board[0]:04x}"), {}
    for name, rules in configs.items():
        try:
            steps = plan([status], request=label(name, *rules)).steps
        except RefusalError as refusal:
            assert refusal.reason != "MIGDoesNotFit", name  # noqa: PT017
            continue  # it is for another board
        placed[name] = steps[0].mig if steps else Mig()
        assert counts_of(steps[0].slices if steps else ()) == placed[name].devices
    assert placed == built_in_configs(table)
