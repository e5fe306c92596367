"""The invariants of the chaos schedule, checked against the simulator's own state. No I/O.

The checker gives the benefit of the doubt: once a step has given a node cause to change, such
changes are allowed until the fleet has settled.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from gpusteward.api.conditions import SETTLED
from gpusteward.api.labels import APPLIED_PROFILE_LABEL, READY_LABEL, STATE_LABEL
from gpusteward_lab.cluster.audit import ApiWrite
from gpusteward_lab.cluster.readiness import boot_id, condition
from gpusteward_lab.errors import InvariantError
from gpusteward_lab.hardware.ground_truth import GpuTruth
from gpusteward_lab.soak import fleet
from gpusteward_lab.soak.fleet import Layout, NodeKind, Object
from gpusteward_lab.soak.samples import BlastRadius, Sample
from gpusteward_lab.soak.steps import SCENARIOS, Step, scenario_nodes
from gpusteward_lab.soak.timeline import WITHDRAWAL_TIMEOUT

PROVEN = "promise 1, proven before offered"
VISIBLE = "promise 2, success means visible"
GPU_IS_UNIT = "promise 3, the GPU is the unit"
NOTHING_TAKEN = "promise 4, nothing is taken from a workload"
NOTHING_UNASKED = "promise 5, nothing changes unasked"
RESUMES = "promise 6, it resumes"
BAD_REQUEST = "promise 7, a bad request harms nothing"
NAMED_WAITS = "promise 8, every wait has a name"
OWN_MARKS = "promise 9, only our own marks"
QUIET = "promise 10, quiet when settled"
ONE_NODE = "promise 11, one mistake costs one node"
EVIDENCE = "promise 12, no further than the evidence"
WORK_KEPT = "promise 13, work is kept"

# A slice needs the API server too, and outlasts a node's reboot until its kubelet is back.
SLICE_WITHDRAWAL_TIMEOUT = 60.0


@dataclass
class _Expected:
    """What the steps since the fleet last settled allow to happen on one node."""

    profiles: list[str]  # that the node's label has named
    writes: int | None = None  # in the hardware's journal when the fleet settled
    touched: bool = False  # The node's objects may be written.
    may_write: bool = False  # Its hardware may be written.
    may_disrupt: bool = False  # A change was asked for, or the hardware has reported a fault.
    false_alarm: bool = False  # Its first GPU works, and fails the probe.
    disturbed: bool = False  # It has had more than requests.
    both_gpus: bool = False  # The bystander's GPU is affected too.
    driver_lost: bool = False  # Somebody else has ended its driver pod, under its workloads.


class FleetChecker:
    """Is told each step with `expect`. Each `check` method raises InvariantError at a violation."""

    def __init__(self, nodes: Mapping[str, NodeKind]) -> None:
        self.layouts: dict[str, Layout] = {}  # what each profile asks for now
        self.leader = ""  # the controller's pod that has the Lease
        self.renewals_since_write = 0  # of the Lease, which measure how long all has been quiet
        self.samples: dict[str, Sample] = {}  # the latest, of the nodes that are up
        self.budget = fleet.BUDGET
        self.started_pods: set[str] = set()  # whose container has been seen running
        self.blast_radius: BlastRadius | None = None  # of the mistake that is being made
        self._kinds = nodes
        self._leader_since = ""
        # Of the nodes with a slot in the budget: those that have waited for pods, or repair.
        self._waiting: set[str] = set()
        self._repairing: set[str] = set()
        self._counts: dict[str, set[int]] = {}  # of allocatable, that each profile has asked for
        self._expected: dict[str, _Expected] = {}
        self._histories = {
            name: [(_PluginHistory(), _ClaimHistory()) for _ in range(2)] for name in nodes
        }
        self.reset()

    def reset(self) -> None:
        """Expect every profile and label to go back to its initial value."""
        for name, kind in self._kinds.items():
            self.layouts |= kind.initial_layouts
            profiles = list(kind.initial_labels.values())
            self._expected[name] = _Expected(
                profiles, touched=True, may_write=True, may_disrupt=True, disturbed=True
            )

    def mark_settled(self) -> None:
        """Expect nothing more to happen."""
        self.blast_radius = None
        self._counts = {name: {layout.allocatable} for name, layout in self.layouts.items()}
        for name, old in self._expected.items():
            self._expected[name] = _Expected(old.profiles[-1:], self.samples[name].hardware.writes)

    def expect(self, step: Step) -> None:
        """Allow what may follow from a step."""
        if step.action in SCENARIOS:
            self._expect_scenario(step.action)
        elif step.action in ("edit-profile", "delete-profile"):
            if edited := step.action == "edit-profile":
                self.layouts[step.target] = layout = fleet.kind_of(step.target).layouts[step.detail]
                self._counts[step.target].add(layout.allocatable)
            for expected in self._expected.values():
                if step.target in expected.profiles:
                    expected.touched = True
                    expected.may_write |= edited
                    expected.may_disrupt |= edited
        elif step.target:
            expected, kind = self._expected[step.target], self._kinds[step.target]
            expected.touched = True
            expected.disturbed |= step.action != "relabel"
            # A new Node lacks the label that keeps a DaemonSet's pod.
            unlabelled = step.action == "recreate-node" and kind.has_driver_pod
            expected.driver_lost |= unlabelled or step.detail == "driver-pod"
            expected.both_gpus |= unlabelled or step.detail in fleet.NODE_WIDE_FAULTS
            expected.both_gpus |= kind.hive and step.action == "fault"
            faulted = unlabelled or step.action in ("fault", "reboot")
            asked = step.detail in self.layouts
            expected.may_disrupt |= asked or (faulted and step.detail not in fleet.HOST_FAULTS)
            # A new pod's claim may need a new MIG instance.
            new_pods = step.action in ("delete-pods", "recreate-node")
            new_instance = new_pods and any(layout.on_demand for layout in kind.layouts.values())
            expected.may_write |= faulted or asked or new_instance
            expected.profiles += [step.detail] * (step.action == "relabel")

    def _expect_scenario(self, name: str) -> None:
        """Allow what a mistake may cause. Other scenarios are expected step by step."""
        scenario, nodes = SCENARIOS[name], scenario_nodes(name, self._kinds)
        edits_policy = name not in ("empty-profile", "harmful-label")
        false_alarm = name == "false-alarm"
        for node, expected in self._expected.items():
            expected.touched |= edits_policy or node in nodes
        if scenario.max_nodes is None:
            return
        self.blast_radius = BlastRadius(self.samples, scenario.max_nodes, false_alarm=false_alarm)
        for expected in (self._expected[node] for node in nodes if scenario.max_nodes):
            expected.may_write, expected.disturbed = True, edits_policy
            expected.false_alarm = false_alarm
            expected.may_disrupt = expected.both_gpus = scenario.evicts
            if not edits_policy:
                emptied = expected.profiles[-1]
                profile = fleet.EXCLUDING_PROFILE if name == "harmful-label" else emptied
                self._counts.setdefault(profile, set()).add(0)

    def note_pod(self, pod: Object | None) -> None:
        statuses = pod["status"].get("containerStatuses", ()) if pod else ()
        if pod and any("running" in status["state"] for status in statuses):
            self.started_pods.add(pod["metadata"]["name"])

    def check_evictions_had_repairs(self) -> None:
        """Check that a false alarm has evicted pods only so that a repair could be tried."""
        if self.blast_radius and (nodes := sorted(self.blast_radius.evicted_without_repair)):
            _fail(EVIDENCE, f"a failed probe alone has taken pods from {', '.join(nodes)}")

    def check_sample(self, node: str, sample: Sample | None) -> None:
        """Check a node's hardware and devices. None stands for a node that is down."""
        before, expected = self.samples.pop(node, None), self._expected[node]
        if sample is None:
            return
        self.samples[node] = sample
        if before is None or _tenants(before) != _tenants(sample):
            # The scheduler may bring a pod long after its GPU, and the status will name the pod.
            expected.touched, self.renewals_since_write = True, 0
        if not expected.may_write and sample.hardware.writes != expected.writes:
            bad = expected.profiles and expected.profiles[-1] not in self.layouts
            _fail(BAD_REQUEST if bad else NOTHING_UNASKED, f"the hardware of {node} was written to")
        changed = before is not None and before.setups != sample.setups
        if changed and not (expected.may_disrupt or expected.false_alarm):
            _fail(EVIDENCE, f"a GPU of {node} was reset or rebound, with no fault of its own")
        if self.blast_radius:
            self.blast_radius.update(node, sample)
            self._check_blast_radius()
        for index in range(len(sample.hardware.gpus)):
            plugin, claims = self._histories[node][index]
            plugin.check(f"GPU {index} of {node}", sample, index, expected)
            claims.check(f"GPU {index} of {node}", sample, index)

    def check_node(self, old: Object | None, new: Object | None) -> None:
        """Check that a Node keeps what is not ours, and has the counts of its applied profile."""
        if not new or (name := new["metadata"]["name"]) == fleet.CONTROL:
            return
        labels = new["metadata"]["labels"]
        taints = [taint["key"] for taint in new["spec"].get("taints", ())]
        if not (fleet.FOREIGN_LABELS.items() <= labels.items() and fleet.FOREIGN_TAINT in taints):
            _fail(OWN_MARKS, f"{name} has lost a foreign label or taint")
        applied, before = labels.get(APPLIED_PROFILE_LABEL), old and old["metadata"]["labels"]
        just_applied = applied and before and before.get(APPLIED_PROFILE_LABEL) != applied
        count = _allocatable(new)[0]
        excused = count in self._counts.get(applied, ()) or self._expected[name].disturbed
        if just_applied and not excused:
            _fail(VISIBLE, f"{name} says that {applied} is applied, and has {count} allocatable")

    def check_gpu_node(self, name: str, gpu_nodes: Mapping[str, Object]) -> None:
        """Check the budget, and that the changed GPUNode says what it waits for."""
        self._check_budget(gpu_nodes)
        if (new := gpu_nodes.get(name)) and new.get("status", {}).get("state") == "pending":
            settled = condition(new, SETTLED)
            message = settled.get("message", "")
            explains_halt = " is halted, as " in message and "rollout resume" in message
            if not (message.startswith(("waiting for ", "working to ")) or explains_halt):
                _fail(NAMED_WAITS, f"{name} is pending, and says {settled}")

    def _check_budget(self, gpu_nodes: Mapping[str, Object]) -> None:
        """Count the slots in use. Only a repair may borrow that of a node which waits for pods."""
        grants = {name: node.get("spec", {}).get("grant") for name, node in gpu_nodes.items()}
        slots = {
            name: grant for name, grant in grants.items() if grant and grant["stage"] != "Queued"
        }
        requests = {name: gpu_nodes[name].get("status", {}).get("ask", {}) for name in slots}
        self._waiting = {n for n in slots if n in self._waiting or "blockedBy" in slots[n]}
        self._repairing = {n for n in slots if n in self._repairing or "repair" in requests[n]}
        if len(slots) - min(len(self._waiting), len(self._repairing)) > self.budget:
            raise InvariantError(f"the budget of {self.budget} is exceeded: {', '.join(slots)}")

    def _check_blast_radius(self) -> None:
        if (radius := self.blast_radius) and len(radius.nodes) > radius.limit:
            nodes = ", ".join(sorted(radius.nodes))
            _fail(ONE_NODE, f"it may cost {radius.limit}, and has cost {nodes}")

    def check_write(self, write: ApiWrite) -> None:
        """Check that a write in the audit log has a cause, and is not a deposed leader's."""
        if write.resource == "leases":
            if write.accepted:
                self._leader_since = self._leader_since if write.pod == self.leader else write.time
                self.leader = write.pod
                self.renewals_since_write += 1
            return
        self.renewals_since_write = 0
        deposed = "controller" in write.pod and write.pod != self.leader
        if deposed and write.accepted and write.time > self._leader_since:
            raise InvariantError(f"{self.leader} leads, and yet there was {write}")
        if (expected := self._expected.get(write.name)) and not expected.touched:
            _fail(QUIET, f"nothing had happened to cause {write}")
        if write.resource == "pods" and not write.name.startswith("gpusteward-"):
            _fail(NOTHING_TAKEN, f"{write} is no eviction")
        if write.resource == "pods/eviction":
            self._check_eviction(write)

    def _check_eviction(self, write: ApiWrite) -> None:
        role, _, rest = write.name.partition("-")
        if role == "job":  # No step breaks its GPU.
            _fail(WORK_KEPT, f"a Job has lost its scratch data to {write}")
        if not (node := next((name for name in self._kinds if rest.startswith(f"{name}-")), "")):
            _fail(GPU_IS_UNIT, f"there was {write}")
        # A pod whose container was refused, and has never run, loses nothing by being moved.
        expected, had_run = self._expected[node], write.name in self.started_pods
        if self.blast_radius and had_run:
            self.blast_radius.evicted.add(node)
            self._check_blast_radius()
        both_gpus = expected.both_gpus or (expected.may_write and self._kinds[node].reloads)
        if not {"tenant": expected.may_write, "bystander": both_gpus}.get(role):
            _fail(GPU_IS_UNIT, f"there was {write}")
        if had_run and not (expected.may_disrupt or expected.false_alarm):
            _fail(EVIDENCE, f"no GPU was broken and no change asked for, before {write}")

    def why_unsettled(self, name: str, node: Object | None, gpu_node: Object | None) -> str:
        """Return how a node differs from its request, or "" if it does not."""
        sample, profile = self.samples.get(name), "".join(self._expected[name].profiles[-1:])
        if not (node and gpu_node and sample and sample.hardware.boot == boot_id(node)):
            return "it has not come up"
        kind, labels, gpus = self._kinds[name], node["metadata"]["labels"], sample.hardware.gpus
        healthy = len(sample.healthy(0)), len(sample.healthy(1))
        offered = tuple(count + sample.claimable(index) for index, count in enumerate(healthy))
        says = f"; it says: {condition(gpu_node, SETTLED).get('message')}"
        repairing = any("repairs" in gpu for gpu in gpu_node.get("status", {}).get("gpus", ()))
        if "grant" in gpu_node["spec"] or repairing:
            return f"a change or a repair is not over{says}"
        if not (all(gpu.usable for gpu in gpus) and all(offered[: len(gpus)])):
            return f"a GPU is broken, or is not offered{says}"
        if _allocatable(node) != healthy or labels.get(READY_LABEL) != "true":
            return f"the Node does not show the {healthy} devices that the kubelet has{says}"
        for index, claimants in enumerate((kind.sharers, 1)):
            if sample.claimable(index) and len(sample.claimants(index)) != claimants:
                return f"a pod with a claim has not started, or has not ended{says}"
        if profile and profile not in self.layouts:
            _, culprit = kind.impossible or ({}, "")
            refused = labels.get(STATE_LABEL) == "failed" and culprit in says.lower()
            return "" if refused else f"it has not refused {culprit}{says}"
        if (labels.get(STATE_LABEL), labels.get(APPLIED_PROFILE_LABEL, "")) != ("success", profile):
            return f"its labels do not say success{says}"
        layout = self.layouts.get(profile, Layout({}, 1))
        actual = offered, gpus[0].parts, gpus[0].driver == "vfio-pci", bool(sample.claimable(0))
        wanted = (layout.devices, len(gpus) - 1), layout.parts, layout.for_vms, layout.for_claims
        return "" if actual == wanted else f"it says success, with {actual} in place of {wanted}"


@dataclass
class _PluginHistory:
    """What earlier samples showed of one GPU's devices in the device plugin."""

    setup: tuple[object, ...] = ("",)  # the boot, the GPU's setup and its MIG instances
    launches: int = 0
    launches_before_setup: int = 0
    held: bool = False  # A pod's GPU is proven without a CUDA kernel.
    pods: set[str] = field(default_factory=set)
    broken_since: float | None = None  # while the GPU is offered

    def check(self, title: str, sample: Sample, index: int, expected: _Expected) -> None:
        gpu, pods, healthy = sample.hardware.gpus[index], sample.pods(index), sample.healthy(index)
        if (setup := (sample.hardware.boot, gpu.setup, gpu.instances)) != self.setup:
            same_boot = setup[0] == self.setup[0]
            if same_boot and not expected.driver_lost and (stayed := pods & self.pods):
                _fail(NOTHING_TAKEN, f"{title} was changed under {', '.join(stayed)}")
            self.launches_before_setup = self.launches if same_boot else 0
            self.setup, self.held = setup, False
        self.launches, self.pods, self.held = gpu.launches, pods, self.held or bool(pods)
        proven = self.held or gpu.launches > self.launches_before_setup
        if healthy and gpu.driver == "nvidia" and not proven:
            _fail(PROVEN, f"{title} is offered, and has run no kernel")
        # No probe runs on a device that one pod has to itself, so a false alarm cannot reach it.
        offered = healthy - sample.kubelet.holders.keys() if expected.false_alarm else healthy
        broken = offered and not gpu.usable
        self.broken_since = (self.broken_since or sample.time) if broken else None
        if self.broken_since and sample.time - self.broken_since > WITHDRAWAL_TIMEOUT:
            _fail(PROVEN, f"{title} is broken, and stays on offer")


@dataclass
class _ClaimHistory:
    """What earlier samples showed of one GPU's claims. MIG instances may come and go with them."""

    boot: str = ""
    last: GpuTruth | None = None
    launches_before_setup: int = 0
    pods: set[str] = field(default_factory=set)
    # The kubelet shows these as soon as it is back, before their claims are prepared again.
    pods_of_earlier_boots: set[str] = field(default_factory=set)
    broken_since: float | None = None

    def check(self, title: str, sample: Sample, index: int) -> None:
        gpu, last, claimants = sample.hardware.gpus[index], self.last, sample.claimants(index)
        if sample.hardware.boot != self.boot:
            self.pods_of_earlier_boots |= self.pods | (claimants if self.boot else set())
            self.boot, self.launches_before_setup, last = sample.hardware.boot, 0, None
        pods = claimants - self.pods_of_earlier_boots
        if last:
            stayed, new_setup = pods & self.pods, gpu.setup != last.setup
            kept_instances = last.instances & gpu.instances
            if stayed and (new_setup or (last.instances and len(kept_instances) < len(stayed))):
                _fail(NOTHING_TAKEN, f"{title} was changed under {', '.join(stayed)}")
            if new_setup or (gpu.instances and not kept_instances):
                self.launches_before_setup = last.launches
        proven = gpu.launches > self.launches_before_setup
        if pods - self.pods and gpu.driver == "nvidia" and not proven:
            _fail(PROVEN, f"{title} is claimed, and has run no kernel")
        self.last, self.pods = gpu, pods
        broken = sample.claimable(index) and gpu.parts and not gpu.usable
        self.broken_since = (self.broken_since or sample.time) if broken else None
        if self.broken_since and sample.time - self.broken_since > SLICE_WITHDRAWAL_TIMEOUT:
            _fail(PROVEN, f"{title} is broken, and stays in its slice")


def _tenants(sample: Sample) -> object:
    return sample.kubelet.holders, sample.kubelet.uses


def _allocatable(node: Object) -> tuple[int, ...]:
    """Return a Node's allocatable devices on the first GPU, and on the second."""
    counts = [0, 0]
    for resource, count in node["status"].get("allocatable", {}).items():
        counts[fleet.gpu_of(resource)] += int(count) if "/" in resource else 0
    return tuple(counts)


def _fail(invariant: str, evidence: str) -> NoReturn:
    raise InvariantError(f"{invariant}: {evidence}")
