"""The node affinity of an operand that GPU pods depend on: a driver or a sharing daemon. No I/O.

Kubernetes ends a DaemonSet's pod as soon as its node stops matching, and administrators edit the
deploy label. So these DaemonSets also match the keep label, which only the controller removes.
"""

import copy

import msgspec

from gpusteward.api.labels import DEPLOY_PREFIX, KEEP_PREFIX
from gpusteward.api.meta import Model
from gpusteward.vendors.common.operands import short_hash
from gpusteward.vendors.common.pod_templates import Object, OperandError

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


class _Term(Model, frozen=True):
    match_expressions: tuple[Object, ...] = ()


class _NodeSelector(Model, frozen=True):
    node_selector_terms: tuple[_Term, ...] = ()


class _NodeAffinity(Model, frozen=True):
    required: _NodeSelector = msgspec.field(default=_NodeSelector(), name=_REQUIRED)


class _Affinity(Model, frozen=True):
    """The parts that are edited here. The API server judges the rest."""

    node_affinity: _NodeAffinity = _NodeAffinity()


def deployed_or_kept(affinity: Object, operand: str) -> Object:
    """Return the affinity, narrowed to nodes with the operand's deploy label or its keep label."""
    try:
        msgspec.convert(affinity, _Affinity)
    except msgspec.ValidationError as error:
        raise OperandError(f"template: affinity: {error}") from error
    affinity = copy.deepcopy(affinity)
    required = affinity.setdefault("nodeAffinity", {}).setdefault(_REQUIRED, {})
    either = [
        {"key": prefix + operand, "operator": "In", "values": ["true"]}
        for prefix in (DEPLOY_PREFIX, KEEP_PREFIX)
    ]
    terms: list[Object] = []
    for term in required.get("nodeSelectorTerms") or [{}]:
        existing = term.get("matchExpressions", [])
        if any(expression in existing for expression in either):
            terms.append(term)
        else:
            terms += [
                term | {"matchExpressions": [*copy.deepcopy(existing), expression]}
                for expression in either
            ]
    required["nodeSelectorTerms"] = terms
    return affinity


def selection_hash(template: Object | None) -> str:
    """Return a hash of what a user's pod template requires of a node."""
    pod = (template or {}).get("spec", {})
    required = (pod.get("affinity") or {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    return short_hash((pod.get("nodeSelector", {}), required))
