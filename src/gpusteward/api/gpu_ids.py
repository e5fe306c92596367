"""Finds the GPU that an id means. The agent and the commands share it, so that they agree."""

import re
from collections.abc import Sequence

from gpusteward.api.node import GPUStatus

# lspci leaves the domain out, and nvidia-smi gives it eight digits.
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
# What an annotation carries as one entry, with room for a token.
_ANNOTATION_ENTRY = re.compile(r"[A-Za-z0-9_.:-]{1,100}")


def matching(id: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that have this index, vendor/index, UUID or PCI address."""
    id = id.strip().lower()
    return [
        gpu
        for gpu in gpus
        if id in (str(gpu.index), f"{gpu.vendor}/{gpu.index}", *gpu.uuids)
        or is_spelling_of(id, gpu.address)
    ]


def matching_with_devices(id: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that match this id, or else those that have a device or replica with it.

    Only a command takes a device's id. An annotation never does.
    """
    id = id.strip().lower()
    device_ids = id, re.sub("::[0-9]+$", "", id)
    return matching(id, gpus) or [
        gpu for gpu in gpus if any(device.id.lower() in device_ids for device in gpu.devices)
    ]


def named_gpu(id: str, gpus: Sequence[GPUStatus]) -> GPUStatus | None:
    """Return the GPU that an annotation's entry names. An entry that fits several names none."""
    matches = matching(id, gpus)
    return matches[0] if len(matches) == 1 else None


def annotation_id(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> str:
    """Return the id to write in an annotation: the GPU's UUID if that will do, or its address.

    A UUID follows the card, so that its replacement starts clean.
    """
    is_usable = _ANNOTATION_ENTRY.fullmatch(gpu.uuid) and named_gpu(gpu.uuid, gpus)
    return gpu.uuid if is_usable else gpu.address


def short_id(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> str:
    """Return the GPU's index, or vendor/index on a node with GPUs of several vendors."""
    is_mixed = len({other.vendor for other in gpus}) > 1
    return f"{gpu.vendor}/{gpu.index}" if is_mixed else str(gpu.index)


def is_spelling_of(word: str, full: str) -> bool:
    """Whether a word is this name in any letter case, or a short form of this PCI address."""
    short_form, full_form = _ADDRESS.fullmatch(word.lower()), _ADDRESS.fullmatch(full.lower())
    if not (short_form and full_form):
        return word.lower() == full.lower()
    parts = zip(short_form.groups(), full_form.groups(), strict=True)
    return all(int(given, 16) == int(actual or "0", 16) for given, actual in parts if given)
