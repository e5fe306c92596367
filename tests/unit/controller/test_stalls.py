"""When a driver's pod counts as stalled, and what is done about it."""

import json
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from gpusteward.api.labels import BUILD_PREFIX, COMPONENT_LABEL, DEPLOY_PREFIX, PAUSED_LABEL
from gpusteward.api.node import NodeSpec
from gpusteward.api.node_operands import Build, OperandUse
from gpusteward.api.policy import Healing
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord
from gpusteward.controller.cache.operands import operand_pod
from gpusteward.controller.operands.drivers import DriverReconciler
from gpusteward.controller.operands.pod_index import PodIndex

NOW = 2_000_000_000
DEPLOY = DEPLOY_PREFIX + "d"


def ago(seconds):
    return datetime.fromtimestamp(NOW - seconds, UTC).isoformat()


def waiting(reason):
    return {"state": {"waiting": {"reason": reason}}}


def running(seconds, restarts=0, **more):
    return {"state": {"running": {"startedAt": ago(seconds)}}, "restartCount": restarts, **more}


PULL, CRASH, CREATING = map(waiting, ("ImagePullBackOff", "CrashLoopBackOff", "ContainerCreating"))


@pytest.fixture
def after():
    """Show the pod in item state, so many seconds ago. Return what is made of the last."""

    def play(history, healing=None, tried=(0, 0), labels=None, init=None, **metadata):
        index, old = PodIndex(), None
        drivers = DriverReconciler(None, index, Mock(), lambda _: None)
        drivers.set_drivers([OperandUse("d", "Driver")], {}, {})
        count, when = tried
        build = Build("d", "first", recreations=count, recreated_at=ago(when) if count else "")
        node = NodeRecord(
            "n",
            labels={DEPLOY: "true", BUILD_PREFIX + "d": "first"} | (labels or {}),
            owned=frozenset({DEPLOY}),
        )
        drivers.set_node("n", node, GPUNodeRecord(spec=NodeSpec(builds=(build,))))
        for seconds, state in history:
            main = {"name": "main", "image": "r.io/d:1"}
            first = [{"name": "first"}] if init else []
            pod = {
                "metadata": {"uid": "u", "labels": {COMPONENT_LABEL: "d"}, **metadata},
                "spec": {"nodeName": "n", "containers": [main], "initContainers": first},
                "status": {
                    "containerStatuses": [main | state],
                    "initContainerStatuses": [item | init for item in first],
                },
            }
            new = operand_pod(json.dumps(pod))
            index.add("ns/p", new)
            drivers.pod_changed(old, new)
            old, result = new, drivers.for_node("n", healing or Healing(), NOW - seconds)
        (build,) = result.builds
        deletions = ["force" if item.at_once else "delete" for item in result.deletions]
        return bool(build.stalled), build.recreations, *deletions

    return play


def lasting(state, seconds):
    return [(seconds, state), (0, state)]


LONG = lasting(CRASH, 9000)
CASES = {
    "a pull that has just failed": (lasting(PULL, 59), {}, (True, 0)),
    "a pull that keeps failing": ([(60, PULL), (30, CREATING), (0, PULL)], {}, (True, 1, "delete")),
    "a slow pull": (lasting(CREATING, 599), {}, (False, 0)),
    "a slow pull that then fails": ([(500, CREATING), (0, PULL)], {}, (True, 0)),
    "a pull that never ends": (lasting(CREATING, 600), {}, (True, 1, "delete")),
    "a crash loop": ([(60, CRASH), (30, running(30, 3)), (0, CRASH)], {}, (True, 1, "delete")),
    "the moment in which it runs": ([(900, CRASH), (0, running(1, 3))], {}, (True, 0)),
    "a run that lasts": ([(900, CRASH), (0, running(60, 3))], {}, (False, 0)),
    "compiling": (lasting(running(9000), 9000), {}, (False, 0)),
    "compiling after many reboots": (lasting(running(1, 5), 1), {}, (False, 0)),
    "waiting for the network": (
        lasting(waiting("PodInitializing"), 9000),
        {"init": running(9000)},
        (False, 0),
    ),
    "a missing Secret": (lasting(waiting("CreateContainerConfigError"), 9000), {}, (True, 0)),
    "backing off": (LONG, {"tried": (2, 29), "healing": Healing(attempts=3)}, (True, 2)),
    "after it": (LONG, {"tried": (2, 30), "healing": Healing(attempts=3)}, (True, 3, "delete")),
    "out of attempts": (LONG, {"tried": (2, 9000)}, (True, 2)),
    "resting": (LONG, {"tried": (2, 3599), "healing": Healing(retry_after="1h")}, (True, 2)),
    "starting over": (
        LONG,
        {"tried": (2, 3600), "healing": Healing(retry_after="1h")},
        (True, 1, "delete"),
    ),
    "ready at last": ([(0, running(1, ready=True))], {"tried": (2, 5)}, (False, 0)),
    "without healing": (LONG, {"healing": Healing(driver_restart=False)}, (True, 0)),
    "paused": (LONG, {"labels": {PAUSED_LABEL: "true"}}, (True, 0)),
    "terminating": (LONG, {"deletionTimestamp": ago(59)}, (False, 0)),
    "stuck terminating": (LONG, {"deletionTimestamp": ago(60)}, (True, 0, "force")),
    "held by a finalizer": (
        LONG,
        {"deletionTimestamp": ago(60), "deletionGracePeriodSeconds": 0},
        (True, 0),
    ),
}


@pytest.mark.parametrize(("history", "given", "expected"), CASES.values(), ids=list(CASES))
def test_a_drivers_pod(after, history, given, expected):
    assert after(history, **given) == expected
