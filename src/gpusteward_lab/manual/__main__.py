"""Writes the references: `python -m gpusteward_lab.manual FOLDER`."""

import sys
from pathlib import Path

from gpusteward_lab.manual import commands, fields, reasons

PAGES = {
    "api.md": fields.kinds,
    "values.md": fields.values,
    "commands.md": commands.commands,
    "reasons.md": reasons.catalogue,
}

if __name__ == "__main__":
    for name, make in PAGES.items():
        Path(sys.argv[1], name).write_text(make())
