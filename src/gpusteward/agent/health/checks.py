"""The administrator's own checks, which a device must pass after the built-in ones."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from gpusteward.agent.model import Gpu
from gpusteward.api.meta import parse_duration
from gpusteward.api.policy import Check
from gpusteward.host.base import Host, HostError, ProgramFailedError
from gpusteward.vendors import reasons
from gpusteward.vendors.check_result import CheckResult, fault, unchecked
from gpusteward.vendors.types import Device


def command(check: Check, gpu: Gpu, device: Device) -> list[str]:
    values = {
        "GPU_DEVICE": device.id,
        "GPU_UUID": gpu.uuid,
        "GPU_ADDRESS": gpu.address,
        "GPU_INDEX": str(gpu.index),
    }
    return [re.sub(r"\$\((\w+)\)", lambda m: values.get(m[1], m[0]), e) for e in check.command]


async def run(host: Host, gpu: Gpu, device: Device, passed: CheckResult) -> CheckResult:
    """Return the first failure, or else `passed` with a word on the checks.

    They are put off where a kernel would be, also on a host whose probes run none.
    """
    gauge = gpu.vendor
    if passed.depth != "compute" and gauge and await gauge.memory_shortage(host, gpu, device):
        return put_off(gpu, passed)
    for check in gpu.config.checks:
        root, env = (
            (gpu.installation.root, gpu.installation.env) if check.root == "driver" else ("/", {})
        )
        try:
            await host.execute(
                command(check, gpu, device),
                root=root,
                env=env,
                deadline=parse_duration(check.timeout),
            )
        except ProgramFailedError as error:
            return fault("compute", reasons.CHECK_FAILED, f"check {check.name}: {error}")
        except HostError as error:
            return unchecked(passed.depth, reasons.CHECK_NOT_RUN, f"check {check.name}: {error}")
    return replace(passed, message=f"{passed.message}; {_names(gpu.config.checks)} passed")


def put_off(gpu: Gpu, passed: CheckResult) -> CheckResult:
    message = f"{passed.message}; {_names(gpu.config.checks)} must wait until it is idle"
    return replace(passed, message=message, deferred=("compute",))


def _names(checks: Sequence[Check]) -> str:
    return f"check{'s' * (len(checks) > 1)} {', '.join(each.name for each in checks)}"
