"""Finds the rule of a profile that selects a GPU. No I/O."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import Rule, Selector


def first_rule(rules: Sequence[Rule], gpu: GPUStatus) -> Rule | None:
    """Return the first rule that selects a GPU, which is the rule that applies to it."""
    return next((rule for rule in rules if selects(rule.select, gpu)), None)


def selects(selector: Selector, gpu: GPUStatus) -> bool:
    """Whether a GPU meets every field that a selector gives. An index never selects a VF."""
    addresses = {_sysfs_address(address) for address in selector.address}
    device_ids = {id.lower().removeprefix("0x") for id in selector.device_id}
    return (
        selector.vendor in (None, gpu.vendor)
        and (not selector.index or (gpu.index in selector.index and not gpu.pci.parent))
        and (not addresses or gpu.address in addresses)
        and (not selector.uuid or not gpu.uuids.isdisjoint(map(str.lower, selector.uuid)))
        and (not selector.model or fnmatchcase(gpu.model.lower(), selector.model.lower()))
        and (not device_ids or gpu.device_id in device_ids)
    )


def names_specific_gpus(selector: Selector) -> bool:
    """Whether a selector lists single GPUs, and not only a kind of GPU."""
    return bool(selector.index or selector.address or selector.uuid)


def rule_depends_on_identity(rules: Sequence[Rule], gpu: GPUStatus) -> bool:
    """Whether a GPU might get another rule once its driver has told its UUID and its model."""
    for rule in rules:
        selector = rule.select
        if selects(selector, gpu):
            return False
        without_unknowns = replace(
            selector, uuid=selector.uuid if gpu.uuid else (), model=gpu.model and selector.model
        )
        if selects(without_unknowns, gpu):
            return True
    return False


def _sysfs_address(address: str) -> str:
    """Spell a PCI address as sysfs does. lspci omits the domain; nvidia-smi gives eight digits."""
    *domain, bus, slot = address.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{slot}"
