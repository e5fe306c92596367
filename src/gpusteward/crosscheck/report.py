"""The result of a cross-check, as it is printed for programs and stored in a snapshot."""

from typing import Literal

import msgspec

from gpusteward.vendors.common.tools import ToolRun

Outcome = Literal["Agrees", "Differs", "NotChecked"]
Area = Literal["host", "discovery", "probe", "sensors", "pod view"]


class Comparison(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """One check of gpusteward's value (`ours`) against a tool's (`theirs`)."""

    area: Area
    check: str
    outcome: Outcome
    gpu: str = ""  # its vendor and index; empty for the host
    address: str = ""
    tool: str = ""
    ours: str = ""
    theirs: str = ""
    reason: str = ""  # why it was not checked


class Report(msgspec.Struct, frozen=True, rename="camel"):
    """Every comparison, and each run of a tool that they rest on."""

    comparisons: tuple[Comparison, ...] = ()
    failed_tools: tuple[str, ...] = ()  # installed, and gave no answer
    logged_errors: tuple[str, ...] = ()  # what the drivers have logged about these GPUs
    runs: tuple[ToolRun, ...] = ()

    def with_outcome(self, outcome: Outcome) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.outcome == outcome]

    @property
    def confirms(self) -> bool:
        """Whether something agrees, nothing differs and no tool has failed."""
        disputed = self.with_outcome("Differs") or self.failed_tools
        return bool(self.with_outcome("Agrees")) and not disputed
