"""The agent's pod template, and the gate container, which runs the agent's image in other pods."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec

from gpusteward.api.labels import PRESENT_LABEL, PRESENT_UNKNOWN
from gpusteward.api.meta import Model
from gpusteward.api.paths import DRIVER_READY_FOLDER
from gpusteward.api.policy import HostPaths
from gpusteward.controller.operands import images
from gpusteward.service import HEALTH_PORT
from gpusteward.vendors.common.pod_templates import (
    Object,
    PodTemplate,
    field_env,
    object_name,
    under_root,
)

AGENT = "agent"
GATE = "gpusteward-gate"

_HOST = "/host"
# One level up, so that a waiting gate survives the folder being made anew.
_GATE_FOLDER = str(PurePosixPath(DRIVER_READY_FOLDER).parent)


class AgentSettings(Model, frozen=True, forbid_unknown_fields=True):
    """The chart's values for the agent, which the controller gets as --agent."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    priority_class_name: str = ""
    resources: Object = msgspec.field(default_factory=dict)
    log_format: str = "text"


@dataclass(frozen=True)
class Gate:
    """The init container that waits until a driver is ready. Its settings are the agent's."""

    image: str
    pull_policy: str
    pull_secrets: tuple[str, ...]
    resources: Object

    def container(self, vendors: Sequence[str]) -> Object:
        """Return a container that waits for these vendors' drivers."""
        return {
            "name": GATE,
            "image": self.image,
            "imagePullPolicy": self.pull_policy,
            "args": ["gate", *vendors],
            "resources": self.resources,
            "securityContext": {
                "runAsUser": 65532,
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
                "seLinuxOptions": {"type": "spc_t"},  # no other type may read the host's /run
            },
            "volumeMounts": [{"name": GATE, "mountPath": _GATE_FOLDER, "readOnly": True}],
        }

    @staticmethod
    def volume(paths: HostPaths) -> Object:
        folder = under_root(paths.root_fs, _GATE_FOLDER)
        return {"name": GATE, "hostPath": {"path": folder, "type": "DirectoryOrCreate"}}


def agent_template(settings: AgentSettings, paths: HostPaths, log_level: str) -> PodTemplate:
    # Mounted at the node's own paths, since the agent hands some of them to the kubelet.
    folders = {
        "state-dir": paths.state,
        "cdi-dir": paths.cdi,
        "plugin-dir": paths.device_plugins,
        "pod-resources-dir": paths.pod_resources,
        "registry-dir": paths.plugin_registry,
    }
    flags = {"root": _HOST, "root-on-node": paths.root_fs, "driver-root": paths.driver_root}
    flags |= folders | {"log-level": log_level, "log-format": settings.log_format}
    container = {
        "name": AGENT,
        "imagePullPolicy": settings.pull_policy,
        "env": [field_env("NODE_NAME", "spec.nodeName")],
        "ports": [{"name": "health", "containerPort": HEALTH_PORT}],
        "startupProbe": _probe("/healthz", period=1, failures=120),
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "readinessProbe": _probe("/readyz", period=2, failures=3),
        "resources": settings.resources,
        "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            # A driver container mounts its root after the agent has started.
            {"name": "host", "mountPath": _HOST, "mountPropagation": "HostToContainer"},
            {"name": "tmp", "mountPath": "/tmp"},
            *({"name": name, "mountPath": path} for name, path in folders.items()),
        ],
    }
    # The controller applies the policy's selector. In here, a change of it would restart them all.
    may_have_gpus = {"key": PRESENT_LABEL, "operator": "In", "values": ["true", PRESENT_UNKNOWN]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [may_have_gpus]}]}
    pod = {
        "serviceAccountName": object_name(AGENT),
        "priorityClassName": settings.priority_class_name,
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}},
        "tolerations": [{"operator": "Exists"}],
        # The host's programs run over the host's /proc, where CUDA must find its own threads.
        "hostPID": True,
        "terminationGracePeriodSeconds": 10,
        "containers": [container],
        "volumes": [
            {"name": "host", "hostPath": {"path": paths.root_fs, "type": "Directory"}},
            {"name": "tmp", "emptyDir": {}},
            *(
                {"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}
                for name, path in folders.items()
            ),
        ],
    }
    return PodTemplate(
        AGENT,
        {"spec": pod},
        images.as_default("AGENT_IMAGE", settings.image),
        fixed_args=("agent", *(f"--{flag}={value}" for flag, value in flags.items())),
        max_unavailable="10%",
    )


def _probe(path: str, *, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": "health"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
