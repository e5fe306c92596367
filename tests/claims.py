"""What the tests of DRA share."""

import pytest

from gpusteward.agent.checkpoint import AllocatedDevice, Claim
from gpusteward.api.node import DraSupport
from gpusteward_lab.tools import pins
from gpusteward_lab.workloads import SHELL, VECTORADD, claim_template, claiming, pod
from tests.support import eventually

needs_dra = pytest.mark.skipif(not pins.has_dra(), reason="this Kubernetes has no DRA")

ON_DEMAND = {"mig": {"onDemand": True}}


class FakeApiServer:
    """Stands where the API server would, for an agent on the bench. It decides nothing."""

    def __init__(self):
        self.supported = DraSupport()
        self.claims = {}  # by UID
        self.pools = {}
        self.history = []  # the names on show, after each change
        self.error = ""
        self.reachable = self.synced = True
        self.questions = 0
        self._wanted = {}

    def allocate(self, name, *devices, admin=False, pool=None):
        pools = {device["name"]: key for key, one in self.pools.items() for device in one.devices}
        picks = tuple(
            AllocatedDevice("gpu", pool or pools[device], device, admin) for device in devices
        )
        self.claims[name] = Claim(f"default/{name}", picks, {f"uid-{name}": f"default/{name}"})

    def devices(self):
        return {device["name"]: device for pool in self.pools.values() for device in pool.devices}

    async def support(self):
        self.questions += 1
        if isinstance(self.supported, Exception):
            raise self.supported
        return self.supported

    async def claim(self, ref):
        return self.claims.get(ref.uid or ref.name)

    def publish(self, pools, owner):
        self._wanted = pools
        if self.reachable and pools != self.pools:
            self.pools = pools
            self.history.append(self.shown)

    @property
    def confirmed(self):
        return self.pools == self._wanted

    @property
    def shown(self):
        return set(self.devices()) if self.synced else set()

    async def keep_slices(self, wake):
        pass


class Claims:
    """What a user of claims does to a cluster, and sees of it."""

    def __init__(self, cluster):
        self.cluster = cluster

    def profile(self, name, *rules):
        header = {"apiVersion": "gpusteward.io/v1alpha1", "kind": "GPUProfile"}
        self.cluster.create({**header, "metadata": {"name": name}, "spec": {"gpus": rules}})

    def join(self, spec, *rules):
        """Add a node under a profile of its own name."""
        node = spec.partition("=")[0]
        self.profile(node, *rules)
        self.cluster.join(spec, labels={"gpusteward.io/profile": node})
        self.applied(node, node)

    def applied(self, node, profile):
        def progress():
            label = self.cluster.labels(node).get("gpusteward.io/applied-profile")
            return label or self.cluster.settled_condition(node)

        eventually(progress, profile, timeout=180)

    def slices(self, node):
        return self.cluster.get("resourceslices", f"--field-selector=spec.nodeName={node}")["items"]

    def devices(self, node):
        """Return the attributes and the memory of each device on offer, by name."""
        return {
            device["name"]: {key: next(iter(v.values())) for key, v in device["attributes"].items()}
            | {"memory": device["capacity"]["memory"]["value"]}
            for entry in self.slices(node)
            for device in entry["spec"].get("devices") or ()
        }

    def template(self, name, selector="", **options):
        self.cluster.create(claim_template(name, selector, **options))

    def start(self, name, template, node=None, script=None):
        """Start vectoradd, or a shell script."""
        manifest = pod(name, VECTORADD, {})
        if script:
            manifest = pod(name, SHELL, {}, command=["sh", "-c", script])
        manifest["spec"] = claiming(manifest["spec"], template)
        if node:
            manifest["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
        self.cluster.create(manifest)

    def deploy(self, name, template, shared=False):
        spec = pod(name, SHELL, {}, command=["sleep", "3600"])["spec"]
        spec = claiming(spec, template, shared=shared)
        labels = {"app": name}
        body = {"metadata": {"labels": labels}, "spec": spec | {"restartPolicy": "Always"}}
        header = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}}
        self.cluster.create(
            header | {"spec": {"selector": {"matchLabels": labels}, "template": body}}
        )
        return eventually(lambda: self.cluster.running(name))[0]

    def instances(self, node, gpu=0):
        """Count the MIG instances that the simulated GPU has."""
        return self.cluster.lab.hardware(node).ground_truth().gpus[gpu].parts


def remove_claims(cluster):
    """The fixture `claims`, for each package that has a `cluster`."""
    cluster.delete_all("events")  # those of an earlier node of the same name
    yield Claims(cluster)
    cluster.delete_workloads()
    if pins.has_dra():
        cluster.delete_all("resourceclaims", "resourceclaimtemplates")
    cluster.delete_all("gpuprofiles", "events")
