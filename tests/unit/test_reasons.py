"""The troubleshooting page has every reason that the product can give."""

import ast
import re
from typing import get_args

from gpusteward.api.health import EventReason
from gpusteward.vendors import reasons
from tests.support import CHECKOUT

# The calls that take a reason, and its place among their arguments.
TAKERS = {"fault": 1, "unchecked": 1, "Finding": 2, "condition": 2, "Event": 1, "Progress": 1}
TAKERS |= {"RefusalError": 0, "Reason": 0, "_waiting": 0}
AMDS_OWN = "partition_events.py"  # these are on the page about the vendors' configs


def given_in(path):
    for call in ast.walk(ast.parse(path.read_text())):
        name = isinstance(call, ast.Call) and getattr(call.func, "id", "")
        if name in TAKERS and len(call.args) > TAKERS[name]:
            parts = ast.walk(call.args[TAKERS[name]])
            words = (each.value for each in parts if isinstance(each, ast.Constant))
            yield from (each for each in words if re.fullmatch("[A-Z][A-Za-z]+", str(each)))


def test_every_reason_is_on_the_troubleshooting_page():
    sources = (CHECKOUT / "src/gpusteward").rglob("*.py")
    given = {reason for path in sources if path.name != AMDS_OWN for reason in given_in(path)}
    assert {"WrongResult", "Queued", "NoIOMMU", "GPUPodEvicted"} <= given
    given |= {value for name, value in vars(reasons).items() if name.isupper()}
    given |= set(get_args(EventReason))
    given -= {"Nodes", reasons.DRIVER_RESET}  # half of one; and one that no verdict shows
    page = (CHECKOUT / "docs/troubleshooting.md").read_text()
    assert given - set(re.findall(r"`(\w+)`", page)) == set()
