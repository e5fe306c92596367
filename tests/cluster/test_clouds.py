"""Every pod of the chart and of the controller, before GKE's and OpenShift's admission.

GKE's rule on priority classes is in every lab's API server. OpenShift's constraints are played by
a ValidatingAdmissionPolicy, which asks the real authorizer the question that OpenShift asks.
"""

import json

import msgspec
import pytest

from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import render as operands
from gpusteward.controller.operands.agent import AgentSettings, Gate
from gpusteward.vendors.registry import BUILT_IN_OPERANDS
from gpusteward_lab.lab import LabError
from tests.admin import Cluster
from tests.monitoring import render
from tests.support import eventually

OURS = "--namespace=gpusteward"
MAY_USE_PRIVILEGED = """
authorizer.serviceAccount(request.namespace, object.spec.serviceAccountName)
  .group('security.openshift.io').resource('securitycontextconstraints')
  .namespace(request.namespace).name('privileged').check('use').allowed()
"""
# OpenShift fills in the user, the groups and the SELinux level from the namespace's ranges.
FITS_RESTRICTED_V2 = """
!object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false)
&& !object.spec.?hostNetwork.orValue(false)
&& object.spec.?volumes.orValue([]).all(volume, !has(volume.hostPath))
&& !object.spec.?securityContext.?runAsUser.hasValue()
&& !object.spec.?securityContext.?fsGroup.hasValue()
&& !object.spec.?securityContext.?seLinuxOptions.hasValue()
&& object.spec.?securityContext.?seccompProfile.type.orValue('RuntimeDefault') == 'RuntimeDefault'
&& (object.spec.containers + object.spec.?initContainers.orValue([])).all(container,
  !container.?securityContext.?privileged.orValue(false)
  && !container.?securityContext.?allowPrivilegeEscalation.orValue(false)
  && !container.?securityContext.?capabilities.?add.hasValue()
  && !container.?securityContext.?runAsUser.hasValue()
  && !container.?securityContext.?seLinuxOptions.hasValue())
"""
REFUSAL = "unable to validate against any security context constraint"
HEADER = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "openshift"}}
PODS = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
HERE = {"matchLabels": {"kubernetes.io/metadata.name": "gpusteward"}}
OPENSHIFT = [
    HEADER
    | {
        "kind": "ValidatingAdmissionPolicy",
        "spec": {
            "matchConstraints": {"resourceRules": [PODS], "namespaceSelector": HERE},
            "validations": [
                {
                    "expression": f"({FITS_RESTRICTED_V2}) || {MAY_USE_PRIVILEGED}",
                    "message": REFUSAL,
                }
            ],
        },
    },
    HEADER
    | {
        "kind": "ValidatingAdmissionPolicyBinding",
        "spec": {"policyName": "openshift", "validationActions": ["Deny"]},
    },
]


@pytest.fixture(scope="module")
def chart():
    return render()


@pytest.fixture(scope="module")
def cluster(control_plane, chart):
    """The chart's namespace, with its accounts and their rights there, under OpenShift's rules."""
    cluster = Cluster(control_plane)
    cluster.kubectl("create", "namespace", "gpusteward")
    kinds = ("ServiceAccount", "Role", "RoleBinding")
    rights = [manifest for (kind, _), manifest in chart.items() if kind in kinds]
    manifests = "".join(map(json.dumps, (*rights, *OPENSHIFT)))
    cluster.apply(manifests)
    root = {"containers": [{"name": "a", "image": "a"}], "securityContext": {"runAsUser": 0}}
    eventually(
        lambda: REFUSAL in refusal(cluster, root | {"serviceAccountName": "gpusteward-controller"})
    )
    yield cluster
    cluster.kubectl("delete", "--filename=-", input=manifests)
    cluster.kubectl("delete", "namespace", "gpusteward", "--wait=false")


@pytest.fixture
def add_quota(cluster, chart):
    yield lambda name: cluster.create(chart["ResourceQuota", name])
    cluster.kubectl("delete", "resourcequotas", "--all", OURS)


def refusal(cluster, spec):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
    try:
        cluster.kubectl("create", "--dry-run=server", OURS, "--filename=-", input=json.dumps(pod))
    except LabError as error:
        return str(error)
    return ""


def pod_of(workload):
    return workload["spec"]["template"]["spec"]


def test_the_controller_the_agent_and_every_operand_are_admitted(cluster, chart, add_quota):
    enabled = {name: {"enabled": True, "image": "r.example/any:1"} for name in BUILT_IN_OPERANDS}
    policy = msgspec.convert({"operands": enabled}, PolicySpec)
    renderer, gate = operands.Renderer(policy, {}), Gate("r.example/gpusteward:1", "Never", (), {})
    settings = AgentSettings(gate.image, priority_class_name="system-node-critical")
    workloads = [
        chart["Deployment", "gpusteward-controller"],
        renderer.agent(settings, "info"),
        *(renderer.operand(use, gate) for use in operands.enabled_operands(policy).values()),
    ]
    eventually(lambda: "insufficient quota to match" in refusal(cluster, pod_of(workloads[0])))
    add_quota("gpusteward-critical-pods")
    for spec in map(pod_of, workloads):
        eventually(lambda spec=spec: refusal(cluster, spec), "", timeout=20)


@pytest.mark.parametrize("hook", ["gpusteward-upgrade", "gpusteward-uninstall"])
def test_a_hooks_job_is_admitted_without_the_releases_quota(cluster, chart, add_quota, hook):
    [job] = (job for (kind, name), job in chart.items() if kind == "Job" and name.startswith(hook))
    eventually(lambda: "insufficient quota to match" in refusal(cluster, pod_of(job)))
    add_quota(hook)
    eventually(lambda: refusal(cluster, pod_of(job)), "", timeout=20)
