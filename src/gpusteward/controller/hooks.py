"""`gpusteward hook`: what the chart's Jobs do before an upgrade and after an uninstall.

`helm template | kubectl apply` runs both at every apply, so each must be harmless at any time.
"""

import argparse
import asyncio
import logging
from collections.abc import Sequence
from http import HTTPStatus

import msgspec

from gpusteward import service
from gpusteward.api.crds import crds
from gpusteward.api.node_operands import OperandUse
from gpusteward.clock import Clock
from gpusteward.controller.cache.nodes import NodeRecord, node_record
from gpusteward.controller.cache.operands import daemon_set_record
from gpusteward.controller.events import EventRecorder
from gpusteward.controller.node_writer import NodeWriter
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.writer import CONTROLLER, OperandWriter
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import CRD, DAEMON_SET, DEPLOYMENT, GPU_NODE, NODE
from gpusteward.retry import RetryPolicy
from gpusteward.vendors.names import VENDOR_LISTS

log = logging.getLogger(__name__)

_CONCURRENT_NODES = 8
_MAX_ATTEMPTS = 8


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("gpusteward hook", description="Run one of the chart's hooks.")
    parser.add_argument(
        "event",
        choices=("upgrade", "uninstall"),
        help="upgrade: update the CRDs; uninstall: clear the Nodes, if the controller is gone",
    )
    parser.add_argument("--namespace", default="gpusteward", help="where the chart is installed")
    service.add_arguments(parser)
    options = parser.parse_args(argv)
    service.run(_run(options), options.log_level, options.log_format)


async def _run(options: argparse.Namespace) -> None:
    async with Api.connect(options.kubeconfig) as api:
        if options.event == "upgrade":
            await update_crds(api)
        else:
            await uninstall(api, options.namespace, Clock())


async def update_crds(api: Api) -> None:
    """Apply this release's CRDs, which Helm itself never upgrades."""
    for crd in crds(VENDOR_LISTS):
        name = crd["metadata"]["name"]
        # In Helm's name, or a later `helm install` would conflict with this write.
        await api.apply(CRD.path(name), crd, manager="helm")
        log.info("updated %s", name)


async def uninstall(api: Api, namespace: str, clock: Clock) -> None:
    """Clear the Nodes, and delete the GPUNodes and the operands that no pod may depend on."""
    if await _is_installed(api, namespace):
        log.info("Deployment %s exists, so nothing is removed", CONTROLLER)
        return
    pages = api.pages(DAEMON_SET.path(namespace=namespace))
    daemon_sets = [daemon_set_record(raw) async for page in pages for raw in page.items]
    uses = [daemon_set.use for daemon_set in daemon_sets if daemon_set.use]
    nodes = [node_record(raw) async for page in api.pages(NODE.path()) for raw in page.items]

    writer = NodeWriter(api, clock, EventRecorder(api, clock))
    limit = asyncio.Semaphore(_CONCURRENT_NODES)

    async def clear(node: NodeRecord) -> None:
        async with limit:
            await _clear_node(api, writer, node, uses)

    await asyncio.gather(*map(clear, nodes))
    await api.send("DELETE", GPU_NODE.path())
    log.info("cleared %d nodes", len(nodes))

    needed = {name for node in nodes for name in node_labels.needed_by_pods(node, uses)}
    for daemon_set in daemon_sets:
        if (use := daemon_set.use) and use.name in needed:
            log.warning("DaemonSet %s stays, since pods may depend on it", daemon_set.metadata.name)
        elif use:
            await OperandWriter(api, namespace).delete_daemon_set(daemon_set)


async def _is_installed(api: Api, namespace: str) -> bool:
    try:
        deployment = await api.get(DEPLOYMENT.path(CONTROLLER, namespace))
    except ApiError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            return False
        raise
    return "deletionTimestamp" not in msgspec.json.decode(deployment)["metadata"]


async def _clear_node(
    api: Api, writer: NodeWriter, node: NodeRecord, uses: Sequence[OperandUse]
) -> None:
    """Clear one Node. A write is refused if the kubelet has written since, so read it again."""
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            if attempt > 1:
                node = node_record(await api.get(NODE.path(node.name)))
            await writer.clear(node, uses)
            return
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return
            if attempt == _MAX_ATTEMPTS or not error.raced:
                raise
            await asyncio.sleep(RetryPolicy(0.01, 1).delay(attempt))
