"""The task that runs another task in the child process, and records its native calls."""

import pkgutil
from typing import get_type_hints

import msgspec

from gpusteward.host.tasks import Native
from gpusteward.snapshot.format import Call
from gpusteward.snapshot.native_calls import Recorder
from gpusteward.snapshot.rules import LIBRARIES

# The other task's module can be any driver's.
CHILD_IMPORTS = (
    "gpusteward.vendors.driver_registry",
    *(library.binding for library in LIBRARIES.values() if library.binding),
)


class RecordedTask(msgspec.Struct):
    """A task to run with a recorder."""

    task: str  # module:function
    request: bytes  # JSON


class Recording(msgspec.Struct):
    """What a task returned, and the calls that it made."""

    result: bytes  # JSON
    calls: list[Call]


def run(native: Native, request: RecordedTask) -> Recording:
    task = pkgutil.resolve_name(request.task)
    task_request = msgspec.json.decode(request.request, type=get_type_hints(task)["request"])
    with Recorder(native) as recorder:
        result = task(recorder, task_request)
    return Recording(msgspec.json.encode(result), recorder.calls)
