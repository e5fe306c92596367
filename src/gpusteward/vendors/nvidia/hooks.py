"""The hooks of NVIDIA's container toolkit, where a host has it. gpusteward has none of its own."""

import contextlib

from gpusteward.host.base import Host
from gpusteward.vendors.nvidia.container_edits import CONTAINER_FOLDERS
from gpusteward.vendors.nvidia.layout import GKE_ROOT, MULTIARCH, Driver
from gpusteward.vendors.types import Toolkit

_PROGRAM = "nvidia-cdi-hook"
_FOLDERS = ("/usr/bin", "/usr/local/bin", "/usr/local/nvidia/toolkit", f"{GKE_ROOT}/toolkit")


def hook_program(host: Host) -> str | None:
    return next(filter(None, (host.locate(f"{folder}/{_PROGRAM}") for folder in _FOLDERS)), None)


def toolkit(host: Host, driver: Driver) -> Toolkit:
    folders = [word for folder in CONTAINER_FOLDERS for word in ("--folder", folder)]
    refresh = ("update-ldcache", *folders)
    hooks = (
        # From toolkit 1.17.5. It only edits the loader's configuration, so it goes first.
        ("enable-cuda-compat", f"--host-driver-version={driver.version}"),
        refresh,
        ("disable-device-node-modification",),  # from 1.18
        ("update-application-profile",),  # from 1.20
    )
    program = hook_program(host)
    # An old program fails on a command that it lacks, and the container fails with it.
    content = _content(host, program) if program else b""
    return Toolkit(
        cdi_kind="nvidia.gpusteward.io/gpu",
        hook_program=program,
        hook_name=_PROGRAM,
        hooks=tuple(hook for hook in hooks if hook is refresh or hook[0].encode() in content),
        list_variable="NVIDIA_VISIBLE_DEVICES",
        list_nothing="void",
        # Triton looks for libcuda in the linker cache, unless it is told the folder.
        env_without_hooks=(("TRITON_LIBCUDA_PATH", MULTIARCH),),
    )


def _content(host: Host, program: str) -> bytes:
    content = b""
    for path in (program, f"{program}.real"):  # NVIDIA's operator installs a wrapper
        with contextlib.suppress(OSError):
            content += host.read_bytes(path)
    return content
