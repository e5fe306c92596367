import asyncio
import json
import secrets

import pytest

from gpusteward.kube.api import MERGE, ApiError
from gpusteward.kube.kinds import LEASE
from gpusteward.kube.lease import Election
from tests.support import until


@pytest.fixture
def stand(spawn):
    """Enter a candidate. `stand.history` says who began and ended work, in order."""
    lease = secrets.token_hex(4)

    def enter(name, api, duration):
        async def work():
            enter.history.append(f"{name} begins")
            try:
                await asyncio.Future()
            finally:
                enter.history.append(f"{name} ends")

        election = Election(api, "default", lease, name, duration)
        return election, spawn(election.run(work))

    enter.history, enter.lease = [], lease
    return enter


async def test_a_leader_that_is_cut_off_stops_before_the_next_begins(api, wired, stand):
    wire, distant_api = wired
    first, _ = stand("a", distant_api, 3)
    await until(first.leading)
    second, _ = stand("b", api, 3)
    await until(lambda: second.connected)
    wire.silent = True
    await until(lambda: "b begins" in stand.history)
    assert stand.history[-2:] == ["a ends", "b begins"]
    distant_api.may_write = first.leading
    with pytest.raises(ApiError, match="lease"):
        await distant_api.send("DELETE", "/api/v1/namespaces/default/configmaps/any")


async def test_a_leader_that_stops_hands_over_without_the_wait(api, stand):
    first, running = stand("a", api, 3600)
    await until(first.leading)
    second, _ = stand("b", api, 3)
    await until(lambda: second.connected)
    assert stand.history == ["a begins"]
    running.cancel()
    await until(lambda: "b begins" in stand.history)
    assert stand.history == ["a begins", "a ends", "b begins"]


async def test_a_leader_renews_without_reading_until_somebody_else_writes(api, wired, stand):
    _, own_api = wired
    leader, _ = stand("a", own_api, 6)
    await until(leader.leading)
    calls = []
    own_api.on_response = lambda *call: calls.append(call)
    await until(lambda: len(calls) > 1)
    assert set(calls) == {("PUT", 200)}

    path = LEASE.path(stand.lease, "default")
    await api.send("PATCH", path, {"metadata": {"labels": {"backed-up": "true"}}}, MERGE)
    await until(lambda: ("GET", 200) in calls and calls[-1] == ("PUT", 200))
    assert stand.history == ["a begins"]

    usurper = {"holderIdentity": "b", "leaseDurationSeconds": 3600}
    await api.send("PATCH", path, {"spec": usurper}, MERGE)
    await until(lambda: "a ends" in stand.history)
    assert json.loads(await api.get(path))["spec"]["holderIdentity"] == "b"
