"""Copies of the product with a bug put in: baselines for benchmarks, and tests of the soak."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import gpusteward
from gpusteward_lab.errors import LabError


class Edit(NamedTuple):
    """Replaces text that occurs exactly once in one of the product's files."""

    file: str
    old: str
    new: str


MUTANTS = {
    "proof": [
        Edit(
            "agent/devices/allocatable.py",
            "not (self.objection or self.withdrawn",
            "not (self.withdrawn",
        )
    ],
    "success": [
        Edit(
            "controller/node_status.py",
            "if report.observed_generation != gpu_node.metadata.generation:",
            "if False:",
        )
    ],
    "workloads": [
        Edit(
            "agent/disruption.py",
            "held = set().union(*_ids_in_the_way(node, plan, allocations,",
            "held = set().intersection(*_ids_in_the_way(node, plan, allocations,",
        )
    ],
    "budget": [Edit("controller/budget.py", "self._size - len(self._holders)", "len(self._queue)")],
    "canary": [
        Edit("controller/rollout/holdback.py", "staged = bool(changes) and", "staged = False and")
    ],
    "evidence": [
        Edit("agent/status/offering.py", "_cause(status, record.verdict.reason) in DEAD", "True")
    ],
    "jobs": [
        Edit("controller/gpu_pods.py", "if can_work and pod.job and", "if False and"),
        Edit("controller/gpu_pods.py", "if can_work and pod.local_data and", "if False and"),
    ],
    "early-counts": [Edit("controller/node_writer.py", "if early_counts:", "if False:")],
    "brief-taint": [
        Edit("controller/node_status.py", "] * changing", "] * 0"),
        Edit("controller/disruption.py", "if not node.tainted:", "if False:"),
    ],
}


def write(folder: Path, names: Iterable[str]) -> Path:
    """Make a copy with these mutations, and return the folder to put on PYTHONPATH."""
    copy = folder / "gpusteward"
    source = Path(gpusteward.__file__).parent
    shutil.copytree(source, copy)  # with the bytecode, which holds for all but the edited files
    for file, old, new in (edit for name in names for edit in MUTANTS[name]):
        if (text := (copy / file).read_text()).count(old) != 1:
            raise LabError(f"{file} has changed, so `{old}` no longer names one place in it")
        (copy / file).write_text(text.replace(old, new))
    return folder
