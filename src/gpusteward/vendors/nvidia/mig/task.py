"""The NVML calls that read, destroy and create MIG instances. This runs in a child process.

A change needs no root, but the mig/config capability and that of each GPU instance that it touches.
"""

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_uint, c_void_p
from typing import Any

import msgspec

from gpusteward.api.layouts import MigProfile
from gpusteward.host.tasks import Native
from gpusteward.vendors.nvidia.mig import profiles

CHILD_IMPORTS = ("pynvml",)

_ARRAY_LENGTH = 64  # more instances or placements than any GPU has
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


class ComputeInstance(msgspec.Struct, frozen=True):
    """A compute instance, which is what a pod is given."""

    id: int
    profile: str
    uuid: str = ""  # a vGPU host driver may name none
    traits: dict[str, str] = {}


class GpuInstance(msgspec.Struct, frozen=True):
    """A GPU instance, with its placement in memory slices."""

    id: int
    profile: str
    start: int
    size: int
    computes: tuple[ComputeInstance, ...] = ()


class MigReport(msgspec.Struct, frozen=True):
    """What NVML says of one GPU's MIG mode, profiles and instances."""

    enabled: bool = False
    pending: bool = False  # the mode changes at the next reset
    profiles: tuple[MigProfile, ...] = ()
    profile_ids: dict[str, int] = {}
    instances: tuple[GpuInstance, ...] = ()
    failure: str = ""  # why the mode is all that is known


class NewInstance(msgspec.Struct, frozen=True):
    """Compute instances to create, and their GPU instance too unless it exists."""

    profile: str
    start: int
    size: int
    compute_sizes: tuple[int, ...]  # in compute slices, in the order in which to create them
    existing_id: int | None = None  # of the GPU instance


class InstanceChanges(msgspec.Struct, frozen=True):
    """What to do to a GPU's instances, in the order of the fields."""

    destroy_computes: tuple[tuple[int, ComputeInstance], ...] = ()  # with their GPU instance's id
    destroy_instances: tuple[GpuInstance, ...] = ()
    create: tuple[NewInstance, ...] = ()


class MigChangeRequest(msgspec.Struct):
    """The input of `apply_changes`."""

    address: str
    profile_ids: dict[str, int]
    changes: InstanceChanges


class MigChangeResult(msgspec.Struct):
    """The outcome of `apply_changes`, which stops at the first failure."""

    failure: str = ""
    in_use: bool = False  # the failure was that an instance is in use


# Reading.


def read_mig(nvml: Any, gpu: Any) -> MigReport:
    """Describe one GPU, as part of `nvml.query`. Raises NVMLError if it has no MIG mode."""
    current, after_reset = nvml.nvmlDeviceGetMigMode(gpu)
    enabled, pending = current == nvml.NVML_DEVICE_MIG_ENABLE, current != after_reset
    try:
        numbered = list(_read_profiles(nvml, gpu))
        ids = {profile.name: id for profile, id in numbered}
        instances = _read_instances(nvml, gpu, ids) if enabled else ()
    except nvml.NVMLError as error:
        return MigReport(enabled, pending, failure=str(error))
    return MigReport(enabled, pending, tuple(profile for profile, _ in numbered), ids, instances)


def _read_profiles(nvml: Any, gpu: Any) -> Iterator[tuple[MigProfile, int]]:
    """Yield each GPU instance profile with its id, from the smallest to the largest."""
    total_mib = nvml.nvmlDeviceGetMemoryInfo(gpu).total >> 20
    infos = []
    for name, constant in vars(nvml).items():
        if name.startswith("NVML_GPU_INSTANCE_PROFILE_") and "_SLICE" in name:
            with _if_supported(nvml):  # only the first version answers while the mode is off
                info = nvml.nvmlDeviceGetGpuInstanceProfileInfo(gpu, constant, 1)
                infos.append((info, _SUFFIXES.get(name.partition("_SLICE_")[2], "")))
    infos.sort(key=lambda pair: (pair[0].sliceCount, pair[0].memorySizeMB, pair[1]))
    vgpu_profile_ids = dict(_vgpu_profile_ids(nvml, gpu))
    for info, suffix in infos:
        eighths = profiles.memory_eighths(info.memorySizeMB, total_mib)
        all_slices = infos[-1][0].sliceCount
        size, starts = profiles.default_placements(info.sliceCount, eighths, all_slices)
        # This needs a capability, whose node need not exist while the mode is off.
        with contextlib.suppress(nvml.NVMLError):
            function = nvml.nvmlDeviceGetGpuInstancePossiblePlacements
            if places := _fill_array(function, gpu, info.id, nvml.c_nvmlGpuInstancePlacement_t):
                size, starts = places[0].size, tuple(sorted(place.start for place in places))
        media = (info.decoderCount, info.encoderCount, info.jpegCount, info.ofaCount)
        profile = MigProfile(
            profiles.instance_name(info.sliceCount, eighths, suffix, total_mib),
            info.instanceCount,
            size,
            starts,
            media if any(media) else (),
            info.memorySizeMB,
            tuple(vgpu_type for vgpu_type, id in vgpu_profile_ids.items() if id == info.id),
        )
        yield profile, info.id


def _vgpu_profile_ids(nvml: Any, gpu: Any) -> Iterator[tuple[str, int]]:
    """Yield each vGPU type's short name with its profile's id. Only a vGPU host driver has any."""
    with contextlib.suppress(nvml.NVMLError):
        for type_id in nvml.nvmlDeviceGetSupportedVgpus(gpu):
            with contextlib.suppress(nvml.NVMLError):
                name = nvml.nvmlVgpuTypeGetName(type_id).rpartition(" ")[2]
                yield name, nvml.nvmlVgpuTypeGetGpuInstanceProfileId(type_id)


def _read_instances(nvml: Any, gpu: Any, profile_ids: dict[str, int]) -> tuple[GpuInstance, ...]:
    devices, instances = _read_devices(nvml, gpu), []
    for name, profile_id in profile_ids.items():
        for handle in _handles(nvml.nvmlDeviceGetGpuInstances, gpu, profile_id):
            info, computes = nvml.nvmlGpuInstanceGetInfo(handle), []
            for compute_handle, compute_info in _compute_instances(nvml, handle):
                compute_id = nvml.nvmlComputeInstanceGetInfo(compute_handle).id
                profile = profiles.compute_profile(name, compute_info.sliceCount)
                uuid, traits = devices.get((info.id, compute_id), ("", {}))
                computes.append(ComputeInstance(compute_id, profile, uuid, traits))
            computes.sort(key=lambda compute: compute.id)
            place = info.placement
            instances.append(GpuInstance(info.id, name, place.start, place.size, tuple(computes)))
    return tuple(sorted(instances, key=lambda instance: instance.start))


def _read_devices(nvml: Any, gpu: Any) -> dict[tuple[int, int], tuple[str, dict[str, str]]]:
    """Return each MIG device's UUID and traits, by the ids of its GPU and compute instances."""
    devices = {}
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        with contextlib.suppress(nvml.NVMLError):  # the indexes have gaps
            device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, index)
            instance_id = nvml.nvmlDeviceGetGpuInstanceId(device)
            compute_id = nvml.nvmlDeviceGetComputeInstanceId(device)
            attributes = nvml.nvmlDeviceGetAttributes(device)
            traits = {key: str(getattr(attributes, field)) for key, field in _TRAITS.items()}
            devices[instance_id, compute_id] = nvml.nvmlDeviceGetUUID(device), traits
    return devices


def _compute_profiles(nvml: Any, instance: Any) -> Iterator[Any]:
    """Yield NVML's description of each kind of compute instance that a GPU instance can hold."""
    shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    for constant in range(nvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT):
        with _if_supported(nvml):
            yield nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, constant, shared, 1)


def _compute_instances(nvml: Any, instance: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the handle and the profile of each compute instance in a GPU instance."""
    for info in {info.id: info for info in _compute_profiles(nvml, instance)}.values():
        for handle in _handles(nvml.nvmlGpuInstanceGetComputeInstances, instance, info.id):
            yield handle, info


def _fill_array(function: Any, owner: Any, profile_id: int, item_type: Any) -> list[Any]:
    """Call one of NVML's functions that fill an array, and return the items."""
    array, count = (item_type * _ARRAY_LENGTH)(), c_uint()
    function(owner, profile_id, array, byref(count))
    return list(array[: count.value])


def _handles(function: Any, owner: Any, profile_id: int) -> list[c_void_p]:
    return [c_void_p(value) for value in _fill_array(function, owner, profile_id, c_void_p)]


@contextlib.contextmanager
def _if_supported(nvml: Any) -> Iterator[None]:
    """Skip a profile that the GPU or its driver does not have.

    A driver that is older than a constant takes it for an invalid argument.
    """
    try:
        yield
    except nvml.NVMLError as error:
        if error.value not in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_INVALID_ARGUMENT):
            raise


# Changing.


class _ChangeFailedError(Exception):
    def __init__(self, result: MigChangeResult) -> None:
        self.result = result


def apply_changes(native: Native, request: MigChangeRequest) -> MigChangeResult:
    """The task that destroys and creates instances."""
    import pynvml as nvml  # large, and of use only in the child

    nvml.nvmlLib = native.load("libnvidia-ml.so.1")
    try:
        with _attempt(nvml, "reach the GPU"):
            nvml.nvmlInit()
            gpu = nvml.nvmlDeviceGetHandleByPciBusId(request.address)
        _destroy(nvml, gpu, request.changes)
        for new in request.changes.create:
            with _attempt(nvml, f"create a {new.profile} at memory slice {new.start}"):
                _create(nvml, gpu, new, request.profile_ids[new.profile])
    except _ChangeFailedError as error:
        return error.result
    finally:
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()
    return MigChangeResult()


@contextlib.contextmanager
def _attempt(nvml: Any, action: str) -> Iterator[None]:
    """Turn an error of NVML into a failure that names the action."""
    try:
        yield
    except nvml.NVMLError as error:
        in_use = error.value == nvml.NVML_ERROR_IN_USE
        result = MigChangeResult(f"NVML cannot {action}: {error}", in_use)
        raise _ChangeFailedError(result) from error


def _destroy(nvml: Any, gpu: Any, changes: InstanceChanges) -> None:
    for instance_id, compute in changes.destroy_computes:
        with _attempt(nvml, f"destroy the {compute.profile} {compute.uuid}".strip()):
            parent = nvml.nvmlDeviceGetGpuInstanceById(gpu, instance_id)
            handle = nvml.nvmlGpuInstanceGetComputeInstanceById(parent, compute.id)
            nvml.nvmlComputeInstanceDestroy(handle)
    for instance in changes.destroy_instances:
        with _attempt(nvml, f"destroy the {instance.profile} at memory slice {instance.start}"):
            nvml.nvmlGpuInstanceDestroy(nvml.nvmlDeviceGetGpuInstanceById(gpu, instance.id))


def _create(nvml: Any, gpu: Any, new: NewInstance, profile_id: int) -> None:
    """Create the instances. A GPU instance that a failure leaves empty is destroyed."""
    if new.existing_id is None:
        place = nvml.c_nvmlGpuInstancePlacement_t(new.start, new.size)
        instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(gpu, profile_id, byref(place))
    else:
        instance = nvml.nvmlDeviceGetGpuInstanceById(gpu, new.existing_id)
    try:
        for slices in new.compute_sizes:
            whole = slices == profiles.parse(new.profile).slices
            _create_compute(nvml, instance, slices, whole=whole)
    except nvml.NVMLError:
        with contextlib.suppress(nvml.NVMLError):
            if not any(_compute_instances(nvml, instance)):
                nvml.nvmlGpuInstanceDestroy(instance)
        raise


def _create_compute(nvml: Any, instance: Any, slices: int, *, whole: bool) -> None:
    infos = [info for info in _compute_profiles(nvml, instance) if info.sliceCount == slices]
    if not infos:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    # One slice comes in two kinds: one has more multiprocessors, and of the other more fit.
    info = max(infos, key=lambda info: info.multiprocessorCount if whole else info.instanceCount)
    if not whole and (place := _last_free_placement(nvml, instance, info.id)):
        nvml.nvmlGpuInstanceCreateComputeInstanceWithPlacement(instance, info.id, byref(place))
    else:
        nvml.nvmlGpuInstanceCreateComputeInstance(instance, info.id)


def _last_free_placement(nvml: Any, instance: Any, profile_id: int) -> Any:
    """Return the highest free placement for a compute instance; None to let the driver choose.

    In the first placement, a 3c would leave a 7g room for one 2c, and not for two.
    """
    function = nvml.nvmlGpuInstanceGetComputeInstancePossiblePlacements
    try:
        places = _fill_array(function, instance, profile_id, nvml.c_nvmlComputeInstancePlacement_t)
    except nvml.NVMLError:  # an older driver
        return None
    taken = [
        nvml.nvmlComputeInstanceGetInfo(handle).placement
        for handle, _ in _compute_instances(nvml, instance)
    ]
    free = (
        place
        for place in places
        if all(
            place.start + place.size <= other.start or other.start + other.size <= place.start
            for other in taken
        )
    )
    return max(free, key=lambda place: place.start, default=None)
