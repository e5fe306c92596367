import subprocess
import sys

import pytest

from gpusteward.api.meta import parse_duration
from gpusteward_lab.chart_files import chart_files
from tests.support import CHECKOUT

PROTO = "gpusteward/kubelet/proto"


@pytest.mark.parametrize(("name", "text"), chart_files().items(), ids=list(chart_files()))
def test_the_chart_is_not_stale(name, text):
    assert (CHECKOUT / "charts/gpusteward" / name).read_text() == text, "run `make generate`"


def test_the_grpc_messages_are_not_stale(tmp_path):
    sources = [
        str(path.relative_to(CHECKOUT)) for path in (CHECKOUT / "src" / PROTO).glob("*.proto")
    ]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Isrc", f"--python_out={tmp_path}"]
    subprocess.run([*command, *sources], cwd=CHECKOUT, check=True)
    made = {path.name: path.read_text() for path in (tmp_path / PROTO).iterdir()}
    assert len(made) == len(sources)
    assert made == {name: (CHECKOUT / "src" / PROTO / name).read_text() for name in made}


def test_durations():
    assert [parse_duration(text) for text in ("45s", "5m", "1h30m")] == [45, 300, 5400]
