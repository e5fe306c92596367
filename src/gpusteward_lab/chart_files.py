"""Writes the chart's generated files: `python -m gpusteward_lab.chart_files CHART_FOLDER`."""

import json
import sys
from pathlib import Path

import yaml

from gpusteward.api import schema
from gpusteward.api.chart_values import Values


def chart_files() -> dict[str, str]:
    """Return the text of each generated file, by its path in the chart."""
    header = "# Generated from src/gpusteward/api by `make generate`.\n"
    # Going through JSON turns tuples into lists and leaves no shared values for YAML to alias.
    files = {
        f"crds/{crd['spec']['names']['plural']}.yaml": header
        + yaml.safe_dump(json.loads(json.dumps(crd)), sort_keys=False, width=100)
        for crd in schema.crds()
    }
    values = schema.closed(schema.structural(Values, defaults=False))
    return files | {"values.schema.json": json.dumps(values, indent=2) + "\n"}


if __name__ == "__main__":
    for name, text in chart_files().items():
        Path(sys.argv[1], name).write_text(text)
