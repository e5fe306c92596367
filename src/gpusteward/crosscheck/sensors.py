"""Reads one vendor's sensors before and after its tool does, until the two agree."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from msgspec import structs

from gpusteward.crosscheck import compare
from gpusteward.crosscheck.report import Comparison
from gpusteward.host.tasks import TaskError
from gpusteward.vendors.common.telemetry import Reading, with_rates
from gpusteward.vendors.common.tools import Tool, ToolError, ToolGpu
from gpusteward.vendors.driver import Driver
from gpusteward.vendors.types import DiscoveredGpu, HostContext

# A workload can move a sensor and move it back between two readings, but hardly every time.
_MAX_ROUNDS = 3
_MIN_SAMPLE_PERIOD = 1.0  # seconds over which a running total, such as energy, gives a rate


class SensorCheck:
    """Compares the sensors of one vendor's GPUs with its tool's readings, in a few rounds."""

    def __init__(
        self,
        context: HostContext,
        vendor: Driver,
        tool: Tool,
        listed: Mapping[str, ToolGpu],
        tool_error: str,
    ) -> None:
        """`listed` are the tool's GPUs. With a `tool_error`, only gpusteward reads the sensors."""
        self.theirs: dict[str, Reading] = {}  # the tool's last readings, by address
        self.tool_failed = False
        self._context = context
        self._vendor = vendor
        self._tool = tool
        self._listed = listed
        self._tool_error = tool_error
        self._best: dict[str, dict[str, Comparison]] = {}  # by address and check

    def comparisons(self, address: str) -> list[Comparison]:
        if address not in self._best:
            return [compare.not_checked("sensors", "sensors", "the GPU cannot be asked")]
        return list(self._best[address].values())

    async def run(self, gpus: Sequence[DiscoveredGpu]) -> None:
        """Compare the sensors until none differs. A sensor agrees if it does so in any round."""
        self._best = {gpu.function.address: {} for gpu in gpus}
        try:
            for _ in range(_MAX_ROUNDS if gpus else 0):
                await self._round(gpus)
                rows = (row for checks in self._best.values() for row in checks.values())
                if all(row.outcome != "Differs" for row in rows):
                    break
            return
        except TaskError as error:
            failure = compare.compared("sensors", "sensors", str(error), "no error", agrees=False)
            if self._tool_error:
                failure = compare.not_checked("sensors", "sensors", self._tool_error, str(error))
        except ToolError as error:
            self.tool_failed = True
            failure = compare.not_checked("sensors", "sensors", str(error))
        self._best = {address: {failure.check: failure} for address in self._best}

    async def _round(self, gpus: Sequence[DiscoveredGpu]) -> None:
        before, began = await self._sample(gpus), time.monotonic()
        if not self._tool_error:
            self.theirs = await self._tool.read_sensors(
                [self._listed[address] for address in before]
            )
        if any(reading.joules or reading.idle_seconds for reading in before.values()):
            await asyncio.sleep(began + _MIN_SAMPLE_PERIOD - time.monotonic())
        after, seconds = await self._sample(gpus), time.monotonic() - began
        for address, best in self._best.items():
            ours = before[address], with_rates(after[address], before[address], seconds)
            skipped = {} if self._tool_error else self._listed[address].skipped
            for row in compare.sensors(ours, self.theirs.get(address, Reading()), skipped):
                if row.check not in best or best[row.check].outcome != "Agrees":
                    best[row.check] = structs.replace(row, reason=self._tool_error or row.reason)

    async def _sample(self, gpus: Sequence[DiscoveredGpu]) -> dict[str, Reading]:
        vendor = self._vendor
        readings = await vendor.telemetry.sample(self._context, gpus) if vendor.telemetry else {}
        return {address: readings.get(address, Reading()) for address in self._best}
