"""What NVML says of one GPU's MIG profiles and instances. This runs in the child process."""

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from typing import Any

import msgspec

from gpusteward.api.mig import MigProfile
from gpusteward.vendors.nvidia.mig import profiles

_ROOM = 64  # more instances or placements than any GPU has
# By the end of NVML's constant. REV2 has twice the memory, which the name shows anyway.
_SUFFIXES = {"REV1": "+me", "GFX": "+gfx", "NO_ME": "-me", "ALL_ME": "+me.all"}
# The device's attributes, under the names that gpu-feature-discovery gives them.
_TRAITS = {
    "memory": "memorySizeMB",
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}


class Compute(msgspec.Struct, frozen=True):
    """A compute instance, which is what a pod is given."""

    id: int
    profile: str
    uuid: str = ""  # a vGPU host driver may name none
    traits: dict[str, str] = {}


class Instance(msgspec.Struct, frozen=True):
    """A GPU instance."""

    id: int
    profile: str
    start: int
    size: int
    computes: tuple[Compute, ...] = ()


class MigReport(msgspec.Struct, frozen=True):
    enabled: bool = False
    pending: bool = False
    profiles: tuple[MigProfile, ...] = ()
    profile_ids: dict[str, int] = {}
    instances: tuple[Instance, ...] = ()
    failure: str = ""  # why the mode is all that is known


def describe_mig(nvml: Any, gpu: Any) -> MigReport:
    """Raises NVMLError if the GPU has no MIG mode."""
    current, coming = nvml.nvmlDeviceGetMigMode(gpu)
    enabled, pending = current == nvml.NVML_DEVICE_MIG_ENABLE, current != coming
    try:
        found = list(_profiles(nvml, gpu))
        ids = {profile.name: id for profile, id in found}
        instances = _instances(nvml, gpu, ids) if enabled else ()
    except nvml.NVMLError as error:
        return MigReport(enabled, pending, failure=str(error))
    return MigReport(enabled, pending, tuple(profile for profile, _ in found), ids, instances)


def compute_kinds(nvml: Any, instance: Any) -> Iterator[Any]:
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for constant in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        with _if_supported(nvml):
            yield nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, constant, shared, 1)


def computes(nvml: Any, instance: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the handle and the kind of each compute instance."""
    for kind in {each.id: each for each in compute_kinds(nvml, instance)}.values():
        for handle in _handles(nvml.nvmlGpuInstanceGetComputeInstances, instance, kind.id):
            yield handle, kind


def listed(function: Any, owner: Any, profile_id: int, item: Any) -> list[Any]:
    """Call one of the functions that fill an array."""
    array, count = (item * _ROOM)(), c_uint()
    function(owner, profile_id, array, byref(count))
    return list(array[: count.value])


def _handles(function: Any, owner: Any, profile_id: int) -> list[c_void_p]:
    return [c_void_p(each) for each in listed(function, owner, profile_id, c_void_p)]


@contextlib.contextmanager
def _if_supported(nvml: Any) -> Iterator[None]:
    """A driver that is older than a constant takes it for an invalid argument."""
    try:
        yield
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT):
            raise


def _profiles(nvml: Any, gpu: Any) -> Iterator[tuple[MigProfile, int]]:
    total = nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20
    kinds = []
    for name, constant in vars(nvml).items():
        if name.startswith("NVML_GPU_INSTANCE_PROFILE_") and "_SLICE" in name:
            with _if_supported(nvml):  # only the first version answers while the mode is off
                kind = nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, constant, 1)
                kinds.append((kind, _SUFFIXES.get(name.partition("_SLICE_")[2], "")))
    kinds.sort(key=lambda each: (each[0].sliceCount, each[0].memorySizeMB, each[1]))
    backers = dict(_vgpu_backers(nvml, gpu))

    for kind, suffix in kinds:
        memory = profiles.eighths(kind.memorySizeMB, total)
        size, starts = profiles.usual_places(kind.sliceCount, memory, kinds[-1][0].sliceCount)
        # This needs a capability, whose node need not exist while the mode is off.
        with contextlib.suppress(nvml.NVMLError):
            ask = nvml.nvmlDeviceGetGpuInstancePossiblePlacements
            if places := listed(ask, gpu, kind.id, nvml.c_nvmlGpuInstancePlacement_t):
                size, starts = places[0].size, tuple(sorted(each.start for each in places))
        name = profiles.instance_name(kind.sliceCount, memory, suffix, total)
        media = (kind.decoderCount, kind.encoderCount, kind.jpegCount, kind.ofaCount)
        most, engines = kind.instanceCount, media * any(media)
        backed = tuple(vgpu_type for vgpu_type, id in backers.items() if id == kind.id)
        yield MigProfile(name, most, size, starts, engines, kind.memorySizeMB, backed), kind.id


def _vgpu_backers(nvml: Any, gpu: Any) -> Iterator[tuple[str, int]]:
    """Yield each vGPU type's short name with its profile's id. Only a vGPU host driver has any."""
    with contextlib.suppress(nvml.NVMLError):
        for id in nvml.nvmlDeviceGetSupportedVgpus(gpu):
            with contextlib.suppress(nvml.NVMLError):
                name = nvml.nvmlVgpuTypeGetName(id).rpartition(" ")[2]
                yield name, nvml.nvmlVgpuTypeGetGpuInstanceProfileId(id)


def _instances(nvml: Any, gpu: Any, ids: dict[str, int]) -> tuple[Instance, ...]:
    devices, found = dict(_devices(nvml, gpu)), []
    for name, profile_id in ids.items():
        for handle in _handles(nvml.nvmlDeviceGetGpuInstances, gpu, profile_id):
            info, inside = nvml.nvmlGpuInstanceGetInfo(handle), []
            for compute, kind in computes(nvml, handle):
                id = nvml.nvmlComputeInstanceGetInfo(compute).id
                identity = devices.get((info.id, id), ("", {}))
                inside.append(Compute(id, profiles.part(name, kind.sliceCount), *identity))
            inside.sort(key=lambda each: each.id)
            place = info.placement
            found.append(Instance(info.id, name, place.start, place.size, tuple(inside)))
    return tuple(sorted(found, key=lambda each: each.start))


def _devices(nvml: Any, gpu: Any) -> Iterator[tuple[tuple[int, int], tuple[str, dict[str, str]]]]:
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with contextlib.suppress(nvml.NVMLError):  # the indexes have gaps
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
            instance = nvml.nvmlDeviceGetGpuInstanceId(device)
            compute = nvml.nvmlDeviceGetComputeInstanceId(device)
            attributes = nvml.nvmlDeviceGetAttributes(device)
            traits = {key: str(getattr(attributes, field)) for key, field in _TRAITS.items()}
            yield (instance, compute), (nvml.nvmlDeviceGetUUID(device), traits)
