"""Objects that an earlier release has stored open whole. Never rewrite the sample: add another."""

import json
from pathlib import Path

import msgspec
import pytest

from gpusteward.api.node import GPUNode
from gpusteward.api.policy_status import GPUPolicy
from gpusteward.api.profile import GPUProfile
from gpusteward.controller.cache.nodes import GPUNodeRecord

STORED = json.loads(Path(__file__).with_name("objects-v1alpha1.json").read_text())
MODELS = {model.__name__: model for model in (GPUPolicy, GPUProfile, GPUNode)}

pytestmark = pytest.mark.parametrize("old", STORED, ids=lambda stored: stored["metadata"]["name"])


def lost(old, new, path=""):
    """Yield the path of each value that is gone or different. What has been added is fine."""
    if isinstance(new, msgspec.Struct):
        new = {e.encode_name: getattr(new, e.name) for e in msgspec.structs.fields(new)}
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            yield from lost(value, new.get(key, ...), f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from lost(*pair, f"{path}[{place}]")
    elif old != new:
        yield path


def test_the_server_keeps_every_field(control_plane, old):
    def send(*command, body):
        flags = ("--validate=strict", "--output=json", "--filename=-")
        return json.loads(control_plane.kubectl(*command, *flags, input=json.dumps(body)))

    created = send("create", body=old)
    try:
        new = send("replace", "--subresource=status", body=created | {"status": old["status"]})
    finally:
        control_plane.kubectl("delete", old["kind"], old["metadata"]["name"])
    assert list(lost(old, new)) == []


def test_the_models_read_every_field(old):
    new = msgspec.convert(old, MODELS[old["kind"]])
    assert set(lost(old, new)) <= {".apiVersion", ".kind"}
    if old["kind"] == "GPUNode":
        assert msgspec.convert(old, GPUNodeRecord).spec == new.spec
