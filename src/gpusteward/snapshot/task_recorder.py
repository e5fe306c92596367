"""The task that runs another with a recorder, in the child process."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from typing import Any, get_type_hints

import msgspec

from gpusteward.host.native import Native
from gpusteward.snapshot.format import Call
from gpusteward.snapshot.native_calls import Function, Recorder

CHILD_IMPORTS = ("pynvml", "gpusteward.vendors.registry")

# What a survey does not ask, but a reader of the snapshot or a later release may.
_OF_THE_SYSTEM = ("nvmlSystemGetDriverVersion", "nvmlSystemGetNVMLVersion", "nvmlDeviceGetCount")
_OF_EACH_GPU = """Index PciInfo Serial VbiosVersion Architecture Brand PersistenceMode ComputeMode
    VirtualizationMode HostVgpuMode EccMode UtilizationRates PowerUsage EnforcedPowerLimit
    CurrPcieLinkGeneration CurrPcieLinkWidth MaxPcieLinkGeneration MaxPcieLinkWidth"""


class Errand(msgspec.Struct):
    task: str  # module:function
    request: bytes  # JSON


class Outcome(msgspec.Struct):
    result: bytes  # JSON
    calls: list[Call]


def run(native: Native, request: Errand) -> Outcome:
    module, _, name = request.task.partition(":")
    task = getattr(importlib.import_module(module), name)
    inner = msgspec.json.decode(request.request, type=get_type_hints(task)["request"])
    with _Inquisitive(native) as recorder:
        result = task(recorder, inner)
    return Outcome(msgspec.json.encode(result), recorder.calls)


class _Inquisitive(Recorder):
    """Asks NVML a little more just before it is shut down, while the task's handles are valid."""

    def __init__(self, native: Native) -> None:
        super().__init__(native)
        self._gpus: list[Any] = []

    def call(self, function: Function, args: Sequence[Any]) -> int | bytes:
        if function.name == "nvmlShutdown":
            self._ask_more(sys.modules["pynvml"])
        result = super().call(function, args)
        if function.name.startswith("nvmlDeviceGetHandleBy") and result == 0:
            self._gpus.append(args[-1]._obj)
        return result

    def _ask_more(self, nvml: Any) -> None:
        questions: list[tuple[str, tuple[Any, ...]]] = [(name, ()) for name in _OF_THE_SYSTEM]
        for gpu in self._gpus:
            questions += [(f"nvmlDeviceGet{name}", (gpu,)) for name in _OF_EACH_GPU.split()]
        for name, args in questions:
            with contextlib.suppress(nvml.NVMLError):
                getattr(nvml, name)(*args)
