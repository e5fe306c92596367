"""The result of one check of a GPU, and a constructor for each kind of result."""

import errno

import msgspec

from gpusteward.api.node import Depth, Result


class CheckResult(msgspec.Struct, frozen=True):
    """The result of a probe or another check. The agent stores these under the fields' names."""

    result: Result
    depth: Depth  # how deep the check went
    reason: str
    message: str
    deferred: tuple[Depth, ...] = ()  # the deeper checks that were put off

    @property
    def passed(self) -> bool:
        return self.result == "Pass"


def proven(depth: Depth, message: str) -> CheckResult:
    """Return a pass."""
    return CheckResult("Pass", depth, "Proven", message)


def fault(depth: Depth, reason: str, message: str) -> CheckResult:
    """Return a failure for which the GPU or its driver is to blame."""
    return CheckResult("Fault", depth, reason, message)


def unchecked(depth: Depth, reason: str, message: str) -> CheckResult:
    """Return the result of a check that could not run, which says nothing about the GPU."""
    return CheckResult("CouldNotCheck", depth, reason, message)


def busy(message: str) -> CheckResult:
    """Return a pass at driver depth for a GPU that is too busy for the compute check."""
    return CheckResult("Pass", "driver", "Busy", message, deferred=("compute",))


def refused(path: str, error: OSError) -> CheckResult:
    """Return the result for a device node that failed to open or answer.

    A lack of permission, or of the host's memory or file descriptors, is not the GPU's fault.
    """
    if isinstance(error, PermissionError):
        return unchecked("nodes", "PermissionDenied", f"not permitted to use {path}")
    if error.errno in (errno.ENOMEM, errno.ENFILE, errno.EMFILE):
        return unchecked("driver", "DriverNotReady", f"cannot use {path}: {error.strerror}")
    return fault("driver", "DriverFailed", f"{path} does not answer: {error.strerror}")
