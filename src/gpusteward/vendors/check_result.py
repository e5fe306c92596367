"""The outcome of one check."""

import errno

import msgspec

from gpusteward.api.node import Depth, Result


class CheckResult(msgspec.Struct, frozen=True):
    result: Result
    depth: Depth
    reason: str
    message: str
    deferred: tuple[Depth, ...] = ()

    @property
    def passed(self) -> bool:
        return self.result == "Pass"


def proven(depth: Depth, message: str) -> CheckResult:
    return CheckResult("Pass", depth, "Proven", message)


def fault(depth: Depth, reason: str, message: str) -> CheckResult:
    return CheckResult("Fault", depth, reason, message)


def unchecked(depth: Depth, reason: str, message: str) -> CheckResult:
    """The check itself could not run, which says nothing about the GPU."""
    return CheckResult("CouldNotCheck", depth, reason, message)


def busy(message: str) -> CheckResult:
    return CheckResult("Pass", "driver", "Busy", message, deferred=("compute",))


def refused(path: str, error: OSError) -> CheckResult:
    """Tell a caller without permission, or a host without room, from a driver that fails."""
    if isinstance(error, PermissionError):
        return unchecked("nodes", "PermissionDenied", f"not permitted to use {path}")
    if error.errno in (errno.ENOMEM, errno.ENFILE, errno.EMFILE):
        return unchecked("driver", "DriverNotReady", f"cannot use {path}: {error.strerror}")
    return fault("driver", "DriverFailed", f"{path} does not answer: {error.strerror}")
