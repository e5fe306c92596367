"""The lasting bad states that NVML knows of, and which of them take a GPU out."""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked

# nvmlDeviceGpuRecoveryAction_t, which XID 154 prints too.
NO_ACTION, _GPU_RESET, _RECOVER_IMEX = 0, 1, 5
RESETS = (_GPU_RESET, 3, 4, 6)  # also: drain peer traffic, drain and reset, reset the bus
REBOOTS = (2, 7)


class Health(msgspec.Struct):
    """What a GPU or its driver does not have keeps its default."""

    uncorrectable: int = 0  # ECC errors since the last reset
    remap_pending: bool = False
    remap_failed: bool = False
    retirement_pending: bool = False  # before Ampere, pages are retired and no rows remapped
    action: int | None = None  # drivers before 565 name none
    fabric: str = ""  # what is wrong with its registration


def read(nvml: Any, handle: Any) -> Health:
    """Part of the NVML task."""
    found = Health()

    @contextlib.contextmanager
    def optional() -> Iterator[None]:
        try:
            yield
        except nvml.NVMLError as error:
            if error.value == nvml.NVML_ERROR_RESET_REQUIRED:
                found.action = found.action or _GPU_RESET

    with optional():
        [field] = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
        if field.nvmlReturn == nvml.NVML_SUCCESS:
            found.action = field.value.uiVal
    with optional():
        kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        found.uncorrectable = nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC)
    with optional():
        _, _, pending, failed = nvml.nvmlDeviceGetRemappedRows(handle)
        found.remap_pending, found.remap_failed = bool(pending), bool(failed)
    with optional():
        found.retirement_pending = bool(nvml.nvmlDeviceGetRetiredPagesPendingStatus(handle))
    return found


def fabric_trouble(nvml: Any, info: Any) -> str:
    if info.state == nvml.NVML_GPU_FABRIC_STATE_NOT_STARTED:
        return "has not started"
    if info.state == nvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS:
        return "is still in progress"
    fine = (nvml.NVML_SUCCESS, nvml.NVML_ERROR_NOT_SUPPORTED)
    if info.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status not in fine:
        return f"has failed ({nvml.NVMLError(info.status)})"
    return ""


def judge(
    health: Health, capability: tuple[int, int] | None, *, divided: bool, switches: bool
) -> CheckResult | None:
    """No I/O. The gravest state comes first, since the remedy is chosen by it."""
    if health.remap_failed:
        message = "a faulty memory row could not be remapped; the GPU needs replacing"
        return fault("driver", reasons.REMAP_FAILED, message)
    if health.action in REBOOTS:
        return fault("driver", reasons.FATAL_XID, "the driver asks for a reboot")
    if memory := _memory(health, capability, divided=divided):
        return memory
    if health.action in RESETS:
        return fault("driver", reasons.RECOVERABLE_XID, "the driver asks for a reset")
    if health.action == _RECOVER_IMEX:
        message = "the driver asks for the IMEX domain of its NVLink fabric to be recovered"
        return unchecked("driver", reasons.FABRIC, message)
    if health.fabric and switches and not divided:  # MIG mode turns a GPU's NVLinks off
        message = f"its registration with the NVSwitch fabric {health.fabric}; see Fabric Manager"
        return unchecked("driver", reasons.FABRIC, message)
    return None


def _memory(
    health: Health, capability: tuple[int, int] | None, *, divided: bool
) -> CheckResult | None:
    pending = ""
    # The bad page is offline already. Only the remap waits, which is not worth every tenant's work.
    if health.remap_pending and not (divided and health.action == NO_ACTION):
        pending = "a faulty memory row is remapped at the next reset"
    elif health.retirement_pending:
        pending = "a faulty memory page is retired at the next reset"
    contained = _contains_errors(capability) and not pending and health.action not in RESETS
    if health.uncorrectable and not contained:
        # With no count in it: a message that changes is a new verdict, and a new event.
        message = "it has had an uncorrectable ECC error" + (pending and f", and {pending}")
        return fault("driver", reasons.UNCORRECTABLE_ECC, message)
    return fault("driver", reasons.REMAP_PENDING, pending) if pending else None


def _contains_errors(capability: tuple[int, int] | None) -> bool:
    """The A100 and its heirs end only the process that met an error, or else log XID 95."""
    return capability is not None and (capability == (8, 0) or capability[0] in (9, 10))
