"""Runs the demo, and draws some of its steps: `python -m gpusteward_lab.manual.picture FILE`."""

import re
import sys
from pathlib import Path

from rich.console import Console

from gpusteward_lab import demo

_STEPS = ("show_gpus", "repair", "break_a_gpu")


def draw() -> str:
    """Run the demo on full nodes, and return its chosen steps as SVG."""
    console = Console(record=True, width=110, highlight=False)
    demo.run(light=False, recorders=dict.fromkeys(_STEPS, console))
    picture = console.export_svg(title="make demo", unique_id="demo")
    # A picture in a README may load no fonts.
    return re.sub(r"\s*@font-face \{[^}]*\}", "", picture)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(draw())
