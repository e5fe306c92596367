"""Reads a node's part in a driver's rollout from its Node, its GPUNode and its pods. No I/O."""

from collections.abc import Collection, Mapping

from gpusteward.api import names
from gpusteward.api.change import Build
from gpusteward.api.meta import find_condition
from gpusteward.api.operand import BUILD_PREFIX
from gpusteward.controller.cache.nodes import GPUNodeRecord, NodeRecord, Report
from gpusteward.controller.cache.operands import OperandPod
from gpusteward.controller.node_spec import Role, is_paused, role
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.builds import DriverNode
from gpusteward.controller.operands.driver_spec import ORIGINAL, BuildInfo
from gpusteward.controller.operands.operating_systems import system_of


def stored_build(operand: str, gpu_node: GPUNodeRecord | None) -> Build | None:
    builds = gpu_node.spec.builds if gpu_node else ()
    return next((each for each in builds if each.operand == operand), None)


def member_of(
    operand: str,
    node: NodeRecord,
    gpu_node: GPUNodeRecord | None,
    pods: Collection[OperandPod],
    builds: Mapping[str, BuildInfo],
) -> DriverNode | None:
    """Return None for a node that takes no part, such as one whose driver is the host's."""
    if role(node, gpu_node) is not Role.MANAGED:
        return None
    stored = stored_build(operand, gpu_node)
    spec, report = (gpu_node or GPUNodeRecord()).spec, (gpu_node and gpu_node.status) or Report()
    labelled, foreign = operand in node_labels.labelled(node), node_labels.is_pinned(node, operand)
    listed = operand in (report.operands or ())
    deployed = labelled or bool(pods) or (listed and operand in spec.deployed)
    # Between two builds the agent lists none, but it has a step left, or still holds its ask.
    planned = any(operand in step.operands for step in report.steps)
    between = stored is not None and (report.ask is not None or report.operands is None)
    allowed = not node_labels.opt_out(node, operand) or any(
        u.name == operand for u in spec.operands
    )
    if not (labelled or (allowed and (deployed or listed or planned or between))):
        return None

    stored = stored or Build(operand)
    label, build = node.labels.get(BUILD_PREFIX + operand), stored.id
    if deployed and not (build and operand in spec.deployed):
        build = label or next((pod.build for pod in pods), ORIGINAL)
    loaded = "" if deployed else _loaded_build(stored, report, builds)
    build = loaded or build
    own_pods = [pod for pod in pods if pod.build == build and not pod.ending]
    ready = find_condition(report.conditions, names.GPU_READY)
    succeeded = report.state == node.labels.get(names.STATE) == "success"
    works = succeeded and any(pod.ready for pod in own_pods)
    answered = gpu_node is not None and gpu_node.is_answered(node) and stored.id == build
    rollout = spec.rollout
    return DriverNode(
        system_of(node, stored.os or (builds[build].os if build in builds else "")),
        build,
        deployed=deployed,
        loaded=bool(loaded),
        foreign=foreign,
        revision=rollout.drivers.get(operand, ""),
        last_good=last_good_revision(operand, gpu_node),
        read_only=is_paused(node) or spec.observe_only,
        unpulled=any(pod.trouble == "pull" and not pod.started for pod in own_pods),
        proves=answered and works and ready is not None and ready.holds and not rollout.last_good,
    )


def _loaded_build(stored: Build, report: Report, builds: Mapping[str, BuildInfo]) -> str:
    """Return the build whose modules are still loaded and in use, although its pod is gone.

    Any other build would have to wait for the GPUs to be emptied, with no driver pod meanwhile.
    """
    digests = {driver.digest for driver in report.drivers if driver.digest}
    loaded = next((id for id, build in builds.items() if build.digest in digests), "")
    in_use = report.ask is not None and not report.ask.begun
    return loaded if in_use or (stored.id == loaded and not stored.successor) else ""


def last_good_revision(operand: str, gpu_node: GPUNodeRecord | None) -> str:
    last_good = gpu_node.spec.rollout.last_good if gpu_node else None
    return last_good.revision.drivers.get(operand, "") if last_good else ""
