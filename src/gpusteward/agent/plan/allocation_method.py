"""Decides whether a GPU is offered by the device plugin or through DRA. No I/O."""

from msgspec.structs import replace

from gpusteward.agent.state import Reason
from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import DEVICE_PLUGIN, DRA, AllocationMethod
from gpusteward.api.node import DraSupport, GPUStatus
from gpusteward.api.profile import Rule
from gpusteward.api.refusal import RefusalError


def asks_for_dra(desired: DesiredConfig) -> bool:
    return desired.default_allocation == DRA or DRA in map(rule_allocation, desired.rules)


def asks_on_demand(rule: Rule) -> bool:
    return rule.mig is not None and rule.mig.on_demand


def rule_allocation(rule: Rule) -> AllocationMethod | None:
    """Return the allocation that a rule names or implies, if any."""
    return rule.allocation or (DRA if asks_on_demand(rule) else None)


def possible_allocation(
    gpu: GPUStatus, asked: AllocationMethod, support: DraSupport | None
) -> tuple[AllocationMethod, Reason | None]:
    """Return the allocation that the cluster can serve, and a reason if DRA is unavailable.

    `support` is None where there is no cluster. A GPU with claims stays on DRA when DRA stops
    working, so that no pod is evicted for that.
    """
    if asked == DEVICE_PLUGIN or support is None:
        return DEVICE_PLUGIN, None
    if not support.obstacle:
        return DRA, None
    message = f"allocation is dra, but {support.obstacle}"
    if gpu.on_demand or (gpu.allocation == DRA and any(device.claim for device in gpu.devices)):
        return DRA, Reason("DRAUnavailable", f"{message}; {gpu.title} takes no new claim")
    return DEVICE_PLUGIN, Reason("DRAUnavailable", f"{message}; the device plugin serves meanwhile")


def possible_rule(
    gpu: GPUStatus, rule: Rule, support: DraSupport | None
) -> tuple[Rule, Reason | None]:
    """Return the rule that the cluster can serve, and a reason if `mig.onDemand` is unavailable.

    The GPU then keeps the layout that it has. Raises RefusalError where there is no cluster.
    """
    if not asks_on_demand(rule):
        return rule, None
    if support is None:
        message = "mig.onDemand needs a cluster, whose claims choose the instances; use mig.devices"
        raise RefusalError("OnDemandUnavailable", message)
    if not (obstacle := support.obstacle or support.on_demand_obstacle):
        return rule, None
    outcome = f"{gpu.title} takes no new claim" if gpu.on_demand else "GPUs keep their layouts"
    message = f"mig.onDemand is set, but {obstacle}; {outcome}, and mig.devices works"
    unmet = Reason("OnDemandUnavailable", message)
    return (rule if gpu.on_demand else replace(rule, mig=None)), unmet
