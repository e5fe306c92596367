"""What the lab concludes from the machine and from the cluster."""

import pytest

from gpusteward.api.labels import ABSENT_IN_BOOT_ANNOTATION, PRESENT_LABEL, STATE_LABEL
from gpusteward_lab.cluster import cgroups, readiness, registration
from gpusteward_lab.errors import UsageError
from gpusteward_lab.images import oci
from gpusteward_lab.tools.cache import Cache


def node(labels, annotations=None):
    metadata = {"labels": labels, "annotations": annotations or {}}
    return {"metadata": metadata, "status": {"nodeInfo": {"bootID": "now"}}}


def reported(state, boot="now", **more):
    return {"status": {"state": state, "bootID": boot, **more}}


EMPTY = {PRESENT_LABEL: "false"}
SUCCESS = {STATE_LABEL: "success"}
CRASHING = {"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
AGENT = {"metadata": {"name": "agent"}, "status": CRASHING}
OFFERING = reported("success", resources=[{"name": "amd.com/gpu", "allocatable": 2}])
CASES = {
    "success is settled": (node(SUCCESS), reported("success"), AGENT, None),
    "so is failure": (node({STATE_LABEL: "failed"}), reported("failed"), AGENT, None),
    "so is having no GPU": (node(EMPTY), None, None, None),
    "but only once the agent is gone": (node(EMPTY), None, AGENT, "agent pod to go"),
    "pending is not": (node({STATE_LABEL: "pending"}), reported("pending"), AGENT, STATE_LABEL),
    "nor the last boot's success": (node(SUCCESS), reported("success", "old"), AGENT, "report"),
    "nor success before the counts": (node(SUCCESS), OFFERING, AGENT, "2 of amd.com/gpu"),
    "nor the last boot's emptiness": (
        node(EMPTY, {ABSENT_IN_BOOT_ANNOTATION: "old"}),
        None,
        None,
        "reboot",
    ),
    "a missing agent is named": (node({}), None, None, "give it an agent"),
    "a crashing agent is named": (node({}), None, AGENT, "CrashLoopBackOff"),
}


@pytest.mark.parametrize(("node", "gpu_node", "agent", "awaited"), CASES.values(), ids=list(CASES))
def test_what_a_node_awaits(node, gpu_node, agent, awaited):
    answer = readiness.awaits_operator(node, gpu_node, agent)
    assert answer is None if awaited is None else awaited in answer


def test_cgroup_v2_is_one_hierarchy_used_from_its_root():
    mounts = "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate 0 0\nnone /run/other cgroup2 rw 0 0"
    hierarchies = cgroups.parse(mounts, "0::/user.slice/session-1.scope")
    assert hierarchies == [cgroups.Hierarchy(cgroups.ROOT, "", cgroups.ROOT)]


def test_cgroup_v1_hierarchies_keep_their_controllers_together():
    mounts = """\
tmpfs /sys/fs/cgroup tmpfs ro 0 0
cgroup /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0
cgroup /sys/fs/cgroup/systemd cgroup rw,xattr,name=systemd 0 0
cgroup2 /sys/fs/cgroup/unified cgroup2 rw 0 0"""
    hierarchies = cgroups.parse(mounts, "2:cpu,cpuacct:/\n1:name=systemd:/\n0::/")
    assert [hierarchy.controllers for hierarchy in hierarchies] == [
        "cpu,cpuacct",
        "name=systemd",
        "",
    ]


@pytest.mark.parametrize("text", ["key", "key:Sometimes", ":NoSchedule", "a b=c:NoExecute"])
def test_a_bad_taint_is_refused_with_the_valid_effects(text):
    with pytest.raises(UsageError, match="NoSchedule, PreferNoSchedule, NoExecute"):
        registration.parse_taint(text)


def test_a_layer_is_the_same_whatever_the_umask(tmp_path):
    def built_with(mode):
        cache = Cache(tmp_path / str(mode), report=print)
        return oci.layer(cache, "one", "1", lambda root: (root / "file").touch(mode)).name

    assert built_with(0o600) == built_with(0o644)
