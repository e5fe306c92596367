"""The kinds of node in a soak, and the profiles and workloads that go with them. No I/O.

In the chaos schedule a tenant pod has a node's first GPU, which steps change and break. Only a bad
edit changes the second GPU, which a bystander pod has under its own resource name or by a claim.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

from gpusteward.api.labels import PROFILE_LABEL
from gpusteward.kube.kinds import DAEMON_SET, DEPLOYMENT, GPU_PROFILE
from gpusteward_lab import workloads
from gpusteward_lab.tools import pins

Object = dict[str, Any]

TENANT, BYSTANDER = "gpusteward.io/tenant", "gpusteward.io/bystander"
BUDGET = 3
CONTROL = "control"  # the node of the controllers, which no step touches
SLOTS = ("a", "b")  # Each kind has a profile for each slot. Edits change their layouts.
BAD_SLOT = "bad"  # of the profile that the kind's hardware cannot have
EXCLUDING_PROFILE = "nothing"  # a profile for any hardware, which leaves no device

FOREIGN_LABELS = {"example.com/rack": "7", "nvidia.com/gpu.machine": "theirs"}
FOREIGN_TAINT = "example.com/slow"


class Layout(NamedTuple):
    """A profile's rule for the first GPU, and what must result from it."""

    rule: Object
    devices: int  # that the first GPU offers
    parts: int = 1  # that its hardware has
    for_vms: bool = False

    @property
    def on_demand(self) -> bool:
        return bool(self.rule.get("mig", {}).get("onDemand"))

    @property
    def for_claims(self) -> bool:
        return self.on_demand or self.rule.get("allocation") == "dra"

    @property
    def allocatable(self) -> int:
        return 0 if self.for_claims else self.devices


@dataclass(frozen=True)
class NodeKind:
    """A node's hardware, with the layouts and the faults that steps may give it."""

    name: str
    hardware: str
    layouts: Mapping[str, Layout]  # the slots begin with the first two
    faults: tuple[str, ...]
    impossible: tuple[Object, str] | None = None  # a rule, and what its refusal must name
    hive: bool = False  # Its GPUs are reset together.
    reloads: bool = False  # Passing one GPU through reloads the driver of both.
    sharers: int = 1  # how many pods have its tenant's claim

    @property
    def has_driver_pod(self) -> bool:
        return "driver=container" in self.hardware

    @property
    def has_claims(self) -> bool:
        return any(layout.for_claims for layout in self.layouts.values())

    def profile(self, slot: str) -> str:
        return f"{self.name}-{slot}"

    @property
    def initial_labels(self) -> dict[str, str]:
        return {PROFILE_LABEL: self.profile(SLOTS[0])} if self.layouts else {}

    @property
    def initial_layouts(self) -> dict[str, Layout]:
        return dict(zip(map(self.profile, SLOTS), self.layouts.values(), strict=False))


def _shared(replicas: int) -> Layout:
    return Layout({"replicas": replicas}, replicas)


def _mig(profile: str, count: int) -> Layout:
    return Layout({"mig": {"devices": {profile: count}}}, count, count)


def _amd(mode: str, count: int) -> Layout:
    return Layout({"partition": {"compute": mode}}, count, count)


def _vfs(count: int) -> Layout:
    return Layout({"sriov": {"vfs": count}, "allowReset": True}, count or 1, count or 1)


def _claimed(layout: Layout) -> Layout:
    return layout._replace(rule=layout.rule | {"allocation": "dra"})


_NO_MIG = {"mig": {"devices": {"1g.10gb": 1}}}, "mig"
# A GPU that serves VMs is never reset, so kinds with a VM layout get no fault that needs it.
CHAOS_KINDS = (
    NodeKind(
        "mig",
        "h100:2",
        {"halves": _mig("3g.40gb", 2), "whole": Layout({"mig": {"enabled": False}}, 1)}
        | {"thirds": _mig("2g.20gb", 3)},
        ("xid:48", "ecc", "node-closed", "uvm-missing", "off-bus"),
        ({"mig": {"devices": {"7g.80gb": 2}}}, "7g.80gb"),
    ),
    NodeKind(
        "demand",
        "a100:2",
        # Of the 25 instances that are on offer, only the tenant's may exist.
        {"demand": Layout({"mig": {"onDemand": True}}, 25), "plugin": _mig("2g.20gb", 3)}
        | {"halves": _claimed(_mig("3g.40gb", 2))},
        ("xid:48", "ecc", "uvm-missing", "off-bus", "mig-create-fails"),
        ({"mig": {"devices": {"7g.80gb": 2}}, "allocation": "dra"}, "7g.80gb"),
    ),
    NodeKind(
        "amd",
        "mi300x:2",
        {"spx": _amd("SPX", 1), "dpx": _amd("DPX", 2), "qpx": _amd("QPX", 4)},
        ("ecc", "off-bus"),
        ({"partition": {"compute": "SPX", "memory": "NPS4"}}, "nps4"),
        hive=True,
    ),
    NodeKind(
        "vm",
        "t4:2",
        {"shared": _shared(2), "vm": Layout({"mode": "vm-passthrough"}, 1, for_vms=True)}
        | {"crowded": _shared(5)},
        ("uvm-missing", "uvm-stale", "module-unloaded", "off-bus"),
        _NO_MIG,
    ),
    NodeKind(
        "intel",
        "flex-170:2",
        {"whole": _vfs(0), "two": _vfs(2), "three": _vfs(3)},
        ("wedged", "off-bus"),
        ({"sriov": {"vfs": 200}}, "sriov"),
    ),
    NodeKind(
        "driver",
        "rtx-4090:2,driver=container",
        {"five": _shared(5), "three": _shared(3), "two": _shared(2)},
        ("xid:48", "uvm-missing", "uvm-stale", "driver-pod"),
        _NO_MIG,
    ),
    NodeKind(
        "claims",
        "mi300x:2",
        {"dpx": _claimed(_amd("DPX", 2)), "qpx": _claimed(_amd("QPX", 4)), "spx": _amd("SPX", 1)},
        ("ecc", "off-bus"),
        ({"partition": {"compute": "SPX", "memory": "NPS4"}, "allocation": "dra"}, "nps4"),
        hive=True,
        sharers=2,
    ),
    NodeKind(
        "reload",
        "mi210:2",
        {"shared": _shared(2), "vm": Layout({"mode": "vm-passthrough"}, 1, for_vms=True)}
        | {"crowded": _shared(5)},
        ("off-bus",),
        ({"partition": {"compute": "DPX"}}, "dpx"),
        reloads=True,
    ),
    NodeKind("found", "t4:1", {}, ("xid:48", "uvm-missing")),  # never labelled
)
REBOOT_KIND = NodeKind("soak", "rtx-4090:1,driver=container", {"five": _shared(5)}, ())
# These faults affect the second GPU too.
NODE_WIDE_FAULTS = {"uvm-missing", "uvm-stale", "module-unloaded", "driver-pod"}
# These faults are the host's. Repairing them needs no eviction and no reset.
HOST_FAULTS = {"uvm-missing", "uvm-stale", "module-unloaded", "node-closed"}


def chaos_nodes(count: int, only: Collection[str] = ()) -> dict[str, NodeKind]:
    """Return so many nodes by name, taking each kind in turn, or `only` these kinds."""
    wanted = (kind for kind in CHAOS_KINDS if kind.name in only or not only)
    kinds = cycle(kind for kind in wanted if pins.has_dra() or not kind.has_claims)
    return {f"{kind.name}-{n + 1}": kind for n, kind in zip(range(count), kinds, strict=False)}


def kind_of(profile_name: str) -> NodeKind:
    return next(kind for kind in CHAOS_KINDS if kind.name == profile_name.rpartition("-")[0])


def gpu_of(resource: str) -> int:
    """Return the index of the GPU that is offered under a resource name."""
    return int(resource == BYSTANDER)


def profile(name: str, *rules: Object) -> Object:
    return {**GPU_PROFILE.header, "metadata": {"name": name}, "spec": {"gpus": list(rules)}}


def chaos_profile(name: str, rule: Object) -> Object:
    """Return a profile with this rule for the tenant's GPU, and the bystander's rule."""
    unnamed = "mode" in rule or Layout(rule, 0).for_claims
    first = rule if unnamed else rule | {"resourceName": TENANT}
    second = {"allocation": "dra"} if kind_of(name).has_claims else {"resourceName": BYSTANDER}
    return profile(name, first | {"select": {"index": [0]}}, second | {"select": {"index": [1]}})


def chaos_manifests(nodes: Mapping[str, NodeKind]) -> list[Object]:
    """Return the initial profiles, and each node's tenant, bystander and pod without a GPU."""
    manifests = [DAEMON_SET.header | _workload("plain", {})]
    manifests.append(profile(EXCLUDING_PROFILE, {"exclude": True}))
    for kind in CHAOS_KINDS:
        for name, layout in kind.initial_layouts.items():
            manifests.append(chaos_profile(name, layout.rule))
        if kind.impossible:
            manifests.append(chaos_profile(kind.profile(BAD_SLOT), kind.impossible[0]))
    for name, kind in nodes.items():
        manifests += _deployments(name, kind)
    return manifests


def job(node: str) -> Object:
    """Return a Job with scratch data, beside the node's tenant. It runs until it is deleted."""
    name = f"job-{node}"
    spec = workloads.pod(name, workloads.SHELL, {TENANT: 1}, command=["sleep", "inf"])["spec"]
    spec["nodeSelector"] = {"kubernetes.io/hostname": node}
    spec["volumes"] = [{"name": "scratch", "emptyDir": {}}]
    header = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}}
    return header | {"spec": {"backoffLimit": 0, "template": {"spec": spec}}}


def _deployments(node: str, kind: NodeKind) -> Iterator[Object]:
    """Yield Deployments whose pods each hold one device. Of a node's two tenants, one waits."""
    tenant, bystander = f"tenant-{node}", f"bystander-{node}"
    if kind.layouts:
        yield _deployment(node, tenant, {TENANT: 1})
    if kind.has_claims:
        for name, test, count in ((f"{tenant}-claim", "!=", kind.sharers), (bystander, "==", 1)):
            make = workloads.claim if count > 1 else workloads.claim_template
            yield make(name, f'gpu.kind {test} "gpu"')
            yield _deployment(node, name, {}, count)
    elif kind.layouts:
        yield _deployment(node, bystander, {BYSTANDER: 1})


def _deployment(node: str, name: str, limits: Mapping[str, int], count: int = 1) -> Object:
    """Return a Deployment on one node. With no limits, its pods have the claim of its name."""
    workload = _workload(name, limits)
    workload["spec"]["replicas"] = count
    template = workload["spec"]["template"]
    template["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    if not limits:
        template["spec"] = workloads.claiming(template["spec"], name, shared=count > 1)
    return DEPLOYMENT.header | workload


def _workload(name: str, limits: Mapping[str, int]) -> Object:
    spec = workloads.pod(name, workloads.SHELL, limits, command=["sleep", "inf"])["spec"]
    template = {"metadata": {"labels": {"app": name}}, "spec": spec | {"restartPolicy": "Always"}}
    selector = {"matchLabels": {"app": name}}
    return {"metadata": {"name": name}, "spec": {"selector": selector, "template": template}}
