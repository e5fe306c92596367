"""Measure gpusteward in labs of its own. Nothing else should run on the machine meanwhile."""

import argparse
import signal
import sys

from benchmarks import agent, changes, figures, fleet
from gpusteward_lab.errors import LabError

BENCHMARKS = {
    "relabels": changes.relabels,
    "faults": changes.faults,
    "admissions": changes.admissions,
    "allocations": agent.allocations,
    "idle": agent.idle,
    "claims": agent.claims,
    "fleet": fleet.fleet,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    parser.add_argument("--only", action="append", choices=BENCHMARKS, help="default: all")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    measured: list[figures.Figure] = []
    try:
        for name in options.only or BENCHMARKS:
            measured += BENCHMARKS[name]()
    except LabError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        (figures.print_json if options.json else figures.print_table)(measured)


if __name__ == "__main__":
    main()
