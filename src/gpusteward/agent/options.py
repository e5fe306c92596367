"""The agent's command line. The controller writes it into the agent's DaemonSet."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpusteward import service
from gpusteward.api.policy import HostPaths


@dataclass(frozen=True)
class AgentOptions:
    """The agent's flags. `parse` describes each."""

    node: str
    root: Path
    root_on_node: str
    driver_root: str
    # These five have the same path in the agent's container and on the node.
    state_dir: Path
    cdi_dir: Path
    plugin_dir: Path
    pod_resources_dir: Path
    registry_dir: Path
    health_address: str
    kubeconfig: Path | None
    log_level: str
    log_format: str


def parse(argv: Sequence[str]) -> AgentOptions:
    paths = HostPaths()
    parser = argparse.ArgumentParser(
        "gpusteward agent", description="Find, prove and offer the GPUs of one node."
    )
    add = parser.add_argument
    node = os.environ.get("NODE_NAME")
    add("--node", default=node, required=not node, help="this node's name (default: $NODE_NAME)")
    add("--root", type=Path, default="/", help="where this process sees the host's root")
    add("--root-on-node", default=paths.root_fs, help="where the runtime sees the host's root")
    add("--driver-root", default=paths.driver_root, help="a driver container's root on the host")
    add("--state-dir", type=Path, default=paths.state, help="for verdicts and stable links")
    add("--cdi-dir", type=Path, default=paths.cdi, help="where the runtime reads CDI specs")
    add("--plugin-dir", type=Path, default=paths.device_plugins, help="holds kubelet.sock")
    add("--pod-resources-dir", type=Path, default=paths.pod_resources, help="the kubelet's")
    add("--registry-dir", type=Path, default=paths.plugin_registry, help="for the DRA plugin")
    service.add_arguments(parser)
    return AgentOptions(**vars(parser.parse_args(argv)))
