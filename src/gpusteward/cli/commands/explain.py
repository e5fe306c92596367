"""`explain`: says what one node is asked for, is doing and is waiting for, and what would help."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated

import typer
from rich.console import Group, RenderableType

from gpusteward.api.conditions import (
    AGENT_NOT_READY,
    AWAITING_REPORT,
    AWAITING_ROLLOUT,
    GPU_DEGRADED,
    GPU_READY,
    REBOOTING,
    ROLLED_BACK,
    ROLLOUT_HALTED,
    find_condition,
)
from gpusteward.api.health import GpuEvent, StrandedPod
from gpusteward.api.labels import (
    COMPONENT_LABEL,
    DRAIN_ANNOTATION,
    MODE_LABEL,
    PAUSED_LABEL,
    PRESENT_LABEL,
    PROFILE_LABEL,
)
from gpusteward.api.meta import Model, parse_duration, timestamp
from gpusteward.api.node import GPUStatus, NodeStatus
from gpusteward.api.node_operands import Build
from gpusteward.api.policy import Healing
from gpusteward.api.profile import VGPU
from gpusteward.api.rollout import Halt
from gpusteward.cli import cluster, options, output
from gpusteward.cli.exits import EXIT_FAILURE
from gpusteward.cli.output import (
    BAD,
    CAUTION,
    STATE_STYLES,
    Format,
    FormatOption,
    count_nodes,
    section,
    text,
)
from gpusteward.cli.plan.preview import preview_node
from gpusteward.cli.render import health
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.cli.view import NO_CONTROLLER, NO_POLICY, ClusterView, Progress
from gpusteward.controller.node_spec import Role, role
from gpusteward.kube.config import ConnectionFlags
from gpusteward.vendors.reasons import DRAINED
from gpusteward.vendors.registry import CONFIG_FORMATS, MANIFESTS

_DESCRIBE_PODS = "kubectl --namespace {namespace} describe pods"
_NODE_PODS = "kubectl --namespace {namespace} get pods --field-selector spec.nodeName={node}"
# What would unblock a node, by the reason of its progress.
_ADVICE = {
    NO_CONTROLLER: f"a running controller; see `{_DESCRIBE_PODS} -l {COMPONENT_LABEL}=controller`",
    AGENT_NOT_READY: f"a running agent; see `{_NODE_PODS}`",
    AWAITING_REPORT: f"a running agent; if this lasts, see `{_NODE_PODS}`",
    "Paused": health.unpause_command("{node}"),
    "Queued": "another node finishing, or a higher disruption.maxUnavailable in the GPUPolicy",
    "Emptying": "the end of those pods, or a change to the setting or budget that protects them",
    "Held": "the end of that pod",
    "HeldByProcess": "the end of those processes; gpusteward never kills one",
    "AwaitingOperands": f"the operand's pod; see `{_NODE_PODS}`",
    "DriverStalled": f"an image that can be pulled and starts; see `{_NODE_PODS}`",
    "AwaitingDriver": f"a vGPU host driver that has started; see `{_NODE_PODS}`",
    "StepFailed": "removing the cause on the host, or another request",
    "Repairing": "the end of the repair, which needs nobody",
    REBOOTING: "the node coming back; if it does not, see its console",
    AWAITING_ROLLOUT: (
        "the new settings working on the canary (see `gpusteward rollout status`), "
        "or reverting the edit"
    ),
}
_ANOTHER_REQUEST = "another request; try one with `gpusteward plan {node} --mode MODE`"


class Explanation(Model, frozen=True, omit_defaults=False):
    """The result of `explain`."""

    name: str
    state: str
    reason: str
    message: str
    since: str = ""
    ready: bool = False
    asked: tuple[str, ...] = ()  # each setting, and the label or field that it comes from
    gpus: tuple[GPUStatus, ...] = ()
    steps: tuple[str, ...] = ()
    budget_holders: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()  # what would unblock the node
    warnings: tuple[str, ...] = ()
    builds: tuple[Build, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    rollout: tuple[str, ...] = ()  # its part in rollouts, and the repairs that are held
    stranded: tuple[StrandedPod, ...] = ()
    unusable: tuple[str, ...] = ()  # the addresses of GPUs that fail, but for a plain drain
    paused: bool = False
    observe_only: bool = False

    @property
    def needs_attention(self) -> bool:
        halted = self.reason == ROLLOUT_HALTED
        return self.state == "failed" or halted or not self.ready or bool(self.unusable)


@options.with_connection_flags
def explain(
    target: ConnectionFlags,
    node: Annotated[str, typer.Argument(help="The node's name.")],
    format: FormatOption = Format.table,
) -> None:
    """Say what a node is doing and waiting for. Exits with 1 if it needs attention.

    That is a node that has failed, is not ready, is held by a halt, or has a GPU that fails.
    """
    view = cluster.run(target, cluster.read_view)
    cluster.check_node_exists(node, view.nodes, view.gpu_nodes)
    result = explanation(view, node)
    output.show(result, render(result), format)
    if result.needs_attention:
        raise typer.Exit(EXIT_FAILURE)


def explanation(view: ClusterView, name: str) -> Explanation:
    """Explain one node, whether gpusteward manages it or not."""
    warnings = [view.controller_absence] if view.controller_absence else []
    if name not in view.gpu_nodes:
        why = _why_unmanaged(view, name)
        return Explanation(name, "unmanaged", "NoGPUNode", why, warnings=tuple(warnings))
    node, gpu_node, progress = view.nodes[name], view.gpu_nodes[name], view.progress(name)
    status, grant = gpu_node.status or NodeStatus(), gpu_node.spec.grant
    ready = find_condition(node.conditions, GPU_READY)
    queued = progress.reason == "Queued" or (grant is not None and grant.stage == "Queued")
    queued = queued and progress.reason != ROLLOUT_HALTED

    warnings += (*view.desired_spec(name).notes, *status.warnings)
    warnings += health.unmatched_drains(name, node.orders, status)
    if progress.reason == AGENT_NOT_READY and status.gpus:
        warnings.append("the GPUs and steps are as the agent last reported them")
    templates = _progress_advice(view, name, progress)
    advice = [template.format(node=name, namespace=view.namespace) for template in templates]
    advice += _halt_advice(view, name)
    advice += _stranded_advice(view, name, status)
    advice += _health_advice(view, name, status)
    return Explanation(
        name,
        *progress,
        ready=bool(ready and ready.holds and status.boot_id == node.boot_id),
        asked=tuple(_requested_settings(view, name)),
        gpus=status.gpus,
        steps=tuple(step.text for step in status.steps),
        budget_holders=tuple(_budget_holders(view)) if queued else (),
        remedies=tuple(dict.fromkeys(advice)),
        warnings=tuple(dict.fromkeys(warnings)),
        builds=gpu_node.spec.builds,
        news=status.news,
        rollout=tuple(_rollout_lines(view, name, status)),
        stranded=status.stranded,
        unusable=tuple(_unusable_gpus(status)),
        paused=gpu_node.spec.paused,
        observe_only=gpu_node.spec.observe_only,
    )


def render(node: Explanation) -> RenderableType:
    headline = [node.state, "ready" if node.ready else "not ready"]
    if count := len(node.unusable):
        headline.append(f"{count} GPU{'s' * (count > 1)} not usable")
    headline += ["paused"] * node.paused + ["only observing"] * node.observe_only
    style = BAD if node.unusable else STATE_STYLES.get(node.state, CAUTION)
    since = f" (since {node.since})" if node.since else ""
    gpus: list[RenderableType] = []
    if node.gpus:
        gpus = ["", gpu_table(node.gpus, "not offered yet", modes=True), *gpu_details(node.gpus)]
    return Group(
        text(f"{node.name}: {', '.join(headline)}", style),
        text(node.message + since),
        *section("Asked for", node.asked),
        *section("Rollout", node.rollout),
        *gpus,
        *section("Repairs", list(filter(None, map(health.repair_line, node.gpus)))),
        *section("Stranded pods", [f"{pod.pod}: {pod.cause}" for pod in node.stranded]),
        *section("Drivers", [health.build_line(build) for build in node.builds]),
        *section("Latest news", health.event_lines(node.news)),
        *section("Steps left", output.numbered(node.steps)),
        *section("The budget's places are held by", node.budget_holders),
        *section("What would unblock it", node.remedies),
        *section("Warnings", node.warnings, CAUTION),
    )


def _unusable_gpus(status: NodeStatus) -> Iterator[str]:
    """Yield the addresses of the GPUs that fail.

    A GPU that is asked to have no devices has no pass either, but does not make the node degraded.
    """
    degraded = find_condition(status.conditions, GPU_DEGRADED)
    for gpu in status.gpus:
        verdict = gpu.verdict
        if verdict is None or gpu.usable or verdict.reason == DRAINED:
            continue
        if verdict.result == "Fault" or (degraded and degraded.holds):
            yield gpu.address


def _why_unmanaged(view: ClusterView, name: str) -> str:
    node = view.nodes[name]
    match role(node, None, view.catalog.policy):
        case Role.UNSELECTED:
            return "its labels do not match the policy's nodeSelector; label it to have it managed"
        case Role.WITHOUT_GPU:
            return f"no GPU was found in this boot; remove the label {PRESENT_LABEL} to look again"
        case Role.EXCLUDED if node.is_virtual:
            return "it is a virtual node, such as Fargate's, which runs no DaemonSet"
        case Role.EXCLUDED if node.linux:
            return f"it is labelled {PRESENT_LABEL}=false; remove that label to have it managed"
        case Role.EXCLUDED:
            return "it does not run Linux"
    return "waiting for the controller to look at it" if view.catalog.policy else NO_POLICY


def _requested_settings(view: ClusterView, name: str) -> Iterator[str]:
    """Yield each setting that is asked of a node, with the label or field that asks for it."""
    labels, policy, spec = view.nodes[name].labels, view.catalog.policy, view.desired_spec(name)
    desired = spec.purpose
    if spec.orders.drain:
        yield f"a drain of {', '.join(spec.orders.drain)}, by the annotation {DRAIN_ANNOTATION}"
    if policy is None:
        last = f"mode {desired.mode or 'as found'} and profile {desired.profile or 'none'}"
        yield f"{last}, as last asked: with no GPUPolicy, labels are not followed"
        return

    def setting(what: str, label: str, field: str, default: str) -> Iterator[str]:
        if value := labels.get(label):
            yield f"{what} {value}, by the label {label}"
        elif default:
            yield f"{what} {default}, by the policy's {field}"

    modes = list(setting("mode", MODE_LABEL, "defaultMode", policy.default_mode))
    with_own_mode = [vendor for vendor in MANIFESTS if labels.get(vendor.mode_label)]
    if with_own_mode and not labels.get(MODE_LABEL):
        for vendor in with_own_mode:
            what = f"for {vendor.title or vendor.name} GPUs, mode"
            yield from setting(what, vendor.mode_label, "", "")
        yield from (f"for other GPUs, {mode}" for mode in modes)
    else:
        yield from modes or ["no mode, by label or by default: GPUs serve as they were found"]
    yield from setting("profile", PROFILE_LABEL, "defaultProfile", policy.default_profile)
    rule_modes = (rule.mode for rule in desired.rules)
    has_vgpus = VGPU in (desired.mode, *desired.vendor_modes.values(), *rule_modes)
    for kind in CONFIG_FORMATS:
        if kind.mode != VGPU or has_vgpus:
            what, default = f"{kind.kind} config", kind.chosen(policy).default
            yield from setting(what, kind.label, f"{kind.setting}.default", default)
    if spec.observe_only:
        yield "checks alone, with nothing offered, changed or evicted, by the policy's observeOnly"
    if spec.paused:
        yield f"no change for now, by the label {PAUSED_LABEL}"


def _budget_holders(view: ClusterView) -> Iterator[str]:
    """Yield the nodes that have a slot in the disruption budget, and what each is doing."""
    for name, gpu_node in sorted(view.gpu_nodes.items()):
        if (grant := gpu_node.spec.grant) and grant.stage != "Queued":
            doing = f": {view.progress(name).message}" if name in view.nodes else ""
            yield f"{name}, since {grant.since}{doing}"


def _rollout_lines(view: ClusterView, name: str, status: NodeStatus) -> Iterator[str]:
    """Say what a node tries as a canary, has tried, or waits for."""
    spec = view.gpu_nodes[name].spec
    rollout = spec.rollout
    for trial in view.policy_status.trials:
        if trial.node == name:
            yield f"it is the canary for {trial.what}, with {count_nodes(trial.waiting)} waiting"
    if rollout.trial and rollout.last_good and not view.status_lag(name):
        failing = status.offering.failing
        if why := next((failing[gpu] for gpu in rollout.last_good.gpus if gpu in failing), ""):
            grace = (spec.healing or Healing()).stall_after
            yield f"so far it fails ({why}); if that lasts {grace}, the rollout is halted"
    for halt in view.policy_status.halts:
        if halt.node == name:
            yield from _failed_canary_lines(view, name, halt)
    if rollout.halted and not rollout.rollback:
        yield "it keeps its present settings, as its newest ones are halted"
    elif rollout.awaits and not rollout.halted:
        yield f"it keeps its present settings, and waits for {rollout.awaits}"
    yield from map(health.hold_line, health.held_remedies(spec))


def _failed_canary_lines(view: ClusterView, name: str, halt: Halt) -> Iterator[str]:
    outcome = "has not helped" if halt.kind == "Remedy" else "has failed"
    yield f"it was the canary for {halt.what}, which {outcome}: {halt.cause}"
    if halt.returned_to:
        done = view.progress(name).reason == ROLLED_BACK
        yield f"it {'was' if done else 'is being'} rolled back to its last good revision"
    if halt.waiting:
        yield f"halt {halt.id} keeps it from {count_nodes(halt.waiting)}, since {halt.since}"


def _progress_advice(view: ClusterView, name: str, progress: Progress) -> Iterator[str]:
    """Yield what would let a node reach its spec, as templates with {node} and {namespace}."""
    gpu_node, policy = view.gpu_nodes[name], view.catalog.policy
    grant, request = gpu_node.spec.grant, gpu_node.status.ask if gpu_node.status else None
    if progress.state == "success":
        return
    if view.controller_absence and progress.reason != NO_CONTROLLER:
        yield _ADVICE[NO_CONTROLLER]
    if policy is None:
        yield "a GPUPolicy named default"
    elif progress.reason == "Queued" and grant and grant.since > timestamp():
        yield f"its next turn: it lost its place, and queues again at {grant.since}"
    elif progress.reason == "Emptying" and not (request and request.pods):
        return
    elif progress.reason in (ROLLED_BACK, ROLLOUT_HALTED):
        return  # `_halt_advice` has these
    elif progress.reason in _ADVICE:
        yield _ADVICE[progress.reason]
    elif progress.state == "failed" and preview_node(view, name).refusal:
        yield _ANOTHER_REQUEST
    if grant and grant.blocked_by == "Work":
        return  # jobs and local data are awaited with no timeout
    if policy and grant and grant.stage == "Granted" and request and not request.begun:
        end = datetime.fromisoformat(grant.since) + timedelta(
            0, parse_duration(policy.disruption.timeout)
        )
        yield f"failing that, it offers its GPUs again at {end:%FT%TZ}, and queues anew"


def _halt_advice(view: ClusterView, name: str) -> Iterator[str]:
    """Say how to end each halt that concerns a node."""
    for halt in view.halts_blocking(name):
        goal = "to apply it anyway" if halt.as_asked else "to try it again on a canary"
        yield f"reverting or correcting the edit, or `gpusteward rollout resume {halt.id}` {goal}"
    held = [hold.reason for hold in health.held_remedies(view.gpu_nodes[name].spec)]
    halted = (halt.what for halt in view.policy_status.halts if halt.kind == "Remedy")
    if reasons := sorted({word for what in halted for word in what.split() if word in held}):
        resume = "`gpusteward rollout resume` to try the remedy on another node"
        yield f"for {', '.join(reasons)}: mending the cause, or {resume}"


def _stranded_advice(view: ClusterView, name: str, status: NodeStatus) -> Iterator[str]:
    """Say how a node's stranded pods can leave, if they will not be evicted."""
    if status.stranded and view.gpu_nodes[name].spec.paused:
        unpause = health.unpause_command(name)
        yield f"for the stranded pods: deleting them, or {unpause} to have them evicted"
    elif any(pod.dead for pod in status.stranded):
        policy = view.catalog.policy
        waits = policy is None or policy.disruption.dead_gpus == "Wait"
        why = "disruption.deadGPUs is not Evict" if waits else "something protects them"
        yield f"for pods that stay on a dead GPU because {why}: deleting them"


def _health_advice(view: ClusterView, name: str, status: NodeStatus) -> Iterator[str]:
    """Say what stalled drivers and GPUs out of service need, even on a node that has settled."""
    pods = _NODE_PODS.format(node=name, namespace=view.namespace)
    spec = view.gpu_nodes[name].spec
    for build in spec.builds:
        if build.stalled:
            yield f"a pod of {build.operand} that starts; see `{pods}`"
    for gpu in status.gpus:
        if advice := health.release_advice(name, gpu, spec.healing):
            yield f"for {gpu.title}: {advice}"
    if spec.paused and any(gpu.repairs and gpu.repairs.stage == "Pending" for gpu in status.gpus):
        yield health.unpause_command(name)
