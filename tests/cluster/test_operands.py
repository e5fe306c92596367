"""OperandReconciler against a real API server and DaemonSet controller, with the chart's rights.

There is no kubelet: the tests write the pods' status, and end the pods that are deleted.
"""

import asyncio
import base64
import contextlib
import json

import msgspec
import pytest
import yaml

from gpusteward.api.agent_report import AgentReport
from gpusteward.api.labels import BUILD_PREFIX, COMPONENT_LABEL, DEPLOY_PREFIX, PRESENT_LABEL
from gpusteward.api.meta import AnnotatedMetadata
from gpusteward.api.node_operands import OperandUse
from gpusteward.api.policy import PolicySpec
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.controller.cache.informers import Cache
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.operands.agent import AgentSettings
from gpusteward.controller.operands.reconciler import OperandReconciler
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.kinds import CONFIG_MAP, DAEMON_SET, NODE, POD
from gpusteward.vendors.registry import BUILT_IN_OPERANDS
from gpusteward_lab.lab import LabError
from tests.cluster.test_api import admit
from tests.support import CHECKOUT, until

NAMESPACE = "operands"
NODE_NAME = "operand-node"
DRIVER, EXPORTER, VGPU = "nvidia-driver", "dcgm-exporter", "vgpu-device-manager"
DRIVERS = (DRIVER, "nvidia-vgpu-manager")
GENERATED = "default-vgpu-devices-config"
METRICS = "dcgm-metrics.csv"
ON = {"enabled": True}
WORKING = ON | {"image": "r.example/any:1"}
TEMPLATE = {"spec": {"containers": [{"name": "main", "image": "r.example/mine:1"}]}}


@pytest.fixture(scope="module")
def as_controller(control_plane, tmp_path_factory):
    """Install the chart, whose own controller has no node to run on, and borrow its account."""
    lab, scope = control_plane, f"--namespace={NAMESPACE}"
    values = (
        "image.repository=r.example",
        "createPolicy=false",
        "controller.nodeSelector.no=where",
    )
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}
    lab.kubectl("apply", "-f-", input=json.dumps(namespace))
    chart = lab.helm(
        "template", "x", str(CHECKOUT / "charts/gpusteward"), scope, *(f"--set={v}" for v in values)
    )
    lab.kubectl("apply", "-f-", input=chart)
    path = tmp_path_factory.mktemp("controller") / "kubeconfig"
    lab.sign_in(path, "gpusteward-controller", scope)
    yield path
    lab.kubectl("delete", "-f-", input=chart)


class Rig:
    """An OperandReconciler, with the test in place of the manager and of the policy's informer."""

    def __init__(self, admin, api):
        self.admin, self.api = admin, api
        self.cache = self.operands = self._policy = self._task = None
        self.writes, self.changed_nodes, self.announced = 0, [], None
        self.builds = {}
        api.may_write = self._count_write

    def enqueue_node(self, name):
        self.changed_nodes.append(name)

    def enqueue_policy_status(self):
        pass

    def refresh_catalog(self):
        self.announced = self.operands.uses()

    def _count_write(self):
        self.writes += 1
        return True

    async def start(self):
        await self.stop()
        self.cache = cache = Cache(self.api, NAMESPACE)
        agent = AgentSettings("r.example/gpusteward:1")
        self.operands = OperandReconciler(self.api, cache, self, agent, "info", environ={})
        self.set_policy(self._policy)

        async def run():
            async with asyncio.TaskGroup() as group:
                for informer in (cache.daemon_sets, cache.config_maps, cache.operand_pods):
                    group.create_task(informer.run())
                    await informer.synced.wait()
                await self.operands.run()

        self._task = asyncio.create_task(run())
        async with asyncio.timeout(60):
            await self.operands.synced.wait()

    async def ask_for(self, *drivers):
        """Have a node list the drivers, and return the label that each one's build selects."""
        gpu_node = GPUNodeRecord(status=AgentReport(operands=drivers))
        self.operands.drivers.set_node(NODE_NAME, NodeRecord(NODE_NAME), gpu_node)
        self.operands.set_all_nodes_known()
        await until(lambda: set(drivers) <= self.operands._deployed().keys())
        self.builds = self.operands.drivers.for_node(NODE_NAME, None, 0).labels

    async def stop(self):
        if self._task:
            self._task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._task

    def set(self, operands, **spec):
        self.set_policy(msgspec.convert({"operands": operands, **spec}, PolicySpec))

    def set_policy(self, spec):
        self._policy, policy = spec, GPUPolicy(AnnotatedMetadata("default"), spec)
        self.cache.policies.items = {"default": policy} if spec else {}
        self.operands.render_all()

    async def drain(self):
        """Return once the reconciler has looked at everything again. Its queue keeps the order."""
        visited, write_objects = set(), self.operands._write_objects
        expected = self.operands._queue_keys()

        async def noting(name, policy):
            try:
                await write_objects(name, policy)
            finally:
                visited.add(name)

        self.operands._write_objects = noting
        self.operands.render_all()
        await until(lambda: expected <= visited)
        del self.operands._write_objects

    @property
    def valid(self):
        return self.operands.valid_condition()

    @property
    def listed(self):
        assert self.announced == self.operands.uses()
        return {use.name: use for use in self.announced}

    async def get(self, kind, name):
        try:
            return json.loads(await self.admin.get(kind.path(name, NAMESPACE)))
        except ApiError as error:
            if error.code != 404:
                raise
            return None

    async def wait(self, kind, name, holds=bool):
        async with asyncio.timeout(60):
            while not holds(found := await self.get(kind, name)):
                await asyncio.sleep(0.05)
        return found

    async def daemon_set(self, name, holds=lambda pod: True):
        def ready(found):
            return found and holds(found["spec"]["template"]["spec"])

        return await self.wait(DAEMON_SET, self.named(name), ready)

    def named(self, name):
        return "-".join(filter(None, ("gpusteward", name, self.builds.get(BUILD_PREFIX + name))))

    async def gone(self, name):
        await self.wait(DAEMON_SET, self.named(name), lambda found: found is None)

    async def label(self, *operands):
        labels = {DEPLOY_PREFIX + n: "true" if n in operands else None for n in BUILT_IN_OPERANDS}
        labels |= self.builds
        await self.admin.send(
            "PATCH", NODE.path(NODE_NAME), {"metadata": {"labels": labels}}, MERGE
        )
        self.operands.set_node_labels(NODE_NAME, frozenset(operands), {})

    async def pod(self, name, holds=lambda pod: True):
        def matching(found):
            return [
                pod
                for pod in found["items"]
                if pod["metadata"]["labels"][COMPONENT_LABEL] == name
                and pod["spec"].get("nodeName")
                and holds(pod)
            ]

        return matching(await self.wait(POD, "", matching))[0]

    async def report(self, pod, **state):
        main = pod["spec"]["containers"][0]
        status = {"name": main["name"], "image": main["image"], "imageID": "", "restartCount": 0}
        status |= {"state": state, "ready": "running" in state}
        path = POD.path(pod["metadata"]["name"], NAMESPACE, "status")
        await self.admin.send("PATCH", path, {"status": {"containerStatuses": [status]}}, MERGE)

    async def end(self, pod):
        path = POD.path(pod["metadata"]["name"], NAMESPACE)
        await self.admin.send("DELETE", path, {"gracePeriodSeconds": 0})


def terminating(pod):
    return "deletionTimestamp" in pod["metadata"]


def image(pod_spec):
    return pod_spec["containers"][0]["image"]


@pytest.fixture
async def rig(api, as_controller):
    async with Api.connect(as_controller) as limited:
        rig = Rig(api, limited)
        await rig.start()
        yield rig
        await rig.stop()
    for kind in (DAEMON_SET, POD, CONFIG_MAP):
        await api.send("DELETE", kind.path(namespace=NAMESPACE), {"gracePeriodSeconds": 0})


@pytest.fixture
async def node(api, register):
    register(NODE_NAME, {PRESENT_LABEL: "true"})
    yield
    await api.send("DELETE", NODE.path(NODE_NAME))


async def test_every_operand_is_accepted_and_then_nothing_is_written(rig):
    config = {"config": {"name": "mine"}}
    operands = dict.fromkeys(BUILT_IN_OPERANDS, WORKING | config) | {VGPU: ON}
    rig.set(operands | {"mine": ON | config | {"template": TEMPLATE}})
    await rig.drain()
    assert f"{DRIVER}: there is no ConfigMap mine" in rig.valid.message
    assert f"{EXPORTER}: there is no ConfigMap mine" in rig.valid.message
    data = {"nvidia.conf": "", "config.json": ""}
    path = CONFIG_MAP.path("mine", NAMESPACE)
    mine = {**CONFIG_MAP.header, "metadata": {"name": "mine"}}
    await rig.admin.apply(path, mine | {"data": data})
    await until(lambda: rig.valid.message == f"{EXPORTER}: ConfigMap mine has no key {METRICS}")
    await rig.admin.apply(path, mine | {"data": data | {METRICS: ""}})
    await until(lambda: rig.valid.holds)
    await rig.ask_for(*DRIVERS)
    outlive_an_uninstall = (*DRIVERS, "nvidia-mps-control-daemon")
    for name in ("agent", "mine", *BUILT_IN_OPERANDS):
        owners = (await rig.daemon_set(name))["metadata"].get("ownerReferences", ())
        expected = [] if name in outlive_an_uninstall else ["gpusteward-controller"]
        assert [owner["name"] for owner in owners] == expected, name
    assert list(rig.listed) == sorted(["mine", *BUILT_IN_OPERANDS])
    await until(lambda: len(rig.operands._deployed()) == len(BUILT_IN_OPERANDS) + 1)
    await rig.drain()
    writes = rig.writes
    await rig.drain()
    assert rig.writes == writes

    generation = (await rig.daemon_set(EXPORTER))["metadata"]["generation"]
    await rig.start()
    assert (await rig.daemon_set(EXPORTER))["metadata"]["generation"] == generation


async def test_what_is_edited_added_or_deleted_by_hand_is_put_back(rig):
    rig.set({EXPORTER: ON, VGPU: ON})
    before = await rig.daemon_set(EXPORTER)
    path = DAEMON_SET.path(f"gpusteward-{EXPORTER}", NAMESPACE)
    edit = {
        "metadata": {"labels": None, "annotations": {"gpusteward.io/operand": None, "a": "note"}},
        "spec": {"minReadySeconds": 9, "template": {"spec": {"nodeSelector": {"added": "yes"}}}},
    }
    await rig.admin.send("PATCH", path, edit, MERGE)
    after = await rig.daemon_set(EXPORTER, lambda pod: "added" not in pod["nodeSelector"])
    assert after["spec"] == before["spec"]
    assert after["metadata"]["labels"] == before["metadata"]["labels"]
    assert after["metadata"]["annotations"].keys() == {"a", *before["metadata"]["annotations"]}

    await rig.admin.send("DELETE", path)
    assert (await rig.daemon_set(EXPORTER))["metadata"]["uid"] != before["metadata"]["uid"]

    data = (await rig.wait(CONFIG_MAP, GENERATED))["data"]
    edit = {"data": {"config.yaml": "edited"}}
    await rig.admin.send("PATCH", CONFIG_MAP.path(GENERATED, NAMESPACE), edit, MERGE)
    await rig.wait(CONFIG_MAP, GENERATED, lambda found: found["data"] == data)


async def test_a_rollout_restart_is_not_undone(rig, control_plane):
    rig.set({})
    await rig.daemon_set("agent")
    control_plane.kubectl("rollout", "restart", "daemonset/gpusteward-agent", "-n", NAMESPACE)
    await until(
        lambda: (found := rig.operands._plain_daemon_set("agent")) and found.metadata.generation > 1
    )
    await rig.drain()
    assert "restartedAt" in str((await rig.daemon_set("agent"))["spec"])


async def test_broken_operands_are_named_and_the_others_roll_out(rig):
    misspelt = {"spec": TEMPLATE["spec"] | {"hostNetwrk": True}}
    rig.set(
        {
            DRIVER: ON | {"version": "not a tag"},
            EXPORTER: ON | {"repository": "r.example"},
            "mine": ON | {"template": misspelt},
            VGPU: ON,
        },
        agent={"resources": {"limits": {"memory": "plenty"}}},
    )
    await rig.daemon_set(VGPU)
    await rig.drain()
    assert not rig.valid.holds
    assert not rig.operands.ready_condition().holds
    causes = dict(words.split(": ", 1) for words in rig.valid.message.split("; "))
    assert "not a valid image reference" in causes[DRIVER]
    assert "version is not" in causes[EXPORTER]
    assert "hostNetwrk" in causes["mine"]
    assert "quantities" in causes["agent"]
    assert list(rig.listed) == [DRIVER, VGPU]

    rig.set({"mine": ON | {"template": TEMPLATE}})
    await until(lambda: rig.valid.holds and list(rig.listed) == ["mine"])


async def test_broken_settings_leave_the_old_daemon_set_running(rig):
    rig.set({EXPORTER: WORKING})
    before = await rig.daemon_set(EXPORTER)
    for broken in ({"image": "No Such"}, {"labels": {"bad label": "x"}}):
        rig.set({EXPORTER: WORKING | broken})
        await rig.drain()
        assert rig.valid.message.startswith(EXPORTER)
        assert list(rig.listed) == [EXPORTER]
        assert (await rig.daemon_set(EXPORTER))["spec"] == before["spec"]


async def test_a_disabled_operand_goes_with_what_it_owned(rig):
    rig.set({VGPU: ON})
    await rig.wait(CONFIG_MAP, GENERATED)
    await rig.daemon_set(VGPU)
    rig.set({VGPU: {"enabled": False}})
    assert not rig.listed
    await rig.gone(VGPU)
    await rig.wait(CONFIG_MAP, GENERATED, lambda found: found is None)


async def test_what_is_not_ours_is_not_removed(rig):
    rig.set({EXPORTER: ON})
    copied = await rig.daemon_set(EXPORTER)
    copied["metadata"] = {"name": "copy", "annotations": copied["metadata"]["annotations"]}
    await rig.admin.send("POST", DAEMON_SET.path(namespace=NAMESPACE), copied)
    theirs = {**CONFIG_MAP.header, "metadata": {"name": GENERATED}}
    await rig.admin.send("POST", CONFIG_MAP.path(namespace=NAMESPACE), theirs)
    await until(lambda: rig.cache.config_map(GENERATED))
    rig.set({})
    await rig.gone(EXPORTER)
    await rig.drain()
    assert await rig.get(DAEMON_SET, "copy")
    assert await rig.get(CONFIG_MAP, GENERATED)


async def test_without_a_policy_everything_is_frozen(rig):
    rig.set({DRIVER: WORKING, EXPORTER: ON})
    await rig.ask_for(DRIVER)
    await until(lambda: len(rig.operands._deployed()) == 2)
    uses = rig.operands.uses()
    rig.set_policy(None)
    assert rig.operands.uses() == uses
    await rig.stop()
    writes = rig.writes
    await rig.start()
    assert (rig.operands.uses(), rig.writes) == (uses, writes)


async def test_a_removed_driver_stays_until_no_node_has_it(rig, node):
    rig.set({DRIVER: WORKING})
    await rig.ask_for(DRIVER)
    await rig.label(DRIVER)
    pod = await rig.pod(DRIVER)
    await until(lambda: rig.operands.index.operands_on(NODE_NAME) == {DRIVER})
    rig.set({})
    await rig.start()
    retired = OperandUse(DRIVER, "Driver", ("nvidia",), ("container",), retired=True)
    assert rig.listed == {DRIVER: retired}

    await rig.label()
    rig.operands.set_all_nodes_known()
    await rig.pod(DRIVER, terminating)
    await rig.drain()
    assert await rig.get(DAEMON_SET, rig.named(DRIVER))
    assert rig.operands.index.operands_on(NODE_NAME) == {DRIVER}

    rig.changed_nodes.clear()
    await rig.end(pod)
    await rig.gone(DRIVER)
    await until(lambda: not rig.listed)
    assert (set(rig.changed_nodes), rig.operands.index.operands_on(NODE_NAME)) == (
        {NODE_NAME},
        set(),
    )


async def test_a_removed_driver_waits_for_the_labels(rig):
    rig.set({DRIVER: WORKING})
    await rig.ask_for(DRIVER)
    await rig.stop()
    rig.set({})
    await rig.start()
    await rig.drain()  # the nodes are not known yet
    rig.operands.set_node_labels("a", frozenset({DRIVER}), {})
    rig.operands.set_all_nodes_known()
    await rig.drain()
    assert await rig.get(DAEMON_SET, rig.named(DRIVER))
    rig.operands.set_node_labels("a", frozenset(), {})
    await rig.gone(DRIVER)


async def test_an_old_build_stays_for_a_node_that_has_only_its_labels(rig):
    rig.set({DRIVER: WORKING})
    await rig.ask_for(DRIVER)
    rig.operands.set_node_labels("unmanaged", {DRIVER}, {DRIVER: rig.builds[BUILD_PREFIX + DRIVER]})
    rig.operands.drivers.set_node(NODE_NAME, None, None)
    await rig.drain()
    assert await rig.get(DAEMON_SET, rig.named(DRIVER))
    rig.operands.set_node_labels("unmanaged", set(), {})
    await rig.gone(DRIVER)


async def test_a_users_driver_sees_no_edit_of_its_config_and_no_other_role_ends_it(rig):
    async def store(text):
        files = {"data": {"a.conf": text}, "binaryData": {"blob": blob}}
        body = {**CONFIG_MAP.header, "metadata": {"name": "mine"}, **files}
        await rig.admin.apply(CONFIG_MAP.path("mine", NAMESPACE), body)
        await until(lambda: text in str(rig.cache.config_map("mine")))

    async def mounted():
        [volume] = (await rig.daemon_set("mine"))["spec"]["template"]["spec"]["volumes"]
        found = await rig.wait(CONFIG_MAP, volume["configMap"]["name"])
        owners = [owner["name"] for owner in found["metadata"]["ownerReferences"]]
        return found["data"], found["binaryData"], owners

    blob = base64.b64encode(bytes(range(128, 256))).decode()
    mine = ON | {"template": TEMPLATE, "role": "Driver", "config": {"name": "mine"}}
    await store("A=1")
    rig.set({"mine": mine})
    await rig.ask_for("mine")
    rig.operands.set_node_labels(NODE_NAME, {"mine"}, {"mine": rig.builds[BUILD_PREFIX + "mine"]})
    first = {"a.conf": "A=1"}, {"blob": blob}, [rig.named("mine")]
    assert await mounted() == first

    await store("A=2")
    await rig.drain()
    assert await mounted() == first
    rig.set({"mine": mine | {"role": "Independent"}})
    await rig.drain()
    assert "disable it before its role changes" in rig.valid.message
    assert await mounted() == first

    rig.set({"mine": mine})
    await rig.ask_for("mine")
    assert (await mounted())[0] == {"a.conf": "A=2"}


async def test_an_operand_becomes_a_driver_only_after_it_has_been_disabled(rig):
    mine = ON | {"template": TEMPLATE, "role": "Independent"}
    rig.set({"mine": mine})
    before = await rig.daemon_set("mine")
    await until(lambda: "mine" in rig.operands._deployed())
    rig.set({"mine": mine | {"role": "Driver"}})
    await rig.drain()
    assert "disable it before its role changes" in rig.valid.message
    assert rig.listed["mine"].role == "Independent"
    assert (await rig.daemon_set("mine"))["spec"] == before["spec"]

    rig.set({})
    await rig.gone("mine")
    rig.set({"mine": mine | {"role": "Driver"}})
    await until(lambda: rig.valid.holds and rig.listed["mine"].role == "Driver")


async def test_a_users_driver_gets_a_new_selector_only_as_a_new_build(rig, node):
    mine = ON | {"template": TEMPLATE, "role": "Driver"}
    rig.set({"mine": mine})
    await rig.ask_for("mine")
    labels = {DEPLOY_PREFIX + "mine": "true", **rig.builds}
    await rig.admin.send("PATCH", NODE.path(NODE_NAME), {"metadata": {"labels": labels}}, MERGE)
    await until(lambda: rig.operands.index.operands_on(NODE_NAME) == {"mine"})
    before = await rig.daemon_set("mine")

    mine["template"] = {"spec": TEMPLATE["spec"] | {"nodeSelector": {"pool": "mistyped"}}}
    rig.set({"mine": mine})
    await rig.drain()
    assert "would end its running pods" in rig.valid.message
    rig.set({"mine": mine | {"env": [{"name": "A", "value": "1"}]}})
    await rig.drain()
    assert rig.valid.holds
    assert (await rig.daemon_set("mine"))["spec"] == before["spec"]


async def test_a_driver_that_cannot_be_pulled_is_named_and_replaced_once_corrected(rig, node):
    private = ON | {"image": "r.example/private:1"}
    rig.set({DRIVER: private})
    await rig.ask_for(DRIVER)
    await rig.label(DRIVER)
    stuck = await rig.pod(DRIVER)
    await rig.report(stuck, waiting={"reason": "ImagePullBackOff"})
    await until(lambda: not rig.valid.holds)
    assert rig.valid.message == (
        f"{DRIVER}: image r.example/private:1 cannot be pulled (on {NODE_NAME})"
    )
    assert rig.operands.ready_condition().holds
    await rig.drain()
    assert not terminating(await rig.pod(DRIVER))

    rig.set({DRIVER: private | {"imagePullSecrets": ["key"]}})
    await rig.end(await rig.pod(DRIVER, terminating))
    running = await rig.pod(DRIVER, lambda pod: pod["spec"].get("imagePullSecrets"))
    await rig.report(running, running={})
    await until(lambda: rig.valid.holds)

    rig.set({DRIVER: private | {"imagePullSecrets": ["newer"]}})
    await rig.daemon_set(DRIVER, lambda pod: pod["imagePullSecrets"] == [{"name": "newer"}])
    await rig.drain()
    assert not terminating(await rig.pod(DRIVER))


async def test_the_gate_follows_the_agent_once_that_has_worked(rig, node):
    def gate(pod):
        return pod["initContainers"][0]

    rig.set({EXPORTER: ON})
    first = await rig.pod("agent")
    await rig.report(first, running={})
    await until(lambda: rig.operands._newest_ready_agent)

    resources = {"requests": {"cpu": "30m"}}
    rig.set({EXPORTER: ON}, agent={"version": "2", "resources": resources})
    await rig.end(await rig.pod("agent", terminating))
    second = await rig.pod("agent", lambda pod: image(pod["spec"]).endswith(":2"))
    await rig.drain()
    found = await rig.daemon_set(EXPORTER)
    assert gate(found["spec"]["template"]["spec"])["image"] == "r.example/gpusteward:1"

    await rig.report(second, running={})
    found = await rig.daemon_set(EXPORTER, lambda pod: gate(pod)["image"].endswith(":2"))
    assert gate(found["spec"]["template"]["spec"])["resources"] == resources


@pytest.mark.usefixtures("as_controller", "node")
def test_the_vgpu_device_manager_may_only_label_its_own_node(control_plane):
    def replace(runs_on, **changes):
        found = json.loads(control_plane.kubectl("get", "node", NODE_NAME, "-ojson"))
        found["metadata"]["labels"]["nvidia.com/vgpu.config.state"] = "success"
        config = yaml.safe_load(control_plane.kubectl("config", "view", "--flatten"))
        config["users"][0]["user"] |= {
            "as": f"system:serviceaccount:{NAMESPACE}:gpusteward-{VGPU}",
            "as-user-extra": {"authentication.kubernetes.io/node-name": [runs_on]},
        }
        path = control_plane.kubeconfig.with_name("as-operand")
        path.write_text(yaml.safe_dump(config))
        body = json.dumps(found | changes)
        try:
            return control_plane.kubectl(f"--kubeconfig={path}", "replace", "-f-", input=body)
        except LabError as error:
            if "Conflict" not in str(error):
                raise
            return replace(runs_on, **changes)  # Kubernetes was still setting up the new Node

    assert "replaced" in replace(NODE_NAME)
    with pytest.raises(LabError, match="only the Node that it runs on"):
        replace("another")
    with pytest.raises(LabError, match="spec"):
        replace(NODE_NAME, spec={"unschedulable": True})


def test_the_server_keeps_what_a_policy_says(control_plane):
    mine = ON | {
        "template": TEMPLATE,
        "role": "Driver",
        "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}],
        "resources": {"limits": {"cpu": 0.5, "memory": "1Gi"}},
    }
    rolling = {"updateStrategy": {"rollingUpdate": {"maxUnavailable": "20%"}}}
    spec = {"operands": {"mine": mine, DRIVER: ON, VGPU: rolling | {"config": {"default": "A"}}}}
    admitted = admit(control_plane, spec)["spec"]
    assert msgspec.convert(admitted, PolicySpec) == msgspec.convert(spec, PolicySpec)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"operands": {"nvidia-drivr": ON}}, "needs a template unless it is one of nvidia-driver"),
        ({"operands": {"agent": {"template": TEMPLATE}}}, "not agent or controller"),
        ({"operands": {"My_Own": {"template": TEMPLATE}}}, "lower-case"),
        ({"operands": {DRIVER: {"modes": ["vm-vgpu"]}}}, "takes no template"),
        ({"operands": {DRIVER: {"updateStrategy": {}}}}, "always OnDelete"),
        ({"operands": {EXPORTER: {"osSuffix": False}}}, "only a driver takes osSuffix"),
        ({"operands": {DRIVERS[1]: {"usePrecompiled": True}}}, "only nvidia-driver takes"),
        ({"operands": {EXPORTER: {"secretEnv": "s"}}}, "take repoConfig, certConfig and secretEnv"),
        ({"operands": {EXPORTER: {"config": {"default": "a.csv"}}}}, "config.name"),
        ({"operands": {"nvidia-container-toolkit": {"config": {}}}}, "reads no ConfigMap"),
        ({"operands": {EXPORTER: {"labels": {COMPONENT_LABEL: "x"}}}}, "gpusteward's to set"),
        ({"operands": {"nvidia-mps-control-daemon": {"config": {}}}}, "reads no ConfigMap"),
        ({"agent": {"config": {"name": "x"}}}, "reads no ConfigMap"),
        (
            {
                "agent": {
                    "updateStrategy": {"type": "OnDelete", "rollingUpdate": {"maxUnavailable": 1}}
                }
            },
            "needs the type RollingUpdate",
        ),
        ({"operandDefaults": {"registry": "https://mirror.example"}}, "must be a host"),
    ],
)
def test_a_setting_that_could_do_nothing_is_refused(control_plane, spec, words):
    with pytest.raises(LabError, match=words):
        admit(control_plane, spec)
