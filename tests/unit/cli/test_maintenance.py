"""What drain, release and revalidate write, and when they take it for done."""

from dataclasses import replace

import pytest
from msgspec import structs

from gpusteward.api.conditions import GPU_READY, condition
from gpusteward.api.health import MaintenanceRequest, RepairStatus
from gpusteward.api.labels import DRAIN_ANNOTATION, RELEASE_ANNOTATION
from gpusteward.api.meta import Metadata
from gpusteward.api.node import (
    DeviceStatus,
    GPUNode,
    GPUStatus,
    NodeSpec,
    NodeStatus,
    PciStatus,
    Verdict,
)
from gpusteward.api.rollout import NodeRollout
from gpusteward.api.steps import DisruptionGrant
from gpusteward.cli import maintenance
from gpusteward.cli.maintenance import MaintenanceError
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import NodeRecord
from gpusteward.controller.node_spec import Catalog

DRAIN, RELEASE = DRAIN_ANNOTATION, RELEASE_ANNOTATION
PASS = Verdict("Pass", "compute", "Proven", "fine")
SERVING = {"mode": "container", "in_service": True, "verdict": PASS}
MIG = DeviceStatus("MIG-1f", "nvidia.com/gpu", True)
FIRST = GPUStatus("0000:3b:00.0", "nvidia", 0, uuid="GPU-aa", **SERVING)
SECOND = GPUStatus("0000:5e:00.0", "nvidia", 1, uuid="GPU-bb", devices=(MIG,), **SERVING)
INTEL = GPUStatus("0001:5e:00.0", "intel", 0, **SERVING)
GPUS = (FIRST, SECOND, INTEL)
NONE = MaintenanceRequest()


def view(gpus=GPUS, given=NONE, spec=None, generation=1, conditions=(), **status):
    report = NodeStatus(boot_id="boot", observed_generation=1, gpus=tuple(gpus), labels={})
    node = NodeRecord("n", boot_id="boot", orders=given, conditions=conditions)
    metadata, report = Metadata("n", generation=generation), structs.replace(report, **status)
    gpu_node = GPUNode(metadata, spec or NodeSpec(orders=given), report)
    return ClusterView({"n": node}, {"n": gpu_node}, Catalog())


def drained(*words, gpus=GPUS, before=""):
    return maintenance.drain(view(gpus), "n", words).annotations({DRAIN: before})


def released(*words, gpus=GPUS, drain="", release=""):
    operation = maintenance.release(
        view(gpus, MaintenanceRequest.parse(drain, release, "")), "n", words, "new"
    )
    return operation.annotations({DRAIN: drain, RELEASE: release})


@pytest.mark.parametrize(
    ("word", "entry"),
    [
        ("1", "GPU-bb"),
        ("nvidia/0", "GPU-aa"),
        ("Intel/0", "0001:5e:00.0"),
        ("0000:3B:00.0", "GPU-aa"),
        ("00000000:5E:00.0", "GPU-bb"),
        ("3b:00.0", "GPU-aa"),
        ("3b:00", "GPU-aa"),
        ("gpu-AA", "GPU-aa"),
        ("mig-1F", "GPU-bb"),
        ("MIG-1f::3", "GPU-bb"),
    ],
)
def test_any_name_of_a_gpu_is_stored_as_its_uuid_or_else_its_address(word, entry):
    assert drained(word) == {DRAIN: entry}


@pytest.mark.parametrize(
    ("word", "flaw"),
    [("0", "several"), ("5e:00.0", "several"), ("2", "no GPU"), ("", "no GPU"), ("GPU", "no GPU")],
)
def test_a_name_that_is_not_one_gpus_lists_the_valid_ones(word, flaw):
    valid = r"valid: nvidia/0 \(0000:3b:00.0, GPU-aa\), .* intel/0 \(0001:5e:00.0\)"
    with pytest.raises(MaintenanceError, match=f"{flaw}.*{valid}"):
        drained("1", word)


@pytest.mark.parametrize("uuid", ["GPU-bb", "a,GPU-bb", "a b", "a@b", "a" * 125])
def test_a_uuid_that_an_entry_would_garble_or_confuse_gives_way_to_the_address(uuid):
    gpus = structs.replace(FIRST, uuid=uuid), SECOND
    assert drained("0", gpus=gpus) == {DRAIN: FIRST.address}


def test_a_card_takes_its_virtual_functions_along_but_not_the_other_way_round():
    vf = GPUStatus("0001:5e:00.1", "intel", 1, pci=PciStatus(parent=INTEL.address))
    assert drained("0", gpus=(INTEL, vf)) == {DRAIN: f"{INTEL.address},{vf.address}"}
    assert drained("1", gpus=(INTEL, vf)) == {DRAIN: vf.address}


def test_a_drain_keeps_other_entries_and_repeats_none():
    assert drained("1", "GPU-bb", before="x, GPU-aa") == {DRAIN: "x,GPU-aa,GPU-bb"}
    assert drained("1", before="gpu-BB") == {}


def test_an_entry_that_the_controller_would_not_read_is_refused():
    full = ",".join(f"GPU-{number}" for number in range(256))
    with pytest.raises(MaintenanceError, match=f"{DRAIN} has more entries"):
        drained("1", before=full)
    with pytest.raises(MaintenanceError, match=f"{RELEASE} has more entries"):
        released("1", release=full)


def test_a_release_replaces_every_entry_of_its_gpu_and_no_other():
    drain = "gpu-BB,0,0000:5E:00.0,1,nvidia/1,GPU-aa,5e:00.0"
    assert released("1", drain=drain, release="0000:5e:00.0@a GPU-aa@b GPU-bb@c") == {
        DRAIN: "0,GPU-aa,5e:00.0",
        RELEASE: "GPU-aa@b,GPU-bb@new",
    }


@pytest.mark.parametrize(
    ("word", "entry"), [("gpu-OLD", "GPU-old"), ("af:00.0", "0000:af:00.0"), ("0", "0")]
)
@pytest.mark.parametrize("gpus", [GPUS, ()])
def test_an_entry_that_is_for_no_gpu_can_be_released(word, entry, gpus):
    assert released(word, gpus=gpus, drain=f"{entry},GPU-aa") == {DRAIN: "GPU-aa"}


def test_a_wrong_release_names_the_entries_that_are_for_no_gpu():
    with pytest.raises(MaintenanceError, match=r"no GPU 'GPU-olf'; valid: .*not there: GPU-old$"):
        released("GPU-olf", drain="GPU-aa,GPU-old")


def test_a_drain_entry_means_the_same_gpu_as_to_the_agent():
    given = MaintenanceRequest(drain=("nvidia/1",))
    assert maintenance.drained_gpus(view(given=given), "n") == [SECOND]


@pytest.mark.parametrize(
    ("repairs", "drain", "is_released"),
    [
        (RepairStatus(quarantined=True), "", True),
        (RepairStatus(reason="WrongResult"), "", True),
        (RepairStatus(flaps=1, recovered=True), "", False),
        (None, "", False),
        (RepairStatus(quarantined=True, drained=True), "GPU-aa", False),
        (RepairStatus(quarantined=True), "nvidia/0", False),
    ],
)
def test_release_all_takes_troubled_gpus_and_leaves_drained_ones(repairs, drain, is_released):
    gpus = structs.replace(FIRST, repairs=repairs, verdict=None), SECOND
    operation = maintenance.release_all(
        view(gpus, MaintenanceRequest.parse(drain, "", "")), "n", "new"
    )
    assert (operation is not None) == is_released
    if operation:  # not even a drain that arrives meanwhile is ended
        assert operation.annotations({DRAIN: "GPU-aa"}) == {RELEASE: "GPU-aa@new"}


def first(**changes):
    return [structs.replace(FIRST, **changes)]


def result_line(operation, cluster, before=()):
    (result,) = maintenance.next_results(before, cluster, "n", operation)
    return f"{result.state}: {result.reason}: {result.message}"


OUT, DRAINING = RepairStatus(drained=True), MaintenanceRequest(drain=("GPU-aa",))
EMPTY, HELD = first(repairs=OUT), first(repairs=OUT, holders=("team/train",))
BLOCKED = DisruptionGrant(
    "a", "Granted", "2025-01-01T00:00:00Z", ("pod team/train to end (a budget)",)
)
DEAD = condition(GPU_READY, False, "AgentNotReady", "waiting for the pod")
HALTED = NodeSpec(
    orders=DRAINING,
    rollout=NodeRollout(awaits="x is halted", halted=True),
    grant=DisruptionGrant(
        "a", "Queued", "2025-01-01T00:00:00Z", ("an end to the halt: x is halted",)
    ),
)
DRAINS = {
    "behind a halt": (view(HELD, DRAINING, HALTED), "failed: RolloutHalted"),
    "not in the spec": (view(EMPTY, DRAINING, NodeSpec()), "pending: AwaitingController"),
    "not answered": (view(EMPTY, DRAINING, generation=2), "pending: AwaitingReport"),
    "from another boot": (view(EMPTY, DRAINING, boot_id="old"), "pending: AwaitingReport"),
    "a dead agent": (view(EMPTY, DRAINING, conditions=(DEAD,)), "pending: AgentNotReady"),
    "still offered": (view(GPUS, DRAINING), "pending: Withdrawing"),
    "held": (
        view(HELD, DRAINING, NodeSpec(orders=DRAINING, grant=BLOCKED)),
        "pending: Emptying: withdrawn, and held by team/train; waiting for pod team/train to end",
    ),
    "paused": (view(HELD, DRAINING, NodeSpec(orders=DRAINING, paused=True)), "pending: Paused"),
    "empty": (view(EMPTY, DRAINING), "success: Drained"),
    "its driver is gone": (view(first(repairs=OUT, uuid=""), DRAINING), "success: Drained"),
    "never offered": (view(first(mode=None, in_service=False), DRAINING), "success: Drained"),
    "replaced": (view(first(uuid="GPU-new"), DRAINING), "failed: Gone"),
    "not described yet": (view([], DRAINING, labels=None), "pending: Discovering"),
    "released by another": (view(EMPTY), "failed: Overruled"),
    "deleted": (replace(view(), nodes={}), "failed: Deleted"),
}


@pytest.mark.parametrize(("cluster", "expected"), DRAINS.values(), ids=list(DRAINS))
def test_a_drain_is_done_once_a_current_status_shows_the_gpu_out_and_empty(cluster, expected):
    assert result_line(maintenance.drain(view(), "n", ["GPU-aa"]), cluster).startswith(expected)


def test_a_new_grant_does_not_hide_what_a_drain_waits_for():
    operation = maintenance.drain(view(), "n", ["GPU-aa"])
    before = maintenance.next_results([], view(HELD, DRAINING), "n", operation)
    assert "team/train" in result_line(operation, view(HELD, DRAINING, generation=2), before)


FRESH = MaintenanceRequest(release=("GPU-aa@new",), revalidate="new")
OLD = MaintenanceRequest(release=("GPU-aa@old",), revalidate="old")
FAULT = Verdict("Fault", "compute", "WrongResult", "1 + 1 is 3")
VERDICTS = {
    "an earlier token's": (view(first(), FRESH, NodeSpec(orders=OLD)), "pending"),
    "an earlier generation's": (view(first(), FRESH, generation=2), "pending"),
    "none yet": (view(first(verdict=None), FRESH), "pending: Proving"),
    "a pass": (view(first(), FRESH), "success: Proven: pass (compute)"),
    "a fault": (
        view(first(verdict=FAULT, repairs=RepairStatus(outlook="a reset is next")), FRESH),
        "failed: WrongResult: WrongResult: 1 + 1 is 3; a reset is next",
    ),
    "none to come": (
        view(first(verdict=None, mode=None, in_service=False), FRESH),
        "success: LeftAlone",
    ),
    "no mode yet": (
        view(first(verdict=None, mode=None, in_service=False), FRESH, labels=None),
        "pending",
    ),
    "the annotation is reverted": (view(first(), OLD), "failed: Overruled"),
}


@pytest.mark.parametrize(("cluster", "expected"), VERDICTS.values(), ids=list(VERDICTS))
def test_release_and_revalidate_take_only_a_verdict_that_follows_them(cluster, expected):
    start = view(first())
    assert result_line(maintenance.release(start, "n", ["0"], "new"), cluster).startswith(expected)
    assert result_line(maintenance.revalidate(start, "n", "new"), cluster).startswith(expected)


def test_revalidate_covers_the_gpus_that_turn_up_meanwhile():
    operation = maintenance.revalidate(view([]), "n", "new")
    assert result_line(operation, view([], FRESH, labels=None)).startswith("pending")
    assert len(maintenance.next_results([], view(GPUS, FRESH), "n", operation)) == 3
