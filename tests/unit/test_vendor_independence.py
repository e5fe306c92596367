"""A vendor is one folder: shared code names no vendor, and no vendor imports another.

Shared code is all of the product but the vendors' folders and api/, whose CRDs have typed fields
for vendors. Its identifiers, imports, strings and numbers are checked. Comments, docstrings and
`help=` texts are not: they may record facts about a vendor, and no behaviour depends on them.
"""

import ast
import importlib
import pkgutil
import re

import pytest

from gpusteward import api
from gpusteward.vendors.driver_registry import DRIVERS
from tests.support import CHECKOUT

PRODUCT = CHECKOUT / "src/gpusteward"
ALLOWED = {
    # The one line for each vendor.
    *(("vendors/registry.py", f"gpusteward.vendors.{vendor}") for vendor in DRIVERS),
    # The type of the CRD field `spec.extras`, which HostContext passes on without reading it.
    ("vendors/types.py", "IntelNodeSettings"),
}

KERNEL_DRIVERS = {name for driver in DRIVERS.values() for name in driver.drivers}
PCI_IDS = {driver.pci_id for driver in DRIVERS.values()}


def names_a_vendor(text):
    """Whether a word begins with a vendor's name, as in nvidiactl, or is its kernel driver."""
    words = re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower())
    return any(word.startswith(tuple(DRIVERS)) or word in KERNEL_DRIVERS for word in words)


# The constants of api/ that stand for a vendor's label or operand under a neutral name.
VENDOR_CONSTANTS = {
    name
    for module in pkgutil.iter_modules(api.__path__, "gpusteward.api.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if name.isupper() and isinstance(value, str) and names_a_vendor(value)
}


def mentions(source):
    """Return the identifiers, strings and numbers in source code that name a vendor."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    help_texts = {
        node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "help"
    }
    prose = {node for node in docstrings | help_texts if isinstance(node, ast.Constant)}
    values = (value for node in nodes if node not in prose for _, value in ast.iter_fields(node))
    texts = (value.decode("latin-1") if isinstance(value, bytes) else value for value in values)
    return {
        value
        for value in texts
        if (isinstance(value, str) and (names_a_vendor(value) or value in VENDOR_CONSTANTS))
        or (isinstance(value, int) and value in PCI_IDS)
    }


def test_shared_code_names_no_vendor():
    not_shared = ("api/", "kubelet/proto/", *(f"vendors/{vendor}/" for vendor in DRIVERS))
    files = (str(path.relative_to(PRODUCT)) for path in PRODUCT.rglob("*.py"))
    named = {
        (file, mention)
        for file in files
        if not file.startswith(not_shared)
        for mention in mentions((PRODUCT / file).read_text())
    }
    assert named == ALLOWED, "ask the vendor's manifest or its Driver instead"


@pytest.mark.parametrize("vendor", DRIVERS)
def test_no_vendor_imports_another(vendor):
    others = "|".join(DRIVERS.keys() - {vendor})
    other_vendor = re.compile(rf"gpusteward\.vendors(\.| import .*)\b({others})\b")
    paths = (PRODUCT / "vendors" / vendor).rglob("*.py")
    assert [path.name for path in paths if other_vendor.search(path.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "from gpusteward.vendors.amd.kfd import topology",
        "from gpusteward.vendors import intel",
        "if gpu.vendor == 'nvidia': pass",
        "path = f'/dev/nvidia{minor}'",
        "policy.amd.resource_naming",
        "def is_intel(gpu): pass",
        "class LegacyNvidiaHook: pass",
        "function.driver == 'i915'",
        "function.vendor_id == 0x10DE",
        "labels.get(MIG_CONFIG_LABEL)",
    ],
)
def test_these_name_a_vendor(source):
    assert mentions(source)


@pytest.mark.parametrize(
    "source",
    [
        "timeout = 90  # NVIDIA's driver is slow to start",
        "def gate(): 'Wait as the NVIDIA driver container does.'",
        "Option(help='Also compare with amd-smi.')",
        "rule.mig or executor",
    ],
)
def test_these_do_not(source):
    assert not mentions(source)
