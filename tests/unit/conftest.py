import logging

import pytest


@pytest.fixture(autouse=True)
def log_levels():
    """Commands that run in this process set them, and the next test may read the log."""
    yield
    for name in ("gpusteward", "gpusteward.kube"):
        logging.getLogger(name).setLevel(logging.NOTSET)
