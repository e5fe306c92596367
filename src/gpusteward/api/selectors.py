"""Which rule is a GPU's. No I/O."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule, Selector


def first_rule(rules: Sequence[Rule], gpu: GPUStatus) -> Rule | None:
    return next((rule for rule in rules if selects(rule.select, gpu)), None)


def selects(select: Selector, gpu: GPUStatus) -> bool:
    addresses = {_full_address(each) for each in select.address}
    device_ids = {each.lower().removeprefix("0x") for each in select.device_id}
    return (
        select.vendor in (None, gpu.vendor)
        and (not select.index or (gpu.index in select.index and not gpu.pci.parent))
        and (not addresses or gpu.address in addresses)
        and (not select.uuid or not gpu.uuids.isdisjoint(map(str.lower, select.uuid)))
        and (not select.model or fnmatchcase(gpu.model.lower(), select.model.lower()))
        and (not device_ids or gpu.device_id in device_ids)
    )


def names_specific_gpus(select: Selector) -> bool:
    return bool(select.index or select.address or select.uuid)


def rule_depends_on_identity(rules: Sequence[Rule], gpu: GPUStatus) -> bool:
    """Whether a UUID or a model, which only its driver can tell, might give it another rule."""
    for rule in rules:
        select = rule.select
        if selects(select, gpu):
            return False
        known = replace(
            select, uuid=select.uuid if gpu.uuid else (), model=gpu.model and select.model
        )
        if selects(known, gpu):
            return True
    return False


def _full_address(address: str) -> str:
    """lspci leaves the domain out, and nvidia-smi gives it eight digits."""
    *domain, bus, slot = address.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{slot}"
