import json
import secrets

import httpx2
import pytest

from gpusteward.kube import api as api_module
from gpusteward.kube.informer import Informer
from gpusteward.kube.kinds import GPU_NODE
from tests.support import until

PATH = GPU_NODE.path()


class Followed:
    """Some GPUNodes of this test's own, and what an informer has said about them."""

    def __init__(self, api):
        self.changes = []
        self._api = api
        self._label = secrets.token_hex(4)

    def informer(self, api, **options):
        def decode(raw):
            return json.loads(bytes(raw))["spec"]["runtime"]

        def note(key, old, new):
            self.changes.append((key[-1], old, new))

        return Informer(
            api, PATH, decode, note, {"labelSelector": f"test={self._label}"}, **options
        )

    async def put(self, name, value):
        metadata = {"name": self._label + name, "labels": {"test": self._label}}
        body = {**GPU_NODE.header, "metadata": metadata, "spec": {"runtime": value}}
        await self._api.apply(f"{PATH}/{self._label}{name}", body)

    async def delete(self, name):
        await self._api.send("DELETE", f"{PATH}/{self._label}{name}")


@pytest.fixture
def objects(api):
    return Followed(api)


async def test_lists_in_pages_and_then_follows(api, objects, spawn, monkeypatch):
    monkeypatch.setattr(api_module, "_PAGE_SIZE", 2)
    for name in "abcde":
        await objects.put(name, "1")
    spawn((informer := objects.informer(api)).run())
    await informer.synced.wait()
    assert len(informer.items) == 5
    path = GPU_NODE.path(min(informer.items))
    await api.send("PATCH", path, {"spec": {"runtime": "two\x85lines"}}, api_module.MERGE)
    await objects.delete("b")
    await until(lambda: len(objects.changes) == 7)
    assert objects.changes[5:] == [("a", "1", "two\x85lines"), ("b", "1", None)]


async def test_a_silent_connection_is_replaced_and_nothing_is_lost(wired, objects, spawn):
    wire, api = wired
    spawn((informer := objects.informer(api, idle_timeout=0.5)).run())
    await informer.synced.wait()
    await objects.put("a", "1")
    await until(lambda: objects.changes)
    wire.silent = True
    await objects.delete("a")
    await objects.put("b", "1")
    await until(lambda: informer._failures)
    wire.silent = False
    await until(lambda: len(objects.changes) == 3, timeout=60)
    assert objects.changes[1:] == [("a", "1", None), ("b", None, "1")]


async def test_an_expired_version_means_a_new_list_that_notices_deletions(
    api, objects, spawn, caplog
):
    caplog.set_level("WARNING", logger="gpusteward")
    await objects.put("a", "1")
    await objects.put("b", "1")
    informer = objects.informer(api)
    first_run = spawn(informer.run())
    await informer.synced.wait()
    first_run.cancel()
    await until(first_run.done)
    await objects.delete("a")
    informer._version = "1"  # older than anything that the server keeps
    spawn(informer.run())
    await until(lambda: len(objects.changes) == 3)
    assert objects.changes[2] == ("a", "1", None)
    assert "too old resource version" in caplog.text


async def test_throttled_lists_and_watches_are_tried_again(api, objects, spawn):
    await objects.put("a", "1")
    refusals = {"list": 7, "watch": 2}  # more than one request tries by itself

    async def throttle(response):
        verb = "watch" if "watch" in response.request.url.params else "list"
        if response.request.method == "GET" and refusals[verb]:
            refusals[verb] -= 1
            response.status_code = httpx2.codes.TOO_MANY_REQUESTS
            response.headers["Retry-After"] = "0"
            response._content = b'{"code": 429, "message": "slow down"}'

    (client,) = api.transport._clients.values()
    client.event_hooks["response"].append(throttle)
    spawn((informer := objects.informer(api)).run())
    await until(lambda: refusals == {"list": 0, "watch": 0})
    await objects.put("a", "2")
    await until(lambda: list(informer.items.values()) == ["2"])
