"""Generates the catalogue of reasons from reasons.toml and the agent's choice of repairs."""

from importlib import resources

import msgspec

from gpusteward.agent.health import escalation
from gpusteward.api.health import RepairAction
from gpusteward.api.node import Result
from gpusteward.vendors.check_result import CheckResult
from gpusteward_lab.manual.markdown import page, table

_REPAIR_NAMES: dict[RepairAction, str] = {
    "MendNodes": "mend",
    "RestartDriver": "restart the driver",
    "ResetGPU": "reset",
    "Reboot": "reboot",
}


class Section(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The reasons that appear in one place."""

    title: str
    reasons: dict[str, str]  # the meaning of each group of reasons, which spaces separate
    intro: str = ""
    result: Result | None = None  # of the verdicts that have these reasons, if they can be repaired


def sections() -> list[Section]:
    """Return the sections of reasons.toml, in order."""
    text = resources.files(__package__).joinpath("reasons.toml").read_text()
    return msgspec.toml.decode(text, type=dict[str, list[Section]])["sections"]


def catalogue() -> str:
    """Return the page of all reasons."""
    blocks = ["Every verdict, condition and event has one of these reasons."]
    for section in sections():
        headings = ["Reason", "Meaning", *(["Automatic response"] if section.result else [])]
        rows = (_row(key.split(), text, section.result) for key, text in section.reasons.items())
        blocks += [f"## {section.title}", section.intro, table(headings, rows)]
    return page("Reasons", blocks)


def _row(reasons: list[str], meaning: str, result: Result | None) -> list[str]:
    cells = [", ".join(f"`{reason}`" for reason in reasons), meaning]
    if not result:
        return cells
    # Reasons may share a row only if they have the same repairs.
    [repairs] = {
        escalation.suitable_repairs(CheckResult(result, "bus", reason, "")) for reason in reasons
    }
    steps = [_REPAIR_NAMES[repair] for repair in repairs]
    if result == "Fault" and reasons[0] in escalation.DEAD:
        steps.insert(0, "evict its pods")
    return [*cells, ", ".join(steps).capitalize()]
