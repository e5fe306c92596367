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
from gpusteward.api import schema
from gpusteward.api.change import OperandUse
from gpusteward.controller.cache import operands
from gpusteward.controller.cache.nodes import NodeRecord, node_record
from gpusteward.controller.disruption import DisruptionCoordinator
from gpusteward.controller.node import NodeReconciler
from gpusteward.controller.operands import node_labels
from gpusteward.controller.operands.writer import CONTROLLER, Writer
from gpusteward.kube.api import Api, ApiError
from gpusteward.kube.kinds import CRD, DAEMON_SET, DEPLOYMENT, GPU_NODE, NODE
from gpusteward.retry import RetryPolicy

log = logging.getLogger(__name__)

_AT_ONCE = 8
_TRIES = 8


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
            await uninstall(api, options.namespace)


async def update_crds(api: Api) -> None:
    for crd in schema.crds():
        name = crd["metadata"]["name"]
        # In Helm's name, or a later `helm install` would conflict with this write.
        await api.apply(CRD.path(name), crd, manager="helm")
        log.info("updated %s", name)


async def uninstall(api: Api, namespace: str) -> None:
    if await _is_installed(api, namespace):
        log.info("Deployment %s exists, so nothing is removed", CONTROLLER)
        return
    pages = api.pages(DAEMON_SET.path(namespace=namespace))
    daemon_sets = [operands.daemon_set(raw) async for page in pages for raw in page.items]
    uses = [each.use for each in daemon_sets if each.use]
    nodes = [node_record(raw) async for page in api.pages(NODE.path()) for raw in page.items]

    reconciler, room = (
        NodeReconciler(api, DisruptionCoordinator(api, lambda _: None)),
        asyncio.Semaphore(_AT_ONCE),
    )

    async def clear(node: NodeRecord) -> None:
        async with room:
            await _clear(api, reconciler, node, uses)

    await asyncio.gather(*map(clear, nodes))
    await api.send("DELETE", GPU_NODE.path())
    log.info("cleared %d nodes", len(nodes))

    lasting = {name for node in nodes for name in node_labels.lasting(node, uses)}
    for each in daemon_sets:
        if each.use and each.use.name in lasting:
            log.warning("DaemonSet %s stays, since pods may depend on it", each.metadata.name)
        elif each.use:
            await Writer(api, namespace).remove_daemon_set(each)


async def _is_installed(api: Api, namespace: str) -> bool:
    try:
        found = await api.get(DEPLOYMENT.path(CONTROLLER, namespace))
    except ApiError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            return False
        raise
    return "deletionTimestamp" not in msgspec.json.decode(found)["metadata"]


async def _clear(
    api: Api, reconciler: NodeReconciler, node: NodeRecord, uses: Sequence[OperandUse]
) -> None:
    """A write is refused if the kubelet has written since, so read again and go on."""
    for attempt in range(1, _TRIES + 1):
        try:
            if attempt > 1:
                node = node_record(await api.get(NODE.path(node.name)))
            await reconciler.abandon(node, uses)
            return
        except ApiError as error:
            if error.code == HTTPStatus.NOT_FOUND:
                return
            if attempt == _TRIES or not error.raced:
                raise
            await asyncio.sleep(RetryPolicy(0.01, 1).delay(attempt))
