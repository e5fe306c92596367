"""`gpusteward agent`: starts the loop, its watches, and the health and metrics endpoints."""

import asyncio
from collections.abc import Sequence

from gpusteward import logs, service
from gpusteward.agent.dra.publisher import SlicePublisher
from gpusteward.agent.gpunode import GpuNodeClient
from gpusteward.agent.loop import Agent
from gpusteward.agent.observe import watches
from gpusteward.agent.options import AgentOptions, parse
from gpusteward.clock import Clock
from gpusteward.host import oom
from gpusteward.host.base import Host
from gpusteward.host.local import LocalHost
from gpusteward.kube.api import Api

# A pass waits for no vendor library, so a pass this long is stuck in the kernel.
_LIVENESS_TIMEOUT = 120.0


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    with logs.with_fields(node=options.node):
        service.run(_serve_in_container(options), options.log_level, options.log_format)


async def _serve_in_container(options: AgentOptions) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(oom.keep_group_kill_off())
        group.create_task(serve(options, LocalHost(options.root)))


async def serve(options: AgentOptions, host: Host) -> None:
    """Run the agent on a host until it is cancelled."""
    dev_folders = ("dev", "dev/dri", f"{options.driver_root.strip('/')}/dev")
    folders = [
        options.plugin_dir,
        options.cdi_dir,
        *(options.root / folder for folder in dev_folders),
    ]
    clock = Clock()
    async with Api.connect(options.kubeconfig) as api:
        agent = Agent(options, host, SlicePublisher(api, options.node), clock)
        gpu_node = GpuNodeClient(api, options.node, clock, agent.wake)
        async with (
            service.probes(
                options.health_address,
                alive=lambda: clock.monotonic() - agent.last_pass_at < _LIVENESS_TIMEOUT,
                # The controller believes the status only while the pod is ready. And an agent
                # with wrong paths never is, which stops the DaemonSet from rolling them out.
                ready=lambda: gpu_node.has_reported and agent.observer.paths_work,
                metrics=agent.exporter.render,
            ),
            asyncio.TaskGroup() as group,
        ):
            group.create_task(gpu_node.run())
            group.create_task(watches.watch_kernel(agent.wake))
            group.create_task(watches.watch_folders(folders, agent.wake))
            group.create_task(agent.dra.run())
            group.create_task(agent.run(gpu_node))
