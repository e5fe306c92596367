"""Says what a node is still waiting for, from its objects in the API server. No I/O."""

from collections.abc import Mapping
from typing import Any

from gpusteward.api.conditions import SETTLED
from gpusteward.api.labels import ABSENT_IN_BOOT_ANNOTATION, PRESENT_LABEL, STATE_LABEL

Object = Mapping[str, Any]


def boot_id(node: Object | None) -> str:
    return str((node or {}).get("status", {}).get("nodeInfo", {}).get("bootID", ""))


def awaits_kubelet(node: Object | None) -> str | None:
    """Return what a Node lacks before it can take pods, or None."""
    if node is None:
        return "its kubelet to register"
    ready = condition(node, "Ready")
    if ready.get("status") != "True":
        return _with_message("its kubelet to be ready", ready)
    taints = {taint["key"] for taint in node.get("spec", {}).get("taints", [])}
    if "node.kubernetes.io/not-ready" in taints:
        return "Kubernetes to lift its not-ready taint"
    return None


def awaits_operator(node: Object, gpu_node: Object | None, agent: Object | None) -> str | None:
    """Return what a node lacks before gpusteward has settled it, or None.

    Labels outlive a reboot for a moment, so they count only if they are about this boot.
    """
    labels = node["metadata"].get("labels", {})
    if labels.get(PRESENT_LABEL) == "false":
        absent_in_boot = node["metadata"].get("annotations", {}).get(ABSENT_IN_BOOT_ANNOTATION)
        if absent_in_boot not in (None, boot_id(node)):
            return "the controller to notice the reboot"
        return "its agent pod to go" if agent else None
    status = (gpu_node or {}).get("status", {})
    is_current = status.get("bootID") == boot_id(node)
    state = labels.get(STATE_LABEL)
    if state in ("success", "failed") and is_current and status.get("state") == state:
        return _awaits_counts(node, status) if state == "success" else None
    if agent is None:
        return "the controller to give it an agent"
    if not is_current:
        return f"its agent to report ({describe_pod(agent)})"
    settled = condition(gpu_node or {}, SETTLED)
    return _with_message(f"{STATE_LABEL} to be success or failed", settled)


def _awaits_counts(node: Object, status: Object) -> str | None:
    """Return a count of the GPUNode's that the Node does not show yet, or None.

    If the controller rebooted too, the label may be the last boot's and the counts lag.
    """
    allocatable = node["status"].get("allocatable", {})
    for resource in status.get("resources", []):
        if int(allocatable.get(resource["name"], 0)) != resource["allocatable"]:
            return f"its Node to show {resource['allocatable']} of {resource['name']}"
    return None


def describe_pod(pod: Object) -> str:
    """Say why a pod's container waits, or else which phase the pod is in."""
    status = pod.get("status", {})
    waiting = [
        container["state"].get("waiting", {}) for container in status.get("containerStatuses", [])
    ]
    reason = next(
        (state["reason"] for state in waiting if "reason" in state), status.get("phase", "Pending")
    )
    return f"pod {pod['metadata']['name']} is {reason}"


def condition(holder: Object, kind: str) -> Object:
    """Return an object's condition of this type, or an empty mapping."""
    conditions = holder.get("status", {}).get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == kind), {})


def _with_message(awaited: str, condition: Object) -> str:
    return f"{awaited} ({condition['message']})" if condition.get("message") else awaited
