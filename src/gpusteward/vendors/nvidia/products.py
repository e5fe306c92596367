"""Names a GPU from its PCI ids, for when its driver cannot be asked."""

import re

from gpusteward.host import pci
from gpusteward.host.base import Host

PCI_VENDOR_ID = 0x10DE

# By device id: the name in the PCI ID database, and NVML's. A resource name must be the same on
# every node, and many hosts have an old database or none.
_BOARDS = {
    "1db1": ("GV100GL [Tesla V100 SXM2 16GB]", "Tesla V100-SXM2-16GB"),
    "1db4": ("GV100GL [Tesla V100 PCIe 16GB]", "Tesla V100-PCIE-16GB"),
    "1db5": ("GV100GL [Tesla V100 SXM2 32GB]", "Tesla V100-SXM2-32GB"),
    "1db6": ("GV100GL [Tesla V100 PCIe 32GB]", "Tesla V100-PCIE-32GB"),
    "1eb8": ("TU104GL [Tesla T4]", "Tesla T4"),
    "20b0": ("GA100 [A100 SXM4 40GB]", "NVIDIA A100-SXM4-40GB"),
    "20b2": ("GA100 [A100 SXM4 80GB]", "NVIDIA A100-SXM4-80GB"),
    "20b5": ("GA100 [A100 PCIe 80GB]", "NVIDIA A100 80GB PCIe"),
    "20b7": ("GA100GL [A30 PCIe]", "NVIDIA A30"),
    "20f1": ("GA100 [A100 PCIe 40GB]", "NVIDIA A100-PCIE-40GB"),
    "2235": ("GA102GL [A40]", "NVIDIA A40"),
    "2236": ("GA102GL [A10]", "NVIDIA A10"),
    "2237": ("GA102GL [A10G]", "NVIDIA A10G"),
    "2321": ("GH100 [H100L 94GB]", "NVIDIA H100 NVL"),
    "2330": ("GH100 [H100 SXM5 80GB]", "NVIDIA H100 80GB HBM3"),
    "2331": ("GH100 [H100 PCIe]", "NVIDIA H100 PCIe"),
    "2335": ("GH100 [H200 SXM 141GB]", "NVIDIA H200"),
    "233b": ("GH100 [H200 NVL]", "NVIDIA H200 NVL"),
    "2684": ("AD102 [GeForce RTX 4090]", "NVIDIA GeForce RTX 4090"),
    "26b1": ("AD102GL [RTX 6000 Ada Generation]", "NVIDIA RTX 6000 Ada Generation"),
    "26b5": ("AD102GL [L40]", "NVIDIA L40"),
    "26b9": ("AD102GL [L40S]", "NVIDIA L40S"),
    "27b8": ("AD104GL [L4]", "NVIDIA L4"),
    "2901": ("GB100 [B200]", "NVIDIA B200"),
    "2bb5": (
        "GB202GL [RTX PRO 6000 Blackwell Server Edition]",
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    ),
}


def model_name(host: Host, function: pci.Function) -> str:
    """Return the name that NVML would give, as nearly as the PCI ids allow."""
    if function.device_hex in _BOARDS:
        return _BOARDS[function.device_hex][1]
    database_name = pci.model_name(host, function)
    product = re.search(r"\[(.+)\]", database_name)
    return f"NVIDIA {product[1]}" if product else database_name


def passthrough_resource(host: Host, function: pci.Function) -> str:
    """Return the resource name that NVIDIA's KubeVirt plugin makes from the PCI ID database."""
    board = _BOARDS.get(function.device_hex)
    database_name = board[0] if board else pci.model_name(host, function)
    name = re.sub(r"[^A-Z0-9_]", "", re.sub(r"[/.]|\s+", "_", database_name.upper()))
    return resource_name(name or function.device_hex or "unknown")


def resource_name(name: str) -> str:
    """Put a name under nvidia.com, cut to what Kubernetes allows."""
    return f"nvidia.com/{name[:63].strip('-_.')}"
