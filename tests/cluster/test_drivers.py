"""The whole controller rolling out drivers, against a real API server and DaemonSet controller.

The nodes are scripts: each plays a kubelet for its pods, and the agent's half of the dialogue.
"""

import asyncio
import contextlib
import json

import msgspec
import pytest

from gpusteward.api.conditions import AWAITING_ROLLOUT, GPU_READY, SETTLED
from gpusteward.api.labels import (
    CHANGING_TAINT,
    COMPONENT_LABEL,
    DEPLOY_PREFIX,
    KEEP_PREFIX,
    PAUSED_LABEL,
    STATE_LABEL,
)
from gpusteward.api.node import GPUNode
from gpusteward.api.node_operands import Build
from gpusteward.clock import Clock
from gpusteward.controller.manager import Manager
from gpusteward.controller.operands.agent import AgentSettings
from gpusteward.kube.api import MERGE, Api, ApiError
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import CONFIG_MAP, DAEMON_SET, EVENT, GPU_NODE, GPU_POLICY, NODE, POD
from tests.cluster.test_operands import DRIVER, NAMESPACE, as_controller, image, terminating
from tests.support import until

__all__ = ["as_controller"]

UBUNTU, RHEL = "Ubuntu 24.04.2 LTS", "Red Hat Enterprise Linux 9.4 (Plow)"
OLD, NEW, BAD = "570.1.1", "580.2.2", "590.3.99"
DEPLOY, BUILD = DEPLOY_PREFIX + DRIVER, f"gpusteward.io/build.{DRIVER}"
KEEP = KEEP_PREFIX + DRIVER
KINDS = (NODE, GPU_NODE, GPU_POLICY, POD, DAEMON_SET, EVENT)


def tagged(version, os="ubuntu24.04"):
    return f"nvcr.io/nvidia/driver:{version}-{os}"


class World:
    def __init__(self, admin, api, register):
        self.admin, self.api, self._register = admin, api, register
        self.writes, self._controller = 0, None
        api.may_write = self._count_write
        self.host_drivers, self.missing, self.undying = set(), set(), set()
        self.slow = set()  # images whose pull has not ended yet
        self.loaded = {}  # by node, the digest of modules that are in use, whatever pod there is
        self.ran = {}  # by node, the driver pods that it has had: their images by uid
        self.readiness = []  # each generation and status that the policy's Settled has shown
        self.broken_promises = []
        self._changing, self._wake = {}, asyncio.Event()
        self._seen = {
            kind: Informer(
                admin,
                kind.path(namespace=NAMESPACE) if kind in (POD, DAEMON_SET) else kind.path(),
                msgspec.json.decode,
                lambda _, old, new, kind=kind: self._changed(kind, new),
            )
            for kind in KINDS
        }

    def _count_write(self):
        self.writes += 1
        return True

    def _changed(self, kind, new):
        self._wake.set()
        for condition in (
            new.get("status", {}).get("conditions", ()) if kind is GPU_POLICY and new else ()
        ):
            if condition["type"] == "Settled":
                self.readiness.append(
                    (condition["observedGeneration"], condition["status"] == "True")
                )
        if kind is POD and new and (node := new["spec"].get("nodeName")):
            if len(pods := self.pods(node)) > 1:
                self.broken_promises.append(f"{node} has two driver pods")
            for pod in pods:
                self.ran.setdefault(node, {})[pod["metadata"]["uid"]] = image(pod["spec"])

    def all(self, kind):
        return {value["metadata"]["name"]: value for value in self._seen[kind].items.values()}

    def pods(self, node, component=DRIVER):
        return [
            pod
            for pod in self.all(POD).values()
            if pod["spec"].get("nodeName") == node
            and pod["metadata"]["labels"][COMPONENT_LABEL] == component
        ]

    def images(self, node):
        return list(self.ran.get(node, {}).values())

    def labels(self, node):
        return self.all(NODE).get(node, {"metadata": {"labels": {}}})["metadata"]["labels"]

    def build(self, node):
        found = self.all(GPU_NODE).get(node)
        return next(iter(msgspec.convert(found, GPUNode).spec.builds if found else ()), Build(""))

    def awaits(self, node):
        return self.all(GPU_NODE)[node]["spec"]["rollout"].get("awaits", "")

    def grant(self, node):
        return self.all(GPU_NODE)[node]["spec"].get("grant", {})

    def finish_pulls(self):
        self.slow.clear()
        self._wake.set()

    def daemon_sets(self):
        return {
            name: daemon_set for name, daemon_set in self.all(DAEMON_SET).items() if DRIVER in name
        }

    def events(self, node, reason):
        since = self.all(NODE)[node]["metadata"]["creationTimestamp"]
        return [
            event["message"]
            for event in self.all(EVENT).values()
            if (event["involvedObject"]["name"], event["reason"]) == (node, reason)
            and event["metadata"]["creationTimestamp"] >= since
        ]

    async def lead(self):
        await self.resign()
        manager = Manager(
            self.api, NAMESPACE, AgentSettings("r.example/gpusteward:1"), "info", Clock()
        )
        self._controller = asyncio.create_task(manager.run())

    async def resign(self):
        if self._controller:
            self._controller.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await self._controller

    async def set(self, version, healing=None, nvidia=None, **driver):
        spec = {"operands": {DRIVER: {"enabled": True, "version": version, **driver}}}
        spec |= {"healing": healing or {}, "nvidia": nvidia or {}}
        body = {**GPU_POLICY.header, "metadata": {"name": "default"}, "spec": spec}
        answer = await self.admin.apply(GPU_POLICY.path("default"), body)
        self.generation = json.loads(answer)["metadata"]["generation"]

    async def join(self, *nodes, os=UBUNTU, kernel="6.8.0-1"):
        info = {"bootID": "boot", "osImage": os, "kernelVersion": kernel}
        for name in nodes:
            await asyncio.to_thread(self._register, name, nodeInfo=info)
        await until(lambda: set(nodes) <= self.all(NODE).keys())

    async def label(self, node, labels):
        await self.admin.send("PATCH", NODE.path(node), {"metadata": {"labels": labels}}, MERGE)

    async def settled(self, *nodes):
        def is_settled():
            shown = all(self.labels(node).get(STATE_LABEL) == "success" for node in nodes)
            return shown and self.readiness[-1:] == [(self.generation, True)]

        await until(is_settled, 60)

    async def delete(self, pod, **options):
        await self.admin.send("DELETE", POD.path(pod["metadata"]["name"], NAMESPACE), options)

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for informer in self._seen.values():
                group.create_task(informer.run())
            while await self._wake.wait():
                self._wake.clear()
                for act, kind in ((self._kubelet, POD), (self._agent, GPU_NODE)):
                    for value in self.all(kind).values():
                        try:
                            await act(value)
                        except ApiError as error:
                            if not error.raced:
                                raise

    async def _kubelet(self, pod):
        name, main = pod["metadata"]["name"], pod["spec"]["containers"][0]
        if terminating(pod):
            if name not in self.undying:
                await self.delete(pod, gracePeriodSeconds=0)
        elif pod["spec"].get("nodeName") and "containerStatuses" not in pod["status"]:
            if main["image"] in self.slow:
                return
            pulled = main["image"] not in self.missing
            state = {"running": {}} if pulled else {"waiting": {"reason": "ImagePullBackOff"}}
            status = {"imageID": "", "restartCount": 0, "state": state, "ready": pulled}
            pulls = pod["metadata"]["labels"][COMPONENT_LABEL].startswith("pull.")
            statuses = [
                status | {"name": container["name"], "image": container["image"]}
                for container in (pod["spec"]["containers"] if pulls else [main])
            ]
            ready = {"type": "Ready", "status": str(pulled)}
            body = {"status": {"containerStatuses": statuses, "conditions": [ready]}}
            await self.admin.send("PATCH", POD.path(name, NAMESPACE, "status"), body, MERGE)

    async def _agent(self, found):
        node, request = found["metadata"]["name"], msgspec.convert(found, GPUNode)
        spec, build = request.spec, next(iter(request.spec.builds), Build(DRIVER))
        deployed, wanted = DRIVER in spec.deployed, node not in self.host_drivers
        statuses = [
            status
            for pod in self.pods(node)
            for status in pod["status"].get("containerStatuses", ())
        ]
        loaded = deployed and any(
            status["ready"] and BAD not in status["image"] for status in statuses
        )
        replacing = deployed and bool(build.successor) and not spec.paused
        if replacing and self._changing.get(node, (None,))[0] != build.id:
            self._changing[node] = build.id, False
        ask = None
        if node in self._changing:
            was, begun = self._changing[node]
            cleared = spec.grant and (spec.grant.id, spec.grant.stage) == (was, "Cleared")
            self._changing[node] = was, begun = was, bool(begun or cleared)
            if replacing or (begun and not loaded):  # a failed node keeps its slot
                ask = {"id": was, "cause": "change", "gpus": [], "withdrawn": True, "idle": True}
                ask |= {"begun": True} if begun else {}
                wanted = not (replacing and begun)
            else:
                del self._changing[node]
        if (digest := self.loaded.get(node)) and not deployed and build.digest != digest:
            ask = {"id": "clear", "cause": "remove the old driver", "gpus": []}
        ready = node in self.host_drivers or (loaded and not ask)
        done = ready and not (build.successor or build.awaits or spec.rollout.awaits)
        reason = AWAITING_ROLLOUT if ready and not build.successor else "Changing"
        status = {
            "bootID": "boot",
            "observedGeneration": request.metadata.generation,
            "state": "success" if done else "pending",
            "claimable": int(bool(ready)),
            "operands": [DRIVER] if wanted else [],
            "drivers": [{"vendor": "nvidia", "digest": digest}] if digest else [],
            "conditions": [
                {"type": GPU_READY, "status": str(bool(ready))},
                {"type": SETTLED, "status": str(bool(done)), "reason": reason},
            ],
        } | ({"ask": ask} if ask else {})
        if status != found.get("status"):
            path = GPU_NODE.path(node, subresource="status")
            await self.admin.send("PUT", path, found | {"status": status})


@pytest.fixture
async def world(api, as_controller, register):
    async with Api.connect(as_controller) as limited:
        world = World(api, limited, register)
        script = asyncio.create_task(world.run())
        yield world
        await world.resign()
        script.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await script
    for kind in (GPU_POLICY, NODE, GPU_NODE):
        await api.send("DELETE", kind.path())
    for kind in (DAEMON_SET, POD, CONFIG_MAP):
        await api.send("DELETE", kind.path(namespace=NAMESPACE), {"gracePeriodSeconds": 0})
    assert not world.broken_promises


async def started(world, *nodes, **driver):
    await world.set(OLD, **driver)
    await world.join(*nodes)
    await world.lead()
    await world.settled(*nodes)


async def test_a_version_reaches_every_system_and_settled_is_false_until_the_last_node(world):
    world.host_drivers.add("host")
    await world.join("r1", "r2", os=RHEL)
    await started(world, "u1", "u2", "host")
    await world.settled("r1", "r2")
    bystander = world.all(GPU_NODE)["host"]["metadata"]["generation"]
    await world.label("u2", {PAUSED_LABEL: "true"})

    await world.set(NEW)
    await until(lambda: all(len(world.images(name)) == 2 for name in ("u1", "r1", "r2")), 60)
    await until(lambda: tagged(NEW) in world.build("u2").successor)
    assert (world.generation, True) not in world.readiness
    await world.label("u2", {PAUSED_LABEL: None})
    await world.settled("u1", "u2", "r1", "r2")

    for node, os in {"u1": "ubuntu24.04", "u2": "ubuntu24.04", "r1": "rhel9"}.items():
        assert world.images(node) == [tagged(OLD, os), tagged(NEW, os)]
        (pod,) = world.pods(node)
        digest = {"name": "DRIVER_CONFIG_DIGEST", "value": world.build(node).digest}
        assert (world.build(node).version, digest in pod["spec"]["containers"][0]["env"]) == (
            NEW,
            True,
        )
    assert [ready for at, ready in world.readiness if at == world.generation].count(True) == 1
    assert world.all(GPU_NODE)["host"]["metadata"]["generation"] == bystander
    assert BUILD not in world.labels("host")
    await until(lambda: len(world.daemon_sets()) == 2)


async def test_a_bad_version_stops_at_the_canary_and_reverting_recovers_it(world):
    await started(world, "a", "b", "c")
    await world.set(BAD)
    (canary,) = await until(
        lambda: [node_name for node_name in "abc" if tagged(BAD) in world.images(node_name)]
    )
    first, second = others = sorted(set("abc") - {canary})

    await world.lead()
    await world.join("late")
    await world.delete(world.pods(first)[0])
    await until(lambda: len(world.images(first)) == 2 and world.images("late"), 60)
    await until(lambda: all(f"node {canary} " in world.awaits(n) for n in (*others, "late")))
    assert {*world.images(first), *world.images("late")} == {tagged(OLD)}

    await world.set(OLD)
    await world.settled("a", "b", "c", "late")
    assert world.images(canary) == [tagged(OLD), tagged(BAD), tagged(OLD)]
    assert world.images(second) == world.images("late") == [tagged(OLD)]
    await until(lambda: len(world.daemon_sets()) == 1)


async def test_a_node_gets_its_grant_only_once_it_has_pulled_the_image(world):
    await started(world, "a")
    world.slow.add(tagged(NEW))
    await world.set(NEW)
    (pull,) = await until(lambda: world.pods("a", f"pull.{DRIVER}"))
    assert image(pull["spec"]) == tagged(NEW)
    await until(lambda: world.grant("a").get("waitingFor") == [f"image {tagged(NEW)} to be pulled"])

    await world.lead()
    await world.label("a", {STATE_LABEL: None})
    await until(lambda: STATE_LABEL in world.labels("a"))  # so the new leader has had a pass
    assert world.grant("a")["stage"] == "Queued"
    assert CHANGING_TAINT not in str(world.all(NODE)["a"]["spec"])
    assert not terminating(world.pods("a")[0])

    world.finish_pulls()
    await world.settled("a")
    assert world.images("a") == [tagged(OLD), tagged(NEW)]
    await until(lambda: not world.pods("a", f"pull.{DRIVER}"))


async def test_a_node_made_anew_behind_the_controllers_back_gets_the_build_that_is_loaded(world):
    await started(world, "a", "b", "c")
    for node in "bc":
        await world.label(node, {PAUSED_LABEL: "true"})
    await until(lambda: all(world.all(GPU_NODE)[node]["spec"].get("paused") for node in "bc"))
    await world.set(NEW)
    await until(lambda: world.build("b").successor and len(world.images("a")) == 2, 60)

    await world.resign()
    world.loaded["b"] = world.build("b").digest
    for kind in (GPU_NODE, NODE):
        await world.admin.send("DELETE", kind.path("b"))
    await until(lambda: "b" not in world.all(NODE))
    await world.join("b")
    await until(lambda: not world.pods("b"))  # Kubernetes ends it
    await world.label("b", {PAUSED_LABEL: "true"})
    await world.lead()
    await until(lambda: len(world.images("b")) == 2)
    assert world.images("b") == [tagged(OLD)] * 2


async def test_an_earlier_releases_old_build_learns_the_keep_label_and_keeps_its_pod(world):
    await started(world, "a")
    await world.label("a", {PAUSED_LABEL: "true"})
    await world.resign()
    (name,) = world.daemon_sets()
    nodes = {"affinity": None, "nodeSelector": {DEPLOY: "true"}}
    edit = {"spec": {"template": {"spec": nodes}}}
    await world.admin.send("PATCH", DAEMON_SET.path(name, NAMESPACE), edit, MERGE)
    await world.label("a", {KEEP: None})
    await until(lambda: KEEP not in str((world.daemon_sets(), world.labels("a"))))

    await world.set(NEW)
    await world.lead()
    await until(
        lambda: KEEP in str(world.daemon_sets()[name]["spec"]) and KEEP in world.labels("a")
    )
    await world.label("a", {DEPLOY: "false"})
    # A write that Kubernetes answers after it has seen that label.
    edit = {"spec": {"minReadySeconds": 1}}
    await world.admin.send("PATCH", DAEMON_SET.path(name, NAMESPACE), edit, MERGE)

    def status():
        found = world.daemon_sets()[name]
        current = found["status"]["observedGeneration"] == found["metadata"]["generation"]
        return current and "minReadySeconds" in found["spec"] and found["status"]

    assert (await until(status))["desiredNumberScheduled"] == 1
    await until(lambda: f"{DEPLOY}=false" in str(world.all(GPU_NODE)["a"]["spec"].get("notes")))
    assert (world.images("a"), terminating(world.pods("a")[0])) == ([tagged(OLD)], False)


async def test_a_missing_image_fails_only_its_node_whose_pod_is_recreated_a_few_times(world):
    healing = {"stallAfter": "1s", "backoff": "1s", "attempts": 2}
    await started(world, "a", usePrecompiled=True, healing=healing)
    (before,) = world.daemon_sets().values()
    absent = tagged(OLD, "5.14.0-1.el9.x86_64-rhel9")
    world.missing.add(absent)
    await world.join("r", os=RHEL, kernel="5.14.0-1.el9.x86_64")
    await until(lambda: len(world.events("r", "DriverPodRecreated")) == 2, 60)
    await until(lambda: len(world.images("r")) == 3 and absent in world.build("r").stalled)
    assert world.build("r").recreations == 2
    assert world.daemon_sets()[before["metadata"]["name"]]["spec"] == before["spec"]
    assert world.images("a") == [tagged(OLD, "6.8.0-1-ubuntu24.04")]

    world.missing.clear()
    await world.delete(world.pods("r")[0])
    await world.settled("a", "r")
    assert (world.build("r").recreations, world.build("r").stalled) == (0, "")

    (pod,) = world.pods("a")
    world.undying.add(pod["metadata"]["name"])
    await world.delete(pod, gracePeriodSeconds=1)
    await until(lambda: world.events("a", "DriverPodDeleted") and len(world.images("a")) == 2)


async def test_module_parameters_roll_out_and_a_toleration_does_not(world):
    async def parameters(text):
        body = {**CONFIG_MAP.header, "metadata": {"name": "options"}, "data": {"nvidia.conf": text}}
        await world.admin.apply(CONFIG_MAP.path("options", NAMESPACE), body)

    everything = {
        "config": {"name": "options"},
        "repoConfig": {"configMapName": "options"},
        "certConfig": {"name": "options"},
        "licensingConfig": {"secretName": "licence"},
        "secretEnv": "secrets",
        "kernelModuleType": "open",
        "nvidia": {"rdma": {"enabled": True, "useHostMofed": True}},
    }
    await parameters("A=1")
    await started(world, "a", **everything)
    await world.set(OLD, tolerations=[{"key": "mine", "operator": "Exists"}], **everything)
    await until(lambda: "'mine'" in str(world.daemon_sets()))
    await world.settled("a")
    assert len(world.images("a")) == len(world.daemon_sets()) == 1

    await parameters("A=2")
    await until(lambda: len(world.images("a")) == 2, 60)
    assert world.pods("a")[0]["metadata"]["annotations"]["gpusteward.io/nvidia.conf"] == "A=2"


async def test_a_settled_fleet_is_not_written_to_even_when_discovery_labels_blip(world):
    prefix = "feature.node.kubernetes.io/system-os_release."
    discovered = {f"{prefix}ID": "flatcar", f"{prefix}VERSION_ID": "4081.2"}
    await world.join("odd", os="Flatcar Container Linux by Kinvolk")
    await world.set(OLD)
    await world.lead()
    await until(lambda: "operating system" in world.build("odd").awaits, 60)
    await world.label("odd", discovered)
    await world.settled("odd")
    assert world.images("odd") == [tagged(OLD, "flatcar4081.2")]
    await until(lambda: "gpusteward.io/proven" in str(world.daemon_sets()))

    async def after_a_pass():
        """Return the writes so far, once the controller has put back a label of its own."""
        body = {"metadata": {"labels": {STATE_LABEL: None}}}
        answer = await world.admin.send("PATCH", NODE.path("odd"), body, MERGE)
        removed = int(json.loads(answer)["metadata"]["resourceVersion"])
        await until(lambda: int(world.all(NODE)["odd"]["metadata"]["resourceVersion"]) > removed)
        return world.writes

    writes, before = await after_a_pass(), world.all(GPU_NODE)
    await world.label("odd", dict.fromkeys(discovered))
    assert await after_a_pass() == writes + 1
    assert world.all(GPU_NODE) == before
