"""Which of a node's GPUs a typed word means, and what an annotation should call it. No I/O."""

import re
from collections.abc import Sequence

from gpusteward.api.gpu_ids import matching, named_gpu
from gpusteward.api.node import GPUStatus

# What an annotation carries as one entry, with room for a token.
_ENTRY = re.compile(r"[A-Za-z0-9_.:-]{1,100}")


def typed(word: str, gpus: Sequence[GPUStatus]) -> list[GPUStatus]:
    """Return the GPUs that a person may mean. A GPU's own names go before its devices'."""
    word = word.strip().lower()
    ids = word, re.sub("::[0-9]+$", "", word)  # a replica stands for its device
    by_device = (gpu for gpu in gpus if any(each.id.lower() in ids for each in gpu.devices))
    return matching(word, gpus) or list(by_device)


def entry_for(gpu: GPUStatus, gpus: Sequence[GPUStatus]) -> str:
    """A UUID follows the card, so that its replacement starts clean."""
    serves = _ENTRY.fullmatch(gpu.uuid) and named_gpu(gpu.uuid, gpus)
    return gpu.uuid if serves else gpu.address


def listing(gpus: Sequence[GPUStatus]) -> str:
    def described(gpu: GPUStatus) -> str:
        alone = len({each.vendor for each in gpus}) == 1
        short = gpu.index if alone else f"{gpu.vendor}/{gpu.index}"
        return f"{short} ({', '.join(filter(None, (gpu.address, gpu.uuid)))})"

    return ", ".join(map(described, gpus))
