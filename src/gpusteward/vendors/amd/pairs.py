"""Asks amdgpu which memory modes go with each compute mode.

The driver answers in `compute_partition_config`, for the one compute mode that has been written
to `xcp_config`. That write switches nothing. Still, only the agent makes it, once for each load of
the driver, and keeps the answers in /run. Commands that only read find them there.
"""

import contextlib
import re

import msgspec

from gpusteward.api.meta import Model
from gpusteward.api.partition import Compute
from gpusteward.host import records
from gpusteward.host.base import Host, HostError
from gpusteward.host.devices import module_load
from gpusteward.host.pci import DEVICES
from gpusteward.vendors.amd import partition_modes
from gpusteward.vendors.amd.reload_state import MODULE

Pairs = dict[str, tuple[Compute, ...]]  # the compute modes that go with each memory mode


class _Answers(Model, frozen=True):
    module_load: int | None
    pairs: Pairs


def known(host: Host, address: str) -> Pairs:
    """Return what the loaded driver has answered; nothing if it has not been asked."""
    answers = records.read(host, _record(address), _Answers)
    return answers.pairs if answers and answers.module_load == module_load(host, MODULE) else {}


def ask(host: Host, address: str) -> None:
    """Ask the driver, if it can be asked and has not been. A later call retries a failure."""
    folder, load = f"{DEVICES}/{address}/compute_partition_config", module_load(host, MODULE)
    if not host.find(f"{folder}/supported_nps_configs") or known(host, address):
        return
    with contextlib.suppress(OSError, HostError):
        if pairs := _query(host, folder):
            records.write(host, _record(address), msgspec.json.encode(_Answers(load, pairs)))


def _query(host: Host, folder: str) -> Pairs:
    selector, pairs = f"{folder}/xcp_config", Pairs()
    before, supported = host.text(selector), host.text(f"{folder}/supported_xcp_configs") or ""
    try:
        for compute in (mode for mode in partition_modes.COMPUTE if mode in supported):
            host.write(selector, compute)
            answer = host.text(f"{folder}/supported_nps_configs")
            if answer is None or host.text(selector) != compute:
                return {}  # another program, such as amd-smi, is asking too
            for memory in re.findall(r"NPS\d", answer):
                pairs[memory] = (*pairs.get(memory, ()), compute)
    finally:
        if before:
            host.write(selector, before)
    return pairs


def _record(address: str) -> str:
    return f"/run/gpusteward/amdgpu-pairs-{address}.json"
