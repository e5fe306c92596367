"""Finds the GPU that an id means. The agent and the commands share it, so that they agree."""

import re
from collections.abc import Sequence

from gpusteward.api.node import GPUStatus

# lspci leaves the domain out, and nvidia-smi gives it eight digits.
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")


def matching(id: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that have this index, vendor/index, UUID or PCI address."""
    id = id.strip().lower()
    return [
        gpu
        for gpu in gpus
        if id in (str(gpu.index), f"{gpu.vendor}/{gpu.index}", *gpu.uuids)
        or spells(id, gpu.address)
    ]


def named_gpu(id: str, gpus: Sequence[GPUStatus]) -> GPUStatus | None:
    """Return the GPU that an annotation's entry names. An entry that fits several names none."""
    matches = matching(id, gpus)
    return matches[0] if len(matches) == 1 else None


def spells(word: str, full: str) -> bool:
    """Whether a word is this name in any letter case, or a short form of this PCI address."""
    given, whole = _ADDRESS.fullmatch(word.lower()), _ADDRESS.fullmatch(full.lower())
    if not (given and whole):
        return word.lower() == full.lower()
    parts = zip(given.groups(), whole.groups(), strict=True)
    return all(int(ours, 16) == int(theirs or "0", 16) for ours, theirs in parts if ours)
