"""State files that a release has written open whole, and a damaged one is set aside."""

import json
from pathlib import Path

import pytest

from gpusteward.agent import checkpoint


def test_state_of_format_1_opens_whole(tmp_path):
    sample = Path(__file__).with_name("state-format-1.json")
    loaded, warning = checkpoint.load(sample)
    assert (warning, len(loaded.identities), len(loaded.records)) == ("", 2, 2)
    checkpoint.save(tmp_path / "state.json", loaded)
    assert checkpoint.load(tmp_path / "state.json") == (loaded, "")
    assert [proof.verdict.result for proof in loaded.records.values()] == ["Pass", "Fault"]
    assert (len(loaded.faults), loaded.identities["0000:97:00.0"].layout) == (1, "spx_nps1")
    assert loaded.request.spec.resource_names[0].name == "nvidia.com/t4"


def opened_whole(tmp_path, name):
    sample = Path(__file__).with_name(f"state-format-1-{name}.json")
    loaded, warning = checkpoint.load(sample)
    checkpoint.save(tmp_path / "state.json", loaded)
    stored, saved = (json.loads(file.read_text()) for file in (sample, tmp_path / "state.json"))
    for state in (stored, saved):
        state["memory"].get("listed", []).sort()
        state["memory"]["course"].get("mixed", []).sort()
    assert (warning, saved) == ("", stored)
    return loaded


def test_state_with_claims_opens_whole(tmp_path):
    loaded = opened_whole(tmp_path, "claims")
    assert [claim.key for claim in loaded.claims.values()] == ["default/half", "default/whole"]
    assert [gpu.on_demand for gpu in loaded.applied.gpus.values()] == [True, False]


@pytest.mark.parametrize(("name", "pod"), [("changing", "default/vm"), ("divided", "default/c")])
def test_state_from_the_middle_of_a_change_opens_whole(tmp_path, name, pod):
    assert opened_whole(tmp_path, name).disruption.request.pods == (pod,)


def test_state_with_a_quarantine_and_a_drain_opens_whole(tmp_path):
    state = opened_whole(tmp_path, "healing").remediation
    assert [case.attempts for case in state.gpus.values() if case.quarantine] == [{"ResetGPU": 1}]
    assert state.drained == {"0000:2f:00.0"}


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b'{"format": 2, "memory": {}}', b"[]"])
def test_unusable_state_is_set_aside(tmp_path, content):
    (tmp_path / "state.json").write_bytes(content)
    loaded, warning = checkpoint.load(tmp_path / "state.json")
    assert loaded == checkpoint.Checkpoint()
    assert (tmp_path / "state.unused").read_bytes() == content
    assert "state.unused" in warning


def test_state_with_every_field_set_opens_whole(tmp_path):
    """Unknown keys are skipped on reading, so a renamed attribute would lose its value unseen."""
    assert opened_whole(tmp_path, "every-field").remediation.rollback == "a"
