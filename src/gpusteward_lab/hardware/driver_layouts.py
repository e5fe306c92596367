"""Where each cloud's host OS keeps NVIDIA's driver, following its own installer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MULTIARCH = "/usr/lib/x86_64-linux-gnu"
LOADER = "/lib64/ld-linux-x86-64.so.2"
LOADER_FOLDERS = (MULTIARCH, "/usr/lib64", "/usr/lib")  # searched with no cache

_GKE = "/home/kubernetes/bin/nvidia"
_SYSROOT = "x86_64-bottlerocket-linux-gnu/sys-root"


@dataclass(frozen=True)
class DriverLayout:
    """The folders of NVIDIA's driver on one host OS. The defaults are Debian's."""

    os: str = ""  # as the option `os` is written
    libraries: str = MULTIARCH
    programs: str = "/usr/bin"
    vulkan_icd: str = ""
    libraries_32_bit: str = ""
    in_linker_cache: bool = False  # a file in ld.so.conf.d names the libraries' folder
    in_module_tree: bool = True  # or the installer loads the modules with insmod
    has_toolkit: bool = True
    links: Mapping[str, str] = field(default_factory=dict)  # folders that lead elsewhere


DEBIAN = DriverLayout()
LAYOUTS = {
    "gke": DriverLayout(
        "cos121",
        f"{_GKE}/lib64",
        f"{_GKE}/bin",
        f"{_GKE}/vulkan/icd.d/nvidia_icd.json",
        in_module_tree=False,
        has_toolkit=False,
    ),
    "aks": DriverLayout("ubuntu22.04", "/usr/bin/lib64", in_linker_cache=True),
    "bottlerocket": DriverLayout(
        "bottlerocket1.29.0",
        "/usr/lib/nvidia/tesla",
        "/usr/libexec/nvidia/tesla/bin",
        in_linker_cache=True,
        has_toolkit=False,
        links={"/usr": f"{_SYSROOT}/usr"},
    ),
    "rhcos": DriverLayout(
        "rhcos4.18",
        "/usr/lib64",
        vulkan_icd="/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json",
        libraries_32_bit="/usr/lib",
        has_toolkit=False,
        links={"/usr/local": "../var/usrlocal", "/opt": "var/opt", "/home": "var/home"},
    ),
}
