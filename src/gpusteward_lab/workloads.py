"""Manifests of pods and claims that use the lab's images."""

from collections.abc import Mapping
from typing import Any

REPOSITORY = "lab.local"
SHELL = f"{REPOSITORY}/shell:1"
VECTORADD = f"{REPOSITORY}/vectoradd:1"
VM = f"{REPOSITORY}/vm:1"  # With the argument `hold` it keeps its devices until it is stopped.


def pod(name: str, image: str, limits: Mapping[str, int], **container: Any) -> dict[str, Any]:
    """Return a pod that runs once. `container` adds fields to its one container."""
    main = {"name": "main", "image": image, "resources": {"limits": dict(limits)}, **container}
    spec = {"containers": [main], "restartPolicy": "Never", "terminationGracePeriodSeconds": 0}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


def claim_template(
    name: str, selector: str = "", device_class: str = "gpu.gpusteward.io", count: int = 1
) -> dict[str, Any]:
    """Return a ResourceClaimTemplate. `selector` is CEL, with the device's attributes in `gpu`."""
    expression = f'cel.bind(gpu, device.attributes["gpusteward.io"], {selector or "true"})'
    exactly = {
        "deviceClassName": device_class,
        "count": count,
        "selectors": [{"cel": {"expression": expression}}],
    }
    spec = {"spec": {"devices": {"requests": [{"name": "gpu", "exactly": exactly}]}}}
    header = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    return header | {"metadata": {"name": name}, "spec": spec}


def claim(name: str, selector: str = "") -> dict[str, Any]:
    """Return a ResourceClaim for one device. `selector` is as for `claim_template`."""
    template = claim_template(name, selector)
    return template | {"kind": "ResourceClaim", "spec": template["spec"]["spec"]}


def claiming(spec: dict[str, Any], source: str, *, shared: bool = False) -> dict[str, Any]:
    """Return a pod's spec whose one container has a claim: a shared one, or one from a template."""
    main = spec["containers"][0] | {"resources": {"claims": [{"name": "gpu"}]}}
    claims = [
        {"name": "gpu", "resourceClaimName" if shared else "resourceClaimTemplateName": source}
    ]
    return spec | {"containers": [main], "resourceClaims": claims}


def vm(name: str, limits: Mapping[str, int]) -> dict[str, Any]:
    """Return the pod of a running VM, labelled as KubeVirt labels its own."""
    manifest = pod(name, VM, limits, args=["hold"])
    manifest["metadata"]["labels"] = {"kubevirt.io": "virt-launcher", "vm.kubevirt.io/name": name}
    manifest["spec"]["terminationGracePeriodSeconds"] = 30
    return manifest
