"""Strike a fleet with requests, faults and outages at random, in a lab of its own."""

import argparse
import os
import random
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpusteward_lab import mutants, trial
from gpusteward_lab.chaos import fleet, scenarios
from gpusteward_lab.chaos.run import endure, start_lab
from gpusteward_lab.chaos.steps import schedule, schedule_scenarios
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m gpusteward_lab.chaos", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="the first (default: a new one)")
    add("--seeds", type=trial.positive, default=20, help="how many in a row (default: 20)")
    add("--steps", type=_count, default=30, help="for each seed (default: 30)")
    add("--scenarios", type=_count, default=2, help="before those steps (default: 2)")
    add("--only", action="append", default=[], choices=scenarios.SCENARIOS, help="of the scenarios")
    add("--nodes", type=trial.positive, help="how many (default: 30, or 3 if full)")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--full", action="store_true", help="use real kubelets")
    kinds.add_argument("--break", dest="mutant", choices=mutants.MUTANTS, help="to see it caught")
    options = parser.parse_args(argv)
    nodes, light = fleet.nodes(options.nodes or (3 if options.full else 30)), not options.full
    numbers = range(options.seed, options.seed + options.seeds)
    if unfit := [name for name in options.only if not scenarios.targets(name, nodes)]:
        parser.error(f"{unfit[0]} needs more nodes")
    seeds = {
        seed: schedule_scenarios(seed, options.scenarios, nodes, options.only)
        + schedule(seed, options.steps, nodes, light=light)
        for seed in numbers
    }

    def work(lab: Lab) -> None:
        try:
            endure(lab, nodes, seeds, trial.say)
        except LabError as error:
            flags = f"--steps={options.steps} --nodes={len(nodes)}{'' if light else ' --full'}"
            flags += f" --scenarios={options.scenarios}"
            flags += "".join(f" --only={name}" for name in options.only)
            raise LabError(f"{error}\nTo replay it: --seed=THAT --seeds=1 {flags}") from error

    with tempfile.TemporaryDirectory() as folder:
        if options.mutant:
            os.environ["PYTHONPATH"] = str(mutants.write(Path(folder), [options.mutant]))
        trial.say(f"Starting {len(nodes)} nodes")
        trial.run(lambda home: start_lab(home, nodes, light=light), work, full=options.full)


def _count(text: str) -> int:
    return 0 if text == "0" else trial.positive(text)


if __name__ == "__main__":
    main(sys.argv[1:])
