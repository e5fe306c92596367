"""Play a seeded schedule of faults on a lab of its own, and check the operator's invariants."""

import argparse
import contextlib
import os
import random
import shlex
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from gpusteward_lab import mutants
from gpusteward_lab.errors import LabError
from gpusteward_lab.lab import why_not_full
from gpusteward_lab.soak import chaos, fleet, reboots, runner, steps

_PROGRAM = "python -m gpusteward_lab.soak"
_report = partial(print, flush=True)


def main(argv: Sequence[str]) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    if options.full and (reason := why_not_full()):
        sys.exit(f"Error: {reason}")
    schedule: runner.Schedule[object]
    if options.schedule == "chaos":
        nodes = fleet.chaos_nodes(options.nodes or (3 if options.full else 30))
        if unfit := [name for name in options.only if not steps.scenario_nodes(name, nodes)]:
            parser.error(f"{unfit[0]} needs more nodes")
        steps_by_seed = {
            seed: steps.scenario_steps(seed, options.scenarios, nodes, options.only)
            + steps.random_steps(seed, options.steps, nodes, light=not options.full)
            for seed in range(options.seed, options.seed + options.seeds)
        }
        schedule, seed_flags = chaos.schedule(nodes, steps_by_seed), "--seed=THAT --seeds=1"
        _report(f"Starting {len(nodes)} nodes")
    else:
        size = options.nodes or (1 if options.full else min(10, options.count))
        schedule = reboots.schedule(options.seed, options.count, size, together=options.together)
        seed_flags = f"--seed={options.seed}"
        _report(f"Seed {options.seed}: {options.count} events on {size} nodes")
    other_flags = shlex.join(flag for flag in argv if not flag.startswith(("--seed=", "--seeds=")))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as folder:
        if options.mutant:
            os.environ["PYTHONPATH"] = str(mutants.write(Path(folder), [options.mutant]))
        _run(schedule, options, replay=f"{_PROGRAM} {other_flags} {seed_flags}")


def _run(schedule: runner.Schedule[object], options: argparse.Namespace, replay: str) -> None:
    """Play the schedule in a temporary lab. After a failure, keep the logs and the objects."""
    home = Path(tempfile.mkdtemp(prefix="gpusteward-"))
    try:
        with runner.start_lab(home, schedule, light=not options.full, values=options.set) as lab:
            try:
                runner.run(lab, schedule, _report)
            except LabError as error:
                logs = shutil.copytree(lab.logs, home / "logs")
                with contextlib.suppress(LabError):
                    objects = lab.kubectl("get", "nodes,gpunodes,pods,events", "-A", "-oyaml")
                    (logs / "objects.yaml").write_text(objects)
                sys.exit(f"Failed: {error}\nTo replay it: {replay}\nThe logs are in {logs}")
    except LabError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        with contextlib.suppress(OSError):
            home.rmdir()


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    add = shared.add_argument
    add("--seed", type=int, default=random.randrange(10**6), help="the first (default: a new one)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="a value for the chart")
    add = shared.add_mutually_exclusive_group().add_argument
    add("--full", action="store_true", help="use real kubelets, whose lists are only sampled")
    add("--break", dest="mutant", choices=mutants.MUTANTS, help="a bug to see caught")

    parser = argparse.ArgumentParser(_PROGRAM, description=__doc__)
    add_schedule = partial(
        parser.add_subparsers(dest="schedule", required=True).add_parser, parents=[shared]
    )
    add = add_schedule("chaos", help="requests, faults and outages at random").add_argument
    add("--nodes", type=_positive, help="how many (default: 30, or 3 if full)")
    add("--seeds", type=_positive, default=20, help="how many in a row (default: 20)")
    add("--steps", type=_count, default=30, help="for each seed (default: 30)")
    add("--scenarios", type=_count, default=2, help="before those steps (default: 2)")
    add("--only", action="append", default=[], choices=steps.SCENARIOS, help="of the scenarios")
    add = add_schedule("reboots", help="reboots and new driver pods, with races").add_argument
    add("--nodes", type=_positive, help="how many at once (default: 10, or 1 if full)")
    add("--count", type=_positive, default=200, help="how many events in all (default: 200)")
    add("--together", action="store_true", help="reboot all nodes at once, each time with a race")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


if __name__ == "__main__":
    main(sys.argv[1:])
