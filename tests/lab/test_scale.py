"""A thousand nodes with scripted agents. `make bench` does the same with five thousand."""

import pytest
import yaml

from benchmarks import fleet
from tests.support import CHECKOUT


@pytest.mark.release
@pytest.mark.timeout(600)
def test_neither_memory_nor_requests_run_away_with_the_fleet():
    costs = fleet.measure(1000, changes=2, quiet=3)
    values = yaml.safe_load((CHECKOUT / "charts/gpusteward/values.yaml").read_text())
    limit = int(values["controller"]["resources"]["limits"]["memory"].removesuffix("Mi"))
    assert 5 * costs.peak < limit
    # The request, the labels for pending and for success, and the policy's status after each.
    assert 3 <= costs.requests_for_a_change <= 8
    assert costs.settled_writes == 0
