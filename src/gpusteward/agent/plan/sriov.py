"""What a request says about a GPU's SR-IOV virtual functions. No I/O."""

from collections.abc import Sequence

from gpusteward.api.desired_config import DesiredConfig
from gpusteward.api.layouts import SriovReport
from gpusteward.api.node import GPUStatus
from gpusteward.api.profile import PASSTHROUGH, Rule, Sriov
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.drivers import DRIVERS


def physical_rule(gpus: Sequence[GPUStatus], desired: DesiredConfig, gpu: GPUStatus) -> Rule:
    """Return the rule of a VF's physical function, or any other GPU's own."""
    physical = next((each for each in gpus if each.address == gpu.pci.parent), gpu)
    return first_rule(desired.rules, physical) or Rule()


def wanted_vfs(gpu: GPUStatus, sriov: Sriov) -> int | None:
    """Return None to keep those that exist. Raises RefusalError."""
    if sriov.vfs is None or gpu.pci.parent or gpu.pci.lost:
        return None
    if sriov.vfs > gpu.pci.max_vfs:
        asked = f"sriov.vfs is {sriov.vfs}, but {gpu.title}"
        if not gpu.pci.max_vfs:
            hint = "the card, its firmware and its driver must all offer SR-IOV"
            raise RefusalError("TooManyVFs", f"{asked} can have no virtual functions; {hint}")
        raise RefusalError("TooManyVFs", f"{asked} can have 0 to {gpu.pci.max_vfs}")
    return sriov.vfs


def why_unreported(gpu: GPUStatus, vfs: int, sriov: Sriov, desired: DesiredConfig) -> str:
    """Say why a function that could serve containers, and that ends up with `vfs`, does not."""
    report = _report(gpu, sriov, desired)
    if gpu.pci.parent and report == "pf":
        return "only its physical function is offered"
    return f"it is divided into {vfs} virtual functions" if vfs and report == "vfs" else ""


def _report(gpu: GPUStatus, sriov: Sriov, desired: DesiredConfig) -> SriovReport:
    if DRIVERS[gpu.vendor].layout_field != "sriov":
        return "vfs"
    return sriov.report or ("pf" if sriov.vf_mode == PASSTHROUGH else desired.sriov_report)
