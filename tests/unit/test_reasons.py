"""The catalogue of reasons has every reason that the product can give, and no other."""

import ast
import re
from functools import cache
from typing import get_args

from gpusteward.api.health import EventReason
from gpusteward.vendors import reasons
from gpusteward_lab.manual.reasons import sections
from tests.support import CHECKOUT

# The calls that take a reason, and its position among their arguments.
REASON_ARGUMENT = {
    "fault": 1,
    "unchecked": 1,
    "CheckResult": 2,
    "condition": 2,
    "Event": 1,
    "Progress": 1,
    "RefusalError": 0,
    "Reason": 0,
    "_waiting": 0,
    "GpuResult": 3,
    "uniform_results": 1,
}
CATALOGUED = {name for section in sections() for key in section.reasons for name in key.split()}


@cache
def product_nodes():
    """Return every node of the product's syntax trees."""
    paths = (CHECKOUT / "src/gpusteward").rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def capitalized_words(nodes):
    constants = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in constants if re.fullmatch("[A-Z][A-Za-z]+", str(value))}


def reasons_given_by(call):
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    position = REASON_ARGUMENT.get(name, len(call.args))
    return capitalized_words(ast.walk(call.args[position])) if position < len(call.args) else set()


def test_every_reason_is_in_the_catalogue():
    calls = (node for node in product_nodes() if isinstance(node, ast.Call))
    given = {reason for call in calls for reason in reasons_given_by(call)}
    assert {"WrongResult", "Queued", "NoIOMMU", "GPUPodEvicted", "Overruled"} <= given
    given |= {value for name, value in vars(reasons).items() if name.isupper()}
    given |= set(get_args(EventReason))
    given -= {"Nodes", "Halted", reasons.DRIVER_RESET}  # halves of reasons; one that no verdict has
    assert given - CATALOGUED == set()


def test_the_catalogue_has_no_reason_that_the_product_lacks():
    composed = {f"{kind}Halted" for kind in ("Revision", "Selector", "Remedy")}
    assert CATALOGUED - capitalized_words(product_nodes()) - composed == set()
