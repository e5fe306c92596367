"""Takes over a driver's one DaemonSet from a release that had no builds. No I/O.

It becomes the build of the nodes that have no build label. It is OnDelete and goes on selecting
them, so none of its pods is restarted.
"""

import copy

import msgspec

from gpusteward.api.operand import BUILD_PREFIX
from gpusteward.controller.operands.driver_spec import DriverSpec
from gpusteward.vendors.common.pod_templates import Object

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_WAS_POSSIBLE = ("image", "suffixed", "args", "env", "files", "template", "config")


def fenced(affinity: Object, operand: str) -> Object:
    """Return the affinity, narrowed to the nodes that have no build label."""
    affinity = copy.deepcopy(affinity)
    required = affinity.setdefault("nodeAffinity", {}).setdefault(_REQUIRED, {})
    unlabelled = {"key": BUILD_PREFIX + operand, "operator": "DoesNotExist"}
    for term in required.setdefault("nodeSelectorTerms", [{}]):
        if unlabelled not in term.setdefault("matchExpressions", []):
            term["matchExpressions"].append(unlabelled)
    return affinity


def is_same_driver(found: Object, wanted: Object, recipe: DriverSpec) -> bool:
    """Compare two pods' specs, since the policy may have changed along with the release."""
    uses_more = msgspec.to_builtins(recipe).keys() - _WAS_POSSIBLE
    return not uses_more and _gist(found) == _gist(wanted)


def _gist(pod: Object) -> object:
    """Leave out whatever the API server gives a default."""
    main = pod["containers"][0]
    env = {each["name"]: each.get("value", "") for each in main.get("env", ())}
    sources = (each["configMap"] for each in pod.get("volumes", ()) if "configMap" in each)
    configs = [(each.get("name"), each.get("items")) for each in sources]
    return main["image"], list(main.get("args", ())), env, configs
