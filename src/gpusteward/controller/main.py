"""`gpusteward controller`: stands by until it holds the Lease, and then manages the cluster."""

import argparse
import secrets
import socket
from collections.abc import Sequence

import msgspec

from gpusteward import service
from gpusteward.clock import Clock
from gpusteward.controller.manager import Manager
from gpusteward.controller.metrics import Metrics
from gpusteward.controller.operands.agent import AgentSettings
from gpusteward.kube.api import Api
from gpusteward.kube.lease import Election

LEASE_NAME = "gpusteward"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        "gpusteward controller", description="Run the agents and publish what they report."
    )
    parser.add_argument("--namespace", default="gpusteward", help="where the chart is installed")
    parser.add_argument(
        "--agent", type=_agent_settings, required=True, help="the chart's agent settings, as JSON"
    )
    service.add_arguments(parser)
    options = parser.parse_args(argv)
    service.run(_serve(options), options.log_level, options.log_format)


def _agent_settings(text: str) -> AgentSettings:
    try:
        return msgspec.json.decode(text, type=AgentSettings)
    except msgspec.DecodeError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


async def _serve(options: argparse.Namespace) -> None:
    identity = f"{socket.gethostname()}_{secrets.token_hex(4)}"
    # The Lease has a client of its own, so that a busy queue cannot starve its renewal.
    async with Api.connect(options.kubeconfig) as api, Api.connect(options.kubeconfig) as lease_api:
        election = Election(lease_api, options.namespace, LEASE_NAME, identity)
        api.may_write = election.leading
        clock = Clock()
        manager: Manager | None = None

        async def lead() -> None:
            nonlocal manager
            manager = Manager(api, options.namespace, options.agent, options.log_level, clock)
            try:
                await manager.run()
            finally:
                manager = None

        metrics = Metrics(
            election.leading, lambda: manager.leader_state() if manager else None, clock
        )
        api.on_response = lease_api.on_response = metrics.count_request
        async with service.probes(
            options.health_address,
            alive=lambda: True,
            ready=lambda: election.connected,
            metrics=metrics.render,
        ):
            await election.run(lead)
