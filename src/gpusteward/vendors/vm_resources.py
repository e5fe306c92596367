"""Recognises the resource names that VMs ask for, as the vendors' KubeVirt plugins spell them."""

import re

_KINDS = {
    # The chip, then the board. GH200, GB200 and GB300 are products, which people name pools after.
    r"nvidia\.com/(?!G[HB][23]00_)(G[A-Z]|TU|AD)\d{3}[A-Z]*_[A-Z0-9_]+": (
        "an NVIDIA GPU that is passed through"
    ),
    r"nvidia\.com/(NVIDIA|GRID)_.+-\d+[ABCQ]\w*": "an NVIDIA vGPU type",
    r"amd\.com/gpu_pf": "an AMD GPU that is passed through",
    r"amd\.com/gpu_vf": "an AMD virtual function",
    r"gpu\.intel\.com/pf": "an Intel GPU that is passed through",
    r"gpu\.intel\.com/vf": "an Intel virtual function",
}


def vm_resource_kind(name: str) -> str:
    """Say what a VM gets under this resource name. Empty if the name is not one of theirs."""
    return next((kind for pattern, kind in _KINDS.items() if re.fullmatch(pattern, name)), "")
