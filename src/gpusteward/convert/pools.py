"""Gives the nodes that a vendor's object selects what it asked of their GPUs."""

import json

from gpusteward.api import names
from gpusteward.api.profile import Rule
from gpusteward.convert.draft import Draft, Pool
from gpusteward.convert.report import Sheet, unneeded, unsupported

# By these labels the vendors only say "wherever there is a GPU of ours".
_ANY_NODE = (
    *(f"feature.node.kubernetes.io/{each}" for each in ("amd-gpu", "amd-vgpu")),
    *("intel.feature.node.kubernetes.io/gpu", "kubernetes.io/arch", "kubernetes.io/os"),
)


def assign(draft: Draft, *, alone: bool) -> None:
    """What holds for all of a vendor's nodes goes into the default profile.

    `alone`: there is no other object, so its selector can be the policy's.
    """
    everywhere: list[Rule] = []
    for pool in draft.pools:
        selector = _own_selector(pool)
        rivals = sum(each.vendor == pool.vendor for each in draft.pools) > 1
        if alone or not (rivals or selector):
            everywhere += pool.rules
            for key, each in selector.items():
                draft.carry(each, f"nodeSelector.{key}")
        elif pool.rules:
            name = draft.add_profile(f"{pool.vendor}-{pool.name}", pool.rules)
            chosen = ",".join(f"{key}={_spelt(each)}" for key, each in selector.items())
            nodes = f"--selector '{chosen}'" if chosen else "NODE"
            draft.chores.append(f"Run: kubectl label nodes {nodes} {names.PROFILE}={name}")
        for each in selector.values():
            each.settle(unsupported("the policy's one nodeSelector is for all vendors' nodes"))
    if everywhere:
        draft.settings["defaultProfile"] = draft.add_profile("converted", everywhere)


def _own_selector(pool: Pool) -> dict[str, Sheet]:
    for key in pool.selector.keys() & _ANY_NODE:
        pool.selector[key].settle(unneeded("the agent finds GPUs itself"))
    return {key: each for key, each in pool.selector.items() if key not in _ANY_NODE}


def _spelt(label: Sheet) -> str:
    return json.dumps(label.value).strip('"')
