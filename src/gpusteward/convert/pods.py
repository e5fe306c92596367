"""Carries over the settings of pods and rollouts, which the vendors spell much as we do."""

from gpusteward.api.labels import APP_LABEL, COMPONENT_LABEL
from gpusteward.convert.draft import Draft
from gpusteward.convert.fields import Field
from gpusteward.convert.report import unneeded, unsupported

_OWNER_LABELS = (APP_LABEL, COMPONENT_LABEL, "app.kubernetes.io/managed-by", "helm.sh/chart")


def carry_map(draft: Draft, source: Field, target: str) -> None:
    """Carry labels or annotations, except those that say which installation owns a pod."""
    for key, entry in source.children().items():
        if key in _OWNER_LABELS:
            entry.mark(unneeded("they mark the old installation's pods"))
        else:
            draft.carry(entry, f"{target}.{key}")


def carry_strategy(draft: Draft, strategy: Field, max_unavailable: Field, operand: str) -> None:
    """Carry a DaemonSet's update strategy to the target `operand`."""
    target = f"{operand}.updateStrategy"
    draft.carry(strategy, f"{target}.type")
    if draft.get(f"{target}.type") == "OnDelete":
        max_unavailable.mark(unneeded("the strategy is OnDelete"))
    else:
        draft.carry(max_unavailable, f"{target}.rollingUpdate.maxUnavailable")


def carry_budget(draft: Draft, upgrade_policy: Field, unavailable_key: str) -> None:
    """Make the disruption budget of a driver upgrade policy's two limits.

    The vendors heed the lower of the two. In maxParallelUpgrades, 0 means no limit.
    """
    parallel = upgrade_policy.at("maxParallelUpgrades")
    unavailable = upgrade_policy.at(unavailable_key)
    count = upgrade_policy.number("maxParallelUpgrades") or 0
    lower = str(unavailable.value).isdecimal() and 0 < int(unavailable.value) < count
    chosen = parallel if count and not lower else unavailable
    if str(chosen.value) not in ("0", "0%"):
        draft.carry(chosen, "disruption.maxUnavailable")
    if count > 1 and str(unavailable.value).endswith("%"):
        unavailable.mark(unsupported("there is one limit, and on few nodes this was the lower"))
    for limit in (parallel, unavailable):
        limit.mark(unneeded("there is one limit, disruption.maxUnavailable"))
