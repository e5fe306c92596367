"""Decides which vGPUs a GPU is to have, and checks that they fit. No I/O."""

import contextlib
import re
from collections.abc import Mapping

from gpusteward.api.desired_config import DesiredConfig, VgpuRequest
from gpusteward.api.node import GPUStatus
from gpusteward.api.refusal import RefusalError
from gpusteward.api.selectors import first_rule
from gpusteward.vendors.abilities import VgpuManager
from gpusteward.vendors.driver_registry import DRIVERS

Counts = dict[str, int]  # how many vGPUs of each type


def describe_vgpus(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(counts.items())) or "no vGPUs"


def profile_vgpus(gpu: GPUStatus, desired: DesiredConfig) -> Counts:
    """Return the vGPUs that the profile gives a GPU, unless the node's own label goes first."""
    rule, request = first_rule(desired.rules, gpu), desired.vgpu
    label_wins = desired.profile_yields_to(request) and _has_entry(gpu, request)
    return rule.vgpu if rule and not label_wins else {}


def precedence_warning(gpu: GPUStatus, desired: DesiredConfig) -> str:
    """Say which of the profile and the config overrides the other, if they differ for a GPU."""
    rule, request = first_rule(desired.rules, gpu), desired.vgpu
    is_asked = request.labelled or request.config not in ("", "default")
    if not (rule and rule.vgpu and is_asked and _has_entry(gpu, request)):
        return ""
    with contextlib.suppress(RefusalError):  # the one that loses may be flawed
        if wanted_vgpus(gpu, rule.vgpu, request) == wanted_vgpus(gpu, {}, request):
            return ""
    if desired.profile_yields_to(request):
        return f"vGPU config {request.config} overrides profile {desired.profile}"
    return desired.override_warning("vGPU", request.config)


def _has_entry(gpu: GPUStatus, request: VgpuRequest) -> bool:
    """Whether a vGPU config covers a GPU. A built-in config covers every GPU."""
    return request.rules is None or first_rule(request.rules, gpu) is not None


def wanted_vgpus(gpu: GPUStatus, from_profile: Counts, request: VgpuRequest) -> Counts | None:
    """Return the vGPUs that a GPU is to have. Raises RefusalError.

    Return None if that depends on the GPU's vGPU types, and no driver has reported them yet.
    """
    types = gpu.vgpu_types
    if request.problem and not from_profile:
        raise RefusalError("BadVGPUConfig", request.problem)
    if types is not None and not types:
        raise RefusalError("NoVGPUTypes", f"{gpu.title} ({gpu.model}) offers no vGPU types")
    if from_profile:
        source, counts = "the profile", from_profile
    elif request.rules is not None:
        rule = first_rule(request.rules, gpu)
        source, counts = f"vGPU config {request.config}", rule.vgpu if rule else gpu.vgpus
    elif types is None:
        return None
    elif request.config in ("", "default"):
        return _vgpu_manager(gpu).default_vgpus(types)
    else:
        full = {name: n for name, n in types.items() if name.lower() == request.config.lower()}
        source, counts = "the vGPU config", full or {request.config: 1}
    if types is not None:
        spellings = {name.lower(): name for name in types}
        counts = {spellings.get(name.lower(), name): count for name, count in counts.items()}
        _check_fit(gpu, types, source, counts)
    return counts


def only_adds(gpu: GPUStatus, counts: Counts) -> bool:
    """Whether a GPU can get these vGPUs without losing any that it has."""
    return _vgpu_manager(gpu).only_adds_vgpus(gpu, counts)


def _vgpu_manager(gpu: GPUStatus) -> VgpuManager:
    vendor = DRIVERS[gpu.vendor]
    assert vendor.vgpu_manager is not None
    return vendor.vgpu_manager


def _check_fit(gpu: GPUStatus, types: Mapping[str, int], source: str, counts: Counts) -> None:
    asked = f"{source} asks for {describe_vgpus(counts)} on {gpu.title}"
    if unknown := sorted(counts.keys() - types.keys()):
        valid = ", ".join(sorted(types, key=lambda name: (name[-1], _gigabytes(name))))
        raise RefusalError("UnknownVGPUType", f"{asked}, which has no {unknown[0]}; valid: {valid}")
    if reason := _vgpu_manager(gpu).vgpu_misfit(gpu, counts):
        raise RefusalError("VGPUsDoNotFit", f"{asked}, but {reason}")


def _gigabytes(name: str) -> int:
    """Return the memory in the name of a vGPU type, such as 8 in A10-8Q; 0 if it has none."""
    match = re.search(r"(\d+)[A-Z]\w*$", name.rpartition("-")[2])
    return int(match[1]) if match else 0
