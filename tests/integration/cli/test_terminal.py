"""Completion, colour, long lists, and exits without a traceback."""

import os
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from gpusteward.cli import exits
from gpusteward.cli.render import overview
from gpusteward.cli.render.nodes import NodeSummary, urgency
from gpusteward.cli.render.overview import NodeFilter
from gpusteward_lab.tools import conda
from gpusteward_lab.tools.cache import Cache, default_root
from tests.support import CHECKOUT, PROGRAM, gpusteward
from tests.terminal import COLOUR, Terminal

SNAPSHOT = CHECKOUT / "tests/unit/cli/snapshot-format-1.json"
FINE = NodeSummary("", "success", True, 8, 8, {"nvidia.com/gpu": 8}, "", (), (), ())


def fleet():
    nodes = [replace(FINE, name=f"gpu-{number:04}") for number in range(1000)]
    nodes[900] = replace(nodes[900], state="failed", problems=("no such profile",))
    nodes[500] = replace(nodes[500], usable=7, problems=("GPU 3 is off the bus",))
    nodes[700] = replace(nodes[700], state="pending", ready=False, usable=0, problems=("reboots",))
    return sorted(nodes, key=urgency)


def test_a_thousand_nodes_fit_a_screen_with_the_worst_first():
    lines = [line.plain for line in overview.screenful(fleet(), NodeFilter(), 6)]
    assert lines == [
        "1,000 nodes: 1 failed, 1 pending, 1 degraded, 997 fine; 7,991 of 8,000 GPUs usable",
        "gpu-0900  failed    8/8  no such profile",
        "gpu-0700  pending   0/8  reboots",
        "gpu-0500  degraded  7/8  GPU 3 is off the bus",
        "gpu-0000  fine      8/8  nvidia.com/gpu: 8",
        "... and 996 more, none with a problem; -l SELECTOR narrows this",
    ]
    assert "999 more, 2 with problems" in overview.screenful(fleet(), NodeFilter(), 3)[-1].plain
    assert len(overview.screenful(fleet(), NodeFilter(problems_only=True), 24)) == 4


def test_a_log_gets_a_line_for_each_change_and_no_more():
    before = fleet()
    after = [replace(FINE, name=before[0].name), *before[1:-1]]
    said = [line.plain.split()[:2] for line in overview.changed_lines(before, after, NodeFilter())]
    assert said == [["gpu-0900", "fine"], ["gpu-0999", "gone"]]
    assert len(list(overview.changed_lines(before, after, NodeFilter(problems_only=True)))) == 1


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color_is_heeded(env, coloured):
    dry_run = ("--dry-run", "--mode=vm-vgpu", "--snapshot", SNAPSHOT)
    with Terminal(PROGRAM, "apply", *dry_run, **env) as terminal:
        assert terminal.ends() == 1
        assert "refused" in terminal.raw()
        assert bool(COLOUR.search(terminal.raw())) == coloured


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("re", ["release", "revalidate"]),
        ("set a --mode vm-", ["vm-passthrough", "vm-vgpu"]),
        ("set --mode=c", ["container"]),
        ("status -o ", ["table", "json", "yaml"]),
        ("status --wa", ["--watch"]),
        ("--context dev st", ["status"]),
        ("status --context ", ["dev"]),
        ("status -ojson --context=d", ["dev"]),
        ("set --unset mode --unset ", ["profile"]),
        ("rollout ", ["status", "resume"]),
        ("lab re", ["reboot"]),
        ("explain ", []),  # the cluster does not answer
    ],
)
def test_kubectl_is_offered_what_fits(tmp_path, typed, offered):
    (tmp_path / "config").write_text("contexts: [{name: dev}]")
    done = subprocess.run(
        [Path(PROGRAM).with_name("kubectl_complete-gpu"), *typed.split(" ")],
        env=os.environ | {"KUBECONFIG": str(tmp_path / "config")},
        capture_output=True,
        text=True,
    )
    assert [line.partition("\t")[0] for line in done.stdout.splitlines()] == [*offered, ":4"]
    assert done.stderr == ""


SHELLS = {
    "bash": (["--norc"], "source <(gpusteward completion bash)"),
    "zsh": (["-f"], "autoload compinit; compinit -uD; source <(gpusteward completion zsh)"),
}


@pytest.fixture(scope="module")
def path():
    shells = conda.environment(Cache(default_root(), print), "shells")
    return f"{Path(PROGRAM).parent}:{shells}/bin:{os.environ['PATH']}"


@pytest.mark.parametrize("shell", SHELLS)
def test_a_shell_completes_commands_values_and_files(shell, path, tmp_path):
    (tmp_path / "profile.yaml").touch()
    flags, loading = SHELLS[shell]
    with Terminal(shell, *flags, PATH=path, HOME=tmp_path) as terminal:
        terminal.type(f"cd; {loading}; echo loa''ded\n")
        terminal.shows("loaded")
        terminal.type("gpusteward pla\t--mode=vm-p\t-f prof\t\x01printf '<%s>' \n")
        terminal.shows("<plan><--mode=vm-passthrough><-f><profile.yaml>")


def test_fish_completes(path, tmp_path):
    script = "gpusteward completion fish | source; complete -C 'gpusteward set --mode=vm-p'"
    env = {"PATH": path, "HOME": str(tmp_path)}
    done = subprocess.run(["fish", "-Nc", script], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["--mode=vm-passthrough"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["status"], "set KUBECONFIG, or give --kubeconfig"),
        (["status", "--server=https://127.0.0.1:1"], "check that the cluster is up"),
        (["status", "--request-timeout=soon"], "such as 10s"),
        (["stats"], "status"),
    ],
)
def test_an_error_says_what_to_do_next(tmp_path, args, words):
    done = gpusteward(*args, KUBECONFIG=tmp_path / "absent", KUBERNETES_SERVICE_HOST="")
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr
    assert "Traceback" not in done.stderr


def test_a_closed_pipe_ends_it_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([PROGRAM, "completion", "zsh"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_bug_is_one_line(capfd, monkeypatch):
    monkeypatch.setattr(exits, "discard_output", lambda: None)
    with pytest.raises(SystemExit, match="70"), exits.without_traceback():
        raise KeyError("oops")
    assert capfd.readouterr().err.startswith("error: unexpected KeyError: 'oops'; please report")
