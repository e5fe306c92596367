"""Reboot nodes and recreate their driver pods at random, with races, in a lab of its own."""

import argparse
import random
import sys
from collections.abc import Sequence
from functools import partial

from gpusteward_lab import trial
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import Lab
from gpusteward_lab.soak.run import LIGHT_NODES, soak, start_lab


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("python -m gpusteward_lab.soak", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="default: a new one")
    add("--count", type=trial.positive, default=200, help="how many events in all (default: 200)")
    add(
        "--nodes",
        type=trial.positive,
        help=f"how many at once (default: {LIGHT_NODES}, or 1 if full)",
    )
    add("--together", action="store_true", help="reboot all nodes at once, each time with a race")
    add("--full", action="store_true", help="use real kubelets, whose lists are only sampled")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a value for the chart")
    options = parser.parse_args(argv)
    nodes = options.nodes or (1 if options.full else min(LIGHT_NODES, options.count))

    def work(lab: Lab) -> None:
        try:
            seed, count = options.seed, options.count
            trial.say(soak(lab, seed, count, nodes, trial.say, together=options.together))
        except LabError as error:
            sets = "".join(f" --set={each}" for each in options.set)
            raise LabError(f"{error}{sets}") from error

    trial.say(f"Seed {options.seed}: {options.count} events on {nodes} nodes")
    trial.run(
        partial(start_lab, light=not options.full, values=options.set), work, full=options.full
    )


if __name__ == "__main__":
    main(sys.argv[1:])
