"""Which devices are preferred for a pod that asks for several."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusteward.agent.devices.topology import distance, prefer
from gpusteward.host.pci import Function
from gpusteward.vendors.types import DiscoveredGpu


def gpus(*routes, links=()):
    """Make one device for each route: a NUMA node, then the bridges above the GPU."""
    return {
        str(n): DiscoveredGpu(
            Function(f"at-{n}", numa_node=numa, route=(*bridges, f"at-{n}")),
            links={f"at-{m}": 2 for pair in links if n in pair for m in pair if m != n},
        )
        for n, (numa, *bridges) in enumerate(routes)
    }


TREE = ((0, "r0", "s0"), (1, "r2", "s2"), (0, "r1", "s1"), (0, "r0", "s0"))


@pytest.mark.parametrize(
    ("available", "required", "size", "expected"),
    [
        pytest.param(gpus(*TREE), [], 2, "03", id="one switch"),
        pytest.param(gpus(*TREE), [], 3, "023", id="then one socket"),
        pytest.param(gpus(*TREE, links=[(1, 2)]), [], 2, "12", id="a link beats PCIe"),
        pytest.param(gpus(*TREE[:3]), ["2"], 2, "02", id="keeps what is required"),
        pytest.param(gpus(*TREE), [], 1, "1", id="a single breaks up no pair"),
        pytest.param(gpus(*TREE[:2]), [], 3, "01", id="gives what there is"),
        pytest.param({}, ["gone"], 1, "", id="ignores a lost device"),
    ],
)
def test_the_closest_devices_are_preferred(available, required, size, expected):
    assert "".join(sorted(prefer(available, required, size))) == expected


def test_partitions_fill_the_gpu_that_fits_best():
    whole = gpus(*TREE)
    free = {"0": 8, "1": 8, "2": 5, "3": 3}
    available = {f"{key}.{n}": whole[key] for key, count in free.items() for n in range(count)}
    assert {device[0] for device in prefer(available, [], 3)} == {"3"}
    assert {device[0] for device in prefer(available, [], 5)} == {"2"}
    assert {device[0] for device in prefer(available, [], 11)} == {"0", "3"}


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7))), st.integers(1, 8))
def test_no_set_of_eight_gpus_is_closer_than_the_preferred_one(links, size):
    available = gpus(*TREE, *TREE, links=links)

    def cost(ids):
        return sum(distance(available[a], available[b]) for a, b in itertools.combinations(ids, 2))

    chosen = prefer(available, [], size)
    assert len(set(chosen)) == size
    assert cost(chosen) == min(map(cost, itertools.combinations(available, size)))
