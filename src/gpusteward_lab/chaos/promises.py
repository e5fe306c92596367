"""The ten promises, the budget and the Lease, held against the simulator's truth. No I/O."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpusteward.api import names
from gpusteward.kubelet.podresources import KubeletView
from gpusteward_lab.chaos import fleet
from gpusteward_lab.chaos.fleet import BYSTANDER, Kind, Layout, Object
from gpusteward_lab.chaos.steps import Step
from gpusteward_lab.cluster.audit import Write
from gpusteward_lab.cluster.settling import boot_id, condition
from gpusteward_lab.hardware.truth import Census, Standing
from gpusteward_lab.soak.judge import BreachError

# How long a broken GPU may stay on offer, on a machine that runs the whole fleet.
WITHDRAWAL = 20.0
# A slice needs the API server too, and outlasts a node's reboot until its kubelet is back.
SLICE_WITHDRAWAL = 60.0
_WHOLE = Layout({}, 1)


class Sample(NamedTuple):
    """One node at one moment."""

    time: float
    census: Census
    kubelet: KubeletView
    listed: Sequence[str] = ()  # the devices in its ResourceSlices

    def offered(self, gpu: int) -> int:
        lists = self.kubelet.allocatable.items()
        return sum(len(ids) for resource, ids in lists if _gpu_of(resource) == gpu)

    def pods(self, gpu: int) -> set[str]:
        return {each.pod for each in self.kubelet.holders.values() if _gpu_of(each.resource) == gpu}

    def claimable(self, gpu: int) -> int:
        return sum(self._is_on(gpu, name) for name in self.listed)

    def claimants(self, gpu: int) -> set[str]:
        uses = self.kubelet.uses
        return {use.pod for use in uses for _, name in use.devices if self._is_on(gpu, name)}

    def _is_on(self, gpu: int, name: str) -> bool:
        addresses = [each.address for each in self.census.gpus[gpu : gpu + 1]]
        return any(re.sub("[:.]", "-", each) in name for each in addresses)


@dataclass
class _Era:
    """A time in which a GPU is set up in one way."""

    key: tuple[object, ...] = ("",)
    earlier_launches: int = 0
    held: bool = False  # A pod's GPU is proven without a kernel.
    last: Standing | None = None
    pods: set[str] = field(default_factory=set)
    broken_since: float | None = None  # while it is on offer


@dataclass
class _Claims:
    """The claims on a GPU. Its MIG instances may come and go with them."""

    boot: str = ""
    last: Standing | None = None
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
        self._led_at = ""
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
            self._stories[name] = _Story(first, touched=True, may_write=True, troubled=True)

    def settled(self) -> None:
        self._counts = {name: {_counted(each)} for name, each in self.layouts.items()}
        for name, story in self._stories.items():
            self._stories[name] = _Story(story.profiles[-1:], self.samples[name].census.writes)

    def expect(self, step: Step) -> None:
        if step.action in ("edit-profile", "delete-profile"):
            edited = step.action == "edit-profile"
            for name, story in self._stories.items():
                if edited and step.node in fleet.first_layouts(kind := self.nodes[name]):
                    self.layouts[step.node] = kind.layouts[step.detail]
                    self._counts[step.node].add(_counted(kind.layouts[step.detail]))
                if step.node in story.profiles:
                    story.touched, story.may_write = True, story.may_write or edited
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
            # A new pod's claim may need a new instance.
            replaced = step.action in ("delete-pods", "recreate-node")
            struck |= replaced and any(each.on_demand for each in kind.layouts.values())
            story.may_write |= struck or step.detail in self.layouts
            story.profiles += [step.detail] * (step.action == "relabel")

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
        for index, gpu in enumerate(sample.census.gpus):
            era = self._eras[node][index]
            era.pods = set() if story.driver_lost else era.pods
            _follow(era, f"GPU {index} of {node}", gpu, sample, index)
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
        grants = ((key, each.get("spec", {}).get("grant")) for key, each in everyone.items())
        placed = [key for key, grant in grants if grant and grant["stage"] != "Queued"]
        if len(placed) > fleet.BUDGET:
            raise BreachError(f"the budget of {fleet.BUDGET} is exceeded: {', '.join(placed)}")
        if (new := everyone.get(name)) and new.get("status", {}).get("state") == "pending":
            wait = condition(new, names.SETTLED)
            if not wait.get("message", "").startswith(("waiting for ", "working to ")):
                raise _breach("8, every wait has a name", f"{name} is pending, and says {wait}")

    def hear_write(self, write: Write) -> None:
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
        stories = self._stories.items()
        fair_game = [f"tenant-{name}-" for name, story in stories if story.may_write]
        fair_game += (
            f"bystander-{name}-"
            for name, story in stories
            if story.wide or (story.may_write and self.nodes[name].reloads)
        )
        if write.resource == "pods/eviction" and not write.name.startswith(tuple(fair_game)):
            raise _breach("3, the GPU is the unit", f"there was {write}")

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


def _follow(era: _Era, title: str, gpu: Standing, sample: Sample, index: int) -> None:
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
    era.broken_since = (era.broken_since or sample.time) if offered and not gpu.usable else None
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


def _gpu_of(resource: str) -> int:
    return int(resource == BYSTANDER)


def _gpus(gpu_node: Object) -> list[Object]:
    return list(gpu_node.get("status", {}).get("gpus", ()))


def _allocatable(node: Object) -> tuple[int, ...]:
    counts = [0, 0]
    for resource, count in node["status"].get("allocatable", {}).items():
        counts[_gpu_of(resource)] += int(count) if "/" in resource else 0
    return tuple(counts)


def _breach(promise: str, evidence: str) -> BreachError:
    return BreachError(f"promise {promise}: {evidence}")
