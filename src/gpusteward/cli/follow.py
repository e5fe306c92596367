"""Watches nodes, or the policy, for a command that waits."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpusteward.api.policy import POLICY_NAME
from gpusteward.api.policy_status import GPUPolicy, PolicyStatus
from gpusteward.cli import cluster
from gpusteward.cli.view import ClusterView
from gpusteward.controller.cache.nodes import node_record
from gpusteward.kube.api import Api
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE, GPU_POLICY, GPU_PROFILE, NODE

_REDRAW = 0.1


async def follow(
    api: Api,
    view: ClusterView,
    chosen: Sequence[str],
    patience: float,
    is_over: Callable[[ClusterView], bool],
) -> None:
    """Show `is_over` the cluster at each change, until it says so or the time runs out.

    The caches are filled afresh, so none shows an object older than what the caller has written.
    """
    changed = asyncio.Event()
    only = {"fieldSelector": f"metadata.name={chosen[0]}"} if len(chosen) == 1 else {}

    def wake(*_: object) -> None:
        changed.set()

    nodes = Informer(api, NODE.path(), node_record, wake, only)
    gpu_nodes = Informer(api, GPU_NODE.path(), cluster.decode_gpu_node, wake, only)
    policies = Informer(api, GPU_POLICY.path(), cluster.decode_policy, wake)
    profiles = Informer(api, GPU_PROFILE.path(), cluster.decode_profile, wake)

    def present() -> ClusterView:
        policy = policies.items.get(POLICY_NAME)
        rules = {name: each.spec.gpus for name, each in profiles.items.items()}
        catalog = replace(view.catalog, policy=policy.spec if policy else None, profiles=rules)
        status = policy.status if policy else PolicyStatus()
        return replace(
            view, nodes=nodes.items, gpu_nodes=gpu_nodes.items, catalog=catalog, status=status
        )

    informers = (nodes, gpu_nodes, policies, profiles)
    await _until(lambda: is_over(present()), informers, changed, patience)


async def follow_policy(
    api: Api, patience: float, is_over: Callable[[GPUPolicy | None], bool]
) -> None:
    """Do as `follow`, for the GPUPolicy alone."""
    changed = asyncio.Event()
    policies = Informer(api, GPU_POLICY.path(), cluster.decode_policy, lambda *_: changed.set())
    await _until(lambda: is_over(policies.items.get(POLICY_NAME)), [policies], changed, patience)


async def _until(
    is_over: Callable[[], bool],
    informers: Sequence[Informer[Any]],
    changed: asyncio.Event,
    patience: float,
) -> None:
    tasks = [asyncio.create_task(each.run()) for each in informers]
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await asyncio.gather(*(each.synced.wait() for each in informers))
                while True:
                    changed.clear()
                    if is_over():
                        break
                    await asyncio.sleep(_REDRAW)
                    await changed.wait()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
