"""Writes the chart's generated files: `python -m gpusteward_lab.chart_files CHART_FOLDER`."""

import json
import sys
from pathlib import Path

import yaml

from gpusteward.api.chart_values import Values
from gpusteward.api.crds import crds
from gpusteward.api.schema import closed, structural
from gpusteward.vendors.names import VENDOR_LISTS
from gpusteward.vendors.registry import BUILT_IN_OPERANDS


def chart_files() -> dict[str, str]:
    """Return the text of each generated file, by its path in the chart."""
    files = {
        f"crds/{crd['spec']['names']['plural']}.yaml": _yaml("api", crd)
        for crd in crds(VENDOR_LISTS)
    }
    # The templates make a DeviceClass for each vendor, and a ServiceMonitor for each exporter.
    exporters = [name for name, operand in BUILT_IN_OPERANDS.items() if operand.metrics_port]
    vendors = {"names": VENDOR_LISTS.vendors, "exporters": exporters}
    values = closed(structural(Values, VENDOR_LISTS, defaults=False))
    return files | {
        "files/vendors.yaml": _yaml("vendors", vendors),
        "values.schema.json": json.dumps(values, indent=2) + "\n",
    }


def _yaml(package: str, document: object) -> str:
    header = f"# Generated from src/gpusteward/{package} by `make generate`.\n"
    # Going through JSON turns tuples into lists and leaves no shared values for YAML to alias.
    return header + yaml.safe_dump(json.loads(json.dumps(document)), sort_keys=False, width=100)


if __name__ == "__main__":
    for name, text in chart_files().items():
        Path(sys.argv[1], name).write_text(text)
