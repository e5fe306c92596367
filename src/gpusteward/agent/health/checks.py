"""The administrator's own checks, which a device must pass after the built-in ones."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpusteward.agent.model import Gpu
from gpusteward.api.policy import Check, seconds
from gpusteward.host.base import Host, HostError, ProgramFailedError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.types import Device


def command(check: Check, card: Gpu, device: Device) -> list[str]:
    values = {
        "GPU_DEVICE": device.id,
        "GPU_UUID": card.gpu.uuid,
        "GPU_ADDRESS": card.address,
        "GPU_INDEX": str(card.index),
    }
    return [re.sub(r"\$\((\w+)\)", lambda m: values.get(m[1], m[0]), e) for e in check.command]


async def run(host: Host, card: Gpu, device: Device, passed: CheckResult) -> CheckResult:
    """Return the first failure, or else `passed` with a word on the checks.

    They are put off where a kernel would be, also on a host whose probes run none.
    """
    gauge = card.vendor
    if passed.depth != "compute" and gauge and await gauge.memory_shortage(host, card.gpu, device):
        return put_off(card, passed)
    for check in card.checks:
        root, env = (card.driver_root, card.driver_env) if check.root == "driver" else ("/", {})
        try:
            await host.execute(
                command(check, card, device), root=root, env=env, deadline=seconds(check.timeout)
            )
        except ProgramFailedError as error:
            return fault("compute", reasons.CHECK_FAILED, f"check {check.name}: {error}")
        except HostError as error:
            return unchecked(passed.depth, reasons.CHECK_NOT_RUN, f"check {check.name}: {error}")
    return replace(passed, message=f"{passed.message}; {_names(card.checks)} passed")


def put_off(card: Gpu, passed: CheckResult) -> CheckResult:
    message = f"{passed.message}; {_names(card.checks)} must wait until it is idle"
    return replace(passed, message=message, deferred=("compute",))


def _names(checks: Sequence[Check]) -> str:
    return f"check{'s' * (len(checks) > 1)} {', '.join(each.name for each in checks)}"
