"""Decides how many SR-IOV virtual functions a GPU has, and which functions are offered. No I/O."""

from collections.abc import Sequence

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import SriovReport
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import PASSTHROUGH, Rule, Sriov
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.driver_registry import DRIVERS


def physical_rule(gpus: Sequence[GPUStatus], desired: DesiredConfig, gpu: GPUStatus) -> Rule:
    """Return the rule of a VF's physical function. For any other GPU, return its own rule."""
    physical = next((other for other in gpus if other.address == gpu.pci.parent), gpu)
    return first_rule(desired.rules, physical) or Rule()


def wanted_vfs(gpu: GPUStatus, sriov: Sriov) -> int | None:
    """Return how many VFs a GPU is to have; None keeps those that exist. Raises RefusalError."""
    if sriov.vfs is None or gpu.pci.parent or gpu.pci.lost or not DRIVERS[gpu.vendor].sets_vfs:
        return None
    if sriov.vfs > gpu.pci.max_vfs:
        asked = f"sriov.vfs is {sriov.vfs}, but {gpu.title}"
        if not gpu.pci.max_vfs:
            hint = "the card, its firmware and its driver must all offer SR-IOV"
            raise RefusalError("TooManyVFs", f"{asked} can have no virtual functions; {hint}")
        raise RefusalError("TooManyVFs", f"{asked} can have 0 to {gpu.pci.max_vfs}")
    return sriov.vfs


def why_unreported(gpu: GPUStatus, vfs: int, sriov: Sriov, desired: DesiredConfig) -> str:
    """Say why a function with `vfs` virtual functions is not offered. Empty if it is offered."""
    report = _report(gpu, sriov, desired)
    if gpu.pci.parent and report == "pf":
        return "only its physical function is offered"
    return f"it is divided into {vfs} virtual functions" if vfs and report == "vfs" else ""


def _report(gpu: GPUStatus, sriov: Sriov, desired: DesiredConfig) -> SriovReport:
    """Return which functions of a divided GPU are offered to containers."""
    if not DRIVERS[gpu.vendor].sets_vfs:
        return "vfs"
    return sriov.report or ("pf" if sriov.vf_mode == PASSTHROUGH else desired.sriov_report)
