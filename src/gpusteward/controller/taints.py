"""The taints that a Node should have. Only ours, and the start-up taint, ever go. No I/O."""

from collections.abc import Sequence
from typing import Any

from gpusteward.api import names
from gpusteward.api.node import NodeSpec
from gpusteward.controller.node_status import DesiredNode

Taint = dict[str, Any]


def wanted_taints(
    taints: Sequence[Taint], spec: NodeSpec | None, wanted: DesiredNode, *, changing: bool
) -> list[Taint]:
    key = spec.startup_taint if spec else ""
    ours = [_taint(names.CHANGING_TAINT)] * changing
    if spec and spec.keep_tainted and wanted.unusable:
        ours.append(_taint(key) | {"value": names.NO_USABLE_GPU})

    def stays(taint: Taint) -> bool:
        if taint["key"] == names.CHANGING_TAINT or taint.get("value") == names.NO_USABLE_GPU:
            return taint in ours
        return not (taint["key"] == key and wanted.lift_startup_taint)

    kept = list(filter(stays, taints))
    return kept + [each for each in ours if all(other["key"] != each["key"] for other in kept)]


def _taint(key: str) -> Taint:
    return {"key": key, "effect": "NoSchedule"}
