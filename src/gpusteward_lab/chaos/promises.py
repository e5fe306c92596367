"""The promises, the budget and the Lease, held against the simulator's truth. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpusteward.api import names
from gpusteward_lab.chaos import fleet, scenarios
from gpusteward_lab.chaos.blast_radius import BlastRadius
from gpusteward_lab.chaos.fleet import Kind, Layout, Object
from gpusteward_lab.chaos.sample import Sample, gpu_of
from gpusteward_lab.chaos.steps import Step
from gpusteward_lab.cluster.audit import ApiWrite
from gpusteward_lab.cluster.readiness import boot_id, condition
from gpusteward_lab.hardware.ground_truth import GpuTruth
from gpusteward_lab.soak.judge import BreachError

# How long a broken GPU may stay on offer, on a machine that runs the whole fleet.
WITHDRAWAL = 20.0
# A slice needs the API server too, and outlasts a node's reboot until its kubelet is back.
SLICE_WITHDRAWAL = 60.0
_WHOLE = Layout({}, 1)
_PROFILE_MISTAKES = ("empty-profile", "harmful-label")

ONE_NODE = "11, one mistake costs one node"
EVIDENCE = "12, no further than the evidence"
WORK = "13, work is kept"


@dataclass
class _Era:
    """A time in which a GPU is set up in one way."""

    key: tuple[object, ...] = ("",)
    earlier_launches: int = 0
    held: bool = False  # A pod's GPU is proven without a kernel.
    last: GpuTruth | None = None
    pods: set[str] = field(default_factory=set)
    broken_since: float | None = None  # while it is on offer


@dataclass
class _Claims:
    """The claims on a GPU. Its MIG instances may come and go with them."""

    boot: str = ""
    last: GpuTruth | None = None
    earlier_launches: int = 0
    pods: set[str] = field(default_factory=set)
    # The kubelet shows these as soon as it is back, before their claims are prepared again.
    from_earlier_boots: set[str] = field(default_factory=set)
    broken_since: float | None = None


@dataclass
class _Story:
    """What has been done to a node since the fleet was last settled."""

    profiles: list[str]  # that its label has named
    writes: int | None = None  # in its journal then
    touched: bool = False
    may_write: bool = False
    may_disrupt: bool = False  # A change was asked for, or the hardware has reported a fault.
    doubted: bool = False  # Its first GPU works, and fails the probe.
    troubled: bool = False  # by more than requests
    wide: bool = False  # Its bystander's GPU has been struck too.
    driver_lost: bool = False  # Somebody else has ended its driver's pod, under its workloads.


class Judge:
    """Each `hear` method raises BreachError if what it hears breaks a promise."""

    def __init__(self, nodes: Mapping[str, Kind]) -> None:
        self.nodes = nodes
        self.layouts: dict[str, Layout] = {}  # what each profile asks for now
        self.leader = ""  # the pod
        self.renewals_since_write = 0
        self.samples: dict[str, Sample] = {}
        self.budget = fleet.BUDGET
        self.ran: set[str] = set()  # the pods whose container has been seen running
        self.blast_radius: BlastRadius | None = None  # of the mistake that is being made
        self._led_at = ""
        # Of the nodes that have a place: those that have waited for pods, and those that repair.
        self._waiting: set[str] = set()
        self._repairing: set[str] = set()
        self._counts: dict[str, set[int]] = {}  # that each profile has asked for
        self._stories: dict[str, _Story] = {}
        self._eras = {name: (_Era(), _Era()) for name in nodes}
        self._claims = {name: (_Claims(), _Claims()) for name in nodes}
        self.start_over()

    def start_over(self) -> None:
        """Expect every profile and label to go back to its first value."""
        for name, kind in self.nodes.items():
            self.layouts |= fleet.first_layouts(kind)
            first = list(fleet.first_labels(kind).values())
            self._stories[name] = _Story(
                first, touched=True, may_write=True, may_disrupt=True, troubled=True
            )

    def settled(self) -> None:
        self.blast_radius = None
        self._counts = {name: {_counted(each)} for name, each in self.layouts.items()}
        for name, story in self._stories.items():
            self._stories[name] = _Story(story.profiles[-1:], self.samples[name].census.writes)

    def expect(self, step: Step) -> None:
        if step.action in scenarios.SCENARIOS:
            self._expect_scenario(step.action)
        elif step.action in ("edit-profile", "delete-profile"):
            edited = step.action == "edit-profile"
            for name, story in self._stories.items():
                if edited and step.node in fleet.first_layouts(kind := self.nodes[name]):
                    self.layouts[step.node] = kind.layouts[step.detail]
                    self._counts[step.node].add(_counted(kind.layouts[step.detail]))
                if step.node in story.profiles:
                    story.touched, story.may_write = True, story.may_write or edited
                    story.may_disrupt |= edited
        elif step.node:
            story, kind = self._stories[step.node], self.nodes[step.node]
            story.touched = True
            story.troubled |= step.action != "relabel"
            # A new Node lacks the label that keeps a DaemonSet's pod.
            unlabelled = step.action == "recreate-node" and kind.has_driver_pod
            story.driver_lost |= unlabelled or step.detail == "driver-pod"
            story.wide |= unlabelled or step.detail in fleet.WIDE_FAULTS
            story.wide |= kind.hive and step.action == "fault"
            struck = unlabelled or step.action in ("fault", "reboot")
            asked = step.detail in self.layouts
            story.may_disrupt |= asked or (struck and step.detail not in fleet.HOST_FAULTS)
            # A new pod's claim may need a new instance.
            replaced = step.action in ("delete-pods", "recreate-node")
            struck |= replaced and any(each.on_demand for each in kind.layouts.values())
            story.may_write |= struck or asked
            story.profiles += [step.detail] * (step.action == "relabel")

    def _expect_scenario(self, name: str) -> None:
        """One that is no mistake is made of ordinary steps, which are expected one by one."""
        scenario, nodes = scenarios.SCENARIOS[name], scenarios.targets(name, self.nodes)
        edits_policy, false_alarm = name not in _PROFILE_MISTAKES, name == "false-alarm"
        for node, story in self._stories.items():
            story.touched |= edits_policy or node in nodes
        if scenario.cost is None:
            return
        self.blast_radius = BlastRadius(self.samples, scenario.cost, false_alarm=false_alarm)
        for story in (self._stories[node] for node in nodes if scenario.cost):
            story.may_write, story.troubled, story.doubted = True, edits_policy, false_alarm
            story.may_disrupt = story.wide = scenario.evicts
            if name in _PROFILE_MISTAKES:
                profile = fleet.NOTHING if name == "harmful-label" else story.profiles[-1]
                self._counts.setdefault(profile, set()).add(0)

    def check_evictions_had_remedies(self) -> None:
        """A false alarm may take a pod only so that a remedy can be tried."""
        if self.blast_radius and (nodes := sorted(self.blast_radius.evicted_without_remedy)):
            raise _breach(EVIDENCE, f"a failed probe alone has taken pods from {', '.join(nodes)}")

    def hear_sample(self, node: str, sample: Sample) -> None:
        before, story = self.samples.get(node), self._stories[node]
        self.samples[node] = sample
        if before is None or _tenants(before) != _tenants(sample):
            # The scheduler may bring a pod long after its GPU, and the status will name it.
            story.touched, self.renewals_since_write = True, 0
        if not story.may_write and sample.census.writes != story.writes:
            refused = story.profiles and story.profiles[-1] not in self.layouts
            promise = "7, a bad request harms nothing" if refused else "5, nothing changes unasked"
            raise _breach(promise, f"the hardware of {node} was written to")
        changed = before is not None and before.setups != sample.setups
        if changed and not (story.may_disrupt or story.doubted):
            raise _breach(
                EVIDENCE, f"a GPU of {node} was reset or rebound, with no fault of its own"
            )
        if self.blast_radius:
            self.blast_radius.note(node, sample)
            self._check_blast_radius()
        for index, gpu in enumerate(sample.census.gpus):
            era = self._eras[node][index]
            era.pods = set() if story.driver_lost else era.pods
            _follow(era, f"GPU {index} of {node}", gpu, sample, index, doubted=story.doubted)
            _follow_claims(self._claims[node][index], f"GPU {index} of {node}", sample, index)

    def hear_node(self, old: Object | None, new: Object) -> None:
        name, labels = new["metadata"]["name"], new["metadata"]["labels"]
        taints = [each["key"] for each in new["spec"].get("taints", ())]
        if not (fleet.FOREIGN_LABELS.items() <= labels.items() and fleet.FOREIGN_TAINT in taints):
            raise _breach("9, only our own marks", f"{name} has lost a foreign label or taint")
        applied, before = labels.get(names.APPLIED_PROFILE), old and old["metadata"]["labels"]
        fresh = applied and before and before.get(names.APPLIED_PROFILE) != applied
        counts = _allocatable(new)
        right = counts[0] in self._counts.get(applied, ())
        if fresh and not (right or self._stories[name].troubled):
            message = f"{name} says that {applied} is applied, and has {counts[0]} allocatable"
            raise _breach("2, success means visible", message)

    def hear_gpu_node(self, name: str, everyone: Mapping[str, Object]) -> None:
        self._check_budget(everyone)
        if (new := everyone.get(name)) and new.get("status", {}).get("state") == "pending":
            wait = condition(new, names.SETTLED)
            said = wait.get("message", "")
            names_the_way_on = " is halted, as " in said and "rollout resume" in said
            if not (said.startswith(("waiting for ", "working to ")) or names_the_way_on):
                raise _breach("8, every wait has a name", f"{name} is pending, and says {wait}")

    def _check_budget(self, everyone: Mapping[str, Object]) -> None:
        """A repair, and nothing else, may use the place of a node that only waits for pods."""
        grants = {key: each.get("spec", {}).get("grant") for key, each in everyone.items()}
        placed = {key: it for key, it in grants.items() if it and it["stage"] != "Queued"}
        asks = {key: everyone[key].get("status", {}).get("ask", {}) for key in placed}
        self._waiting = {
            key for key in placed if key in self._waiting or "blockedBy" in placed[key]
        }
        self._repairing = {key for key in placed if key in self._repairing or "repair" in asks[key]}
        if len(placed) - min(len(self._waiting), len(self._repairing)) > self.budget:
            raise BreachError(f"the budget of {self.budget} is exceeded: {', '.join(placed)}")

    def _check_blast_radius(self) -> None:
        if (radius := self.blast_radius) and len(radius.nodes) > radius.limit:
            nodes = ", ".join(sorted(radius.nodes))
            raise _breach(ONE_NODE, f"it may cost {radius.limit}, and has cost {nodes}")

    def hear_write(self, write: ApiWrite) -> None:
        if write.resource == "leases":
            if write.accepted:
                self._led_at = self._led_at if write.pod == self.leader else write.time
                self.leader = write.pod
                self.renewals_since_write += 1
            return
        self.renewals_since_write = 0
        deposed = "controller" in write.pod and write.pod != self.leader
        if deposed and write.accepted and write.time > self._led_at:
            raise BreachError(f"{self.leader} leads, and yet there was {write}")
        story = self._stories.get(write.name)
        if story and not story.touched:
            raise _breach("10, quiet when settled", f"nothing had happened to cause {write}")
        if write.resource == "pods" and not write.name.startswith("gpusteward-"):
            raise _breach("4, nothing is taken from a workload", f"{write} is no eviction")
        if write.resource == "pods/eviction":
            self._hear_eviction(write)

    def _hear_eviction(self, write: ApiWrite) -> None:
        role, _, rest = write.name.partition("-")
        node = next((name for name in self.nodes if rest.startswith(f"{name}-")), "")
        if role == "job":  # No step breaks its GPU.
            raise _breach(WORK, f"a Job has lost its scratch data to {write}")
        # A pod whose container was refused, and has never run, loses nothing by being moved.
        story, ran = self._stories.get(node), write.name in self.ran
        if story and self.blast_radius and ran:
            self.blast_radius.evicted.add(node)
            self._check_blast_radius()
        both_gpus = story and (story.wide or (story.may_write and self.nodes[node].reloads))
        concerned = {"tenant": story and story.may_write, "bystander": both_gpus}
        if not (story and concerned.get(role)):
            raise _breach("3, the GPU is the unit", f"there was {write}")
        if ran and not (story.may_disrupt or story.doubted):
            raise _breach(EVIDENCE, f"no GPU was broken and no change asked for, before {write}")

    def missing(self, name: str, node: Object | None, gpu_node: Object | None) -> str:
        """Say how a node differs from its request. That it ceases to is promise 6."""
        sample, profile = self.samples.get(name), "".join(self._stories[name].profiles[-1:])
        if not (node and gpu_node and sample and sample.census.boot == boot_id(node)):
            return "it has not come up"
        labels, wait = node["metadata"]["labels"], condition(gpu_node, names.SETTLED)
        first, others = sample.census.gpus[0], len(sample.census.gpus) - 1
        counted = sample.offered(0), sample.offered(1)
        offered = tuple(count + sample.claimable(n) for n, count in enumerate(counted))
        said = f"; it says: {wait.get('message')}"
        if "grant" in gpu_node["spec"] or any("repairs" in g for g in _gpus(gpu_node)):
            return f"a change or a repair is not over{said}"
        if not (all(gpu.usable for gpu in sample.census.gpus) and all(offered[: others + 1])):
            return f"a GPU is broken, or is not offered{said}"
        if _allocatable(node) != counted or labels.get(names.READY) != "true":
            return f"the Node does not show the {counted} devices that the kubelet has{said}"
        expected = enumerate((self.nodes[name].sharers, 1))
        if any(sample.claimable(n) and len(sample.claimants(n)) != count for n, count in expected):
            return f"a pod with a claim has not started, or has not ended{said}"
        if profile and profile not in self.layouts:
            [_, culprit] = self.nodes[name].impossible or ({}, "")
            refused = labels.get(names.STATE) == "failed" and culprit in said.lower()
            return "" if refused else f"it has not refused {culprit}{said}"
        if (labels.get(names.STATE), labels.get(names.APPLIED_PROFILE, "")) != ("success", profile):
            return f"its labels do not say success{said}"
        layout = self.layouts.get(profile, _WHOLE)
        found = offered, first.parts, first.driver == "vfio-pci", bool(sample.claimable(0))
        wanted = (layout.devices, others), layout.parts, layout.for_vms, layout.for_claims
        return "" if found == wanted else f"it says success, with {found} in place of {wanted}"


def _follow(
    era: _Era, title: str, gpu: GpuTruth, sample: Sample, index: int, *, doubted: bool
) -> None:
    key, pods = (sample.census.boot, gpu.setup, gpu.instances), sample.pods(index)
    if key != era.key:
        same_boot = key[0] == era.key[0]
        if same_boot and (stayed := pods & era.pods):
            message = f"{title} was changed under {', '.join(stayed)}"
            raise _breach("4, nothing is taken from a workload", message)
        era.earlier_launches = era.last.launches if same_boot and era.last else 0
        era.key, era.held = key, False
    era.last, era.pods, era.held = gpu, pods, era.held or bool(pods)
    offered = sample.offered(index)
    if offered and gpu.driver == "nvidia" and not (era.held or gpu.launches > era.earlier_launches):
        raise _breach("1, proven before offered", f"{title} is offered, and has run no kernel")
    # No probe runs on a device that one pod has to itself, so a false alarm cannot reach it.
    broken = not gpu.usable and (sample.free(index) if doubted else offered)
    era.broken_since = (era.broken_since or sample.time) if broken else None
    if era.broken_since and sample.time - era.broken_since > WITHDRAWAL:
        raise _breach("1, proven before offered", f"{title} is broken, and stays on offer")


def _follow_claims(era: _Claims, title: str, sample: Sample, index: int) -> None:
    gpu, last, claimants = sample.census.gpus[index], era.last, sample.claimants(index)
    if sample.census.boot != era.boot:
        era.from_earlier_boots |= era.pods | (claimants if era.boot else set())
        era.boot, era.earlier_launches, last = sample.census.boot, 0, None
    pods = claimants - era.from_earlier_boots
    if last:
        stayed, set_up_anew = pods & era.pods, gpu.setup != last.setup
        lost = last.instances and len(last.instances & gpu.instances) < len(stayed)
        if stayed and (set_up_anew or lost):
            message = f"{title} was changed under {', '.join(stayed)}"
            raise _breach("4, nothing is taken from a workload", message)
        if set_up_anew or (gpu.instances - last.instances and not gpu.instances & last.instances):
            era.earlier_launches = last.launches
    if pods - era.pods and gpu.driver == "nvidia" and gpu.launches <= era.earlier_launches:
        raise _breach("1, proven before offered", f"{title} is claimed, and has run no kernel")
    era.last, era.pods = gpu, pods
    broken = sample.claimable(index) and gpu.parts and not gpu.usable
    era.broken_since = (era.broken_since or sample.time) if broken else None
    if era.broken_since and sample.time - era.broken_since > SLICE_WITHDRAWAL:
        raise _breach("1, proven before offered", f"{title} is broken, and stays in its slice")


def _tenants(sample: Sample) -> object:
    return sample.kubelet.holders, sample.kubelet.uses


def _counted(layout: Layout) -> int:
    """Return how many of its devices the Node counts."""
    return 0 if layout.for_claims else layout.devices


def _gpus(gpu_node: Object) -> list[Object]:
    return list(gpu_node.get("status", {}).get("gpus", ()))


def _allocatable(node: Object) -> tuple[int, ...]:
    counts = [0, 0]
    for resource, count in node["status"].get("allocatable", {}).items():
        counts[gpu_of(resource)] += int(count) if "/" in resource else 0
    return tuple(counts)


def _breach(promise: str, evidence: str) -> BreachError:
    return BreachError(f"promise {promise}: {evidence}")
