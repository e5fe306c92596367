"""drain, release and revalidate as a user runs them. The test is controller and agent."""

import asyncio
import contextlib
import json
import secrets

import msgspec
import pytest
import yaml
from msgspec.structs import replace
from typer.testing import CliRunner

from gpusteward.api.health import RepairStatus
from gpusteward.api.labels import DRAIN_ANNOTATION, PAUSED_LABEL
from gpusteward.api.node import GPUNode, GPUStatus, NodeStatus, Verdict
from gpusteward.cli import maintenance
from gpusteward.cli.app import build
from gpusteward.cli.commands.maintenance import annotate
from gpusteward.controller.cache.nodes import node_record
from gpusteward.kube.api import MERGE
from gpusteward.kube.kinds import GPU_NODE, NODE
from tests.support import PROGRAM

PASS = Verdict("Pass", "compute", "Proven", "fine")
SERVING = {"mode": "container", "in_service": True, "verdict": PASS}
FIRST = GPUStatus("0000:3b:00.0", "nvidia", 0, uuid="GPU-aa", **SERVING)
SECOND = GPUStatus("0000:5e:00.0", "nvidia", 1, uuid="GPU-bb", **SERVING)
OUT = replace(FIRST, repairs=RepairStatus(drained=True))


class OrdersRig:
    def __init__(self, api, kubeconfig):
        self.api = api
        self.name = f"n{secrets.token_hex(4)}"
        self.processes = []
        self._kubeconfig = kubeconfig

    def _argv(self, command, args):
        return [command, self.name, *args, "--kubeconfig", str(self._kubeconfig)]

    async def run(self, command, *args, code=0):
        argv = self._argv(command, args)
        result = await asyncio.to_thread(CliRunner().invoke, build(), argv, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    async def start(self, command, *args):
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.STDOUT}
        argv = self._argv(command, args)
        self.processes.append(await asyncio.create_subprocess_exec(PROGRAM, *argv, **pipes))

    async def says(self, words):
        """Read on until the started command has said this. It must not have finished a GPU yet."""
        said = ""
        async with asyncio.timeout(60):
            while words not in (line := (await self.processes[-1].stdout.readline()).decode()):
                assert line, f"the command has ended: {said}"
                said += line
                assert ": success: " not in said

    async def ends(self):
        async with asyncio.timeout(60):
            said, _ = await self.processes[-1].communicate()
        return self.processes[-1].returncode, said.decode()

    async def edit(self, **metadata):
        await self.api.send("PATCH", NODE.path(self.name), {"metadata": metadata}, MERGE)

    async def annotations(self):
        found = json.loads(await self.api.get(NODE.path(self.name)))["metadata"]
        return {k: v for k, v in found.get("annotations", {}).items() if "kubernetes.io" not in k}

    async def take_up(self):
        given = node_record(await self.api.get(NODE.path(self.name))).orders
        body = {"spec": {"orders": msgspec.structs.asdict(given)}}
        await self.api.send("PATCH", GPU_NODE.path(self.name), body, MERGE)

    async def report(self, *gpus):
        stored = msgspec.json.decode(await self.api.get(GPU_NODE.path(self.name)), type=GPUNode)
        status = NodeStatus("boot", stored.metadata.generation, gpus=gpus, labels={})
        body = {**GPU_NODE.header, "metadata": stored.metadata, "status": status}
        await self.api.send("PUT", GPU_NODE.path(self.name, subresource="status"), body)


@pytest.fixture
async def rig(api, control_plane):
    rig = OrdersRig(api, control_plane.kubeconfig)
    named = {"metadata": {"name": rig.name}}
    await api.send("POST", NODE.path(), named | {"status": {"nodeInfo": {"bootID": "boot"}}})
    await api.send("POST", GPU_NODE.path(), GPU_NODE.header | named | {"spec": {}})
    await rig.report(FIRST, SECOND)
    yield rig
    for process in rig.processes:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    for kind in (GPU_NODE, NODE):
        await api.send("DELETE", kind.path(rig.name))


async def test_bad_input_writes_nothing(rig):
    for args, words in (
        (["drain", "--gpu", "0", "--gpu", "7"], "no GPU '7'; valid: 0 (0000:3b:00.0, GPU-aa), 1"),
        (["release", "--gpu", "GPU-cc"], "no GPU 'GPU-cc'"),
        (["release"], "a node and --gpu, or --all"),
        (["release", "--all", "--gpu", "0"], "a node and --gpu, or --all"),
        (["release", "-l", "a=b"], "not both"),
        (["revalidate", "--timeout", "soon"], "--timeout must be"),
    ):
        assert words in (await rig.run(*args, code=2)).stderr
    assert await rig.annotations() == {}


async def test_a_drain_waits_for_the_spec_the_answer_and_the_last_pod(rig):
    await rig.start("drain", "--gpu", "3B:00.0")
    await rig.says("waiting for the controller")
    assert await rig.annotations() == {DRAIN_ANNOTATION: "GPU-aa"}
    await rig.take_up()
    await rig.says("waiting for the agent to report")
    await rig.report(replace(OUT, holders=("team/[/train]",)), SECOND)
    await rig.says("held by team/[/train]")
    await rig.report(OUT, SECOND)
    code, said = await rig.ends()
    assert (code, said.startswith(f"{FIRST.title}: success")) == (0, True)
    assert f"release {rig.name} --gpu {FIRST.uuid}" in ((await rig.run("status", code=1)).stdout)


async def test_a_release_fails_with_the_reason_of_the_new_verdict(rig):
    await rig.edit(annotations={DRAIN_ANNOTATION: "0000:3B:00.0 GPU-bb"})
    await rig.start("release", "--gpu", "0")
    await rig.says("waiting for the controller")
    await rig.take_up()
    await rig.report(replace(FIRST, verdict=None), SECOND)
    await rig.says("waiting for its checks")
    await rig.report(replace(FIRST, verdict=Verdict("Fault", "bus", "OffBus", "gone")), SECOND)
    code, said = await rig.ends()
    assert (code, "failed: OffBus: gone" in said) == (1, True)
    assert (await rig.annotations())[DRAIN_ANNOTATION] == "GPU-bb"


async def test_revalidate_does_not_take_the_old_verdicts(rig):
    await rig.start("revalidate")
    await rig.says("waiting for the controller")
    await rig.take_up()
    await rig.says("waiting for the agent to report")
    await rig.report(FIRST, SECOND)
    code, said = await rig.ends()
    assert (code, said.count("success: pass (compute)")) == (0, 2)


async def test_every_run_has_a_fresh_token_and_a_gpu_keeps_one_entry(rig):
    seen = []
    for _ in range(2):
        await rig.run("revalidate", "--no-wait")
        await rig.run("release", "--gpu", "1", "--no-wait")
        seen.append(node_record(await rig.api.get(NODE.path(rig.name))).orders)
    ((once,), (twice,)) = (item.release for item in seen)
    assert once != twice
    assert twice.startswith("GPU-bb@")
    assert seen[0].revalidate != seen[1].revalidate


async def test_the_last_entry_takes_the_annotation_along_even_if_its_gpu_is_gone(rig):
    await rig.edit(annotations={DRAIN_ANNOTATION: "GPU-old", "theirs": "x"})
    answer = await rig.run("release", "--gpu", "gpu-old", "--no-wait", "-o", "yaml")
    (outcome,) = yaml.safe_load(answer.stdout)["gpus"]
    assert (outcome["id"], outcome["state"]) == ("GPU-old", "annotated")
    assert await rig.annotations() == {"theirs": "x"}


async def test_a_drain_that_runs_out_of_time_stays_and_a_pause_is_told(rig):
    await rig.edit(labels={PAUSED_LABEL: "true"})
    result = await rig.run("drain", "--gpu", "1", "--timeout", "1s", "-o", "json", code=1)
    assert "is paused: it withdraws the GPU, but evicts nobody" in result.stderr
    assert f"{SECOND.title} is still pending after 1s" in result.stderr
    assert [gpu["state"] for gpu in json.loads(result.stdout)["gpus"]] == ["pending"]
    assert await rig.annotations() == {DRAIN_ANNOTATION: "GPU-bb"}


async def test_an_entry_that_is_written_between_reading_and_writing_is_kept(rig, monkeypatch):
    get, other_edits = rig.api.get, ["GPU-bb"]

    async def overtaken(path):
        found = await get(path)
        if other_edits:
            await rig.edit(annotations={DRAIN_ANNOTATION: other_edits.pop()})
        return found

    monkeypatch.setattr(rig.api, "get", overtaken)
    await annotate(rig.api, rig.name, maintenance.Drain([FIRST, SECOND], {"GPU-aa": FIRST}))
    assert await rig.annotations() == {DRAIN_ANNOTATION: "GPU-bb,GPU-aa"}
