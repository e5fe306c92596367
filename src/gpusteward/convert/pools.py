"""Turns node pools into GPUProfiles, and says how to label their nodes."""

import json
from collections.abc import Collection

from gpusteward.api.labels import PROFILE_LABEL
from gpusteward.api.profile import Rule
from gpusteward.convert.draft import Draft, NodePool
from gpusteward.convert.fields import Field
from gpusteward.convert.report import unneeded, unsupported

_PLATFORM_LABELS = ("kubernetes.io/arch", "kubernetes.io/os")


def add_profiles(draft: Draft, gpu_node_labels: Collection[str]) -> None:
    """Give each pool a profile. What holds for all of a vendor's nodes goes into the default one.

    If a pool is the only input, its selector becomes the policy's. `gpu_node_labels` narrow no
    pool, since they only say that a node has GPUs.
    """
    only_input = len(draft.pools) == 1 and not draft.for_all_nodes
    default_rules: list[Rule] = []
    for pool in draft.pools:
        selector = _narrowing_labels(pool, {*gpu_node_labels, *_PLATFORM_LABELS})
        one_of_several = sum(other.vendor == pool.vendor for other in draft.pools) > 1
        if only_input or not (one_of_several or selector):
            default_rules += pool.rules
            for key, label in selector.items():
                draft.carry(label, f"nodeSelector.{key}")
        elif pool.rules:
            name = draft.add_profile(f"{pool.vendor}-{pool.name}", pool.rules)
            terms = ",".join(f"{key}={_as_text(label)}" for key, label in selector.items())
            nodes = f"--selector '{terms}'" if terms else "NODE"
            draft.todo.append(f"Run: kubectl label nodes {nodes} {PROFILE_LABEL}={name}")
        for label in selector.values():
            label.mark(unsupported("the policy's one nodeSelector is for all vendors' nodes"))
    if default_rules:
        draft.settings["defaultProfile"] = draft.add_profile("converted", default_rules)


def _narrowing_labels(pool: NodePool, ignored: set[str]) -> dict[str, Field]:
    for key in pool.selector.keys() & ignored:
        pool.selector[key].mark(unneeded("the agent finds GPUs itself"))
    return {key: label for key, label in pool.selector.items() if key not in ignored}


def _as_text(label: Field) -> str:
    return json.dumps(label.value).strip('"')
