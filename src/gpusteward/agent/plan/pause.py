"""Holds back, on a paused node, the settings that act without a step. No I/O."""

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Request
from gpusteward.agent.turn import Wait
from gpusteward.api import names
from gpusteward.api.node import NodeSpec

# By their names in the spec and in the policy.
_SETTINGS = {
    "checks": "validation.checks",
    "isolate_tenants": "validation.isolateTenants",
    "resource_names": "resourceNames",
    "injection": "nvidia.injection",
    "rdma": "nvidia.rdma",
    "extras": "intel",
}


def in_force(request: Request, before: Request | None) -> tuple[Request, Wait | None]:
    """Return the request to serve, and a wait if an edit to it is held back."""
    if before is None or not request.spec.paused:
        return request, None
    held = {
        key: getattr(before.spec, key)
        for key in _SETTINGS
        if getattr(before.spec, key) != getattr(request.spec, key)
    }
    if not held:
        return request, None
    edits = ", ".join(_SETTINGS[key] for key in held)
    message = f"waiting for the label {names.PAUSED} to be removed, to take up the policy's {edits}"
    return replace(request, spec=replace(request.spec, **held)), Wait("Paused", message)


def with_settings_of(source: NodeSpec, spec: NodeSpec) -> NodeSpec:
    """Return `spec` with those settings of `source` that a pause holds back."""
    return replace(spec, **{key: getattr(source, key) for key in _SETTINGS})
