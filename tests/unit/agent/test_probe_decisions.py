"""Which probes are due, and how a result changes a device's record."""

from dataclasses import replace

import pytest

from gpusteward.agent.checkpoint import HealthRecord
from gpusteward.agent.health.probes import DeviceUsage, due
from gpusteward.agent.health.verdicts import next_record, weigh
from gpusteward.agent.model import Gpu, NodeState, ProbeTarget, fingerprint
from gpusteward.host.pci import Function
from gpusteward.vendors.check_result import busy, fault, proven, unchecked
from gpusteward.vendors.nvidia.driver import Nvidia
from gpusteward.vendors.types import Device, DeviceNode

PASSED, BUSY = proven("compute", "fine"), busy("in use")
BROKEN, UNSURE = fault("compute", "WrongResult", "no"), unchecked("nodes", "ProbeCrashed", "?")
TARGET = ProbeTarget("a", Device("a", "nvidia.com/gpu"), "print")


def situation(verdict=None, *, target=TARGET, fingerprint="print", failures=0, now=0, held=()):
    gpu = Gpu(Function("0000:01:00.0"), vendor=Nvidia(), probe_targets=(target,))
    records = {"a": HealthRecord(fingerprint, verdict, "then", 0, failures)} if verdict else {}
    return NodeState("boot", (gpu,)), records, DeviceUsage(held), 300, now


DUE = {
    "proves a new device": (situation(), ["compute"]),
    "leaves a fresh proof": (situation(PASSED, now=299), []),
    "proves an idle device again": (situation(PASSED, now=300), ["compute"]),
    "ignores a proof of something else": (situation(PASSED, fingerprint="old"), ["compute"]),
    "runs no kernel under a pod": (situation(PASSED, held={"a"}, now=900), []),
    "only starts the driver under a pod": (situation(held={"a"}), ["driver"]),
    "retries a fault in full": (situation(BROKEN, failures=1, held={"a"}, now=2), ["compute"]),
    "backs off from a fault": (situation(BROKEN, failures=5, now=31), []),
    "waits for a discovery": (situation(target=replace(TARGET, fingerprint="")), []),
    "does not probe a known problem": (situation(target=replace(TARGET, problem=BROKEN)), []),
}


@pytest.mark.parametrize(("situation", "depths"), DUE.values(), ids=list(DUE))
def test_which_probes_are_due(situation, depths):
    assert [probe.depth for probe in due(*situation)] == depths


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
def test_only_a_full_pass_clears_a_fault(new, open_, counts, stays):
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


def test_a_stored_fingerprint_keeps_its_value():
    """If the value must change, so must FINGERPRINT_VERSION."""
    node = DeviceNode("nvidia", "/dev/nvidia0", "/run/nvidia/driver/dev/nvidia0", (195, 0))
    assert fingerprint("boot", (1, None, "580.82.07"), (node,), BROKEN) == "v2:ff084fccabdacb35"
