"""What an administrator does to a lab, and sees of it."""

import json
from urllib.parse import urlencode

from gpusteward.kube import kinds
from gpusteward_lab.cluster import readiness
from gpusteward_lab.hardware.spec import parse_node
from gpusteward_lab.workloads import SHELL, VECTORADD, pod
from tests.support import eventually

JOB = kinds.Kind("batch/v1", "Job", "jobs")
REPLICA_SET = kinds.Kind("apps/v1", "ReplicaSet", "replicasets")
PDB = kinds.Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
CLAIM_TEMPLATE = kinds.Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
NAMESPACED = (
    *(kinds.POD, kinds.EVENT, kinds.DAEMON_SET, kinds.DEPLOYMENT, REPLICA_SET, JOB, PDB),
    *(kinds.RESOURCE_CLAIM, CLAIM_TEMPLATE),
)
CLUSTER_WIDE = (
    kinds.NODE,
    kinds.RESOURCE_SLICE,
    kinds.GPU_NODE,
    kinds.GPU_POLICY,
    kinds.GPU_PROFILE,
)
# What the tests reach without kubectl, which costs a tenth of a CPU-second each time. The kinds are
# listed by kubectl's names, each with its default namespace.
DIRECT = {
    name: (kind, "default" if kind in NAMESPACED else "")
    for kind in (*NAMESPACED, *CLUSTER_WIDE)
    for name in (kind.name.lower(), kind.plural)
}
STRICT = "?fieldValidation=Strict"
SELECTORS = {"--selector": "labelSelector", "--field-selector": "fieldSelector"}


def api_path(what, *args):
    """Return the path that `kubectl get` would read, if the kind is in DIRECT."""
    what, _, name = what.partition("/")
    if what not in DIRECT:
        return None
    kind, namespace = DIRECT[what]
    query = {}
    for flag, _, value in (arg.partition("=") for arg in args):
        if flag == "--namespace":
            namespace = value
        elif flag in SELECTORS:
            query[SELECTORS[flag]] = value
        elif flag.startswith("-"):
            return None
        else:
            name = flag
    return f"{kind.path(name, namespace)}?{urlencode(query)}"


class Cluster:
    def __init__(self, lab):
        self.lab = lab
        self.kubectl = lab.kubectl
        self.faults = set()
        self._api = lab.api()

    def get(self, *args):
        """Answer as `kubectl get` does."""
        path = api_path(*args)
        found = path and self._api.get(path)
        return found or json.loads(self.kubectl("get", *args, "--output=json"))

    def create(self, manifest):
        kind, namespace = DIRECT.get(manifest["kind"].lower(), (None, ""))
        if kind:
            path = kind.path(namespace=manifest["metadata"].get("namespace", namespace))
            self._api.send("POST", path + STRICT, manifest)
        else:
            self.kubectl("create", "--filename=-", input=json.dumps(manifest))

    def delete_all(self, *plurals):
        """Delete all objects of these kinds at once. Of namespaced kinds, only those in default."""
        options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        for kind, namespace in map(DIRECT.get, plurals):
            self._api.send("DELETE", kind.path(namespace=namespace), options)

    def delete_workloads(self):
        self.delete_all("deployments", "replicasets", "jobs", "poddisruptionbudgets", "pods")

    def apply(self, manifests):
        self.kubectl("apply", "--validate=strict", "--filename=-", input=manifests)

    def labels(self, node):
        return self.get("node", node)["metadata"]["labels"]

    def allocatable(self, node):
        counts = self.get("node", node)["status"]["allocatable"]
        return {name: int(count) for name, count in counts.items() if "/" in name}

    def condition(self, node, type):
        conditions = self.get("node", node)["status"]["conditions"]
        return next((condition for condition in conditions if condition["type"] == type), {})

    def node_info(self, node):
        return self.get("node", node)["status"]["nodeInfo"]

    def taints(self, node):
        return {taint["key"] for taint in self.get("node", node)["spec"].get("taints", [])}

    def report(self, node):
        return self.get("gpunode", node).get("status", {})

    def events(self, node, reason):
        selector = f"--field-selector=involvedObject.name={node},reason={reason}"
        return [event["message"] for event in self.get("events", selector)["items"]]

    def operator_pods(self, component, node=None):
        selectors = [f"--selector=app.kubernetes.io/component={component}"]
        selectors += [f"--field-selector=spec.nodeName={node}"] if node else []
        return self.get("pods", "--namespace=gpusteward", *selectors)["items"]

    def signal(self, found_pod, name):
        """Send a signal to the first process of a pod's container."""
        container = found_pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
        command = ["ctr", "--namespace=k8s.io", "tasks", "kill", f"--signal={name}", container]
        self.on(found_pod["spec"]["nodeName"], *command)

    def on(self, node, *argv):
        done = self.lab.exec(node, argv)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def join(self, spec, **options):
        self.lab.add_node(parse_node(spec), **options)

    def join_settled(self, *specs):
        for item in specs:
            self.join(item)
        self.lab.wait_settled([parse_node(spec).name for spec in specs])

    def stage(self, node):
        return self.get("gpunode", node)["spec"].get("grant", {}).get("stage")

    def fault(self, node, name, gpu=None, clear=False):
        self.lab.hardware(node).fault(name, gpu, clear)
        (self.faults.discard if clear else self.faults.add)((node, name, gpu))

    def set_policy(self, spec):
        self._api.send("PATCH", kinds.GPU_POLICY.path("default") + STRICT, {"spec": spec})

    def restore_policy(self, spec):
        """Replace the policy's spec with one that was read earlier."""
        if self.get("gpupolicy/default")["spec"] != spec:
            patch = json.dumps([{"op": "replace", "path": "/spec", "value": spec}])
            self.kubectl("patch", "gpupolicy/default", "--type=json", "-p", patch)

    def policy_condition(self, type):
        return readiness.condition(self.get("gpupolicy/default"), type)

    def halted(self):
        """Wait for the policy's Halted, and return its message."""
        eventually(lambda: self.policy_condition("Halted").get("status"), "True")
        return self.policy_condition("Halted")["message"]

    def resume(self, how):
        """Do what `gpusteward rollout resume` does: `retry`, or `accept`."""
        ids = ",".join(halt["id"] for halt in self.get("gpupolicy/default")["status"]["halts"])
        self.kubectl("annotate", "gpupolicy/default", f"gpusteward.io/{how}={ids}", "--overwrite")

    def rolled_back(self, node):
        """Wait until a canary serves on its last good revision again."""

        def reason():
            found = self.get("gpunode", node)
            current = found["status"]["observedGeneration"] == found["metadata"]["generation"]
            return current and readiness.condition(found, "Settled")["reason"]

        eventually(reason, "RolledBack")
        eventually(lambda: self.offered(node))

    def probe_often(self):
        """For a fault that only a probe can find."""
        self.set_policy({"validation": {"interval": "5s"}})
        self.settle()

    def settle(self):
        def settled():
            policy = self.get("gpupolicy/default")
            shown = readiness.condition(policy, "Settled")
            current = shown.get("observedGeneration") == policy["metadata"]["generation"]
            return shown["message"] if current else "an older generation"

        eventually(settled, "every node has reached its request")
        self.lab.wait_settled()

    def start(self, name, limits, script=None, node=None, **container):
        """Start vectoradd, or a shell script."""
        if script:
            manifest = pod(name, SHELL, limits, command=["sh", "-c", script], **container)
        else:
            manifest = pod(name, VECTORADD, limits, **container)
        if node:
            manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
        self.create(manifest)

    def phase(self, name):
        return self.get("pod", name)["status"]["phase"]

    def output(self, name, phase="Succeeded"):
        eventually(lambda: self.phase(name) in ("Succeeded", "Failed"))
        status = self.get("pod", name)["status"]
        printed = status.get("message") or self.kubectl("logs", name)
        assert status["phase"] == phase, (printed, status)
        return printed

    def hold(self, name, limits, node=None):
        """Start a pod that keeps its devices, and wait until it runs."""
        self.start(name, limits, "sleep 3600", node)
        eventually(lambda: self.phase(name), "Running")

    def container(self, name):
        """Return its first container's status, less its devices, which the kubelet shuffles."""
        status = self.get("pod", name)["status"]["containerStatuses"][0]
        return {key: value for key, value in status.items() if key != "allocatedResourcesStatus"}

    def label(self, nodes, *labels):
        """Set labels, or remove those written as `key-`, on nodes that are separated by spaces."""
        changes = dict(label.split("=") if "=" in label else (label[:-1], None) for label in labels)
        for node in nodes.split():
            self._api.send("PATCH", kinds.NODE.path(node), {"metadata": {"labels": changes}})

    def offered(self, node):
        return {name: count for name, count in self.allocatable(node).items() if count}

    def waiting(self, node):
        """Return what the node's GPUNode says that it waits for, or why it has failed."""
        conditions = self.report(node).get("conditions", [])
        return next(
            (condition["message"] for condition in conditions if condition["type"] == "Settled"), ""
        )

    def settled_condition(self, node):
        """Say how far a node has come, also before it has a GPUNode."""
        found = self.get("gpunodes", f"--field-selector=metadata.name={node}")["items"]
        return str([readiness.condition(gpu_node, "Settled") for gpu_node in found])

    def reaches(self, node, mode):
        def progress():
            return self.labels(node).get("gpusteward.io/applied-mode") or self.settled_condition(
                node
            )

        eventually(progress, mode, timeout=180)

    def awaits(self, node, words):
        eventually(lambda: words if words in (said := self.waiting(node)) else said, words)

    def operands_on(self, node):
        found = self.get("pods", "--namespace=gpusteward", f"--field-selector=spec.nodeName={node}")
        names = {
            item["metadata"]["labels"]["app.kubernetes.io/component"] for item in found["items"]
        }
        return names - {"agent", "controller"}

    def deploy(self, name, limits, node, **annotations):
        """Start a Deployment of one pod that keeps its devices, and return that pod's name."""
        spec = pod(name, SHELL, limits, command=["sleep", "3600"])["spec"]
        spec |= {"restartPolicy": "Always", "nodeSelector": {"kubernetes.io/hostname": node}}
        template = {"metadata": {"labels": {"app": name}, "annotations": annotations}, "spec": spec}
        self.create(
            {
                "apiVersion": "apps/v1",
                "kind": "Deployment",
                "metadata": {"name": name},
                "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
            }
        )
        return eventually(lambda: self.running(name))[0]

    def running(self, app):
        found = self.get("pods", f"--selector=app={app}", "--field-selector=status.phase=Running")
        return [item["metadata"]["name"] for item in found["items"]]

    def protect(self, app):
        spec = {"selector": {"matchLabels": {"app": app}}, "minAvailable": 1}
        self.create({**PDB.header, "metadata": {"name": f"keep-{app}"}, "spec": spec})

    def restart(self, component, node=None):
        """Replace the agent's or the controller's pod, and wait until the old one is gone."""
        for item in self.operator_pods(component, node):
            self.kubectl("delete", "pod", item["metadata"]["name"], "--namespace=gpusteward")

    def restart_at_every_step(self, node, mode):
        """Follow a change, and replace both processes whenever it has moved on. Count how often."""

        def moment():
            found = self.get("gpunode", node)
            steps = [step["action"] for step in found["status"].get("steps", [])]
            return tuple(steps), found["spec"].get("grant", {}).get("stage")

        def done():
            return self.labels(node).get("gpusteward.io/applied-mode") == mode

        seen = {((), None)}
        while eventually(lambda: moment() not in seen or done(), timeout=180) and not done():
            seen.add(moment())
            self.restart("controller")
            self.restart("agent", node)
        return len(seen) - 1
