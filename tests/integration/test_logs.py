"""A process as a log collector sees it: whatever happens, one JSON object on each line."""

import json
import subprocess
import sys
import textwrap

import pytest

PROGRAM = """
import asyncio, logging, threading, warnings
from gpusteward import logs, service

log = logging.getLogger("gpusteward.test")

async def fail():
    raise ValueError("two\\nlines")

async def main():
{body}

with logs.with_fields(node="a"):
    service.run(main(), "info", {format!r})
"""


def run(body, format="json"):
    program = PROGRAM.format(body=textwrap.indent(textwrap.dedent(body), "    "), format=format)
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def lines(done):
    return [json.loads(line) for line in done.stderr.splitlines()]


def test_fields_come_from_the_process_the_task_and_the_call():
    done = run("""
        with logs.with_fields(reason="OffBus"):
            log.warning("GPU %d\\nis gone", 3, extra={"pods": ("x/y",), "level": 0, "vendor": ""})
        log.info("afterwards")
        log.debug("too fine")
    """)
    first, second = lines(done)
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "warning",
        "logger": "gpusteward.test",
        "message": "GPU 3\nis gone",
        "node": "a",
        "reason": "OffBus",
        "pods": ["x/y"],
    }
    assert second.keys() == {"time", "level", "logger", "message", "node"}


UNCAUGHT = {
    "a crash": ("async with asyncio.TaskGroup() as g: g.create_task(fail())", "critical", 1),
    "a forgotten task": ("await asyncio.wait([asyncio.create_task(fail())])", "error", 0),
    "a thread": ("threading.Thread(target=asyncio.run, args=[fail()]).start()", "error", 0),
    "a finaliser": ("type('T', (), {'__del__': lambda _: fail().send(None)})()", "warning", 0),
}


@pytest.mark.parametrize(("body", "level", "status"), UNCAUGHT.values(), ids=UNCAUGHT)
def test_an_exception_is_one_line_that_names_its_cause(body, level, status):
    done = run(body)
    [line] = lines(done)
    assert (line["level"], line["node"], done.returncode) == (level, "a", status)
    assert line["error"] == "ValueError: two\nlines"
    assert "in fail" in line["traceback"]


def test_a_python_warning_is_one_line():
    [line] = lines(run("warnings.warn('mind the gap')"))
    assert (line["level"], "mind the gap" in line["message"]) == ("warning", True)


def test_text_keeps_the_traceback_readable():
    done = run("await fail()", "text")
    assert " CRITICAL gpusteward.logs: the process has crashed\nTraceback" in done.stderr
    assert done.returncode == 1


def test_a_failed_reconcile_names_its_node():
    done = run("""
        from gpusteward.kube.api import ApiError
        from gpusteward.kube.queue import KeyedQueue

        async def refuse(key):
            tried.set()
            raise ApiError(403, "forbidden")

        tried, queue = asyncio.Event(), KeyedQueue(refuse, "node", first_retry=30)
        queue.add("b")
        task = asyncio.create_task(queue.run())
        await tried.wait()
    """)
    [line] = lines(done)
    assert (line["queue"], line["node"], line["code"]) == ("node", "b", 403)


def test_a_message_in_text_is_one_line_with_no_terminal_code():
    done = run('log.warning("config %s", "a\\x1b[2J\\nforged")', format="text")
    assert done.stderr.endswith(" WARNING gpusteward.test: config a [2J forged\n")
