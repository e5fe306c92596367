"""Reads the lasting error states from NVML, and decides which take a GPU out of service."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked

# nvmlDeviceGpuRecoveryAction_t, which XID 154 prints too.
_NO_ACTION, _GPU_RESET, _RECOVER_IMEX = 0, 1, 5
RESET_ACTIONS = (_GPU_RESET, 3, 4, 6)  # also: drain peer traffic, drain and reset, reset the bus
REBOOT_ACTIONS = (2, 7)


class NvmlHealth(msgspec.Struct):
    """A GPU's error state. What the GPU or its driver does not support keeps its default."""

    uncorrectable: int = 0  # ECC errors since the last reset
    remap_pending: bool = False
    remap_failed: bool = False
    retirement_pending: bool = False  # before Ampere, pages are retired and no rows remapped
    action: int | None = None  # the recovery action; drivers before 565 name none
    fabric: str = ""  # what is wrong with its registration with the NVSwitch fabric


def read_health(nvml: Any, handle: Any) -> NvmlHealth:
    """Read all but `fabric`. This runs in the NVML task."""
    health = NvmlHealth()

    @contextlib.contextmanager
    def optional() -> Iterator[None]:
        try:
            yield
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                health.action = health.action or _GPU_RESET

    with optional():
        [field] = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if field.nvmlReturn == nvml.NVML_SUCCESS:
            health.action = field.value.uiVal
    with optional():
        health.uncorrectable = nvml.nvmlDeviceGetTotalEccErrors(
            handle, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        )
    with optional():
        _, _, pending, failed = nvml.nvmlDeviceGetRemappedRows(handle)
        health.remap_pending, health.remap_failed = bool(pending), bool(failed)
    with optional():
        health.retirement_pending = bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle))
    return health


def fabric_problem(nvml: Any, info: Any) -> str:
    """Say what is wrong with a GPU's fabric registration; empty if nothing is."""
    if info.state == nvml.NVML_GPU_FABRIC_STATE_NOT_STARTED:
        return "has not started"
    if info.state == nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS:
        return "is still in progress"
    fine = (nvml.NVML_SUCCESS, nvml.NVML_ERROR_NOT_SUPPORTED)
    if info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status not in fine:
        return f"has failed ({nvml.NVMLError(info.status)})"
    return ""


def evaluate(
    health: NvmlHealth, capability: tuple[int, int] | None, *, mig_enabled: bool, has_switches: bool
) -> CheckResult | None:
    """Return the gravest problem of a GPU, by which its repair is chosen. No I/O."""
    if health.remap_failed:
        message = "a faulty memory row could not be remapped; the GPU needs replacing"
        return fault("driver", reasons.REMAP_FAILED, message)
    if health.action in REBOOT_ACTIONS:
        return fault("driver", reasons.FATAL_XID, "the driver asks for a reboot")
    if problem := _memory_problem(health, capability, mig_enabled=mig_enabled):
        return problem
    if health.action in RESET_ACTIONS:
        return fault("driver", reasons.RECOVERABLE_XID, "the driver asks for a reset")
    if health.action == _RECOVER_IMEX:
        message = "the driver asks for the IMEX domain of its NVLink fabric to be recovered"
        return unchecked("driver", reasons.FABRIC, message)
    if health.fabric and has_switches and not mig_enabled:  # MIG mode turns a GPU's NVLinks off
        message = f"its registration with the NVSwitch fabric {health.fabric}; see Fabric Manager"
        return unchecked("driver", reasons.FABRIC, message)
    return None


def _memory_problem(
    health: NvmlHealth, capability: tuple[int, int] | None, *, mig_enabled: bool
) -> CheckResult | None:
    pending = ""
    # The bad page is offline already. Only the remap waits, which is not worth every tenant's work.
    if health.remap_pending and not (mig_enabled and health.action == _NO_ACTION):
        pending = "a faulty memory row is remapped at the next reset"
    elif health.retirement_pending:
        pending = "a faulty memory page is retired at the next reset"
    contained = _has_containment(capability) and not pending and health.action not in RESET_ACTIONS
    if health.uncorrectable and not contained:
        # With no count in it: a message that changes is a new verdict, and a new event.
        message = "it has had an uncorrectable ECC error" + (pending and f", and {pending}")
        return fault("driver", reasons.UNCORRECTABLE_ECC, message)
    return fault("driver", reasons.REMAP_PENDING, pending) if pending else None


def _has_containment(capability: tuple[int, int] | None) -> bool:
    """Whether a GPU contains memory errors.

    The A100 and its successors end only the process that met an error, or else log XID 95.
    """
    return capability is not None and (capability == (8, 0) or capability[0] in (9, 10))
