"""Validates the taints and labels that a node joins with. A kubelet would retry forever."""

from collections.abc import Mapping, Sequence

from gpusteward.api.labels import is_valid_label
from gpusteward_lab.errors import UsageError

_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")


def parse_taint(text: str) -> dict[str, str]:
    """Parse KEY[=VALUE]:EFFECT into a Node's taint. Raises UsageError."""
    pair, _, effect = text.rpartition(":")
    key, _, value = pair.partition("=")
    if effect not in _EFFECTS or not is_valid_label(key, value):
        raise UsageError(
            f"{text!r} is not a taint; write KEY[=VALUE]:EFFECT with one of {', '.join(_EFFECTS)}"
        )
    return {"key": key, "value": value, "effect": effect}


def check(taints: Sequence[str], labels: Mapping[str, str]) -> None:
    """Raise UsageError at the first invalid taint or label."""
    for taint in taints:
        parse_taint(taint)
    for key, value in labels.items():
        if not is_valid_label(key, value):
            raise UsageError(f"{key}={value} is not a valid label")
