"""`explain`: what one node is asked for, is doing and is waiting for."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Annotated

import typer
from rich.console import Group, RenderableType

from gpusteward.api import names
from gpusteward.api.change import Build
from gpusteward.api.health import GpuEvent, StrandedPod
from gpusteward.api.meta import Model, find_condition, timestamp
from gpusteward.api.names import NO_AGENT, NO_REPORT
from gpusteward.api.node import GPUStatus, NodeStatus
from gpusteward.api.policy import seconds
from gpusteward.api.profile import VGPU
from gpusteward.cli import node_rollout, output
from gpusteward.cli.cluster import check_exists, connected, read_view
from gpusteward.cli.output import BAD, CAUTION, STATE_STYLES, Format, FormatOption, section, text
from gpusteward.cli.plan.preview import preview_node
from gpusteward.cli.render import health
from gpusteward.cli.render.gpus import gpu_details, gpu_table
from gpusteward.cli.target import connects
from gpusteward.cli.view import NO_CONTROLLER, NO_POLICY, ClusterView, Progress
from gpusteward.config import formats
from gpusteward.controller.node_spec import Role, role
from gpusteward.kube.config import ConnectionFlags
from gpusteward.vendors.reasons import DRAINED

_PODS = "kubectl --namespace {namespace} describe pods"
_OWN_PODS = "kubectl --namespace {namespace} get pods --field-selector spec.nodeName={node}"
_REMEDIES = {
    NO_CONTROLLER: f"a running controller; see `{_PODS} -l {names.COMPONENT}=controller`",
    NO_AGENT: f"a running agent; see `{_OWN_PODS}`",
    NO_REPORT: f"a running agent; if this lasts, see `{_OWN_PODS}`",
    "Paused": f"`kubectl label node {{node}} {names.PAUSED}-`",
    "Queued": "another node finishing, or a higher disruption.maxUnavailable in the GPUPolicy",
    "Emptying": "the end of those pods, or a change to the setting or budget that protects them",
    "Held": "the end of that pod",
    "HeldByProcess": "the end of those processes; gpusteward never kills one",
    "AwaitingOperands": f"the operand's pod; see `{_OWN_PODS}`",
    "DriverStalled": f"an image that can be pulled and starts; see `{_OWN_PODS}`",
    "AwaitingDriver": f"a vGPU host driver that has started; see `{_OWN_PODS}`",
    "StepFailed": "removing the cause on the host, or another request",
    "Repairing": "the end of the repair, which needs nobody",
    names.REBOOTING: "the node coming back; if it does not, see its console",
    names.AWAITING_ROLLOUT: (
        "the new settings working on the canary (see `gpusteward rollout status`), "
        "or reverting the edit"
    ),
}
_ANOTHER_REQUEST = "another request; try one with `gpusteward plan {node} --mode MODE`"

_VENDOR_CONFIGS = {
    "MIG config": formats.MIG,
    "partition config": formats.PARTITIONS,
    "device plugin config": formats.SHARING,
}


class Explanation(Model, frozen=True, omit_defaults=False):
    name: str
    state: str
    reason: str
    message: str
    since: str = ""
    ready: bool = False
    asked: tuple[str, ...] = ()
    gpus: tuple[GPUStatus, ...] = ()
    steps: tuple[str, ...] = ()
    budget_holders: tuple[str, ...] = ()
    remedies: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    builds: tuple[Build, ...] = ()
    news: tuple[GpuEvent, ...] = ()
    rollout: tuple[str, ...] = ()  # its part in rollouts, and the remedies that are held
    stranded: tuple[StrandedPod, ...] = ()
    unusable: tuple[str, ...] = ()  # the addresses of GPUs that fail, but for a plain drain
    paused: bool = False
    observe_only: bool = False

    @property
    def needs_attention(self) -> bool:
        halted = self.reason == names.ROLLOUT_HALTED
        return self.state == "failed" or halted or not self.ready or bool(self.unusable)


@connects
def explain(
    cluster: ConnectionFlags,
    node: Annotated[str, typer.Argument(help="The node's name.")],
    format: FormatOption = Format.table,
) -> None:
    """Say what a node is doing and waiting for. Exits with 1 if it needs attention.

    That is a node that has failed, is not ready, is held by a halt, or has a GPU that fails.
    """
    view = connected(cluster, read_view)
    check_exists(node, view.nodes, view.gpu_nodes)
    answer = explanation(view, node)
    output.show(answer, render(answer), format)
    if answer.needs_attention:
        raise typer.Exit(output.NEGATIVE)


def explanation(view: ClusterView, name: str) -> Explanation:
    absence = [view.controller_absence] if view.controller_absence else []
    if name not in view.gpu_nodes:
        why = _why_unmanaged(view, name)
        return Explanation(name, "unmanaged", "NoGPUNode", why, warnings=tuple(absence))
    node, gpu_node, standing = view.nodes[name], view.gpu_nodes[name], view.standing(name)
    status, grant = gpu_node.status or NodeStatus(), gpu_node.spec.grant
    ready = find_condition(node.conditions, names.GPU_READY)
    queued = standing.reason == "Queued" or (grant is not None and grant.stage == "Queued")
    queued = queued and standing.reason != names.ROLLOUT_HALTED
    warnings = [*absence, *view.request(name).notes, *status.warnings]
    warnings += health.strays(name, node.orders, status)
    if standing.reason == NO_AGENT and status.gpus:
        warnings.append("the GPUs and steps are as the agent last reported them")
    remedies = [
        each.format(node=name, namespace=view.namespace) for each in _remedies(view, name, standing)
    ]
    remedies += (*node_rollout.ways_on(view, name), *_for_troubles(view, name, status))
    return Explanation(
        name,
        *standing,
        ready=bool(ready and ready.holds and status.boot_id == node.boot_id),
        asked=tuple(_asked(view, name)),
        gpus=status.gpus,
        steps=tuple(step.text for step in status.steps),
        budget_holders=tuple(_budget_holders(view)) if queued else (),
        remedies=tuple(dict.fromkeys(remedies)),
        warnings=tuple(dict.fromkeys(warnings)),
        builds=gpu_node.spec.builds,
        news=status.news,
        rollout=tuple(node_rollout.story(view, name)),
        stranded=status.stranded,
        unusable=tuple(_unusable(status)),
        paused=gpu_node.spec.paused,
        observe_only=gpu_node.spec.observe_only,
    )


def render(answer: Explanation) -> RenderableType:
    count = len(answer.unusable)
    headline = [answer.state, "ready" if answer.ready else "not ready"]
    headline += [f"{count} GPU{'s' * (count > 1)} not usable"] * bool(count)
    headline += ["paused"] * answer.paused + ["only observing"] * answer.observe_only
    style = BAD if count else STATE_STYLES.get(answer.state, CAUTION)
    stranded = [f"{pod.pod}: {pod.cause}" for pod in answer.stranded]
    since = f" (since {answer.since})" if answer.since else ""
    parts: list[RenderableType] = [
        text(f"{answer.name}: {', '.join(headline)}", style),
        text(answer.message + since),
        *section("Asked for", answer.asked),
        *section("Rollout", answer.rollout),
    ]
    if answer.gpus:
        table = gpu_table(answer.gpus, "not offered yet", modes=True)
        parts += ["", table, *gpu_details(answer.gpus)]
    return Group(
        *parts,
        *section("Repairs", list(filter(None, map(health.record, answer.gpus)))),
        *section("Stranded pods", stranded),
        *section("Drivers", [health.build_line(each) for each in answer.builds]),
        *section("Latest news", health.latest(answer.news)),
        *section("Steps left", output.numbered(answer.steps)),
        *section("The budget's places are held by", answer.budget_holders),
        *section("What would unblock it", answer.remedies),
        *section("Warnings", answer.warnings, CAUTION),
    )


def _unusable(status: NodeStatus) -> Iterator[str]:
    """A GPU that is asked to have no devices has no pass either, and the agent calls it no flaw."""
    degraded = find_condition(status.conditions, names.GPU_DEGRADED)
    for gpu in status.gpus:
        verdict = gpu.verdict
        if verdict is None or gpu.usable or verdict.reason == DRAINED:
            continue
        if verdict.result == "Fault" or (degraded and degraded.holds):
            yield gpu.address


def _why_unmanaged(view: ClusterView, name: str) -> str:
    match role(view.nodes[name], None, view.catalog.policy):
        case Role.UNSELECTED:
            return "its labels do not match the policy's nodeSelector; label it to have it managed"
        case Role.WITHOUT_GPU:
            return f"no GPU was found in this boot; remove the label {names.PRESENT} to look again"
        case Role.EXCLUDED if view.nodes[name].is_virtual:
            return "it is a virtual node, such as Fargate's, which runs no DaemonSet"
        case Role.EXCLUDED if view.nodes[name].linux:
            return f"it is labelled {names.PRESENT}=false; remove that label to have it managed"
        case Role.EXCLUDED:
            return "it does not run Linux"
    return "waiting for the controller to look at it" if view.catalog.policy else NO_POLICY


def _asked(view: ClusterView, name: str) -> Iterator[str]:
    labels, policy, request = view.nodes[name].labels, view.catalog.policy, view.request(name)
    purpose = request.purpose
    if request.orders.drain:
        yield f"a drain of {', '.join(request.orders.drain)}, by the annotation {names.DRAIN}"
    if policy is None:
        last = f"mode {purpose.mode or 'as found'} and profile {purpose.profile or 'none'}"
        yield f"{last}, as last asked: with no GPUPolicy, labels are not followed"
        return

    def source(what: str, key: str, field: str, default: str) -> Iterator[str]:
        if value := labels.get(key):
            yield f"{what} {value}, by the label {key}"
        elif default:
            yield f"{what} {default}, by the policy's {field}"

    modes = list(source("mode", names.MODE, "defaultMode", policy.default_mode))
    if labels.get(names.WORKLOAD_CONFIG) and not labels.get(names.MODE):
        yield from source("for NVIDIA GPUs, mode", names.WORKLOAD_CONFIG, "", "")
        yield from (f"for other GPUs, {each}" for each in modes)
    else:
        yield from modes or ["no mode, by label or by default: GPUs serve as they were found"]
    yield from source("profile", names.PROFILE, "defaultProfile", policy.default_profile)
    if VGPU in (purpose.mode, *purpose.vendor_modes.values(), *(r.mode for r in purpose.rules)):
        default = policy.nvidia.vgpu_config.default
        yield from source("vGPU config", names.VGPU_CONFIG, "nvidia.vgpuConfig.default", default)
    for what, kind in _VENDOR_CONFIGS.items():
        yield from source(what, kind.label, f"{kind.setting}.default", kind.chosen(policy).default)
    if request.observe_only:
        yield "checks alone, with nothing offered, changed or evicted, by the policy's observeOnly"
    if request.paused:
        yield f"no change for now, by the label {names.PAUSED}"


def _budget_holders(view: ClusterView) -> Iterator[str]:
    for name, each in sorted(view.gpu_nodes.items()):
        if (grant := each.spec.grant) and grant.stage != "Queued":
            doing = f": {view.standing(name).message}" if name in view.nodes else ""
            yield f"{name}, since {grant.since}{doing}"


def _for_troubles(view: ClusterView, name: str, status: NodeStatus) -> Iterator[str]:
    """These hold even for a node that has reached its request."""
    pods = _OWN_PODS.format(node=name, namespace=view.namespace)
    spec = view.gpu_nodes[name].spec
    for build in spec.builds:
        if build.stalled:
            yield f"a pod of {build.operand} that starts; see `{pods}`"
    for gpu in status.gpus:
        if way := health.way_back(name, gpu, spec.healing):
            yield f"for {gpu.title}: {way}"
    if spec.paused and any(gpu.repairs and gpu.repairs.stage == "Pending" for gpu in status.gpus):
        yield node_rollout.unpause(name)


def _remedies(view: ClusterView, name: str, standing: Progress) -> Iterator[str]:
    gpu_node, policy = view.gpu_nodes[name], view.catalog.policy
    grant, ask = gpu_node.spec.grant, gpu_node.status.ask if gpu_node.status else None
    if standing.state == "success":
        return
    if view.controller_absence and standing.reason != NO_CONTROLLER:
        yield _REMEDIES[NO_CONTROLLER]
    if policy is None:
        yield "a GPUPolicy named default"
    elif standing.reason == "Queued" and grant and grant.since > timestamp():
        yield f"its next turn: it lost its place, and queues again at {grant.since}"
    elif standing.reason == "Emptying" and not (ask and ask.pods):
        return
    elif standing.reason in (names.ROLLED_BACK, names.ROLLOUT_HALTED):
        return  # `ways_on` has these
    elif standing.reason in _REMEDIES:
        yield _REMEDIES[standing.reason]
    elif standing.state == "failed" and preview_node(view, name).refusal:
        yield _ANOTHER_REQUEST
    if grant and grant.blocked_by == "Work":
        return  # jobs and local data are awaited with no timeout
    if policy and grant and grant.stage == "Granted" and ask and not ask.begun:
        end = datetime.fromisoformat(grant.since) + timedelta(0, seconds(policy.disruption.timeout))
        yield f"failing that, it offers its GPUs again at {end:%FT%TZ}, and queues anew"
