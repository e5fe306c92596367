import gc

import pytest


@pytest.fixture(autouse=True)
def no_crash_is_logged(caplog):
    """A crash in a survey or a task is only logged, so that the other GPUs go on serving."""
    yield
    gc.collect()  # asyncio tells of a task's crash when it is freed
    for record in caplog.get_records("call") + caplog.records:
        if record.exc_info:
            raise record.exc_info[1]
