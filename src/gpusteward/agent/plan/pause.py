"""Holds back, on a paused node, the settings that act without a step. No I/O."""

from msgspec.structs import replace

from gpusteward.agent.checkpoint import Request
from gpusteward.agent.state import Reason
from gpusteward.api.labels import PAUSED_LABEL
from gpusteward.api.node import STEPLESS_SETTINGS, NodeSpec


def in_force(spec: NodeSpec, before: Request | None) -> tuple[NodeSpec, Reason | None]:
    """Return the spec to serve, and a reason to wait if an edit to it is held back."""
    if before is None or not spec.paused:
        return spec, None
    held = {
        key: getattr(before.spec, key)
        for key in STEPLESS_SETTINGS
        if getattr(before.spec, key) != getattr(spec, key)
    }
    if not held:
        return spec, None
    edits = ", ".join(STEPLESS_SETTINGS[key] for key in held)
    message = f"waiting for the label {PAUSED_LABEL} to be removed, to take up the policy's {edits}"
    return replace(spec, **held), Reason("Paused", message)


def with_settings_of(source: NodeSpec, spec: NodeSpec) -> NodeSpec:
    """Return `spec` with those settings of `source` that a pause holds back."""
    return replace(spec, **{key: getattr(source, key) for key in STEPLESS_SETTINGS})
