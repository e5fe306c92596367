"""A vendor is one folder and one line: tests/toy_vendor, and its entry in the registry.

The registry is read when the product is imported. So the test adds the vendor to a copy of the
product, and runs the scenarios of toy_vendor_scenarios.py on that copy, in a process of their own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support import CHECKOUT


def test_one_folder_and_one_line_add_a_vendor(tmp_path):
    product = shutil.copytree(CHECKOUT / "src/gpusteward", tmp_path / "gpusteward")
    shutil.copytree(CHECKOUT / "tests/toy_vendor", product / "vendors/toy")
    registry = product / "vendors/registry.py"
    start, line = "_FOLDERS = (\n", '    "gpusteward.vendors.toy",\n'
    registry.write_text(registry.read_text().replace(start, start + line))

    scenarios = Path(__file__).with_name("toy_vendor_scenarios.py")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", scenarios],
        cwd=CHECKOUT,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert run.returncode == 0, run.stdout + run.stderr
