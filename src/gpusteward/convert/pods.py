"""The settings of a pod, which the vendors spell much as gpusteward does."""

from gpusteward.api import names
from gpusteward.convert.draft import Draft
from gpusteward.convert.report import Sheet, unneeded, unsupported

_MARKS = (names.APP, names.COMPONENT, "app.kubernetes.io/managed-by", "helm.sh/chart")


def carry_map(draft: Draft, source: Sheet, target: str) -> None:
    for key, each in source.entries():
        if key in _MARKS:
            each.settle(unneeded("they mark the old installation's pods"))
        else:
            draft.carry(each, f"{target}.{key}")


def carry_strategy(draft: Draft, kind: Sheet, most: Sheet, owner: str) -> None:
    target = f"{owner}.updateStrategy"
    draft.carry(kind, f"{target}.type")
    if draft.get(f"{target}.type") == "OnDelete":
        most.settle(unneeded("the strategy is OnDelete"))
    else:
        draft.carry(most, f"{target}.rollingUpdate.maxUnavailable")


def carry_budget(draft: Draft, policy: Sheet, unavailable: str) -> None:
    """The vendors heed the lower of two limits. In the first, 0 means none."""
    parallel, share = policy.at("maxParallelUpgrades"), policy.at(unavailable)
    count = policy.number("maxParallelUpgrades")
    lower = str(share.value).isdecimal() and 0 < int(share.value) < (count or 0)
    chosen, other = (parallel, share) if count and not lower else (share, parallel)
    if str(chosen.value) not in ("0", "0%"):
        draft.carry(chosen, "disruption.maxUnavailable")
    if (count or 0) > 1 and str(share.value).endswith("%"):
        share.settle(unsupported("there is one limit, and on few nodes this was the lower"))
    for each in (chosen, other):
        each.settle(unneeded("there is one limit, disruption.maxUnavailable"))
