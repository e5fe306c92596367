"""Runs the administrator's own checks, which a device must pass after the built-in probe."""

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


async def run(host: Host, gpu: Gpu, device: Device, passed: CheckResult) -> CheckResult:
    """Return the first check's failure, or else the probe's `passed` with the checks named in it.

    Checks are deferred for lack of memory as a compute kernel is, also where probes run none.
    """
    if passed.depth != "compute" and await gpu.vendor.memory_shortage(host, gpu, device):
        return deferred(gpu, passed)
    driver = gpu.installation
    for check in gpu.config.checks:
        root, env = (driver.root, driver.env) if check.root == "driver" else ("/", {})
        argv = _command(check, gpu, device)
        try:
            await host.execute(argv, root=root, env=env, deadline=parse_duration(check.timeout))
        except ProgramFailedError as error:
            return fault("compute", reasons.CHECK_FAILED, f"check {check.name}: {error}")
        except HostError as error:
            return unchecked(passed.depth, reasons.CHECK_NOT_RUN, f"check {check.name}: {error}")
    return replace(passed, message=f"{passed.message}; {_names(gpu.config.checks)} passed")


def deferred(gpu: Gpu, passed: CheckResult) -> CheckResult:
    """Return a probe's pass, with a note that the checks have yet to run."""
    message = f"{passed.message}; {_names(gpu.config.checks)} must wait until it is idle"
    return replace(passed, message=message, deferred=("compute",))


def _command(check: Check, gpu: Gpu, device: Device) -> list[str]:
    """Return a check's command, with each $(GPU_...) variable filled in."""
    values = {
        "GPU_DEVICE": device.id,
        "GPU_UUID": gpu.uuid,
        "GPU_ADDRESS": gpu.address,
        "GPU_INDEX": str(gpu.index),
    }
    return [
        re.sub(r"\$\((\w+)\)", lambda match: values.get(match[1], match[0]), argument)
        for argument in check.command
    ]


def _names(checks: Sequence[Check]) -> str:
    return f"check{'s' * (len(checks) > 1)} {', '.join(check.name for check in checks)}"
