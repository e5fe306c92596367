"""Words one node's part in rollouts and repairs, for `explain` and `status`. No I/O."""

from collections.abc import Iterator

from gpusteward.api import names
from gpusteward.api.health import RemedyHold
from gpusteward.api.meta import timestamp
from gpusteward.api.node import NodeSpec, NodeStatus
from gpusteward.api.policy import Healing
from gpusteward.api.rollout import Halt
from gpusteward.cli.halts import count_nodes
from gpusteward.cli.render.layout_chart import some
from gpusteward.cli.view import ClusterView


def held_remedies(spec: NodeSpec) -> list[RemedyHold]:
    """Return the holds in force. With no controller to renew it, a hold ends."""
    return [hold for hold in spec.held_remedies if hold.until > timestamp()]


def hold_line(hold: RemedyHold) -> str:
    return f"the remedy for {hold.reason} is held: it waits for {hold.awaits}"


def stranded_lines(status: NodeStatus) -> Iterator[str]:
    for dead, what in ((True, "a dead GPU"), (False, "a GPU where no container can start")):
        if pods := [pod.pod for pod in status.stranded if pod.dead == dead]:
            yield f"stranded on {what}: {some(pods)}"


def unpause(name: str) -> str:
    return f"`kubectl label node {name} {names.PAUSED}-`"


def story(view: ClusterView, name: str) -> Iterator[str]:
    """Say what the node tries, has tried or waits for."""
    gpu_node = view.gpu_nodes[name]
    spec, rollout, status = gpu_node.spec, gpu_node.spec.rollout, gpu_node.status or NodeStatus()
    for trial in view.status.trials:
        if trial.node == name:
            yield f"it is the canary for {trial.what}, with {count_nodes(trial.waiting)} waiting"
    if rollout.trial and rollout.last_good and not view.silence(name):
        failing = status.offering.failing
        if why := next((failing[gpu] for gpu in rollout.last_good.gpus if gpu in failing), ""):
            grace = (spec.healing or Healing()).stall_after
            yield f"so far it fails ({why}); if that lasts {grace}, the rollout is halted"
    for halt in view.status.halts:
        if halt.node == name:
            yield from _failed_trial(view, name, halt)
    if rollout.halted and not rollout.rollback:
        yield "it keeps its present settings, as its newest ones are halted"
    elif rollout.awaits and not rollout.halted:
        yield f"it keeps its present settings, and waits for {rollout.awaits}"
    yield from map(hold_line, held_remedies(spec))


def ways_on(view: ClusterView, name: str) -> Iterator[str]:
    """Say how each halt that concerns the node is ended, and how its stranded pods leave."""
    gpu_node, policy = view.gpu_nodes[name], view.catalog.policy
    spec, status = gpu_node.spec, gpu_node.status or NodeStatus()
    for halt in view.halts_holding(name):
        goal = "to apply it anyway" if halt.as_asked else "to try it again on a canary"
        yield f"reverting or correcting the edit, or `gpusteward rollout resume {halt.id}` {goal}"
    held = [hold.reason for hold in held_remedies(spec)]
    halted = (halt.what for halt in view.status.halts if halt.kind == "Remedy")
    if reasons := sorted({word for what in halted for word in what.split() if word in held}):
        resume = "`gpusteward rollout resume` to try the remedy on another node"
        yield f"for {', '.join(reasons)}: mending the cause, or {resume}"
    if not status.stranded:
        return
    if spec.paused:
        yield f"for the stranded pods: deleting them, or {unpause(name)} to have them evicted"
    elif any(pod.dead for pod in status.stranded):
        waits = policy is None or policy.disruption.dead_gpus == "Wait"
        why = "disruption.deadGPUs is not Evict" if waits else "something protects them"
        yield f"for pods that stay on a dead GPU because {why}: deleting them"


def _failed_trial(view: ClusterView, name: str, halt: Halt) -> Iterator[str]:
    outcome = "has not helped" if halt.kind == "Remedy" else "has failed"
    yield f"it was the canary for {halt.what}, which {outcome}: {halt.cause}"
    if halt.returned_to:
        done = view.standing(name).reason == names.ROLLED_BACK
        yield f"it {'was' if done else 'is being'} rolled back to its last good revision"
    if halt.waiting:
        yield f"halt {halt.id} keeps it from {count_nodes(halt.waiting)}, since {halt.since}"
