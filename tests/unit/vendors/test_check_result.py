"""Whose fault it is that a device node does not open."""

import errno

import pytest

from gpusteward.vendors.check_result import refused

RESULTS = dict.fromkeys(("ENOMEM", "ENFILE", "EMFILE", "EACCES"), "CouldNotCheck")
RESULTS |= dict.fromkeys(("EIO", "ENODEV"), "Fault")


@pytest.mark.parametrize(("name", "result"), RESULTS.items())
def test_a_gpu_is_not_blamed_for_what_the_host_lacks(name, result):
    error = OSError(getattr(errno, name), name)
    assert refused("/dev/dri/renderD128", error).result == result
