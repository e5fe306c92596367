"""Sees that the operands of a converted policy can run, and says what they still need."""

from collections.abc import Iterator

import msgspec

from gpusteward.api import names, operand
from gpusteward.api.policy import PolicySpec
from gpusteward.controller.operands import images
from gpusteward.controller.operands.builtin import BUILT_INS
from gpusteward.convert.draft import Draft
from gpusteward.vendors.common.pod_templates import OperandError


def complete(draft: Draft) -> Iterator[str]:
    """Partial Helm values name a mirror, and leave the version to the vendor's chart."""
    for name, built_in in BUILT_INS.items():
        target, usual = f"operands.{name}", built_in.image
        moved = draft.get(f"{target}.repository") not in (None, usual.repository)
        if moved and usual.version and not draft.get(f"{target}.version"):
            draft.assume(f"{target}.version", usual.version)
            if draft.get(f"{target}.enabled"):
                yield f"See that {target}.repository has the version {usual.version}."


def chores(draft: Draft) -> Iterator[str]:
    policy = msgspec.convert(draft.policy(), PolicySpec)
    enabled = {name: each for name, each in policy.operands.items() if each.enabled}
    for name in sorted(enabled.keys() - {operand.MPS_DAEMON}):  # whose image is the agent's
        built_in = BUILT_INS[name]
        try:
            built_in.blueprint(policy.host_paths)
            images.resolve(enabled[name], built_in.image, "", {})
        except OperandError as error:
            hint = " The ClusterPolicy has the version that runs now." * ("version" in str(error))
            yield f"Mend operands.{name}, which cannot run: {error}.{hint}"
    if operand.TOOLKIT in enabled:
        label = f"{names.DEPLOY_PREFIX}{operand.TOOLKIT}=false"
        yield f"While NVIDIA's own toolkit pod runs on a node, label the node {label}."
    if operand.VGPU_DEVICE_MANAGER in enabled:
        yield (
            f"Consider disabling {operand.VGPU_DEVICE_MANAGER}: the agent makes the same vGPUs, "
            "and empties a GPU first."
        )
