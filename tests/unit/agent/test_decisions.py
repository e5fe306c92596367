"""The planner, the state of proofs and the preferred allocation, as tables."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusteward.agent import checkpoint
from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.devices.topology import distance, prefer
from gpusteward.agent.health.probes import DeviceUsage, due
from gpusteward.agent.health.verdicts import next_record, weigh
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget
from gpusteward.agent.observe.watches import concerns_gpus
from gpusteward.host.pci import Function
from gpusteward.vendors.check_result import busy, fault, proven, unchecked
from gpusteward.vendors.nvidia.driver import Nvidia
from gpusteward.vendors.types import Device, DiscoveredGpu

PASSED, BUSY = proven("compute", "fine"), busy("in use")
BROKEN, UNSURE = fault("compute", "WrongResult", "no"), unchecked("nodes", "ProbeCrashed", "?")
TARGET = ProbeTarget("a", Device("a", "nvidia.com/gpu"), "print")


def situation(verdict=None, *, target=TARGET, fingerprint="print", failures=0, now=0, held=()):
    gpu = Gpu(Function("0000:01:00.0"), vendor=Nvidia(), probe_targets=(target,))
    records = {"a": HealthRecord(fingerprint, verdict, "then", 0, failures)} if verdict else {}
    return NodeState("boot", (gpu,)), records, DeviceUsage(held), 300, now


PLANS = {
    "proves a new device": (situation(), ["compute"]),
    "leaves a fresh proof": (situation(PASSED, now=299), []),
    "proves an idle device again": (situation(PASSED, now=300), ["compute"]),
    "ignores a proof of something else": (situation(PASSED, fingerprint="old"), ["compute"]),
    "runs no kernel under a pod": (situation(PASSED, held={"a"}, now=900), []),
    "only starts the driver under a pod": (situation(held={"a"}), ["driver"]),
    "retries a fault in full": (situation(BROKEN, failures=1, held={"a"}, now=2), ["compute"]),
    "backs off from a fault": (situation(BROKEN, failures=5, now=31), []),
    "waits for a survey": (situation(target=replace(TARGET, fingerprint="")), []),
    "does not probe a known problem": (situation(target=replace(TARGET, problem=BROKEN)), []),
}


@pytest.mark.parametrize(("given", "depths"), PLANS.values(), ids=list(PLANS))
def test_plan(given, depths):
    assert [step.depth for step in due(*given)] == depths


WEIGHINGS = {
    "a fault opens": (BROKEN, None, BROKEN, BROKEN),
    "a full pass clears it": (PASSED, BROKEN, PASSED, None),
    "a shallow pass does not": (BUSY, BROKEN, BROKEN, BROKEN),
    "nor does a probe that could not run": (UNSURE, BROKEN, UNSURE, BROKEN),
    "a shallow pass will do otherwise": (BUSY, None, BUSY, None),
}


@pytest.mark.parametrize(
    ("new", "open_", "counts", "stays"), WEIGHINGS.values(), ids=list(WEIGHINGS)
)
def test_weigh(new, open_, counts, stays):
    assert weigh(new, open_) == (counts, stays)


@pytest.mark.parametrize(
    ("fingerprint", "new", "since"),
    [("print", PASSED, "then"), ("print", UNSURE, "today"), ("other", PASSED, "today")],
)
def test_only_the_same_verdict_keeps_its_date(fingerprint, new, since):
    assert (
        next_record(HealthRecord("print", PASSED, "then"), fingerprint, new, 1, "today").since
        == since
    )


def gpus(*routes, links=()):
    """Make one device for each route: a NUMA node, then the bridges above the GPU."""
    return {
        str(n): DiscoveredGpu(
            Function(f"at-{n}", numa_node=numa, route=(*bridges, f"at-{n}")),
            links={f"at-{m}": 2 for pair in links if n in pair for m in pair if m != n},
        )
        for n, (numa, *bridges) in enumerate(routes)
    }


TREE = ((0, "r0", "s0"), (1, "r2", "s2"), (0, "r1", "s1"), (0, "r0", "s0"))


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        pytest.param(gpus(*TREE), [], 2, "03", id="one switch"),
        pytest.param(gpus(*TREE), [], 3, "023", id="then one socket"),
        pytest.param(gpus(*TREE, links=[(1, 2)]), [], 2, "12", id="a link beats PCIe"),
        pytest.param(gpus(*TREE[:3]), ["2"], 2, "02", id="keeps what is required"),
        pytest.param(gpus(*TREE), [], 1, "1", id="a single breaks up no pair"),
        pytest.param(gpus(*TREE[:2]), [], 3, "01", id="gives what there is"),
        pytest.param({}, ["gone"], 1, "", id="ignores a lost device"),
    ],
)
def test_prefer(available, required, size, expected):
    assert "".join(sorted(prefer(available, required, size))) == expected


def test_partitions_fill_the_gpu_that_fits_best():
    whole = gpus(*TREE)
    free = {"0": 8, "1": 8, "2": 5, "3": 3}
    available = {f"{key}.{n}": whole[key] for key, count in free.items() for n in range(count)}
    assert {each[0] for each in prefer(available, [], 3)} == {"3"}
    assert {each[0] for each in prefer(available, [], 5)} == {"2"}
    assert {each[0] for each in prefer(available, [], 11)} == {"0", "3"}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7))), st.integers(1, 8))
def test_no_set_of_eight_gpus_is_closer_than_the_preferred_one(links, size):
    available = gpus(*TREE, *TREE, links=links)

    def cost(ids):
        return sum(distance(available[a], available[b]) for a, b in itertools.combinations(ids, 2))

    chosen = prefer(available, [], size)
    assert len(set(chosen)) == size
    assert cost(chosen) == min(map(cost, itertools.combinations(available, size)))


def test_only_kernel_events_about_gpus_wake_the_loop():
    assert concerns_gpus(b"bind@/devices/pci0000:00/0000:00:02.0\0ACTION=bind\0SUBSYSTEM=pci\0")
    assert not concerns_gpus(b"add@/devices/virtual/net/veth1\0ACTION=add\0SUBSYSTEM=net\0")


def test_state_of_format_1_opens_whole(tmp_path):
    sample = Path(__file__).with_name("state-format-1.json")
    loaded, warning = checkpoint.load(sample)
    assert (warning, len(loaded.identities), len(loaded.records)) == ("", 2, 2)
    checkpoint.save(tmp_path / "state.json", loaded)
    assert checkpoint.load(tmp_path / "state.json") == (loaded, "")
    assert [proof.verdict.result for proof in loaded.records.values()] == ["Pass", "Fault"]
    assert (len(loaded.faults), loaded.identities["0000:97:00.0"].layout) == (1, "spx_nps1")
    assert loaded.request.spec.resource_names[0].name == "nvidia.com/t4"


def opened_whole(tmp_path, name):
    sample = Path(__file__).with_name(f"state-format-1-{name}.json")
    loaded, warning = checkpoint.load(sample)
    checkpoint.save(tmp_path / "state.json", loaded)
    stored, saved = (json.loads(each.read_text()) for each in (sample, tmp_path / "state.json"))
    for each in (stored, saved):
        each["memory"].get("listed", []).sort()
        each["memory"]["course"].get("mixed", []).sort()
    assert (warning, saved) == ("", stored)
    return loaded


def test_state_with_claims_opens_whole(tmp_path):
    loaded = opened_whole(tmp_path, "claims")
    assert [each.key for each in loaded.claims.values()] == ["default/half", "default/whole"]
    assert [each.on_demand for each in loaded.applied.gpus.values()] == [True, False]


@pytest.mark.parametrize(("name", "pod"), [("changing", "default/vm"), ("divided", "default/c")])
def test_state_from_the_middle_of_a_change_opens_whole(tmp_path, name, pod):
    assert opened_whole(tmp_path, name).disruption.request.pods == (pod,)


def test_state_with_a_quarantine_and_a_drain_opens_whole(tmp_path):
    state = opened_whole(tmp_path, "healing").remediation
    assert [case.attempts for case in state.gpus.values() if case.quarantine] == [{"ResetGPU": 1}]
    assert state.drained == {"0000:2f:00.0"}


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b'{"format": 2, "memory": {}}', b"[]"])
def test_unusable_state_is_set_aside(tmp_path, content):
    (tmp_path / "state.json").write_bytes(content)
    loaded, warning = checkpoint.load(tmp_path / "state.json")
    assert loaded == checkpoint.Checkpoint()
    assert (tmp_path / "state.unused").read_bytes() == content
    assert "state.unused" in warning


def test_state_with_every_field_set_opens_whole(tmp_path):
    """Unknown keys are skipped on reading, so a renamed attribute would lose its value unseen."""
    assert opened_whole(tmp_path, "every-field").remediation.rollback == "a"
