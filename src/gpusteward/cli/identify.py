"""Which of a node's GPUs a word means, typed or in an annotation. No I/O."""

import re
from collections.abc import Sequence

from gpusteward.api.node import GPUStatus

# lspci leaves the domain out, and nvidia-smi gives it eight digits.
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})(?:\.([0-7]))?")
# What an annotation carries as one entry, with room for a token.
_ENTRY = re.compile(r"[A-Za-z0-9_.:-]{1,100}")


def typed(word: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that a person may mean. A GPU's own names go before its devices'."""
    word = word.strip().lower()
    own = [
        gpu
        for gpu in gpus
        if word in (str(gpu.index), f"{gpu.vendor}/{gpu.index}", *gpu.uuids)
        or spells(word, gpu.address)
    ]
    ids = word, re.sub("::[0-9]+$", "", word)  # a replica stands for its device
    return own or [gpu for gpu in gpus if any(each.id.lower() in ids for each in gpu.devices)]


def entered(entry: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that the agent takes an annotation's entry for."""
    named = [gpu for gpu in gpus if entry.lower() in (*gpu.uuids, gpu.address)]
    numbered = [gpu for gpu in gpus if entry == str(gpu.index)]
    return named or (numbered if len(numbered) == 1 else [])


def entry_for(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> str:
    """A UUID follows the card, so that its replacement starts clean."""
    serves = _ENTRY.fullmatch(gpu.uuid) and len(entered(gpu.uuid, gpus)) == 1
    return gpu.uuid if serves else gpu.address


def spells(word: str, full: str) -> bool:
    """Whether a word is this name in any letter case, or a short form of this PCI address."""
    given, whole = _ADDRESS.fullmatch(word.lower()), _ADDRESS.fullmatch(full.lower())
    if not (given and whole):
        return word.lower() == full.lower()
    parts = zip(given.groups(), whole.groups(), strict=True)
    return all(int(ours, 16) == int(theirs or "0", 16) for ours, theirs in parts if ours)


def listing(gpus: Sequence[GPUStatus]) -> str:
    def described(gpu: GPUStatus) -> str:
        alone = len({each.vendor for each in gpus}) == 1
        short = gpu.index if alone else f"{gpu.vendor}/{gpu.index}"
        return f"{short} ({', '.join(filter(None, (gpu.address, gpu.uuid)))})"

    return ", ".join(map(described, gpus))
