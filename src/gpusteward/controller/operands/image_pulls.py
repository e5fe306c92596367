"""The pod that pulls a driver's images before anything is taken from a node. No I/O."""

import hashlib

import msgspec

from gpusteward.controller.cache.operands import DaemonSetRecord
from gpusteward.kube.kinds import DAEMON_SET, POD
from gpusteward.vendors.common.pod_templates import Object, env_vars, object_name, selector_labels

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
    """Return a pod that does nothing, in each image of a build.

    It requests nothing and has no priority, so that it preempts no pod. It need not even start:
    the kubelet tries that only once it has the image.
    """
    template = daemon_set.spec.template.spec
    policies = {
        c.image: c.image_pull_policy for c in (*template.init_containers, *template.containers)
    }
    containers = [
        {
            "name": f"image-{number}",
            "image": image,
            "imagePullPolicy": policy or "IfNotPresent",
            "command": ["true"],
            "env": env_vars({"NVIDIA_VISIBLE_DEVICES": "void"}),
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
