"""A snapshot comes from somebody else. It is refused with a reason, or it replays."""

import contextlib
import json
import random

import pytest

from gpusteward_lab.hardware.machine import Machine
from gpusteward_lab.hardware.spec import SpecError
from gpusteward_lab.snapshot_node import node_from_snapshot
from tests import damage
from tests.support import CHECKOUT

FROZEN = json.loads((CHECKOUT / "tests/unit/cli/snapshot-format-1.json").read_text())
STATE = json.loads((CHECKOUT / "tests/unit/agent/state-format-1-healing.json").read_text())


def anywhere(rng):
    part = rng.choice(list(FROZEN))
    return damage.document(rng, {part: FROZEN[part]}, 1)


def in_the_state(rng):
    return {"agent": damage.document(rng, STATE, 3)}


def in_the_files(rng):
    """Keep to the format, so that the damage gets past its check."""
    files = {}
    for path, entry in FROZEN["files"].items():
        field = next(iter(entry.keys() & {"content", "target"}), None)
        files[path] = dict(entry)
        if field and rng.random() < 0.1:
            text = damage.text(rng, entry[field])
            files[path][field] = f"hex:{text.encode().hex()}" if field == "content" else text
    return {"files": files}


def in_the_calls(rng):
    def corrupt(call):
        if rng.random() > 0.05:
            return call
        if not call.get("wrote"):
            return call | {"result": rng.choice((-1, 1, 7, 15, 999, 1 << 63, "text"))}
        noise = rng.choice((b"\xff" * 99, rng.randbytes(4), damage.ESCAPE.encode(), b""))
        return call | {"wrote": dict.fromkeys(call["wrote"], f"hex:{noise.hex()}")}

    return {
        "processes": [
            process | {"calls": list(map(corrupt, process["calls"]))}
            for process in FROZEN["processes"]
        ]
    }


@pytest.mark.parametrize("seed", damage.SEEDS)
@pytest.mark.parametrize("damaged", [anywhere, in_the_state, in_the_files, in_the_calls])
def test_a_damaged_snapshot_is_refused_or_replayed(tmp_path, damaged, seed):
    file = tmp_path / "snapshot.json"
    file.write_text(json.dumps(FROZEN | damaged(random.Random(seed))))
    if damage.survived("inspect", "--snapshot", file, codes=[0, 2]).exit_code == 0:
        profile = CHECKOUT / "examples/divided.yaml"
        damage.survived("apply", "--dry-run", "-f", profile, "--snapshot", file)
    with contextlib.suppress(SpecError):
        Machine(node_from_snapshot("copy", file)[0])
