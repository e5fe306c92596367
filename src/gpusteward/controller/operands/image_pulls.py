"""The pod that pulls a driver's next images before the node's GPUs are drained. No I/O."""

import hashlib

import msgspec

from gpusteward.controller.cache.operands import DaemonSetRecord
from gpusteward.kube.kinds import DAEMON_SET, POD
from gpusteward.vendors.common.pod_templates import Object, env_vars, object_name, selector_labels
from gpusteward.vendors.registry import MANIFESTS

RETRY_INTERVAL = 30  # seconds after which a pod that was refused or rejected is created again

_NO_GPU_ENV = {name: value for vendor in MANIFESTS for name, value in vendor.no_gpu_env.items()}
_UNPRIVILEGED = {
    "runAsNonRoot": True,
    "runAsUser": 65534,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def component(operand: str) -> str:
    """Return the pods' component label. No operand's name has a dot."""
    return f"pull.{operand}"


def pull_pod(operand: str, daemon_set: DaemonSetRecord, node: str) -> Object:
    """Return a pod with a container that does nothing for each image of a build.

    The pod requests nothing and has no priority, so that it preempts no pod. It need not even
    start: the kubelet tries that only once it has the image.
    """
    template = daemon_set.spec.template.spec
    policies = {
        container.image: container.image_pull_policy
        for container in (*template.init_containers, *template.containers)
    }
    containers = [
        {
            "name": f"image-{number}",
            "image": image,
            "imagePullPolicy": policy or "IfNotPresent",
            "command": ["true"],
            "env": env_vars(_NO_GPU_ENV),
            "securityContext": _UNPRIVILEGED,
        }
        for number, (image, policy) in enumerate(policies.items())
    ]
    spec = {
        "nodeName": node,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "serviceAccountName": template.service_account_name,  # it may bring pull secrets
        "automountServiceAccountToken": False,
        "imagePullSecrets": template.image_pull_secrets,
        "tolerations": [{"operator": "Exists"}],
        "containers": containers,
    }
    # A corrected pull secret makes another name, and so another pod.
    suffix = hashlib.sha256(msgspec.json.encode(spec)).hexdigest()[:12]
    owner = {**DAEMON_SET.header, "name": daemon_set.metadata.name, "uid": daemon_set.metadata.uid}
    metadata = {
        "name": f"{object_name(operand)}-pull-{suffix}",
        "namespace": daemon_set.metadata.namespace,
        "labels": selector_labels(component(operand)),
        "ownerReferences": [owner],
    }
    return {**POD.header, "metadata": metadata, "spec": spec}
