"""The task that destroys and creates instances.

It needs no root, but the mig/config capability and that of each GPU instance that it works in.
"""

import contextlib
from collections.abc import Iterator
from ctypes import byref
from typing import Any

import msgspec

from gpusteward.host.native import Native
from gpusteward.vendors.nvidia.mig import profiles, query
from gpusteward.vendors.nvidia.mig.work import Creation, Work

CHILD_IMPORTS = ("pynvml",)


class Order(msgspec.Struct):
    address: str
    profile_ids: dict[str, int]
    work: Work


class Outcome(msgspec.Struct):
    failure: str = ""
    in_use: bool = False


class _FailedError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def carry_out(native: Native, request: Order) -> Outcome:
    import pynvml as nvml  # large, and of use only in the child

    nvml.nvmlLib = native.load("libnvidia-ml.so.1")
    try:
        with _trying(nvml, "reach the GPU"):
            nvml.nvmlInit()
            gpu = nvml.nvmlDeviceGetHandleByPciBusId(request.address)
        _destroy(nvml, gpu, request.work)
        for each in request.work.creations:
            with _trying(nvml, f"create a {each.profile} at memory slice {each.start}"):
                _create(nvml, gpu, each, request.profile_ids[each.profile])
    except _FailedError as error:
        return error.outcome
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()
    return Outcome()


@contextlib.contextmanager
def _trying(nvml: Any, what: str) -> Iterator[None]:
    try:
        yield
    except nvml.NVMLError as error:
        in_use = error.value == nvml.NVML_ERROR_IN_USE
        raise _FailedError(Outcome(f"NVML cannot {what}: {error}", in_use)) from error


def _destroy(nvml: Any, gpu: Any, work: Work) -> None:
    for instance_id, compute in work.computes:
        with _trying(nvml, f"destroy the {compute.profile} {compute.uuid}".strip()):
            instance = nvml.nvmlDeviceGetGpuInstanceById(gpu, instance_id)
            handle = nvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute.id)
            nvml.nvmlComputeInstanceDestroy(handle)
    for each in work.instances:
        with _trying(nvml, f"destroy the {each.profile} at memory slice {each.start}"):
            nvml.nvmlGpuInstanceDestroy(nvml.nvmlDeviceGetGpuInstanceById(gpu, each.id))


def _create(nvml: Any, gpu: Any, creation: Creation, profile_id: int) -> None:
    if creation.instance is None:
        place = nvml.c_nvmlGpuInstancePlacement_t(creation.start, creation.size)
        instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, byref(place))
    else:
        instance = nvml.nvmlDeviceGetGpuInstanceById(gpu, creation.instance)
    try:
        for slices in creation.computes:
            whole = slices == profiles.parse(creation.profile).slices
            _create_compute(nvml, instance, slices, whole=whole)
    except nvml.NVMLError:
        with contextlib.suppress(nvml.NVMLError):
            if not any(query.computes(nvml, instance)):
                nvml.nvmlGpuInstanceDestroy(instance)
        raise


def _create_compute(nvml: Any, instance: Any, slices: int, *, whole: bool) -> None:
    kinds = [each for each in query.compute_kinds(nvml, instance) if each.sliceCount == slices]
    if not kinds:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    # One slice comes in two kinds: one has more multiprocessors, and of the other more fit.
    kind = max(kinds, key=lambda each: each.multiprocessorCount if whole else each.instanceCount)
    if not whole and (place := _last_free_place(nvml, instance, kind)):
        nvml.nvmlGpuInstanceCreateComputeInstanceWithPlacement(instance, kind.id, byref(place))
    else:
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, kind.id)


def _last_free_place(nvml: Any, instance: Any, kind: Any) -> Any:
    """In the first place, a 3c would leave a 7g room for one 2c, and not for two."""
    ask = nvml.nvmlGpuInstanceGetComputeInstancePossiblePlacements
    try:
        places = query.listed(ask, instance, kind.id, nvml.c_nvmlComputeInstancePlacement_t)
    except nvml.NVMLError:  # an older driver, which chooses by itself
        return None
    taken = [
        nvml.nvmlComputeInstanceGetInfo(each).placement
        for each, _ in query.computes(nvml, instance)
    ]
    free = (
        each
        for each in places
        if all(each.start + each.size <= t.start or t.start + t.size <= each.start for t in taken)
    )
    return max(free, key=lambda each: each.start, default=None)
